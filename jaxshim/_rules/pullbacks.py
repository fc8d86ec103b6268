"""What JAX does to transpose one equation, as a jaxpr that an analysis can read."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import TYPE_CHECKING

from jaxshim._jax.jaxprs import Value, equations, evaluate, is_differentiable, is_variable, opened, trace
from jaxshim._jax.names import jx
from jaxshim._jax.origins import name_of
from jaxshim._rules import primitives
from jaxshim._rules.flow import Reach
from jaxshim._rules.gradients import is_absent

if TYPE_CHECKING:
    from jax._src.core import Atom, JaxprEqn


class Pullback:
    def __init__(self, eqn: JaxprEqn, linear: Sequence[int]) -> None:
        """`linear` has the positions of the operands that get a cotangent. The others are residuals."""
        self.eqn, self.linear = eqn, linear
        self.results = [result for result in eqn.outvars if is_differentiable(result.aval)]
        self.owners: list[int] = []
        """For each output of the jaxpr, the position of the operand whose cotangent it is."""
        residuals = [atom for n, atom in enumerate(eqn.invars) if n not in linear]
        self.residual_count = len(residuals)
        self.jaxpr = trace(self._transpose, [atom.aval for atom in (*residuals, *self.results)])
        """It takes the residuals, and then the cotangents of `results`."""

    def _transpose(self, *args: Value) -> list[Value]:
        eqn, given = self.eqn, iter(args)
        # A backward rule may use a literal residual in a shape, so that stays a literal.
        literals = {n: atom.val for n, atom in enumerate(eqn.invars) if not is_variable(atom) and n not in self.linear}
        bind = lambda *operands: evaluate(eqn, [literals.get(n, x) for n, x in enumerate(operands)])
        alone = trace(bind, [atom.aval for atom in eqn.invars])
        operands = [jx.UndefinedPrimal(a.aval) if n in self.linear else next(given) for n, a in enumerate(eqn.invars)]
        cotangents = [next(given) if is_differentiable(v.aval) else jx.Zero(v.aval) for v in eqn.outvars]
        found = jx.ad.backward_pass(opened(alone), False, alone.consts, operands, cotangents)
        self.owners = [n for n in self.linear if not is_absent(found[n])]
        return [found[n] for n in self.owners]

    def reached(self, results: Collection[Atom], stops: Callable[[JaxprEqn], bool] = lambda _: False) -> set[int]:
        """The positions of the operands whose cotangents stem from those of these results."""
        inputs = [0] * self.residual_count + [int(result in results) for result in self.results]
        top = Reach(stops=lambda _, eqn: stops(eqn)).run(self.jaxpr, inputs)
        return {n for n, atom in zip(self.owners, top.outputs) if top.read(atom)}

    def names(self, axis: Hashable) -> bool:
        """Whether it communicates along an axis, or asks for its place there."""
        axes = frozenset([axis])
        is_index = lambda e: name_of(e.primitive) == "axis_index" and primitives.named_axes(e.primitive, e.params, axes)
        return any(primitives.exchange_axes(eqn, axes) or is_index(eqn) for eqn in equations(self.jaxpr))
