"""The gradient of a shard_map whose body makes a ref.

Its transpose splits the body by partial evaluation, which cannot take a cond that writes to a ref, and would
save one that starts from a constant as a residual. So the body's refs are first turned into plain values.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jaxshim._engine.edits import Edit, shadow
from jaxshim._engine.patch import Patch, Releases
from jaxshim._jax.jaxprs import closed, equations, is_ref
from jaxshim._jax.names import Names
from jaxshim._jax.origins import name_of
from jaxshim._jax.releases import lax
from jaxshim._probing import expect, gradient
from jaxshim._vma.refs import new_ref

names = Names(discharge_state="state.discharge:discharge_state")


def partial_eval(wrapped: Callable[..., Any], jaxpr: Any, *args: Any, **kwargs: Any) -> Any:
    has_refs = any(
        name_of(eqn.primitive) in ("new_ref", "cond") and any(is_ref(v.aval) for v in (*eqn.invars, *eqn.outvars))
        for eqn in equations(jaxpr)
    )
    if has_refs and not any(map(is_ref, jaxpr.in_avals)):
        jaxpr = closed(*names.discharge_state(jaxpr.jaxpr, jaxpr.consts))
    return wrapped(jaxpr, *args, **kwargs)


def edits() -> list[Edit]:
    return [
        names,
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
    summary="the gradient of a body that makes a ref from a constant, or writes to one inside a cond "
    "(with the check off too)",
    symptom='"State effect not supported in cond partial-eval", or "mutable array references cannot be returned"',
    requires={"jax": Releases("0.7.1", "0.9.2")},
    needs=("ref-axes",),
    edits=edits,
    probe=probe,
    fails_with="State effect not supported|NotImplementedError",
)
