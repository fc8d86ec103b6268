"""Trace the body for each variant, again where a collective turns out to need the other variants' sizes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxshim._jax.jaxprs import Value, jaxprs_in_params, opened, trace
from jaxshim._jax.origins import name_of
from jaxshim._jax.recording import Recording
from jaxshim._jax.releases import jax, np
from jaxshim._rules.contents import contents
from jaxshim.uneven._layout import Layout, Shape
from jaxshim.uneven._watching import Constant, Corrections, Watch

if TYPE_CHECKING:
    from jax._src.core import AbstractValue, Jaxpr
    from jax.tree_util import PyTreeDef


class Traced(NamedTuple):
    """One variant."""

    jaxpr: Jaxpr
    tree: PyTreeDef
    corrections: Corrections


class Variants:
    """This must be made inside a shard_map, whose arguments give `avals`."""

    def __init__(self, body: Callable[..., Any], layout: Layout, avals: Sequence[AbstractValue]) -> None:
        self._body, self._layout, self._avals = body, layout, avals
        self.traced = self._settled()

    def like(self, variant: int, shapes: Sequence[Shape]) -> Jaxpr:
        """The body on other shapes, with the collectives that a variant has."""
        tile = self.traced[variant]
        tried, corrections = [], Corrections(gathered=tile.corrections.gathered)
        while corrections not in tried:
            tried.append(corrections)
            jaxpr = self._trace(shapes, corrections, Watch(corrections, self._layout.uneven_axes)).jaxpr
            summed = _summed([corrections, tile.corrections], [_constants(jaxpr), _constants(tile.jaxpr)])[0]
            corrections = corrections._replace(summed=summed)
        return jaxpr

    def _trace(self, shapes: Sequence[Shape], corrections: Corrections, watch: Watch) -> Traced:
        trees = []

        def flat(*tiles: Value) -> list[Value]:
            watch.top = Recording()
            results, tree = jax.tree_util.tree_flatten(self._body(*tiles))
            trees.append(tree)
            watch.top = None
            return results

        with watch.watching():
            jaxpr = trace(flat, [aval.update(shape=shape) for aval, shape in zip(self._avals, shapes)])
        return Traced(jaxpr, trees[0], corrections)

    def _settled(self) -> list[Traced]:
        layout = self._layout
        plans, tried = [Corrections()] * len(layout.variants), []
        while plans not in tried:
            tried.append(plans)
            watches, outcomes = [Watch(plan, layout.uneven_axes) for plan in plans], list[Any]()
            for arguments in zip(layout.variants, plans, watches):
                try:
                    outcomes.append(self._trace(*arguments))
                except Exception as error:  # It may stem from the size of an all_gather, which is about to change.
                    outcomes.append(error)
            gathered = self._gathered(watches)
            if gathered == [plan.gathered for plan in plans]:
                self._raise_first(outcomes)
                plans = list(map(Corrections, _summed(plans, [_constants(each.jaxpr) for each in outcomes]), gathered))
            else:
                plans = list(map(Corrections, [plan.summed for plan in plans], gathered))
        self._raise_first(outcomes)
        return outcomes

    def _raise_first(self, outcomes: Sequence[Traced | Exception]) -> None:
        for variant, error in enumerate(outcomes):
            if isinstance(error, Exception):
                if variant == 0:  # A full tile is not the cause.
                    raise error
                raise ValueError(f"The body cannot handle {self._layout.name(variant)}: {error}") from error

    def _gathered(self, watches: Sequence[Watch]) -> list[tuple[Any, ...]]:
        layout, plans = self._layout, [list[Any]() for _ in watches]
        for ordinal, gathers in enumerate(zip(*(watch.gathers for watch in watches))):
            sizes, axes = [each.size for each in gathers], gathers[0].axes
            if len(set(sizes)) > 1 and {each.axes for each in gathers} == {axes} and set(axes) <= layout.sizes.keys():
                lines = [layout.along(axes, layout.by_device(sizes), variant) for variant in range(len(watches))]
                for plan, line in zip(plans, lines) if all(len(line) == 1 for line in lines) else ():
                    plan.append((ordinal, max(sizes), *line))
        return list(map(tuple, plans))


def _constants(jaxpr: Jaxpr) -> list[Constant]:
    """In the order in which they run."""
    found = []
    for eqn in opened(jaxpr).eqns if "constant_sum" in contents(jaxpr).names else ():
        found += [eqn.params["constant"]] if name_of(eqn.primitive) == "constant_sum" else []
        found += [each for inner in jaxprs_in_params(eqn.params) for each in _constants(inner)]
    return found


def _summed(plans: Sequence[Corrections], constants: Sequence[Sequence[Constant]]) -> list[frozenset[Constant]]:
    """Calls are matched by their order, as collectives are. Where they differ, all must really be summed."""
    if len(set(map(len, constants))) > 1:  # Some tiles may not ask for the number of devices.
        constants = [[each for each in variant if each.values != (np.asarray(1).tobytes(),)] for variant in constants]
    if len(set(map(len, constants))) > 1:
        raise ValueError(
            "Every device must reach the same collectives, but only some tiles lead to a psum of a number."
        )
    summed = [set(plan.summed) for plan in plans]
    for column in zip(*constants):
        if len({each.values for each in column}) > 1 or any(each in done for each, done in zip(column, summed)):
            for each, done in zip(column, summed):
                done.add(each)
    return list(map(frozenset, summed))
