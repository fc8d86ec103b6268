"""Sum each gradient across devices where that takes the fewest bytes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from jaxshim import _rules
from jaxshim._engine.edits import Edit, entry
from jaxshim._engine.patch import Patch
from jaxshim._hooks.gradients import BEFORE_TRANSPOSING, gradient_marks
from jaxshim._jax import vma
from jaxshim._jax.holders import Kind, decoded, holder_of
from jaxshim._jax.jaxprs import NO_AXES, Axes, Params, Value, cached_per_jaxpr, is_variable, opened
from jaxshim._jax.modes import OWN_AXES
from jaxshim._jax.names import jx
from jaxshim._jax.origins import name_of
from jaxshim._jax.releases import VMA
from jaxshim._probing import weight_in_loop
from jaxshim._rules.gradients import is_absent, is_linear_input
from jaxshim._vma.binding import BEFORE_SCAN, every_primitive

if TYPE_CHECKING:
    from jax._src.core import Atom, Jaxpr, JaxprEqn


def place(jaxpr: Jaxpr, inputs: Sequence[Value], cotangents: Sequence[Value]) -> Jaxpr:
    # If a cotangent varies along more axes than its output, each device computes a separate VJP. Then only the
    # psums that would deadlock may move, which `cond-axes` sees to.
    if any(vma.axes_of(x) - axes for x, axes in zip(cotangents, vma.result_axes(jaxpr))):
        return jaxpr
    is_linear, axes = list(map(is_linear_input, inputs)), tuple(vma.manual_sizes())
    if not OWN_AXES.get() and not all(map(is_absent, cotangents)):
        jaxpr = _rules.rule_sums.exposed(jaxpr, is_linear, axes, inputs)
    return _rules.placement.place(jaxpr, is_linear, _rules.placement.Options(axes))


def widen_constants(operands: Sequence[Value], params: Params) -> Sequence[Value]:
    """Linearizing saves `pvary(w)` for each step, where it saves a constant `w` once. So apply that pvary first."""
    operands, trips = list(operands), params["length"] if isinstance(params["length"], int) else 2
    if trips > 1 and any(isinstance(operand, jx.LinearizeTracer) for operand in operands):
        for n, axes in enumerate(always_widened(params["jaxpr"], trips)[: decoded("scan", params).carry.start]):
            operands[n] = vma.pvary(operands[n], axes or NO_AXES)
    return operands


@cached_per_jaxpr
def always_widened(jaxpr: Jaxpr, trips: int) -> list[Axes | None]:
    """For each input, the axes along which every use of it is a pvary. None stands for no use."""
    found: dict[Atom, Axes] = dict.fromkeys(filter(is_variable, opened(jaxpr).outvars), NO_AXES)
    for eqn in opened(jaxpr).eqns:
        for atom, axes in uses_in(eqn, trips):
            if is_variable(atom) and axes is not None:
                found[atom] = found.get(atom, axes) & axes
    return list(map(found.get, opened(jaxpr).invars))


def uses_in(eqn: JaxprEqn, trips: int) -> Iterable[tuple[Atom, Axes | None]]:
    if eqn.primitive is jx.pvary_p:
        return [(atom, frozenset(eqn.params["axes"])) for atom in eqn.invars]
    holder = holder_of(eqn) if name_of(eqn.primitive) in ("jit", "cond", "scan") else None
    # A step takes one branch, so with more branches than steps this would sum more.
    if holder is None or not (share := trips // len(holder.held)):
        return [(atom, NO_AXES) for atom in eqn.invars]
    fixed = range(holder.kind is Kind.COND, holder.carry.start if holder.is_loop else len(eqn.invars))
    inner = [use for held in holder.held for use in zip(held.operands, always_widened(held.jaxpr, share))]
    outer = [(atom, NO_AXES) for n, atom in enumerate(eqn.invars) if n not in fixed]
    return [*outer, *((eqn.invars[n], axes) for n, axes in inner if n in fixed)]


def edits() -> list[Edit]:
    return [
        every_primitive,
        gradient_marks,
        entry(BEFORE_TRANSPOSING, 2, place),
        entry(BEFORE_SCAN, "hoist-pvary", widen_constants),
    ]


PATCH = Patch(
    name="hoist-pvary",
    summary="a gradient all-reduces the fewest bytes that it can",
    symptom="with the check on, a gradient all-reduces in every step of a loop, or more than its weights hold",
    requires={"jax": VMA},
    needs=("loop-axes",),
    edits=edits,
    probe=weight_in_loop,
    fails_with="psum inside the scan",
)
