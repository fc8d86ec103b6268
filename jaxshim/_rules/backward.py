"""What to make of the cotangents that a user's backward rule gives, for both checks.

A rule is traced once, at the types that it was written for. For a replicated operand it gives either the
whole cotangent or each device's share, which is then summed. A cotangent that is whole already must count
once where it meets shares, so the first device alone takes it. In

    f(x, w) = (2 * w, x * w)        dw = 2 * g0 + x * g1

`g0` is whole and `x * g1` is a share. That is exact only as far as the rule is linear, so that is checked.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from jaxshim._jax import vma
from jaxshim._jax.jaxprs import NO_AXES, Axes, Value, evaluate, is_differentiable, trace, union
from jaxshim._jax.marks import Mark, current_line, line_of
from jaxshim._jax.names import jx
from jaxshim._jax.recording import Recording
from jaxshim._jax.releases import jax, np
from jaxshim._rules import primitives
from jaxshim._rules.gradients import Gradient, Sum
from jaxshim._rules.graph import Graph, Kind, Node, Step, reached
from jaxshim._rules.linearity import carries_floats, nonlinear_step, nonzero, origin, scalar_at
from jaxshim._rules.variance import Sense, Variance

if TYPE_CHECKING:
    from jax._src.core import AbstractValue, Jaxpr, JaxprEqn, Primitive


@dataclasses.dataclass(eq=False)
class Forward(Mark):
    """On the equation that a rule transposes: how its call looked before anything was widened."""

    primitive: Primitive | None = None
    operands: Sequence[Axes] = ()
    results: Sequence[Axes] = ()
    summed: Sequence[Axes] = ()
    """For each result, the axes along which the function reduces to make it."""
    implicit: Axes = NO_AXES
    """Those of the sums in the gradients that the forward rule takes."""

    @classmethod
    def of_types(
        cls, primitive: Primitive, operands: Iterable[AbstractValue], results: Iterable[AbstractValue]
    ) -> Forward:
        return cls(primitive, list(map(vma.varying, operands)), list(map(vma.varying, results)))

    def read(self, recording: Recording, results: Sequence[Value], sizes: Mapping[Hashable, int]) -> None:
        """Learn from the equations that the function or its forward rule has just bound."""
        graph = Graph(recording.equations())
        self.read_graph(graph, [graph.top.find(recording.atom(x)) for x in results], sizes)

    def read_graph(self, graph: Graph, nodes: Sequence[Node | None], sizes: Mapping[Hashable, int]) -> None:
        self.summed = [NO_AXES] * len(nodes)
        for step in graph.leaves():
            if axes := primitives.exchange_axes(step.primitive, step.eqn.params, frozenset(sizes)):
                later = reached(step.results)
                self.summed = [before | axes if node in later else before for before, node in zip(self.summed, nodes)]
                self.implicit |= axes if is_implicit(step) else NO_AXES


def pullback(eqn: JaxprEqn) -> Jaxpr | None:
    """From an equation's operands and its float results' cotangents, to those of its float operands.

    Values that a custom_vjp closes over come first and get none. None if JAX has no such rule for it.
    """
    is_float = lambda atom: is_differentiable(atom.aval)
    places = [n for n, atom in enumerate(eqn.invars) if is_float(atom) and n >= eqn.params.get("num_consts", 0)]

    def pull_back(*args: Value) -> Sequence[Value]:
        def function(*floats: Value) -> list[Value]:
            given = dict(zip(places, floats))
            results = evaluate(eqn, [given.get(n, x) for n, x in enumerate(args[: len(eqn.invars)])])
            return [x for x, variable in zip(results, eqn.outvars) if is_float(variable)]

        return jax.vjp(function, *[args[n] for n in places])[1](list(args[len(eqn.invars) :]))

    try:
        return trace(pull_back, [atom.aval for atom in (*eqn.invars, *filter(is_float, eqn.outvars))])
    except NotImplementedError:
        return None


def is_implicit(step: Step) -> bool:
    """Whether a psum is one that a gradient made."""
    kinds = [type(mark) for mark, _ in step.marks]
    return primitives.is_psum(step.primitive) and Sum in kinds and Gradient in kinds


def is_mean(step: Step, sizes: Mapping[Hashable, int]) -> bool:
    """Whether a psum is half of a pmean: all that it gives, or all that it takes, is divided by the device count."""
    count = math.prod(sizes.get(axis, 1) for axis in step.eqn.params["axes"])
    after = [each for node in step.results for each in _next_steps(node)]
    before = [origin(node).step for node in step.operands]
    return any(steps and all(each and _divides(each, count) for each in steps) for steps in (after, before))


def _next_steps(node: Node) -> list[Step | None]:
    steps: list[Step | None] = [None] * (node in node.scope.graph.top.outputs)
    for edge in node.readers:
        is_passed = edge.kind is Kind.PASSES or edge.step and edge.step.primitive in (jx.pvary_p, jx.convert_p)
        steps += (
            _next_steps(edge.target)
            if is_passed and edge.step and edge.step.primitive not in (jx.scan_p, jx.while_p)
            else [edge.step]
        )
    return steps


def _divides(step: Step, count: int) -> bool:
    if step.primitive is jx.div_p:
        return scalar_at(step.operands[1]) == count
    factors = [scalar_at(node) for node in step.operands] if step.primitive is jx.mul_p else []
    return any(factor is not None and np.isclose(float(np.real(factor)) * count, 1, rtol=1e-2) for factor in factors)


class Cotangent(NamedTuple):
    """One that the rule takes."""

    node: Node
    own: Axes
    """Its type as the rule was written."""
    actual: Axes
    summed: Axes


class Output(NamedTuple):
    """A cotangent that the rule gives."""

    node: Node
    operand: Axes
    """The operand's type as the rule was written."""
    actual: Axes


class Plan(NamedTuple):
    dropped: Axes
    """Along these, the sums that the rule's own gradients make are left out."""
    masks: Sequence[Axes]
    """Along these, each cotangent that comes in is turned into shares."""
    shares: Sequence[Axes]
    """Along these, each one that goes out is a share. Along any other it is whole."""


class Rule:
    def __init__(self, variance: Variance, cotangents: Sequence[Cotangent], outputs: Sequence[Output]) -> None:
        self._variance, self._cotangents, self._outputs = variance, cotangents, outputs
        self._leaves = variance.graph.leaves()
        self._linear = reached([each.node for each in cotangents], carries_floats)

    def refuse_second_sums(self) -> None:
        variance = self._variance
        for step in self._leaves:
            if not primitives.is_psum(step.primitive) or is_implicit(step) or _is_marked(step, Sum):
                continue
            operands = [node for node in step.operands if node in self._linear]
            twice = union(self._exchanges(step) & variance.split - variance.axes(node) for node in operands)
            if twice and not is_mean(step, variance.sizes):
                raise ValueError(
                    f"The backward rule's psum at {line_of(step.eqn.source_info)} is ambiguous. With the check on, "
                    f"its cotangent has been summed along {_names(twice)} already, and with the check off it has not. "
                    "Remove that psum, or make it a pmean. In place of a custom_vjp that is the identity with a psum "
                    "backward, use jaxshim.pvary."
                )

    def depends_on_the_check(self) -> bool:
        """With the check off, a replicated value's cotangent comes as shares, and is summed after the rule."""
        variance = self._variance
        for axis in variance.split:
            whole = reached([each.node for each in self._cotangents if axis not in each.own], carries_floats)
            sums = [s for s in self._leaves if axis in self._exchanges(s) and primitives.is_psum(s.primitive)]
            totals = [step for step in sums if not is_mean(step, variance.sizes)]
            summed = reached(node for step in totals for node in step.results)
            if any(node in whole for step in totals for node in step.operands) or nonlinear_step(variance.graph, whole):
                return True
            if any(each.node in summed and axis not in each.operand for each in self._outputs):
                return True
        return False

    def plan(self, implicit: Axes, is_strict: bool) -> Plan:
        """`is_strict` refuses a whole cotangent for a varying operand, as `check_vma` does, if a psum made it."""
        dropped, masks, shares = NO_AXES, [NO_AXES] * len(self._cotangents), [NO_AXES] * len(self._outputs)
        for axis in self._variance.mesh_axes:
            drops, masked, is_share = self._along(axis, axis in implicit, is_strict)
            dropped |= {axis} if drops else NO_AXES
            masks = [axes | {axis} if each in masked else axes for axes, each in zip(masks, self._cotangents)]
            shares = [axes | {axis} if flag else axes for axes, flag in zip(shares, is_share)]
        return Plan(dropped, masks, shares)

    def _along(self, axis: Hashable, saves_a_sum: bool, is_strict: bool) -> tuple[bool, list[Cotangent], list[bool]]:
        varies = lambda node, sense=Sense.TYPED: axis in self._variance.axes(node, sense)
        if axis not in self._variance.split:
            return False, [], [varies(output.node) for output in self._outputs]
        exchanges = [step for step in self._leaves if axis in self._exchanges(step)]
        sums = [step for step in exchanges if _is_marked(step, Sum)]
        by_hand = [step for step in exchanges if step not in sums]
        after_exchange = reached(node for step in by_hand for node in step.results)
        shares = [output.node for output in self._outputs if varies(output.node) and axis not in output.operand]
        if shares and saves_a_sum:
            _refuse(axis, "gives each device's share, but its forward rule has saved a gradient that is summed")
        if any(node in after_exchange and not varies(node, Sense.DATA) for node in shares):
            _refuse(axis, "gives a cotangent that it has summed itself, but that is typed as each device's share")
        is_trapped = any(varies(node) for step in sums for node in step.scope.predicates)
        is_widened = any(axis in each.actual - each.operand for each in self._outputs)
        drops = bool(shares) or is_trapped or is_widened
        whole = [each for each in self._cotangents if axis not in each.own | each.summed]
        given = [each for each in whole if axis in each.actual]
        masked = [each for each in whole if each not in given and self._meets(each.node, shares, sums if drops else [])]
        from_whole = reached([each.node for each in (*given, *masked)], carries_floats)
        from_sums = reached([node for step in sums if drops for node in step.results], carries_floats)
        is_split = from_whole | from_sums
        if any(node in is_split for step in by_hand for node in step.operands):
            _refuse(axis, "applies a collective to a cotangent that has not been summed yet")
        # A rule that gives shares means what it would on a varying operand. Any other must keep its value.
        self._require_linear(axis, from_whole if shares else is_split, keeps_value=not shares)
        not_zero = self._nonzero(set())
        for output in self._outputs:
            if varies(output.node) or output.node in is_split or output.node not in not_zero:
                continue
            if axis in output.actual - output.operand and given and output.node not in after_exchange:
                _refuse(axis, "gives a cotangent that does not depend on the one that it takes")
            totals = [
                step
                for step in by_hand
                if primitives.is_psum(step.primitive) and not is_mean(step, self._variance.sizes)
            ]
            if is_strict and axis in output.operand and output.node in reached(n for s in totals for n in s.results):
                _refuse(axis, "sums the cotangent of an operand that varies, which would then be summed again")
        return drops and bool(sums), masked, [varies(each.node) or each.node in is_split for each in self._outputs]

    def _meets(self, node: Node, shares: Sequence[Node], sums: Sequence[Step]) -> bool:
        later = reached([node], carries_floats)
        with_sums = reached([each for step in sums for each in step.results], carries_floats)
        return any(each in later for each in shares) or bool(later & with_sums)

    def _require_linear(self, axis: Hashable, split: set[Node], keeps_value: bool) -> None:
        """Applying the rule to each share and adding up must give what applying it to their sum does."""
        if step := nonlinear_step(self._variance.graph, split):
            _refuse(
                axis,
                f"needs the summed cotangent for the {step.primitive} at "
                f"{line_of(step.eqn.source_info) or current_line()}",
            )
        differs = any(axis in self._variance.axes(node, Sense.DATA) for node in split)
        if keeps_value and split and (differs or split & self._nonzero(split)):
            _refuse(axis, "combines the summed cotangent with other values")

    def _nonzero(self, split: set[Node]) -> set[Node]:
        return nonzero(self._variance.graph, split, lambda step: _is_marked(step, Sum) and step.results[0] in split)

    def _exchanges(self, step: Step) -> Axes:
        return primitives.exchange_axes(step.primitive, step.eqn.params, self._variance.mesh_axes)


def _is_marked(step: Step, kind: type[Mark]) -> bool:
    """By a mark of its own scope. One on the equation around it may stem from an earlier transpose."""
    return any(isinstance(mark, kind) and scope is step.scope for mark, scope in step.marks)


def _names(axes: Axes) -> str:
    return ", ".join(sorted(map(repr, axes)))


def _refuse(axis: Hashable, reason: str) -> NoReturn:
    raise ValueError(
        f"jaxshim cannot give the gradient of the custom derivative at {current_line()} along the axis {axis!r}: "
        f"its backward rule {reason}. If it stands under a predicate that varies, call it before the branch or loop. "
        f"Otherwise apply jaxshim.pvary(..., {axis!r}) to its operands, and let the rule give each device's own "
        "cotangent."
    )
