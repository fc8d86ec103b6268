"""The gradient of a shard_map whose body writes to a ref inside a cond.

Its transpose splits the body by partial evaluation, which cannot take such a cond. So the refs,
which the body made itself, are first turned into plain values.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jaxshim._edits import Edit, shadow, uses
from jaxshim._lazy import lazy
from jaxshim._patch import Patch, Releases
from jaxshim.patches._jaxprs import closed, equations
from jaxshim.patches._probing import expect, gradient, lax
from jaxshim.patches.vma._tracker import is_ref, new_ref

discharge = lazy("jax._src.state.discharge")


def partial_eval(wrapped: Callable[..., Any], jaxpr: Any, *args: Any, **kwargs: Any) -> Any:
    conds = (eqn for eqn in equations(jaxpr) if eqn.primitive.name == "cond")
    if any(is_ref(v.aval) for eqn in conds for v in eqn.invars) and not any(map(is_ref, jaxpr.in_avals)):
        jaxpr = closed(*discharge.discharge_state(jaxpr.jaxpr, jaxpr.consts))
    return wrapped(jaxpr, *args, **kwargs)


def edits() -> list[Edit]:
    return [
        uses("jax._src.state.discharge:discharge_state"),
        shadow("jax._src.shard_map:pe", partial_eval_jaxpr_nounits=partial_eval),
    ]


def probe() -> None:
    def body(x: Any, w: Any) -> Any:
        ref = new_ref(w * x)
        lax.cond(x[0] > 0, lambda: ref.__setitem__(..., 3 * w * x), lambda: None)
        return ref[...]

    expect(gradient(body)(1.0), 6)


PATCH = Patch(
    name="ref-gradients",
    summary="the gradient of a body that writes to a ref inside a cond (with the check off too)",
    symptom='"State effect not supported in cond partial-eval"',
    requires={"jax": Releases("0.7.1", "0.9.2")},
    needs=("ref-axes",),
    edits=edits,
    probe=probe,
)
