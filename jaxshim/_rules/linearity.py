"""Whether values are linear in some others, so that the work may run on each device's share before the psum.

This is the one such analysis. What a single primitive is linear in stands in `primitives.is_linear_in`.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING

from jaxshim._jax.holders import Holder
from jaxshim._jax.jaxprs import cached_per_jaxpr, holds_floats, is_variable, opened
from jaxshim._jax.origins import name_of
from jaxshim._jax.releases import np
from jaxshim._rules import primitives
from jaxshim._rules.flow import Flow, Frame, joined
from jaxshim._rules.variance import Variance

if TYPE_CHECKING:
    from jax._src.core import Atom, Jaxpr, JaxprEqn

DEPENDS = 1
"""It has a term that depends on the chosen values."""
OFFSET = 2
"""It has a term that does not, and that need not be zero. A value with neither bit is zero."""
NONLINEAR = 4

_KEEPING_ZERO = ("convert_element_type", "broadcast_in_dim", "pvary", "stage")


class Linearity(Flow):
    """In the inputs that are given DEPENDS, and in the results of the leaves that `chosen` picks.

    a = mul g x         DEPENDS, if g is chosen and x is not
    b = add a 1.0       DEPENDS | OFFSET
    c = mul a g         DEPENDS | NONLINEAR
    """

    def __init__(self, chosen: Callable[[Frame, JaxprEqn], bool] = lambda *_: False) -> None:
        super().__init__()
        self._chosen = chosen

    def constant(self, atom: Atom) -> int:
        return OFFSET if is_variable(atom) or np.any(atom.val) else 0

    def decided(self, predicate: int) -> int:
        return DEPENDS | NONLINEAR if predicate & DEPENDS else 0

    def leaf(self, frame: Frame, eqn: JaxprEqn, operands: Sequence[int], result: Atom) -> int:
        if self._chosen(frame, eqn):
            return DEPENDS | joined(operands) & NONLINEAR
        name, dependent = name_of(eqn.primitive), [n for n, fact in enumerate(operands) if fact & DEPENDS]
        if dependent and not (holds_floats(result.aval) and self.is_linear(frame, eqn, dependent)):
            return DEPENDS | NONLINEAR
        if name in _KEEPING_ZERO and not operands[0]:  # as in `jnp.where(mask, g, 0)`
            return 0
        if not holds_floats(result.aval):
            return OFFSET
        if name in primitives.FACTORS:
            factors = [operands[n] for n in dependent or primitives.FACTORS[name]]
            return joined(factors) if all(factors) else 0
        atoms = eqn.invars if len(operands) == len(eqn.invars) else [result]
        terms = [fact for fact, atom in zip(operands, atoms) if holds_floats(atom.aval)]
        return joined(terms) if terms and primitives.is_linear_in(name, ()) else OFFSET

    def is_linear(self, frame: Frame, eqn: JaxprEqn, positions: Sequence[int]) -> bool:
        return primitives.is_linear_in(name_of(eqn.primitive), positions)


def first_nonlinear(top: Frame) -> JaxprEqn | None:
    """The leaf that stops being linear, or that shows a dependent value to the outside."""
    for frame, eqn in top.leaves():
        operands = joined(map(frame.read, eqn.invars))
        if operands & DEPENDS and not operands & NONLINEAR:
            is_shown = any(map(primitives.is_lasting, eqn.effects))
            if is_shown or any(frame.read(atom) & NONLINEAR for atom in (*eqn.outvars, *eqn.invars)):
                return eqn
    return None


@cached_per_jaxpr
def is_linear_from(jaxpr: Jaxpr, start: int) -> bool:
    """In its inputs from this one on."""
    top = Linearity().run(jaxpr, [OFFSET] * start + [DEPENDS] * (len(opened(jaxpr).invars) - start))
    return not first_nonlinear(top) and not joined(map(top.read, top.outputs)) & (OFFSET | NONLINEAR)


class Shares(Linearity):
    """The same for shares, of which only the sum along an axis means anything.

    DEPENDS is a share, and NONLINEAR a value that depends on how the sum is split. So each device must do
    the same to its share, and a psum gives a value that is neither.
    """

    def __init__(
        self, variance: Variance, axis: Hashable, chosen: Callable[[Frame, JaxprEqn], bool] = lambda *_: False
    ) -> None:
        super().__init__(chosen)
        self._variance, self._axis = variance, axis

    def leaf(self, frame: Frame, eqn: JaxprEqn, operands: Sequence[int], result: Atom) -> int:
        is_sum = name_of(eqn.primitive) in (*primitives.SUMS, "reduce_scatter") and not self._chosen(frame, eqn)
        if is_sum and primitives.meeting_axes(eqn, frozenset([self._axis])) and not joined(operands) & NONLINEAR:
            return OFFSET
        return super().leaf(frame, eqn, operands, result)

    def is_linear(self, frame: Frame, eqn: JaxprEqn, positions: Sequence[int]) -> bool:
        if not super().is_linear(frame, eqn, positions) or primitives.exchange_axes(eqn, frozenset([self._axis])):
            return False
        is_product = name_of(eqn.primitive) in primitives.FACTORS
        others = [
            a for n, a in enumerate(eqn.invars) if n not in positions and (is_product or not holds_floats(a.aval))
        ]
        return not any(self._axis in self._variance.axes(frame, atom) for atom in others)

    def holder(self, frame: Frame, eqn: JaxprEqn, holder: Holder, operands: list[int]) -> list[int]:
        takes_a_share = joined(operands) & DEPENDS
        results = super().holder(frame, eqn, holder, operands)
        if takes_a_share and self._axis in self._variance.predicate_axes(frame.inner[id(eqn)][1][0]):
            return [fact | NONLINEAR if fact & DEPENDS else fact for fact in results]
        return results
