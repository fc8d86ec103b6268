"""Operations written with hijax, such as jnp.searchsorted. Each instance records its own types."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

from jaxshim._edits import Edit, entry, uses
from jaxshim._lazy import lazy
from jaxshim._patch import Patch, Releases
from jaxshim.patches._jaxprs import Params, union
from jaxshim.patches._probing import data, expect, jax, jnp, mapped
from jaxshim.patches.vma import _retyping, _tracker
from jaxshim.patches.vma._tracker import axes_of, cast, core, varying, widened
from jaxshim.patches.vma.primitives import BIND_RULES

MODULE = "jax._src.hijax"


def bind_operation(bind: Any, operands: Sequence[Any], params: Params) -> Any:
    key = "_prim" if "_prim" in params else "prim"
    operation = params[key]
    recorded = [varying(aval) for aval in operation.in_avals_flat]
    inputs = [axes_of(operand) | axes for operand, axes in zip(operands, recorded)]
    common = union(inputs)
    if any(isinstance(value, jax.stages.Traced) for value in operation.params.values()):
        typed = inputs == recorded  # A call is typed by its body.
    else:
        inputs = [common] * len(inputs)
        typed = inputs == recorded and all(common <= varying(aval) for aval in operation.out_avals_flat)
    operands = list(map(cast, operands, inputs))
    return bind(*operands, **(params if typed else {**params, key: _retyped(operation, operands)}))


def _retyped(operation: Any, operands: Sequence[Any]) -> Any:
    """A copy that is typed as its expansion is."""
    operation = copy.copy(operation)
    operation.in_avals_flat = list(map(widened, operation.in_avals_flat, map(axes_of, operands)))
    operation.in_avals = operation.in_tree.unflatten(operation.in_avals_flat)

    def expand(*args: Any) -> list[Any]:
        return operation.out_tree.flatten_up_to(operation.expand(*operation.in_tree.unflatten(args)))

    results = _retyping.result_axes(_tracker.trace(expand, map(core.typeof, operands)))
    operation.out_avals_flat = list(map(widened, operation.out_avals_flat, results))
    operation.out_aval = operation.out_tree.unflatten(operation.out_avals_flat)
    return operation


def edits() -> list[Edit]:
    return [uses("jax:stages.Traced"), entry(BIND_RULES, "call_hi_primitive", bind_operation)]


def probe() -> None:
    hijax = lazy(MODULE)

    class Magnitude(getattr(hijax, "HiPrim", None) or hijax.VJPHiPrimitive):  # type: ignore[misc]
        def __init__(self, x: Any) -> None:
            self.in_avals, self.out_aval = (jax.typeof(x),), core.ShapedArray(x.shape, x.dtype)
            self.params: Params = {}
            super().__init__()

        def expand(self, x: Any) -> Any:
            return jnp.abs(x)

    def body(x: Any) -> Any:
        result = Magnitude(x)(x)
        expect(len(axes_of(result)), 1)
        return result

    jax.make_jaxpr(mapped(body))(data())


PATCH = Patch(
    name="hijax-axes",
    summary="operations written with hijax, in JAX or in a library",
    symptom='"requires varying manual axes to match" or a silently wrong gradient, after such an operation',
    requires={"jax": Releases("0.8.1")},
    needs=("primitive-axes",),
    edits=edits,
    probe=probe,
)
