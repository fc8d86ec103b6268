"""Evaluate a jaxpr on wider types, as if the missing pvary had been written before it was traced.

Only a gradient's equations depend on the types that they were traced at: the sums in them come from each
pvary of the function. With a carry `v` that turns out to vary, and a varying `x`:

    a = pvary v;  b = mul a x;  note[Point] v b;  c = mul 1.0 x;  d = psum c

Where a Replay note follows, the gradient's equations are skipped and its linear jaxpr is transposed again. That
note does not survive vmap, jvp or an outer gradient. If then every argument varies, as `v` does here, the equations
are kept without their sums. Any other change is refused.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from jaxshim._jax import vma
from jaxshim._jax.jaxprs import NO_AXES, Axes, Environment, Value, evaluate, is_differentiable, opened, union, within
from jaxshim._jax.lines import line_of
from jaxshim._jax.marks import Mark, marking, marks_on
from jaxshim._jax.modes import IN_RULE
from jaxshim._jax.names import jx
from jaxshim._jax.notes import groups_of
from jaxshim._jax.origins import name_of
from jaxshim._jax.releases import jax
from jaxshim._rules import primitives
from jaxshim._rules.contents import contents_of
from jaxshim._rules.gradients import Adjoint, Gradient, Point, Replay, Sum, Transposed, stems_from
from jaxshim._rules.refusals import refusal
from jaxshim._vma.unsumming import evaluate_unsummed

if TYPE_CHECKING:
    from jax._src.core import Atom, Jaxpr, JaxprEqn


class _NewPoint(NamedTuple):
    """A gradient's point, at the new types."""

    arguments: Sequence[Value]
    outputs: Sequence[Value]
    gained: Axes
    gained_by_arguments: Axes


def call_as_written(jaxpr: Jaxpr, *args: Value) -> list[Value]:
    values, evaluator = Environment(jaxpr, args), _Evaluator()
    runs = [list(eqns) for _, eqns in itertools.groupby(opened(jaxpr).eqns, lambda eqn: marks_on(eqn, Gradient)[:1])]
    for eqns, following in itertools.zip_longest(runs, runs[1:]):
        if not (following and evaluator.replay(values, eqns, following[0])):
            for eqn in eqns:
                if not isinstance(_subject(eqn), Replay) or eqn not in evaluator.replayed:
                    values.run(eqn, evaluator.evaluate)
    return values.read(opened(jaxpr).outvars)


def _subject(eqn: JaxprEqn) -> Mark | None:
    return eqn.params["subject"] if name_of(eqn.primitive) == "note" else None


def _gained(atoms: Sequence[Atom], values: Sequence[Value]) -> Axes:
    return union(vma.axes_of(value) - vma.varying(atom.aval) for atom, value in zip(atoms, values))


class _Evaluator:
    def __init__(self) -> None:
        self._points: dict[Mark | None, _NewPoint] = {}
        self.replayed: list[JaxprEqn] = []

    def evaluate(self, eqn: JaxprEqn, operands: Sequence[Value]) -> Sequence[Value]:
        if isinstance(subject := _subject(eqn), Point):
            arguments, outputs = groups_of(eqn, operands)
            self._points.pop(subject, None)
            if all(value is not None for value in (*arguments, *outputs)):
                self._points[subject] = _NewPoint(
                    arguments, outputs, _gained(eqn.invars, operands), _gained(eqn.invars, arguments)
                )
        held = contents_of([eqn])
        gradients = held.marked(Gradient)
        if all(gradient.point in held.noted for gradient in gradients):  # Each is dealt with where its point is.
            return evaluate(eqn, operands)
        own = {gradient: self._own_axes(gradient, eqn, operands) for gradient in gradients}
        for gradient, axes in own.items():
            for axis in union(own.values()) - axes & gradient.replicated if Sum() in held.marks else ():
                _refuse(gradient, axis)
        return evaluate_unsummed(union(own.values()), eqn, operands)

    def _own_axes(self, gradient: Gradient, eqn: JaxprEqn, operands: Sequence[Value]) -> Axes:
        """The axes along which each device now has a gradient of its own."""
        if isinstance(gradient.point, Adjoint) and Sum() not in contents_of([eqn]).marks:
            return NO_AXES
        point = self._points.get(gradient.point)
        gained = _gained(eqn.invars, operands) | (point.gained if point else NO_AXES)
        for each in within(eqn) if gained else ():
            # The result of the user's psum may now meet a varying value, and need a sum that is not there.
            if stems_from(each, Transposed) or not stems_from(each, Sum) and primitives.exchange_axes(each, gained):
                for axis in primitives.named_axes(each.primitive, each.params, gained):
                    _refuse(gradient, axis)
        if IN_RULE.get():
            # The loss varied already, so its sums stand. What now varies is a share, which the rule's plan sums.
            gained -= gradient.loss - (point.gained_by_arguments if point else NO_AXES)
        for axis in gained & gradient.replicated:
            if point is None or not all(axis in vma.axes_of(argument) for argument in point.arguments):
                _refuse(gradient, axis)
        return gained & gradient.replicated

    def replay(self, values: Environment, eqns: Sequence[JaxprEqn], note: JaxprEqn) -> bool:
        """Transpose again in place of these equations, if the note that follows them has all that it takes."""
        replay = _subject(note)
        if not isinstance(replay, Replay) or marks_on(eqns[0], Gradient)[:1] != [replay.gradient]:
            return False
        *atoms, results = groups_of(note, note.invars)
        point = self._points.get(replay.gradient.point)
        if point is None or len(point.arguments) != len(results) or any(a is None for a in itertools.chain(*atoms)):
            return False
        constants, residuals, cotangents = map(values.read, atoms)
        # A function that was only transposed has no outputs. Theirs are then the types that its jaxpr gives.
        axes = list(map(vma.axes_of, point.outputs)) or [NO_AXES] * len(replay.has_cotangent)
        axes = list(itertools.compress(axes, replay.has_cotangent))

        def linear(*tangents: Value) -> list[Value]:
            given, others, inputs = iter(tangents), iter(residuals), []
            for variable, is_linear in zip(replay.jaxpr.invars[-len(replay.is_linear) :], replay.is_linear):
                if not is_linear:
                    inputs.append(next(others))
                else:
                    inputs.append(
                        next(given) if is_differentiable(variable.aval) else jx.zeros_like_aval(variable.aval)
                    )
            inner = Environment(replay.jaxpr, ())
            inner.update(zip([*replay.jaxpr.constvars, *replay.jaxpr.invars], [*constants, *inputs]))
            for eqn in replay.jaxpr.eqns:
                inner.run(eqn, self._evaluate_linear)
            outputs = itertools.compress(inner.read(replay.jaxpr.outvars), replay.has_cotangent)
            return list(map(vma.pvary, outputs, axes))

        outputs = list(itertools.compress(point.outputs, replay.has_cotangent)) if point.outputs else None
        with jx.user_context(replay.gradient.source.traceback), marking(Point(point.arguments, outputs)):
            totals = jax.linear_transpose(linear, *point.arguments)(list(map(vma.pvary, cotangents, axes)))
        made = {id(variable) for eqn in eqns for variable in eqn.outvars}
        values.update((variable, total) for variable, total in zip(results, totals) if id(variable) in made)
        self.replayed.append(note)
        return True

    def _evaluate_linear(self, eqn: JaxprEqn, operands: Sequence[Value]) -> Sequence[Value]:
        """The equations of an inner gradient stand in the linear jaxpr too."""
        return self.evaluate(eqn, operands) if contents_of([eqn]).marked(Gradient) else evaluate(eqn, operands)


def _refuse(gradient: Gradient, axis: object) -> NoReturn:
    raise refusal(
        "loop-axes",
        f"The gradient at {line_of(gradient.source)} was traced with a loop's carry or a solver's unknown as "
        f"replicated along the axis {axis!r}, but that turns out to vary. Apply jaxshim.pvary(..., {axis!r}) to its "
        "initial value.",
    )
