"""Move work on replicated values out of a cond whose predicate varies, for both checks.

Inside such a branch a cotangent cannot be summed, so it stays a share. That is wrong for a backward rule
that expects the sum, lossy before a cast to a narrower dtype, and costly before a large input.
"""

from __future__ import annotations

import contextvars
import dataclasses
import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING

from jaxshim._jax import jaxprs
from jaxshim._jax.holders import can_take_bodies, with_bodies
from jaxshim._jax.jaxprs import Axes, Value, byte_count, is_differentiable, is_variable, opened, within
from jaxshim._jax.marks import Mark
from jaxshim._jax.names import jx
from jaxshim._jax.releases import has_vma, lax
from jaxshim._rules import primitives
from jaxshim._rules.graph import Graph, Node, Scope, Step, reached
from jaxshim._rules.identities import close_gate_p, open_gate_p
from jaxshim._rules.variance import Sense, Variance

if TYPE_CHECKING:
    from jax._src.core import Jaxpr


SAVES_BYTES: contextvars.ContextVar[bool] = contextvars.ContextVar("saves_bytes", default=True)
"""Otherwise work moves only where the gradient would be wrong or lossy."""


@dataclasses.dataclass(eq=False)
class Apart(Mark):
    """On a cond whose branches are sure to be taken by different devices along these axes."""

    axes: Axes


class Branch:
    """A branch, and what in it should be computed beforehand."""

    def __init__(
        self, jaxpr: Jaxpr, inputs: Sequence[Axes], live: Sequence[bool], index: Axes, sizes: Mapping[Hashable, int]
    ) -> None:
        """`live` tells which inputs may be differentiated."""
        self.graph = graph = Graph.of(jaxpr, _opens)
        variance = Variance(graph, dict(zip(graph.top.inputs, inputs)), sizes, typed=has_vma())
        self._live = reached(
            [node for node, flag in zip(graph.top.inputs, live) if flag and is_differentiable(node.aval)],
            lambda edge: is_differentiable(edge.target.aval),
        )
        self._outer: dict[Node, Node] = {}
        """For an input of an inner jaxpr, the node that is passed for it on every trip."""
        self._sizes = {
            node: byte_count(node.aval) if node in self._live else 0
            for node in graph.top.nodes.values()
            if node.step is None and jaxprs.is_array(node.aval)
        }
        """For each node that can be computed beforehand, the bytes of the largest live input that it needs."""
        wanted: list[Step] = []
        for step in graph.steps:
            if step.scopes:
                self._pass_in(step)
            elif self._can_move(step) and any(not index <= variance.axes(n, Sense.TYPED) for n in step.results):
                size = max((self._sizes.get(node, 0) for node in step.operands), default=0)
                self._sizes.update(dict.fromkeys(step.results, size))
                wanted += [step] if self._gains(step, size) else []
        self.moved = self._with_ancestors(wanted)
        self._has_rule = any(map(_holds_rule, self.moved))

    def _pass_in(self, step: Step) -> None:
        count = jaxprs.scan_counts(step.eqn.params)[0] if step.primitive is jx.scan_p else len(step.operands)
        for scope in step.scopes:
            for outer, inner in zip(step.operands[step.primitive is jx.cond_p : count], scope.inputs):
                if outer in self._sizes or not is_variable(outer.atom):
                    self._outer[inner], self._sizes[inner] = outer, self._sizes.get(outer, 0)

    def _can_move(self, step: Step) -> bool:
        if not all(node in self._sizes or not is_variable(node.atom) for node in step.operands) or step.eqn.effects:
            return False
        if _holds_rule(step) and _is_in_loop(step):  # A rule sees the cotangent of each trip apart.
            return False
        # It will run though no device may want it, so it must end, and raise nothing.
        is_safe = lambda p: primitives.is_from_jax(p) and p not in (jx.while_p, jx.pure_callback_p, jx.rng_uniform_p)
        is_local = lambda eqn: not primitives.is_collective(eqn.primitive) and eqn.primitive not in primitives.OWN
        return all(is_safe(eqn.primitive) and is_local(eqn) for eqn in within(step.eqn))

    def _gains(self, step: Step, size: int) -> bool:
        results = [node for node in step.results if node in self._live]
        operands = [node for node in step.operands if node in self._live]
        is_widening = any(jaxprs.loses_precision(a.aval, b.aval) for a in operands for b in results)
        is_smaller = SAVES_BYTES.get() and all(byte_count(node.aval) < size for node in results)
        return bool(results) and (_holds_rule(step) or is_widening or is_smaller)

    def _with_ancestors(self, steps: list[Step]) -> list[Step]:
        for step in steps:
            origins = [self._origin(node).step for node in step.operands]
            steps += [each for each in dict.fromkeys(origins) if each and each not in steps]
        chosen = set(steps)
        return [step for step in self.graph.steps if step in chosen]

    def _origin(self, node: Node) -> Node:
        return self._origin(self._outer[node]) if node in self._outer else node

    def prepare(self, args: Sequence[Value]) -> dict[Node, Value]:
        """Run the moved work, and return its results."""
        top, params = self.graph.top, {"counts_devices": self._has_rule}
        given = jaxprs.Scope(top.jaxpr, args)
        values: dict[Node, Value] = {}
        tokens: dict[Node, list[Value]] = {}

        def read(node: Node) -> Value:
            if node not in values and node in self._live:
                values[node], token = open_gate_p().bind(*given.read([node.atom]), **params)
                tokens[node] = [token]
            return values[node] if node in values else given.read([node.atom])[0]

        for step in self.moved:
            origins = list(map(self._origin, step.operands))
            values.update(zip(step.results, jaxprs.evaluate(step.eqn, list(map(read, origins)))))
            needed = {id(token): token for node in origins for token in tokens.get(node, ())}
            tokens.update(dict.fromkeys(step.results, list(needed.values())))
        results = {node: values[node] for step in self.moved for node in step.results}
        close = lambda node: functools.reduce(
            lambda x, t: close_gate_p().bind(x, t, **params), tokens[node] if node in self._live else (), results[node]
        )
        if self._has_rule:
            return {node: functools.partial(close, node) for node in results}
        return {
            node: functools.partial(lambda value: value, close(node)) for node in results if self._is_read_later(node)
        }

    def _is_read_later(self, node: Node) -> bool:
        return node in node.scope.outputs or any(edge.step not in self.moved for edge in node.readers)

    def run(self, prepared: Mapping[Node, Value], args: Sequence[Value]) -> list[Value]:
        return self._run(self.graph.top, prepared, *args)

    def _run(self, scope: Scope, prepared: Mapping[Node, Value], *args: Value) -> list[Value]:
        values = jaxprs.Scope(scope.jaxpr, args)
        for step in scope.steps:
            if step in self.moved:
                values.update((node.atom, prepared[node]()) for node in step.results if self._is_read_later(node))
            elif any(_is_inside(each, step) for each in self.moved):
                bodies = [functools.partial(self._run, inner, prepared) for inner in step.scopes]
                values.update(zip(step.eqn.outvars, with_bodies(step.eqn, bodies, values.read(step.eqn.invars))))
            else:
                values.run(step.eqn)
        return values.read(opened(scope.jaxpr).outvars)


def cond_after(branches: Sequence[Branch], index: Value, *args: Value) -> list[Value]:
    """Run the moved work of each branch, and then the cond without it."""
    return lax.switch(index, [functools.partial(branch.run, branch.prepare(args), args) for branch in branches])


def _opens(step: Step) -> bool:
    """A call is kept whole unless it may hold something to move."""
    if not can_take_bodies(step.eqn):
        return False
    widens = lambda e: (
        e.primitive is jx.convert_p and is_differentiable(e.invars[0].aval) and is_differentiable(e.outvars[0].aval)
    )
    return any(primitives.has_backward_rule(e.primitive, e.params) or widens(e) for e in within(step.eqn))


def _holds_rule(step: Step) -> bool:
    return any(primitives.has_backward_rule(eqn.primitive, eqn.params) for eqn in within(step.eqn))


def _is_in_loop(step: Step) -> bool:
    holder = step.scope.holder
    return holder is not None and (holder.primitive is jx.scan_p or _is_in_loop(holder))


def _is_inside(step: Step, outer: Step) -> bool:
    holder = step.scope.holder
    return holder is not None and (holder is outer or _is_inside(holder, outer))
