"""psum, pmax and pmin within groups of devices. The groups' results differ, so the result varies."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from jaxshim._edits import Edit, entry, uses, wrap
from jaxshim._lazy import lazy
from jaxshim._patch import Patch
from jaxshim.patches._jaxprs import Params
from jaxshim.patches._probing import reduce_in_groups
from jaxshim.patches.vma import _tracker
from jaxshim.patches.vma._tracker import varying, widened
from jaxshim.patches.vma.primitives import RESULT_RULES

MODULE = "jax._src.lax.parallel"
parallel = lazy(MODULE)


def psum(wrapped: Callable[..., Any], operand: Any, *, axes: Any, axis_index_groups: Any, **params: Any) -> Any:
    if axis_index_groups is None or params.get("is_async"):
        return wrapped(operand, axes=axes, axis_index_groups=axis_index_groups, **params)
    # The unchecked psum is its own transpose, as a sum from varying to varying must be.
    operands = operand if parallel.psum_p.multiple_results else [operand]
    return parallel.psum_p.bind(*operands, axes=axes, axis_index_groups=axis_index_groups)


def results_of(wrapped: Callable[..., Any], avals: Sequence[Any], params: Params) -> Any:
    results, effects = wrapped(*avals, **params)
    if params["axis_index_groups"] is None:
        return results, effects
    if isinstance(results, (list, tuple)):
        return [widened(result, varying(aval)) for result, aval in zip(results, avals)], effects
    return widened(results, varying(avals[0])), effects


def edits() -> list[Edit]:
    return [
        uses(f"{MODULE}:psum_p"),
        wrap(f"{MODULE}:bind_psum_invariant", psum),
        *(entry(RESULT_RULES, name, results_of) for name in ("psum", "pmax", "pmin")),
    ]


PATCH = Patch(
    name="grouped-reductions",
    summary="psum, pmax and pmin with axis_index_groups",
    symptom="NotImplementedError from psum, or a grouped pmax taken as replicated",
    requires={"jax": _tracker.RELEASES},
    needs=("primitive-axes",),
    edits=edits,
    probe=reduce_in_groups,
)
