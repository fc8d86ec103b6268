"""A jaxpr as a graph of values, with calls, branches and loops opened up. A loop is a cycle in it."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from jaxshim._jax.jaxprs import called, is_ref, opened, operation_in, primitive_of, scan_counts
from jaxshim._jax.marks import Mark
from jaxshim._jax.names import jx
from jaxshim._jax.operations import expansion
from jaxshim._rules.primitives import is_from_jax, pairs_operands_with_results

if TYPE_CHECKING:
    from jax._src.core import Atom, Jaxpr, JaxprEqn


class Kind(enum.Enum):
    COMPUTES = "from an operand of a primitive to its result"
    PASSES = "into or out of a jaxpr that an equation holds"
    DECIDES = "from a predicate, index or trip count to what it produces"


class Node:
    """A variable or literal, at one place from which its jaxpr is called."""

    __slots__ = ("atom", "aval", "scope", "step", "sources", "readers")

    def __init__(self, atom: Atom, scope: Scope, step: Step | None = None) -> None:
        self.atom, self.aval, self.scope, self.step = atom, atom.aval, scope, step
        self.sources: list[Edge] = []
        self.readers: list[Edge] = []


class Edge(NamedTuple):
    source: Node
    target: Node
    step: Step | None
    kind: Kind


class Step:
    """An equation. Unless it has been opened up into `scopes`, it is a leaf."""

    __slots__ = ("eqn", "primitive", "scope", "marks", "operands", "results", "scopes")

    def __init__(self, eqn: JaxprEqn, scope: Scope) -> None:
        self.eqn, self.primitive, self.scope = eqn, primitive_of(eqn), scope
        self.marks: tuple[tuple[Mark, Scope], ...] = scope.holder.marks if scope.holder else ()
        """Those of the equations around it and then its own, each with the scope in which it was set."""
        for entry in eqn.source_info.name_stack.stack:
            if isinstance(entry, Mark):
                self.marks += ((entry, scope),)
        self.operands = [scope.node(atom) for atom in eqn.invars]
        self.results = [scope.define(variable, self) for variable in eqn.outvars]
        self.scopes: list[Scope] = []


class Scope:
    """One call of a jaxpr."""

    def __init__(self, graph: Graph, jaxpr: Jaxpr | None = None, holder: Step | None = None) -> None:
        self.graph, self.jaxpr, self.holder = graph, jaxpr, holder
        self.nodes: dict[Atom, Node] = {}
        self.steps: list[Step] = []
        self.predicates: tuple[Node, ...] = holder.scope.predicates if holder else ()
        """Those that decide whether, or how often, it runs."""
        self.inputs = [self.define(variable) for variable in opened(jaxpr).invars] if jaxpr else []
        self.outputs: list[Node] = []

    def define(self, variable: Atom, step: Step | None = None) -> Node:
        self.nodes[variable] = node = Node(variable, self, step)
        self.graph.nodes.append(node)
        return node

    def node(self, atom: Atom) -> Node:
        if isinstance(atom, jx.Literal):
            self.graph.nodes.append(node := Node(atom, self))
            return node
        return self.nodes.get(atom) or self.define(atom)

    def find(self, atom: Atom | None) -> Node | None:
        """A variable of this scope or of one around it."""
        if atom is None or isinstance(atom, jx.Literal):
            return None
        return self.nodes.get(atom) or (self.holder.scope.find(atom) if self.holder else None)


class Graph:
    def __init__(
        self,
        eqns: Iterable[JaxprEqn],
        inputs: Iterable[Atom] = (),
        outputs: Iterable[Atom] = (),
        opens: Callable[[Step], bool] = lambda _: True,
    ) -> None:
        self.nodes: list[Node] = []
        self.steps: list[Step] = []
        """At any depth."""
        self._opens = opens
        self._written: set[Node] = set()
        self.top = Scope(self)
        self.top.inputs = list(map(self.top.node, inputs))
        self._walk(self.top, eqns, outputs)

    @classmethod
    def of(cls, jaxpr: Jaxpr, opens: Callable[[Step], bool] = lambda _: True) -> Graph:
        graph = cls(opened(jaxpr).eqns, opened(jaxpr).invars, opened(jaxpr).outvars, opens)
        graph.top.jaxpr = jaxpr
        return graph

    def leaves(self) -> list[Step]:
        return [step for step in self.steps if not step.scopes]

    def feed_back(self, carry: Sequence[Node]) -> None:
        """Make a loop of the jaxpr, whose first results become these inputs."""
        _link(None, self.top.outputs, carry)

    def _walk(self, scope: Scope, eqns: Iterable[JaxprEqn], outputs: Iterable[Atom]) -> None:
        for eqn in eqns:
            step = Step(eqn, scope)
            scope.steps.append(step)
            self.steps.append(step)
            if not (eqn.params and self._opens(step) and self._open(step)):
                self._add_leaf(step)
        scope.outputs = list(map(scope.node, outputs))

    def _add_leaf(self, step: Step) -> None:
        if pairs_operands_with_results(step.primitive):
            _link(step, step.operands, step.results, Kind.COMPUTES)
            return
        refs = [node for node in step.operands if is_ref(node.aval)] if step.eqn.effects else []
        written = [] if step.primitive is jx.get_p or not refs or len(step.operands) < 2 else refs
        self._written.update(written)
        for target in (*step.results, *written):
            _link(step, step.operands, [target] * len(step.operands), Kind.COMPUTES)

    def _open(self, step: Step) -> bool:
        primitive, params, operands = step.primitive, step.eqn.params, step.operands
        if primitive is jx.cond_p:
            for branch in params["branches"]:
                scope = self._enter(step, branch, operands[1:], operands[0])
                _link(step, scope.outputs, step.results)
            self._decide(step, operands[0])
        elif primitive is jx.scan_p:
            (start, count), scope = scan_counts(params), self._enter(step, params["jaxpr"], operands)
            carry = scope.inputs[start : start + count]
            _link(step, scope.outputs, carry)
            _link(step, [*carry, *scope.outputs[count:]], step.results)
        elif primitive is jx.while_p:
            self._open_while(step)
        elif primitive is jx.linear_solve_p:
            lengths = params["const_lengths"]
            constants = operands[lengths.matvec + lengths.vecmat :][: lengths.solve]
            scope = self._enter(step, params["jaxprs"].solve, [*constants, *operands[sum(lengths) :]])
            _link(step, scope.outputs, step.results)
            _link(step, operands[sum(lengths) :], step.results)
        elif (jaxpr := _callee(step)) is not None:
            _link(step, self._enter(step, jaxpr, operands).outputs, step.results)
        return bool(step.scopes)

    def _open_while(self, step: Step) -> None:
        params, operands = step.eqn.params, step.operands
        split, start = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        trip_count = Node(opened(params["cond_jaxpr"]).outvars[0], step.scope, step)
        self.nodes.append(trip_count)
        body = self._enter(step, params["body_jaxpr"], operands[split:], trip_count)
        carry = body.inputs[start - split :]
        test = self._enter(step, params["cond_jaxpr"], [*operands[:split], *carry], trip_count)
        _link(step, test.outputs, [trip_count])
        _link(step, body.outputs, carry)
        _link(step, carry, step.results)
        self._decide(step, trip_count, carry)

    def _enter(self, step: Step, jaxpr: Jaxpr, operands: Sequence[Node], predicate: Node | None = None) -> Scope:
        scope = Scope(self, jaxpr, step)
        scope.predicates += (predicate,) if predicate else ()
        step.scopes.append(scope)
        _link(step, operands, scope.inputs)
        self._walk(scope, opened(jaxpr).eqns, opened(jaxpr).outvars)
        for outer, inner in zip(operands, scope.inputs):
            if inner in self._written:
                self._written.add(outer)
                _link(step, [inner], [outer])
        return scope

    def _decide(self, step: Step, predicate: Node, carry: Sequence[Node] = ()) -> None:
        refs = [node for scope in step.scopes for node in scope.inputs if node in self._written]
        decided = [*step.results, *carry, *refs]
        _link(step, [predicate] * len(decided), decided, Kind.DECIDES)


def _callee(step: Step) -> Jaxpr | None:
    if step.primitive is jx.hijax_p:
        return expansion(operation_in(step.eqn.params))
    key = called(step.primitive, len(step.operands), step.eqn.params) if is_from_jax(step.primitive) else None
    is_call = key is not None and len(opened(step.eqn.params[key]).outvars) == len(step.results) > 0
    is_call |= key is not None and not step.results and "mesh" not in step.eqn.params
    return step.eqn.params[key] if key and is_call else None


def _link(step: Step | None, sources: Iterable[Node], targets: Iterable[Node], kind: Kind = Kind.PASSES) -> None:
    for source, target in zip(sources, targets):
        edge = Edge(source, target, step, kind)
        source.readers.append(edge)
        target.sources.append(edge)


def propagate(seeds: Mapping[Node, int], passes: Callable[[Edge, int], int] = lambda _, bits: bits) -> dict[Node, int]:
    """The bits that reach each node from the seeds, where `passes` gives those that cross an edge."""
    bits = {node: value for node, value in seeds.items() if value}
    pending = list(bits)
    for node in pending:
        for edge in node.readers:
            before = bits.get(edge.target, 0)
            if (after := before | passes(edge, bits[node])) != before:
                bits[edge.target] = after
                pending.append(edge.target)
    return bits


def reached(seeds: Iterable[Node], follows: Callable[[Edge], object] = lambda _: True) -> set[Node]:
    return set(propagate(dict.fromkeys(seeds, 1), lambda edge, _: bool(follows(edge))))
