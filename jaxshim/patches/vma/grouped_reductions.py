"""psum, pmax and pmin within groups of devices. The groups' results differ, so the result varies."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from jaxshim._engine.edits import Edit, entry, wrap
from jaxshim._engine.patch import Patch
from jaxshim._jax.jaxprs import NO_AXES, Params, Value
from jaxshim._jax.names import jx
from jaxshim._jax.releases import VMA
from jaxshim._jax.vma import manual_axes, varying, widened, with_varying
from jaxshim._probing import reduce_in_groups
from jaxshim._vma.binding import RESULT_RULES, every_primitive

if TYPE_CHECKING:
    from jax._src.core import AbstractValue


MODULE = "jax._src.lax.parallel"


def psum(
    wrapped: Callable[..., Any], operand: Value, /, *args: Any, axes: Any, axis_index_groups: Any, **params: Any
) -> Any:
    if axis_index_groups is None or params.get("is_async"):
        return wrapped(operand, *args, axes=axes, axis_index_groups=axis_index_groups, **params)
    # The unchecked psum is its own transpose, as a sum from varying to varying must be.
    operands = operand if jx.psum_p.multiple_results else [operand]
    return jx.psum_p.bind(*operands, axes=axes, axis_index_groups=axis_index_groups)


def results_of(own: Callable[..., Any], avals: Sequence[AbstractValue], params: Params) -> Any:
    """A result goes on varying along the axes that are reduced only within groups, or not at all."""
    axes, manual = frozenset(params["axes"]), manual_axes()
    if params["axis_index_groups"] is None and axes and axes <= manual:
        return own(*avals, **params)
    with jx.check_flag(False):
        results, effects = own(*[with_varying(aval, NO_AXES) for aval in avals], **params)
    kept = [varying(aval) - (axes if params["axis_index_groups"] is None else NO_AXES) for aval in avals]
    return list(map(widened, results, kept)) if isinstance(results, (list, tuple)) else widened(
        results, kept[0]
    ), effects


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
