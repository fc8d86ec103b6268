"""Sum each gradient across devices where that takes the fewest bytes."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from jaxshim._engine.edits import Edit, entry
from jaxshim._engine.patch import Patch
from jaxshim._jax import vma
from jaxshim._jax.jaxprs import (
    NO_AXES,
    Axes,
    Params,
    Value,
    cached_per_jaxpr,
    is_variable,
    opened,
    primitive_of,
    scan_counts,
)
from jaxshim._jax.names import jx
from jaxshim._jax.releases import VMA
from jaxshim._probing import weight_in_loop
from jaxshim._rules import gradients, placement
from jaxshim._vma.binding import BEFORE_SCAN, every_primitive

if TYPE_CHECKING:
    from jax._src.core import Atom, Jaxpr, JaxprEqn


def place(jaxpr: Jaxpr, linear: Sequence[bool]) -> Jaxpr:
    return placement.place(jaxpr, linear, placement.Options(tuple(vma.manual_sizes())))


def widen_constants(operands: Sequence[Value], params: Params) -> Sequence[Value]:
    """Linearizing saves `pvary(w)` for each step, where it saves a constant `w` once. So apply that pvary first."""
    operands, length = list(operands), params["length"]
    for n, operand in enumerate(operands[: scan_counts(params)[0]]):
        if isinstance(operand, jx.LinearizeTracer) and vma.axes_of(operand) != vma.manual_axes():
            trips = length if isinstance(length, int) else 2
            if trips > 1 and (axes := always_widened(params["jaxpr"], trips)[n]):
                operands[n] = vma.pvary(operand, axes)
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
    primitive, params = primitive_of(eqn), eqn.params
    if primitive is jx.pvary_p:
        return [(atom, frozenset(params["axes"])) for atom in eqn.invars]
    # A step takes one branch, so with more branches than steps this would sum more.
    if primitive is jx.cond_p and (share := trips // len(params["branches"])):
        branches = [[NO_AXES, *always_widened(branch, share)] for branch in params["branches"]]
        return [use for branch in branches for use in zip(eqn.invars, branch)]
    count = scan_counts(params)[0] if primitive is jx.scan_p else len(eqn.invars) * (primitive is jx.jit_p)
    inner = always_widened(params["jaxpr"], trips)[:count] if count else []
    return itertools.zip_longest(eqn.invars, inner, fillvalue=NO_AXES)


def edits() -> list[Edit]:
    return [
        every_primitive,
        gradients.gradient_marks,
        entry(gradients.PLACEMENT, "least", place),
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
