"""Find the sums across devices in a jaxpr, for both trackers."""

from __future__ import annotations

from typing import Any

from jaxshim.patches._jaxprs import NO_AXES, Axes, cached_per_jaxpr, equations, held_jaxprs, opened, union


@cached_per_jaxpr
def summed_axes(jaxpr: Any) -> Axes:
    """The axes of the sums at any depth."""
    return union(map(axes_summed_by, opened(jaxpr).eqns))


def axes_summed_by(eqn: Any) -> Axes:
    if eqn.primitive.name in ("psum", "psum2", "psum_invariant"):
        return frozenset(eqn.params.get("axes", ()))
    return union(map(summed_axes, held_jaxprs(eqn.params)))


def summed_into_results(jaxpr: Any) -> list[Axes]:
    """For each result, the axes of the sums that may lead to it."""
    summed: dict[int, Axes] = {}
    for eqn in opened(jaxpr).eqns:
        axes = axes_summed_by(eqn) | union(summed.get(id(variable), NO_AXES) for variable in eqn.invars)
        summed.update((id(variable), axes) for variable in eqn.outvars)
    return [summed.get(id(variable), NO_AXES) for variable in opened(jaxpr).outvars]


@cached_per_jaxpr
def sums_a_gradient(jaxpr: Any) -> bool:
    """Whether the jaxpr holds a sum that differentiating made, and that wider inputs would not have needed."""
    return any(
        axes_summed_by(eqn) and any(entry.name == "transpose" for entry in eqn.source_info.name_stack.stack)
        for eqn in equations(jaxpr)
    )
