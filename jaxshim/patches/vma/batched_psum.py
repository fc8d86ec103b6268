"""psum under vmap, whose batching rule passes on a parameter that the checked psum no longer has.

See https://github.com/jax-ml/jax/issues/34249.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jaxshim._engine.edits import entry
from jaxshim._engine.patch import Patch, Releases
from jaxshim._jax.jaxprs import Params, Value
from jaxshim._jax.names import jx
from jaxshim._jax.releases import jax, lax, np
from jaxshim._probing import data, expect, mapped
from jaxshim._vma.binding import BIND_RULES, Bind, bind_collective, every_primitive


def bind_psum(bind: Bind, operands: Sequence[Value], params: Params) -> Any:
    return bind_collective(bind, operands, {"axes": params["axes"]})


def probe() -> None:
    total = jax.vmap(mapped(lambda x: lax.psum(x, "i")))
    expect(total(np.stack([data(), -data()])), [[-2] * 4, [2] * 4])


PATCH = Patch(
    name="batched-psum",
    summary="psum under vmap",
    symptom="\"_psum_invariant_abstract_eval() got an unexpected keyword argument 'axis_index_groups'\"",
    requires={"jax": Releases("0.8.1", "0.9")},
    needs=("primitive-axes",),
    edits=lambda: [every_primitive, entry(BIND_RULES, jx.psum_invariant_p, bind_psum)],
    probe=probe,
    fails_with="axis_index_groups",
)
