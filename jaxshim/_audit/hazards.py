"""What a jaxpr shows without a run: that it may hang, has effects, or holds something that the check can change."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING

from jaxshim._audit.replica import Traced, variance_of
from jaxshim._audit.report import MAY_HANG, Finding
from jaxshim._jax.jaxprs import NO_AXES, Axes, equations, in_order, is_array, union, within
from jaxshim._jax.lines import line_of
from jaxshim._jax.marks import marks_on
from jaxshim._jax.origins import OWN, name_of
from jaxshim._jax.releases import has_vma
from jaxshim._rules import primitives
from jaxshim._rules.contents import contents
from jaxshim._rules.explaining import Callers, Cause, Spot, agreeing_on_a_predicate, predicate_of
from jaxshim._rules.flow import Frame, Reach, joined
from jaxshim._rules.gradients import Gradient, InRule, is_added_sum
from jaxshim._rules.variance import Variance, gradients_at

if TYPE_CHECKING:
    from jax._src.core import JaxprEqn

_SAME_WITH_THE_CHECK = (
    primitives.ARITHMETIC
    | primitives.PASSING
    | primitives.CASTS
    | primitives.REF_OPERATIONS
    | primitives.COLLECTIVES
    | primitives.PLAIN_HOLDERS
    | {"axis_index", "while", "shard_map", "debug_callback", "debug_print"}
)
"""Their transposes are linear, so it is all one where a cotangent is summed."""


def _walk(frame: Frame, callers: Callers, seen: set[Frame]) -> Iterator[tuple[Frame, JaxprEqn, Callers]]:
    seen.add(frame)
    for eqn in frame.eqns:
        yield frame, eqn, callers
        for number, inner in enumerate(frame.inner.get(id(eqn), (None, ()))[1]):
            if inner not in seen:
                yield from _walk(inner, (*callers, (frame, eqn, number)), seen)


def _trapped(variance: Variance) -> Iterator[tuple[JaxprEqn, Hashable, Callers]]:
    """The collectives that some devices along an axis may not reach."""
    for frame, eqn, callers in _walk(variance.top, (), set()):
        if id(eqn) not in frame.inner and (differing := variance.predicate_axes(frame)):
            axes = union(primitives.exchange_axes(each, variance.mesh_axes) for each in within(eqn))
            yield from ((eqn, axis, callers) for axis in in_order(axes & differing, variance.sizes)[:1])


def hangs(variance: Variance, call_line: str, names: Sequence[str]) -> list[Finding]:
    """One for each predicate."""
    found: dict[int, Finding] = {}
    for eqn, axis, callers in _trapped(variance):
        spots = [predicate_of(frame, holder, callers[:n]) for n, (frame, holder, _) in enumerate(callers)]
        spot: Spot = next(each for each in spots if each and axis in variance.axes(each.frame, each.atom))
        message = (
            f"The {eqn.primitive} at {line_of(eqn.source_info)} waits for every device along the axis {axis!r}, but "
            f"lies under a predicate or trip count that can differ along it:"
            f"{Cause(variance, spot, axis, call_line, names).lines()}\n"
            f"Move it out of the branch or loop. {agreeing_on_a_predicate(axis)}"
        )
        found.setdefault(id(spot.atom), Finding(MAY_HANG, message))
    return list(found.values())


def rule_hangs(variance: Variance, gradient: Traced) -> list[Finding]:
    """Residuals look as if they varied, so the gradient only confirms what the body makes likely."""
    rules = [(eqn, variance.predicate_axes(frame)) for frame, eqn, _ in _walk(variance.top, (), set()) if has_rule(eqn)]
    if not any(axes for _, axes in rules):
        return []
    trapped = {axis for call in gradient.calls() for _, axis, _ in _trapped(variance_of(call))}
    return [
        Finding(
            MAY_HANG,
            f"The call at {line_of(eqn.source_info)} lies under a predicate that can differ along the axis {axis!r}, "
            f"and the gradient then waits for every device along it.\nMove the collective out of the derivative rule. "
            f"{agreeing_on_a_predicate(axis)}",
        )
        for eqn, axes in rules
        for axis in in_order(axes & trapped, variance.sizes)
    ][:1]


def has_effects(traced: Traced) -> bool:
    """Such as a second run would repeat. Debug prints are muted instead."""
    takes_refs = not all(is_array(atom.aval) for eqn in traced.calls() for atom in (*eqn.invars, *eqn.outvars))
    return takes_refs or any(primitives.is_lasting(effect) for eqn in equations(traced.jaxpr) for effect in eqn.effects)


def has_rule(eqn: JaxprEqn) -> bool:
    """Whether someone wrote its derivative by hand."""
    return primitives.has_backward_rule(eqn) or name_of(eqn.primitive) in ("custom_jvp_call", "custom_linear_solve", "")


def backward_rules(traced: Traced) -> list[JaxprEqn]:
    return list(filter(primitives.has_backward_rule, equations(traced.jaxpr)))


def takes_a_gradient(traced: Traced) -> bool:
    return bool(contents(traced.jaxpr).marked(Gradient))


def is_a_step(traced: Traced) -> bool:
    """Whether it takes a gradient of its own, and not only as part of a solver or of a function with a rule."""
    if not takes_a_gradient(traced):
        return False
    leaves = _walk(variance_of(traced.call).top, (), set())
    return any(
        gradients_at(frame, eqn) and not any(has_rule(holder) for _, holder, _ in callers)
        for frame, eqn, callers in leaves
    )


def reaching_rules(variance: Variance) -> list[bool]:
    """For each input of the body, whether its gradient can pass through a rule."""
    top = Reach(floats_only=True).run_over(variance.top, [1 << n for n in range(len(variance.top.inputs))])
    is_ruled = lambda frame, eqn: has_rule(eqn) or id(eqn) not in frame.inner and any(map(has_rule, within(eqn)))
    operands = [(f, atom) for f in top.frames() for eqn in f.eqns if is_ruled(f, eqn) for atom in eqn.invars]
    reached = joined(frame.read(atom) for frame, atom in operands)
    return [bool(reached >> n & 1) for n in range(len(top.inputs))]


def changeable(off: Traced, on: Traced) -> str | None:
    """Something in the body whose meaning the check can change."""
    for gradient in contents(on.jaxpr).marked(Gradient):
        return f"the gradient at {line_of(gradient.source)}"
    for eqn in equations(on.jaxpr):
        if name_of(eqn.primitive) not in _SAME_WITH_THE_CHECK and eqn.primitive not in OWN:
            return f"the {eqn.primitive} at {line_of(eqn.source_info)}"
    computed = [contents(each.jaxpr).names & primitives.ARITHMETIC for each in (off, on)]
    return "its Python, which reads types" if computed[0] - computed[1] else None


def changeable_along(axes: Axes, on: Traced, gradient: Traced | None) -> str | None:
    """The same along axes of size 1, where a run shows no difference."""
    exchanges = lambda eqn: primitives.exchange_axes(eqn, axes) if axes else NO_AXES
    for eqn in filter(has_rule, equations(on.jaxpr)):
        if name_of(eqn.primitive) != "custom_jvp_call" and any(map(exchanges, within(eqn))):
            return f"the {eqn.primitive} at {line_of(eqn.source_info)}"
    for frame, eqn in variance_of(on.call).top.leaves() if has_vma() and takes_a_gradient(on) else ():
        for mark in gradients_at(frame, eqn):
            if (
                exchanges(eqn)
                or name_of(eqn.primitive) == "pvary"
                and axes.intersection(eqn.params["axes"]) - mark.loss
            ):
                return f"the gradient at {line_of(mark.source)}"
    for eqn in equations(gradient.jaxpr) if gradient else ():
        if marks_on(eqn, InRule) and any(exchanges(each) and not is_added_sum(each) for each in within(eqn)):
            return f"the backward rule of the call at {line_of(eqn.source_info)}"
    return None
