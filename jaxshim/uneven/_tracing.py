"""Trace the body for each variant, again where a collective turns out to need the other variants' sizes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxshim._jax.jaxprs import Value, in_order, trace, union
from jaxshim._jax.marks import line_of
from jaxshim._jax.names import jx
from jaxshim._jax.recording import Recording
from jaxshim._jax.releases import has_vma, jax, np
from jaxshim._rules.graph import Graph, reached
from jaxshim._rules.linearity import scalar_at
from jaxshim._rules.variance import Variance
from jaxshim.uneven import _means
from jaxshim.uneven._derivatives import Rules
from jaxshim.uneven._layout import Layout, Shape, Table
from jaxshim.uneven._tiling import axes_by_dimension
from jaxshim.uneven._watching import Constant, Plan, Site, Watch, constant_p, watching, weigh_p

if TYPE_CHECKING:
    from jax._src.core import AbstractValue, Jaxpr
    from jax.tree_util import PyTreeDef


class Traced(NamedTuple):
    """One variant."""

    jaxpr: Jaxpr
    tree: PyTreeDef
    graph: Graph


class Variants:
    """This must be made inside a shard_map, whose arguments give `avals`."""

    def __init__(self, body: Callable[..., Any], layout: Layout, avals: Sequence[AbstractValue]) -> None:
        self._body, self._layout, self._avals = body, layout, avals
        self.traced = self._settled()
        self.rules = Rules([each.graph for each in self.traced])
        self.weights: dict[Site, Table] = {}
        """For each pmean that weighs tiles by their length."""
        self.empty_means: set[int] = set()
        """The identities of the divisions by zero in those."""
        self._weigh()

    def _trace(self, shapes: Sequence[Shape], watch: Watch) -> Traced:
        trees = []

        def flat(*tiles: Value) -> list[Value]:
            watch.top = Recording()
            results, tree = jax.tree_util.tree_flatten(self._body(*tiles))
            trees.append(tree)
            watch.top = None
            return results

        with watching(watch):
            jaxpr = trace(flat, [aval.update(shape=shape) for aval, shape in zip(self._avals, shapes)])
        return Traced(jaxpr, trees[0], Graph.of(jaxpr))

    def _settled(self) -> list[Traced]:
        layout = self._layout
        plans, tried = [Plan()] * len(layout.variants), []
        while plans not in tried:
            tried.append(plans)
            watches, outcomes = [Watch(plan, layout.uneven_axes) for plan in plans], list[Any]()
            for shapes, watch in zip(layout.variants, watches):
                try:
                    outcomes.append(self._trace(shapes, watch))
                except Exception as error:  # It may stem from the size of an all_gather, which is about to change.
                    outcomes.append(error)
            gathered = self._gathered(watches)
            if gathered == [plan.gathered for plan in plans]:
                self._raise_first(outcomes)
                plans = list(map(Plan, _summed(plans, [_constants(each.graph) for each in outcomes]), gathered))
            else:
                plans = list(map(Plan, [plan.summed for plan in plans], gathered))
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

    def _weigh(self) -> None:
        steps = [[step for step in each.graph.leaves() if step.primitive is weigh_p()] for each in self.traced]
        if not steps[0]:
            return
        sites, layout = [step.eqn.params["site"] for step in steps[0]], self._layout
        factors: list[list[Table]] = [[] for _ in sites]
        for axes, (lengths, *others) in self._uneven_dimensions().items():
            if all(site.axes.isdisjoint(axes) for site in sites):
                continue
            verdicts = self._verdicts(axes)
            for n, (site, verdict) in enumerate(
                zip(sites, verdicts if len(verdicts) == len(sites) else [None] * len(sites))
            ):
                if not site.axes.isdisjoint(axes) and (
                    verdict is None or verdict and any((each != lengths).any() for each in others)
                ):
                    _refuse_pmean(steps[0][n])
                factors[n] += [lengths] if verdict else []
        for step, site, tables in zip(steps[0], sites, factors):
            if [len(each) for each, other in zip(factors, sites) if other is site] != [len(tables)] * sites.count(site):
                _refuse_pmean(step)
            if tables:
                counts = functools.reduce(np.multiply, tables)
                mean = counts.mean(layout.positions(in_order(site.axes, layout.sizes)), keepdims=True)
                self.weights[site] = counts / np.where(mean, mean, 1)
        for each, weighs in zip(self.traced, steps) if self.weights else ():
            means = {step.operands[0] for step, site in zip(weighs, sites) if site in self.weights}
            for step in each.graph.leaves():
                if step.primitive is jx.div_p and scalar_at(step.operands[1]) == 0 and means & reached(step.results):
                    self.empty_means.add(id(step.eqn))

    def _uneven_dimensions(self) -> dict[tuple[Hashable, ...], list[Table]]:
        """The tiles' lengths along each uneven dimension of an argument, by the axes that split it."""
        found: dict[tuple[Hashable, ...], list[Table]] = {}
        for spec, tables in zip(self._layout.specs, self._layout.tile_sizes):
            for axes, table in zip(axes_by_dimension(self._layout.mesh, spec, len(tables)), tables):
                if self._layout.differing(table):
                    found.setdefault(axes, []).append(table)
        return found

    def _verdicts(self, axes: tuple[Hashable, ...]) -> list[bool | None]:
        layout = self._layout
        is_stretched = [
            [
                each == axes and bool(layout.differing(table))
                for each, table in zip(axes_by_dimension(layout.mesh, spec, len(tables)), tables)
            ]
            for spec, tables in zip(layout.specs, layout.tile_sizes)
        ]
        shapes = [
            [
                tuple(size * stretch if flag else size for size, flag in zip(*pair))
                for pair in zip(layout.variants[0], is_stretched)
            ]
            for stretch in _means.STRETCHES
        ]
        plans = [Plan()] * 2
        try:
            while True:
                graphs = [self._trace(each, Watch(plan, layout.uneven_axes)).graph for each, plan in zip(shapes, plans)]
                before, plans = plans, list(map(Plan, _summed(plans, list(map(_constants, graphs)))))
                if plans == before:
                    break
        except (TypeError, ValueError):  # The body counts on these very lengths.
            return []
        inputs = {
            node: union(map(frozenset, axes_by_dimension(layout.mesh, spec, node.aval.ndim)))
            for node, spec in zip(graphs[0].top.inputs, layout.specs)
        }
        return _means.weighted(Variance(graphs[0], inputs, layout.sizes, typed=has_vma()), graphs[1], frozenset(axes))


def _constants(graph: Graph) -> list[Constant]:
    return [step.eqn.params["constant"] for step in graph.steps if step.primitive is constant_p()]


def _summed(plans: Sequence[Plan], constants: Sequence[Sequence[Constant]]) -> list[frozenset[Constant]]:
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


def _refuse_pmean(step: Any) -> None:
    raise ValueError(
        f"The pmean at {line_of(step.eqn.source_info)} depends on how the rows are cut into tiles, and is no plain "
        "mean or sum over them, so a short batch would not give what a full one does. Write it with psum, as in "
        "psum(v.sum(), axis) / psum(len(v), axis)."
    )
