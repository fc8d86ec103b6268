"""A jaxpr that is about to be transposed: which of its values are linear, and which devices reach each of them."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from jaxshim._jax import vma
from jaxshim._jax.holders import Held, Holder, Kind
from jaxshim._jax.jaxprs import NO_AXES, Axes, holds_floats, is_ref, opened
from jaxshim._jax.marks import Flag, marks_on
from jaxshim._jax.releases import has_vma
from jaxshim._rules import primitives
from jaxshim._rules.backward import meeting_axes
from jaxshim._rules.flow import Flow, Frame

if TYPE_CHECKING:
    from jax._src.core import Atom, Jaxpr, JaxprEqn


class Varying(Flag):
    """On a cond whose predicate varies, where no type says so."""


class Predicates(NamedTuple):
    """Those that decide whether a frame runs."""

    varying: Axes = NO_AXES
    apart: Axes = NO_AXES
    """Along these, some devices may run it and others not. A collective that it is sure to reach rules that out."""
    does_any_vary: bool = False
    site: Hashable = None
    """With `check_rep`, one jaxpr can take a replicated value at one call site and a varying one at the next."""


def is_varying_cond(eqn: JaxprEqn, holder: Holder) -> bool:
    if holder.kind is not Kind.COND:
        return False
    return bool(vma.varying(eqn.invars[0].aval) if has_vma() else marks_on(eqn, Varying))


class LinearValues(Flow):
    """A fact is 1 for a value that gets a cotangent. What JAX transposes by a rule of its own stays a leaf."""

    def __init__(self, mesh_axes: Axes) -> None:
        super().__init__()
        self._mesh_axes = mesh_axes

    def of(self, jaxpr: Jaxpr, is_linear: Sequence[bool]) -> Frame:
        """`is_linear` tells of each constant and input."""
        variables = [*opened(jaxpr).constvars, *opened(jaxpr).invars]
        return self._run(jaxpr, variables, tuple(map(int, is_linear)), Predicates(), None)

    def leaf(self, frame: Frame, eqn: JaxprEqn, operands: Sequence[int], result: Atom) -> int:
        # JAX transposes every ref that the jaxpr makes, even one that holds only zeros.
        return int((1 in operands or bool(eqn.effects) and is_ref(result.aval)) and holds_floats(result.aval))

    def opens(self, frame: Frame, eqn: JaxprEqn, holder: Holder) -> bool:
        is_plain = holder.kind in (Kind.CALL, Kind.CHECKPOINT, Kind.CUSTOM, Kind.COND, Kind.SCAN)
        return is_plain and bool(holder.held[0].parameter) and not primitives.has_backward_rule(eqn)

    def context(self, frame: Frame, eqn: JaxprEqn, holder: Holder, held: Held, predicate: int) -> Predicates:
        outer: Predicates = frame.context
        if holder.kind is Kind.CALL and not outer.apart and has_vma():
            return outer
        index = vma.varying(eqn.invars[0].aval) if holder.kind is Kind.COND else NO_AXES
        apart = outer.apart | index
        return Predicates(
            outer.varying | index,
            apart - meeting_axes(held.jaxpr, self._mesh_axes) if apart else apart,
            outer.does_any_vary or is_varying_cond(eqn, holder),
            None if has_vma() else (frame, id(eqn)),
        )
