"""Find the casts inside loops and branches that can be made beforehand, for both trackers.

An operand can be cast early along an axis when every use of it leads to such a cast, through
calls and through operations that take nothing else. No result's type changes, and the
gradient's sum moves out with the cast.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxshim._lazy import lazy
from jaxshim.patches import _primitives
from jaxshim.patches._jaxprs import (
    NO_AXES,
    Axes,
    Params,
    cached_per_jaxpr,
    held_jaxprs,
    is_differentiable,
    opened,
    scan_counts,
)

core = lazy("jax._src.core")

_CALLS = ("jit", "pjit", "remat2", "checkpoint", "closed_call", "custom_jvp_call")


class _Casts(NamedTuple):
    axes: Axes
    """Every use of the value leads to a cast along these."""
    size: float
    """The bytes that the gradient sums for those casts, at least."""


_BLOCKED = _Casts(NO_AXES, 0)


def before_scan(params: Params) -> Sequence[Axes]:
    """The further axes along which each operand can be cast, with no more bytes summed."""
    return [
        casts.axes if casts and is_differentiable(aval) and _size(aval) <= casts.size else NO_AXES
        for casts, aval in zip(_in_scan(params), params["jaxpr"].in_avals)
    ]


def before_cond(params: Params) -> Sequence[Axes]:
    """The further axes along which each operand can be cast."""
    branches = params["branches"]
    joined = map(_join, zip(*(_of_inputs(opened(branch)) for branch in branches)))
    inputs = zip(joined, branches[0].in_avals)
    return [NO_AXES, *(casts.axes if casts and is_differentiable(aval) else NO_AXES for casts, aval in inputs)]


@cached_per_jaxpr
def _of_inputs(jaxpr: Any) -> list[_Casts | None]:
    """Walk backwards from the results. None stands for an input that no gradient reaches."""
    uses: dict[int, list[_Casts | None]] = collections.defaultdict(list)
    for result in jaxpr.outvars:
        uses[id(result)].append(_BLOCKED)
    for eqn in reversed(jaxpr.eqns):
        for operand, casts in zip(eqn.invars, _of_operands(eqn, [_join(uses[id(v)]) for v in eqn.outvars])):
            uses[id(operand)].append(casts)
    return [_join(uses[id(variable)]) for variable in jaxpr.invars]


def _of_operands(eqn: Any, results: Sequence[_Casts | None]) -> Sequence[_Casts | None]:
    name, count = eqn.primitive.name, len(eqn.invars)
    if not eqn.effects and not any(results):
        return [None] * count
    if name in ("pvary", "pbroadcast") and "axes" in eqn.params:
        axes = frozenset(eqn.params["axes"])
        return [later and _Casts(axes | later.axes, _size(v.aval)) for v, later in zip(eqn.invars, results)]
    if name == "scan":
        return _in_scan(eqn.params)
    if name in _CALLS:
        return _of_inputs(next(held_jaxprs(eqn.params)))
    later = _join(results)
    if later and later.axes and _is_plain(eqn) and all(is_differentiable(v.aval) for v in eqn.outvars):
        return [later] * count if count == 1 else [later._replace(size=later.size / count)] * count
    return [_BLOCKED] * count


def _in_scan(params: Params) -> Sequence[_Casts | None]:
    inputs, (constants, _) = _of_inputs(opened(params["jaxpr"])), scan_counts(params)
    steps = params["length"] if isinstance(params["length"], int) else 1
    repeated = [casts and casts._replace(size=casts.size * steps) for casts in inputs[:constants]]
    return repeated + [_BLOCKED] * (len(inputs) - constants)


def _is_plain(eqn: Any) -> bool:
    """Whether this is arithmetic on one value. A custom_vjp is not: it must see the summed cotangent."""
    variables = {id(v) for v in eqn.invars if not isinstance(v, core.Literal)}
    return len(variables) == 1 and not eqn.effects and _primitives.is_arithmetic(eqn.primitive)


def _join(uses: Sequence[_Casts | None]) -> _Casts | None:
    live = [casts for casts in uses if casts]
    if len(live) <= 1:
        return live[0] if live else None
    return _Casts(frozenset.intersection(*(casts.axes for casts in live)), sum(casts.size for casts in live))


def _size(aval: Any) -> float:
    if not is_differentiable(aval):
        return 0
    # A symbolic dimension compares as neither smaller nor larger.
    return aval.dtype.itemsize * math.prod(size if isinstance(size, int) else math.nan for size in aval.shape)
