"""Move each pvary of a linear jaxpr to where its psum costs least, just before the jaxpr is transposed.

The replicated values between the inputs and their varying uses form a graph. A value that is made *wide*
varies, so its cotangent stays a share on each device. One that stays replicated beside a wide reader needs
a pvary, which costs its bytes on each trip. The cheapest choice is a minimum cut. In

    a = tanh(t) @ u;  y = x * pvary(a) + z * pvary(a)

it may keep one pvary of `a`, or put one on each of `t` and `u`. A reader that must stay replicated takes a
wide value through `pinvariant`, which costs nothing.

Inside a cond whose predicate varies there is no choice: only some devices would reach a psum there.
"""

from __future__ import annotations

import collections
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from jaxshim._jax import vma
from jaxshim._jax.jaxprs import (
    Axes,
    byte_count,
    cached_per_jaxpr,
    equations,
    is_differentiable,
    is_ref,
    like,
    loses_precision,
    opened,
    primitive_of,
    scan_counts,
    union,
)
from jaxshim._jax.marks import Mark, marks_on
from jaxshim._jax.names import jx
from jaxshim._jax.releases import has_vma, is_at_least
from jaxshim._rules import primitives
from jaxshim._rules.backward import Forward
from jaxshim._rules.graph import Edge, Graph, Kind, Node, Scope, Step, reached
from jaxshim._rules.linearity import is_linear_from
from jaxshim._rules.min_cut import Network
from jaxshim._rules.widening import widened

if TYPE_CHECKING:
    from jax._src.core import Jaxpr

_UNDER_A_PREDICATE = 2**64
"""A psum along one axis under a predicate that varies along another is safe, but it is a last resort."""


class Varying(Mark):
    """On a cond whose predicate varies, where no type says so."""


class Options(NamedTuple):
    axes: tuple[Hashable, ...]
    """The manual ones, in the mesh's order."""
    saves_bytes: bool = True
    """Otherwise a pvary moves only out of a varying cond."""
    has_axis_index: bool = True
    """The transpose of `pinvariant` needs it."""


def place(jaxpr: Jaxpr, linear: Sequence[bool], options: Options) -> Jaxpr:
    """`linear` tells of each constant and input. The same jaxpr comes back unless there is something to gain."""
    return _placed(jaxpr, tuple(linear), options) or jaxpr


@cached_per_jaxpr
def _placed(jaxpr: Jaxpr, linear: tuple[bool, ...], options: Options) -> Jaxpr | None:
    if not any(primitive_of(eqn) in (jx.pvary_p, jx.cond_p) for eqn in equations(jaxpr)):
        return None
    first = best = _Problem(jaxpr, linear, options)
    if not is_at_least("0.7") and any(map(_is_varying_cond, best.conds)):
        # An operand that no branch uses would get a psum of zeros. Later releases have dropped it already.
        live, _ = jx.dce_jaxpr(opened(jaxpr), [True] * len(opened(jaxpr).outvars), instantiate=True)
        first = best = _Problem(like(jaxpr, live), linear, options)
    for axis in options.axes:
        if best.forced(frozenset([axis])):
            first = best = best.solved(frozenset([axis]), 1)
    # Axes move apart, and one may then ride on another's pvary for nothing.
    for _ in options.axes:
        before, best = best, _improved(best)
        if best.cost() == before.cost():
            break
    best = best if best.cost() < first.cost() else first
    return None if best.jaxpr is jaxpr else best.jaxpr


def _improved(problem: _Problem) -> _Problem:
    start, groups = problem, problem.groups()
    for axes in groups:
        # One branch of a cond runs, but a cut can only add up their costs. So try both bounds.
        tries = [problem.solved(axes, weight) for weight in ((1, 0) if problem.conds else (1,))]
        problem = min([*tries, problem] if len(groups) > 1 else [problem, *tries], key=_Problem.cost)
    return problem if problem.cost() <= start.cost() else start


def _opens(step: Step) -> bool:
    is_opaque = step.primitive in (jx.while_p, jx.linear_solve_p, jx.shard_map_p, jx.hijax_p)
    return not is_opaque and not primitives.has_backward_rule(step.primitive, step.eqn.params)


def _is_direct_solve(step: Step) -> bool:
    """As in `jnp.linalg.solve`. An iterative solver gives other numbers for shares than for their sum."""
    solver = step.primitive is jx.linear_solve_p and step.eqn.params["jaxprs"].transpose_solve
    return bool(solver) and is_linear_from(solver, step.eqn.params["const_lengths"].transpose_solve)


def _is_float(node: Node) -> bool:
    return is_differentiable(node.aval.inner_aval if is_ref(node.aval) else node.aval)


class _Problem:
    def __init__(self, jaxpr: Jaxpr, linear: tuple[bool, ...], options: Options) -> None:
        self.jaxpr, self._flags, self._options = jaxpr, linear, options
        self._graph = graph = Graph.of(jaxpr, _opens)
        variables = [*opened(jaxpr).constvars, *opened(jaxpr).invars]
        inputs = [graph.top.node(variable) for variable, flag in zip(variables, linear) if flag]
        # JAX transposes every ref that the jaxpr makes, even one that holds only zeros.
        inputs += [node for step in graph.steps for node in step.results if is_ref(node.aval) and _is_float(node)]
        self._linear = reached(inputs, lambda edge: edge.kind is not Kind.DECIDES and _is_float(edge.target))
        self._pvarys = [(step, node) for step in graph.steps if step.primitive is jx.pvary_p for node in step.operands]
        self._pvarys = [(step, node) for step, node in self._pvarys if node in self._linear]
        self.conds = [step for step in graph.steps if step.primitive is jx.cond_p]
        self._cost: int | None = None

    def cost(self) -> int:
        """The bytes that the transpose all-reduces."""
        if self._cost is None:
            sizes: dict[Scope, int] = collections.Counter()
            for step, node in self._pvarys:
                sizes[step.scope] += byte_count(node.aval)
            self._cost = _total(self._graph.top, sizes)
        return self._cost

    def groups(self) -> list[Axes]:
        """Axes that share every pvary move as one."""
        groups: dict[tuple[Step, ...], list[Hashable]] = collections.defaultdict(list)
        for axis in self._options.axes:
            groups[tuple(step for step, _ in self._pvarys if axis in step.eqn.params["axes"])].append(axis)
        return [frozenset(axes) for steps, axes in groups.items() if steps]

    def forced(self, axes: Axes) -> set[Node]:
        """The replicated values that must be made wide. `check_rep` has done that while rewriting."""
        forced: set[Node] = set()
        for cond in self.conds:
            for scope in cond.scopes if axes & vma.varying(cond.operands[0].aval) else ():
                # If a branch holds a collective, all devices take it or none does.
                inner = [] if any(self._exchanges(step) & axes for step in _steps_in(scope)) else _steps_in(scope)
                forced.update(scope.inputs, *([*s.results, *(n for t in s.scopes for n in t.inputs)] for s in inner))
        return {node for node in forced & self._linear if not axes <= vma.varying(node.aval)}

    def solved(self, axes: Axes, weight: int) -> _Problem:
        forced = self.forced(axes) if len(axes) == 1 else set()
        sinks = [node for step, node in self._pvarys if axes <= set(step.eqn.params["axes"])]
        network, units, sources = Network(), _units(self._graph, self._linear), []
        forced_units = {units.get(node, node) for node in forced}
        wide = lambda node: _SINK if units.get(node, node) in forced_units else units.get(node, node)
        region = list(dict.fromkeys([*sinks, *forced]))
        seen = set(region)
        for node in sinks:
            network.add((node,), _SINK)
        for node in region:
            if wide(node) is not _SINK:
                network.add(wide(node), (node,), self._price(node, weight))
                if not self._may_widen(node, axes):
                    sources.append(wide(node))
                    continue
            for edge in self._inputs_of(node, axes):
                network.add((edge.source,), wide(node))
                if not self._options.has_axis_index:
                    network.add(wide(node), wide(edge.source))
            for each in [*(edge.source for edge in self._inputs_of(node, axes)), *_members(units.get(node, node))]:
                if each not in seen and each in self._linear and not axes <= vma.varying(each.aval):
                    seen.add(each)
                    region.append(each)
        if not self._options.has_axis_index:
            sources += [wide(node) for node in region if self._has_replicated_reader(node, seen, axes)]
        side = network.sink_side(dict.fromkeys(sources), _SINK)
        chosen = {node for node in region if wide(node) in side}
        if not chosen and len(set(sinks)) == len(sinks):
            return self
        jaxpr = widened(self._graph.top, chosen, self._linear, axes, self._options.axes)
        return _Problem(jaxpr, self._flags, self._options)

    def _inputs_of(self, node: Node, axes: Axes) -> list[Edge]:
        """The edges from the replicated values that a node needs to be wide, if it is."""
        if node.step and node.step.primitive is jx.pvary_p:  # It takes further axes for nothing.
            return []
        edges = [edge for edge in node.sources if edge.kind is not Kind.DECIDES and edge.source in self._linear]
        return [edge for edge in edges if not axes <= vma.varying(edge.source.aval)]

    def _may_widen(self, node: Node, axes: Axes) -> bool:
        step = node.step
        if not self._options.saves_bytes and not _is_under_predicate(node.scope) or is_ref(node.aval):
            return False
        if step is None or step.scopes:
            return bool(node.sources)
        if not primitives.is_from_jax(step.primitive) or step.eqn.params.get("counts_devices"):
            return False
        if not _opens(step) and not _is_direct_solve(step):
            return False
        if primitives.named_axes(step.primitive, step.eqn.params, axes) or _has_state(step):
            return False
        return not any(
            is_ref(e.source.aval) or loses_precision(e.source.aval, node.aval) for e in self._inputs_of(node, axes)
        )

    def _has_replicated_reader(self, node: Node, region: set[Node], axes: Axes) -> bool:
        readers = [e for e in node.readers if e.step is None or e.step.primitive is not jx.pvary_p]
        is_stuck = any(e.target not in region or not self._may_widen(e.target, axes) for e in readers)
        return (
            is_stuck
            or len(readers) < len(node.readers)
            and not all(axes <= set(e.step.eqn.params["axes"]) for e in node.readers if e.step and e not in readers)
            or node in self._graph.top.outputs
        )

    def _price(self, node: Node, weight: int) -> int:
        """With a weight of 0, each branch counts for its share of a cond."""
        price, scope = byte_count(node.aval.inner_aval if is_ref(node.aval) else node.aval), node.scope
        while scope.holder:
            price = price * _trips(scope.holder)
            if scope.holder.primitive is jx.cond_p and not weight:
                price = -(-price // len(scope.holder.scopes))
            scope = scope.holder.scope
        return price

    def _exchanges(self, step: Step) -> Axes:
        summed = union(axes for mark in marks_on(step.eqn, Forward)[-1:] for axes in mark.summed)
        return summed | primitives.exchange_axes(step.primitive, step.eqn.params, frozenset(self._options.axes))


_SINK = object()


def _has_state(step: Step) -> bool:
    return any(not isinstance(effect, jx.NamedAxisEffect) for effect in step.eqn.effects)


def _is_varying_cond(step: Step) -> bool:
    if step.primitive is not jx.cond_p:
        return False
    return bool(vma.varying(step.operands[0].aval) if has_vma() else marks_on(step.eqn, Varying))


def _is_under_predicate(scope: Scope) -> bool:
    return scope.holder is not None and (_is_varying_cond(scope.holder) or _is_under_predicate(scope.holder.scope))


def _trips(step: Step) -> int:
    if step.primitive is jx.scan_p:
        return length if isinstance(length := step.eqn.params["length"], int) else 2**10
    return _UNDER_A_PREDICATE if _is_varying_cond(step) else 1


def _total(scope: Scope, sizes: Mapping[Scope, int]) -> int:
    holders = [step for step in scope.steps if step.scopes]
    return sizes[scope] + sum(_trips(step) * max(_total(each, sizes) for each in step.scopes) for step in holders)


def _steps_in(scope: Scope) -> list[Step]:
    return [each for step in scope.steps for each in (step, *(s for inner in step.scopes for s in _steps_in(inner)))]


def _units(graph: Graph, linear: set[Node]) -> dict[Node, tuple[Node, ...]]:
    """Nodes that have one type between them, so that they are all wide or none is."""
    tied: list[Iterable[Node]] = []
    for step in graph.steps:
        if step.primitive is jx.cond_p:
            tied += zip(*(scope.inputs for scope in step.scopes))
        elif step.primitive is jx.scan_p:
            start, count = scan_counts(step.eqn.params)
            tied += zip(step.scopes[0].inputs[start : start + count], step.results)
        elif len(step.results) > 1 and not step.scopes and not primitives.pairs_operands_with_results(step.primitive):
            tied.append(step.results)
    units = [unit for nodes in tied if len(unit := tuple(filter(linear.__contains__, nodes))) > 1]
    return {node: unit for unit in units for node in unit}


def _members(unit: Node | tuple[Node, ...]) -> tuple[Node, ...]:
    return unit if isinstance(unit, tuple) else ()
