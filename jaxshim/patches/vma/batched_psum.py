"""psum under vmap, whose batching rule passes on a parameter that the checked psum no longer has."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jaxshim._edits import entry
from jaxshim._patch import Patch, Releases
from jaxshim.patches._jaxprs import Params
from jaxshim.patches._probing import data, expect, jax, lax, mapped, np
from jaxshim.patches.vma.primitives import BIND_RULES, bind_collective


def bind_psum(bind: Any, operands: Sequence[Any], params: Params) -> Any:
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
    edits=lambda: [entry(BIND_RULES, "psum_invariant", bind_psum)],
    probe=probe,
)
