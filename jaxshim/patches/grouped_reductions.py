"""psum, pmax and pmin within groups of devices. The groups' results differ, so the result varies."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from jaxshim._engine.edits import Edit, entry, wrap
from jaxshim._engine.patch import Patch
from jaxshim._jax.jaxprs import Params, Value
from jaxshim._jax.names import jx
from jaxshim._jax.releases import VMA
from jaxshim._jax.vma import varying, widened
from jaxshim._probing import reduce_in_groups
from jaxshim._vma.binding import RESULT_RULES, every_primitive

MODULE = "jax._src.lax.parallel"


def psum(
    wrapped: Callable[..., Any], operand: Value, /, *args: Any, axes: Any, axis_index_groups: Any, **params: Any
) -> Any:
    if axis_index_groups is None or params.get("is_async"):
        return wrapped(operand, *args, axes=axes, axis_index_groups=axis_index_groups, **params)
    # The unchecked psum is its own transpose, as a sum from varying to varying must be.
    operands = operand if jx.psum_p.multiple_results else [operand]
    return jx.psum_p.bind(*operands, axes=axes, axis_index_groups=axis_index_groups)


def results_of(wrapped: Callable[..., Any], avals: Sequence[Any], params: Params) -> Any:
    results, effects = wrapped(*avals, **params)
    if params["axis_index_groups"] is None:
        return results, effects
    if isinstance(results, (list, tuple)):
        return [widened(result, varying(aval)) for result, aval in zip(results, avals)], effects
    return widened(results, varying(avals[0])), effects


def edits() -> list[Edit]:
    return [
        every_primitive,
        wrap(f"{MODULE}:bind_psum_invariant", psum),
        *(entry(RESULT_RULES, primitive, results_of) for primitive in (jx.psum_p, jx.pmax_p, jx.pmin_p)),
    ]


PATCH = Patch(
    name="grouped-reductions",
    summary="psum, pmax and pmin with axis_index_groups",
    symptom="NotImplementedError from psum, or a grouped pmax taken as replicated",
    requires={"jax": VMA},
    needs=("primitive-axes",),
    edits=edits,
    probe=reduce_in_groups,
    fails_with="NotImplementedError",
)
