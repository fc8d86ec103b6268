"""Evaluate a jaxpr on wider types, as if the missing pvary had been written before it was traced.

Only a gradient's equations depend on the types that they were traced at: the sums in them come from each
pvary of the function. So a gradient's linear jaxpr is transposed again, and its old equations are skipped.
Under vmap or jvp it cannot be. Its equations then lose their sums along the axes that every argument has gained.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from jaxshim._jax import vma
from jaxshim._jax.context import setting
from jaxshim._jax.jaxprs import (
    NO_AXES,
    Axes,
    Scope,
    Value,
    equations,
    is_differentiable,
    is_variable,
    opened,
    union,
    within,
)
from jaxshim._jax.marks import line_of, marks_on, remarked
from jaxshim._jax.names import jx
from jaxshim._jax.recording import Recording
from jaxshim._jax.releases import jax
from jaxshim._rules import primitives
from jaxshim._rules.gradients import IN_RULE, NEXT_POINT, Gradient, Link, Point, Replay, Sum, Transposed, link
from jaxshim._rules.solves import Adjoint
from jaxshim._vma.unsumming import evaluate_unsummed

if TYPE_CHECKING:
    from jax._src.core import Jaxpr, JaxprEqn


def call_as_written(jaxpr: Jaxpr, *args: Value) -> list[Value]:
    scope = Scope(jaxpr, args)
    for gradient, group in itertools.groupby(opened(jaxpr).eqns, lambda eqn: next(iter(marks_on(eqn, Gradient)), None)):
        eqns = list(group)
        if gradient and gradient.replay and gradient.point and _can_replay(scope, gradient.point, gradient.replay):
            _replay(scope, gradient, gradient.point, gradient.replay, eqns)
            continue
        if gradient and gradient.point and (axes := _own_axes(jaxpr, scope, gradient, gradient.point, eqns)):
            _run_unsummed(scope, gradient, gradient.point, eqns, axes)
            continue
        for eqn in eqns:
            scope.run(eqn)
        if gradient and not IN_RULE.get():
            _refuse_if_changed(scope, gradient, eqns)
    return scope.read(opened(jaxpr).outvars)


def call_once(jaxpr: Jaxpr, *args: Value) -> list[Value]:
    """For a jaxpr that is then dropped. The links of its gradients move to the new equations."""
    scope, recording = Scope(jaxpr, args), Recording()
    for eqn in opened(jaxpr).eqns:
        scope.run(eqn)
    for gradient in {mark for eqn in opened(jaxpr).eqns for mark in marks_on(eqn, Gradient)}:
        gradient.rename({old: new for old, value in scope.items() if (new := recording.atom(value)) is not None})
    return scope.read(opened(jaxpr).outvars)


def _has(scope: Scope, each: Link) -> bool:
    return each.constant is not None or each.atom is not None and (not is_variable(each.atom) or each.atom in scope)


def _read(scope: Scope, each: Link) -> Value:
    return scope.read([each.atom])[0] if each.constant is None else each.constant


def _can_replay(scope: Scope, point: Point, replay: Replay) -> bool:
    arguments, outputs = point
    links = [*arguments, *outputs, *replay.constants, *filter(None, (*replay.inputs, *replay.cotangents))]
    is_whole = len(arguments) == replay.inputs.count(None) and len(outputs) == len(replay.cotangents)
    return is_whole and all(_has(scope, each) for each in links)


def _replay(scope: Scope, gradient: Gradient, point: Point, replay: Replay, eqns: Sequence[JaxprEqn]) -> None:
    arguments, outputs = ([_read(scope, each) for each in links] for links in point)
    floats = [x for x in arguments if is_differentiable(jx.typeof(x))]
    wanted = {n: each for n, each in enumerate(replay.cotangents) if each}

    def linear(*tangents: Value) -> list[Value]:
        given, originals = iter(tangents), iter(arguments)
        tangent = lambda v: next(given) if is_differentiable(jx.typeof(next(originals))) else jx.zeros_like_aval(v.aval)
        inputs = [
            _read(scope, each) if each else tangent(v)
            for each, v in zip(replay.inputs, replay.jaxpr.invars[-len(replay.inputs) :])
        ]
        results = jx.eval_jaxpr(replay.jaxpr, [_read(scope, each) for each in replay.constants], *inputs)
        return [vma.pvary(results[n], vma.axes_of(outputs[n])) for n in wanted]

    recording = Recording()
    new_point = Point([link(recording, x) for x in floats], [link(recording, outputs[n]) for n in wanted])
    cotangents = [vma.pvary(_read(scope, each), vma.axes_of(outputs[n])) for n, each in wanted.items()]
    with jx.user_context(gradient.source.traceback), setting(NEXT_POINT, new_point):
        results = iter(jax.linear_transpose(linear, *floats)(cotangents))
    made = {variable for eqn in eqns for variable in eqn.outvars}
    for old, argument in zip(gradient.results, arguments):
        result = next(results) if is_differentiable(jx.typeof(argument)) else None
        if old.atom is not None and is_variable(old.atom) and old.atom in made:
            scope[old.atom] = result


def _own_axes(jaxpr: Jaxpr, scope: Scope, gradient: Gradient, point: Point, eqns: Sequence[JaxprEqn]) -> Axes:
    """The axes that the gradient's inputs have gained, if each device now has a gradient of its own along them."""
    if not point.arguments or not all(_has(scope, each) for each in point.arguments):
        return NO_AXES
    gained = _gained(scope, gradient, eqns)
    if not gained or not all(gained <= vma.axes_of(_read(scope, each)) for each in point.arguments):
        return NO_AXES
    # Some sums may still count if the function holds a collective, or if another gradient or jaxpr holds a part of it.
    held = [each for eqn in eqns for each in within(eqn)]
    is_users = lambda eqn: primitives.is_collective(eqn.primitive) and not marks_on(eqn, Sum)
    is_local = not any(marks_on(each, Transposed) or is_users(each) for each in held)
    own = set(map(id, held))
    is_whole = all(id(eqn) in own for eqn in equations(jaxpr) if gradient in marks_on(eqn, Gradient))
    is_alone = all(marks_on(each, Gradient) in ([], [gradient]) for each in held)
    return gained if is_local and is_whole and is_alone else NO_AXES


def _run_unsummed(scope: Scope, gradient: Gradient, point: Point, eqns: Sequence[JaxprEqn], axes: Axes) -> None:
    recording = Recording()
    relinked = lambda each: link(recording, _read(scope, each)) if _has(scope, each) else Link(None)
    point = Point(*(list(map(relinked, links)) for links in point))
    new = Gradient(gradient.source, point, gradient.loss | axes, gradient.replicated - axes)
    for eqn in eqns:
        scope.run(remarked(eqn, gradient, new), functools.partial(evaluate_unsummed, axes))


def _gained(scope: Scope, gradient: Gradient, eqns: Sequence[JaxprEqn]) -> Axes:
    """The axes along which an argument was replicated, and something that the gradient reads has been widened."""
    arguments = gradient.point.arguments if gradient.point else ()
    atoms = [*(each.atom for each in arguments), *(v for eqn in eqns for v in eqn.invars)]
    read = [v for v in atoms if v is not None and is_variable(v) and v in scope]
    return gradient.replicated & union(vma.axes_of(scope[v]) - vma.varying(v.aval) for v in read)


def _refuse_if_changed(scope: Scope, gradient: Gradient, eqns: Sequence[JaxprEqn]) -> None:
    """The equations were evaluated as they stand. That may not be enough."""
    arguments = [each.atom for each in gradient.point.arguments] if gradient.point else [None]
    has_sums = any(marks_on(each, Sum) for eqn in eqns for each in within(eqn))
    if not has_sums and marks_on(eqns[0], Adjoint):
        return
    for axis in _gained(scope, gradient, eqns):
        if has_sums or not all(
            v is not None and is_variable(v) and axis in vma.axes_of(scope.get(v)) for v in arguments
        ):
            raise ValueError(
                f"The gradient at {line_of(gradient.source)} was traced with a loop's carry or a solver's unknown as "
                f"replicated along the axis {axis!r}, but that turns out to vary. Apply "
                f"jaxshim.pvary(..., {axis!r}) to its initial value."
            )
