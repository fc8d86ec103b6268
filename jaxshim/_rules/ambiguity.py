"""Gradients inside a body whose value depends on whether the check is on."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from jaxshim._jax.jaxprs import NO_AXES, Axes, is_variable, union
from jaxshim._jax.marks import current_line, line_of
from jaxshim._rules import primitives
from jaxshim._rules.bodies import Body
from jaxshim._rules.gradients import Gradient, InRule, Link, Sum, Transposed
from jaxshim._rules.graph import Edge, Graph, Kind, Node, Scope, Step, propagate, reached
from jaxshim._rules.variance import Sense, Variance

Taken = tuple[Gradient, Scope]
"""A gradient, at one place from which its jaxpr is called."""


class Finding(NamedTuple):
    taken: Taken
    axis: Hashable
    reason: str
    fixes: str

    def __str__(self) -> str:
        axis, line = repr(self.axis), _line(*self.taken)
        return f"The gradient at {line} {self.reason.format(axis=axis)}\n{self.fixes.format(axis=axis)}"

    def refusal(self) -> ValueError:
        return ValueError(f"{self}\nThe shard_map was called at {current_line()}.")


def _line(gradient: Gradient, scope: Scope) -> str:
    """Newer releases keep no line of the user's for a gradient function that JAX itself calls, as in a solver."""
    line = line_of(gradient.source)
    while not line and scope.holder:
        line, scope = line_of(scope.holder.eqn.source_info), scope.holder.scope
    return line or current_line()


_SUMMED = (
    "is ambiguous along the axis {axis}. Its argument is replicated and its loss is not, so with the check on it is "
    "summed over the devices, and with the check off it is each device's own. The body is valid either way."
)
_DECIDED = (
    "is ambiguous along the axis {axis}. Its argument varies only through a predicate or a trip count, so stock JAX "
    "sums it over the devices, while with the check off it is each device's own."
)
_EITHER_MEANING = (
    "  For the gradient of all devices' data, reduce the loss: lax.pmean(loss, {axis}) or lax.psum(loss, {axis}).\n"
    "  For each device's own gradient, differentiate at jaxshim.pvary(argument, {axis})."
)
_THROUGH_A_PSUM = (
    "has a loss that is summed along the axis {axis}. With check_vma that sum counts once. With the check off, and "
    "before JAX 0.6, it counts once for each device, and this body does not undo that with a pmean."
)
_PORTABLE = (
    "  Differentiate each device's own loss at jaxshim.pvary(argument, {axis}), and reduce the gradient afterwards.\n"
    "  If the loss is the same on all devices, its own part is "
    "jaxshim.pvary(loss, {axis}) / jaxshim.axis_size({axis}).\n"
    "  Or take the gradient outside shard_map."
)


def steps_by_gradient(graph: Graph) -> dict[Taken, list[Step]]:
    found: dict[Taken, list[Step]] = collections.defaultdict(list)
    for step in graph.leaves():
        for mark, scope in step.marks:
            if isinstance(mark, InRule):
                break
            if isinstance(mark, Gradient):
                found[mark, scope].append(step)
    return found


def ambiguous(body: Body) -> Iterator[Finding]:
    """With `check_vma`: each implicit sum that reaches a result, though no claim of replication needs it."""
    variance = body.variance
    gradients = steps_by_gradient(variance.graph)
    for axis in variance.split:
        yield from _needless_sums(
            body, {taken: steps for taken, steps in gradients.items() if axis in taken[0].loss}, axis
        )
    for (gradient, scope), steps in gradients.items():
        arguments, outputs = ([scope.find(link.atom) for link in links] for links in gradient.point or ((), ()))
        decided = union(variance.axes(node, Sense.DECIDED) - variance.axes(node, Sense.STOCK) for node in arguments)
        for axis in decided & variance.split & union(variance.axes(node, Sense.STOCK) for node in outputs):
            if _reaches(body, reached(_results(steps))):
                yield Finding((gradient, scope), axis, _DECIDED, _EITHER_MEANING)


def trapped(variance: Variance) -> Iterator[Finding]:
    """Each implicit sum under a predicate that can differ. No claim can need it, and running it may hang."""
    for (gradient, scope), steps in steps_by_gradient(variance.graph).items():
        for axis in gradient.loss:
            if any(
                axis in variance.axes(node)
                for step in steps
                if _made(step, Sum, axis)
                for node in step.scope.predicates
            ):
                yield Finding((gradient, scope), axis, _SUMMED, _EITHER_MEANING)


def _needless_sums(body: Body, gradients: Mapping[Taken, Sequence[Step]], axis: Hashable) -> Iterator[Finding]:
    variance = body.variance
    sums = {step: taken for taken, steps in gradients.items() for step in steps if _made(step, Sum, axis)}
    bits = {step: 1 << n for n, step in enumerate(sums)}
    # With the check off, the transpose of the user's psum sums. So a sum that leads there is made either way.
    absorbed: dict[Step | None, int] = collections.defaultdict(int)
    for steps in gradients.values():
        own = sum(bits.get(step, 0) for step in steps)
        absorbed.update((step, absorbed[step] | own) for step in steps if _made(step, Transposed, axis))
    changed = propagate(
        {node: bit for step, bit in bits.items() for node in step.results}, lambda e, b: b & ~absorbed[e.step]
    )
    differing = {
        node: bit for step, bit in bits.items() for node in step.results if axis in variance.axes(step.operands[0])
    }
    unsummed = propagate(differing, lambda e, b: 0 if axis in variance.equalized(e.step) else b & ~absorbed[e.step])
    seen = needed = 0
    for node, claim in zip(body.nodes, body.claims):
        seen |= changed.get(node, 0) if node else 0
        needed |= unsummed.get(node, 0) if node and axis in claim else 0
    for taken in dict.fromkeys(taken for step, taken in sums.items() if bits[step] & seen & ~needed):
        yield Finding(taken, axis, _SUMMED, _EITHER_MEANING)


def _made(step: Step, kind: type[Sum | Transposed], axis: Hashable) -> bool:
    """Whether the latest transpose that led to this collective or pvary was of that kind."""
    kinds = [type(mark) for mark, _ in step.marks if isinstance(mark, (Sum, Transposed))]
    return kinds[-1:] == [kind] and axis in step.eqn.params.get("axes", ())


class Types(NamedTuple):
    """How a gradient's arguments, loss and given cotangents vary."""

    arguments: Sequence[Axes]
    loss: Axes
    cotangents: Axes = NO_AXES


def types_in(variance: Variance) -> dict[Gradient, Types]:
    """Of each gradient whose links still hold. JAX breaks them whenever it evaluates a jaxpr again."""
    found = {}
    for gradient, scope in steps_by_gradient(variance.graph):
        if gradient.point and all(_holds(link, scope) for link in gradient.point.outputs):
            arguments, outputs = (
                [variance.axes(scope.find(x.atom), Sense.TYPED) for x in links] for links in gradient.point
            )
            found[gradient] = Types(
                arguments,
                union(outputs),
                union(variance.axes(scope.find(x.atom), Sense.TYPED) for x in gradient.cotangents),
            )
    return found


def _holds(link: Link, scope: Scope) -> bool:
    return link.atom is None or not is_variable(link.atom) or scope.find(link.atom) is not None


def unsummed(body: Body, types: Mapping[Gradient, Types]) -> Iterator[Finding]:
    """Without `check_vma`: each gradient that would be an implicit sum with it, and that reaches a result."""
    for gradient, scope in steps_by_gradient(body.variance.graph):
        arguments, loss, _ = types.get(gradient, Types((), NO_AXES))
        for axis in loss & body.variance.split:
            results = [scope.find(link.atom) for link, axes in zip(gradient.results, arguments) if axis not in axes]
            if _reaches(
                body, reached(node for node in results if node and axis in body.variance.axes(node, Sense.TYPED))
            ):
                yield Finding((gradient, scope), axis, _SUMMED, _EITHER_MEANING)


def overcounted(body: Body, types: Mapping[Gradient, Types]) -> Iterator[Finding]:
    """Without `check_vma`: each gradient of a replicated loss that would have another value with it.

    Each device then starts a cotangent of its own, so the mean over the devices is what `check_vma` gives.
    """
    variance = body.variance
    for (gradient, scope), steps in steps_by_gradient(variance.graph).items():
        arguments, loss, cotangents = types.get(gradient, Types([variance.mesh_axes], NO_AXES))
        for axis in variance.split - loss:
            seeds = _results(step for step in steps if _made(step, Transposed, axis))
            is_replicated = axis not in union(arguments) | cotangents
            if is_replicated and any(axis in variance.axes(node, Sense.DATA) for node in _results(steps)):
                seeds = [node for node in _results(steps) if axis in variance.axes(node, Sense.DATA)]
            if _reaches(body, _before_a_mean(seeds, set(steps), axis) if is_replicated else reached(seeds)):
                yield Finding((gradient, scope), axis, _THROUGH_A_PSUM, _PORTABLE)


def _before_a_mean(seeds: Sequence[Node], steps: set[Step], axis: Hashable) -> set[Node]:
    """What stems from the seeds, other than through linear steps and then a psum."""

    def is_linear(edge: Edge) -> bool:
        step = edge.step
        return (
            edge.kind is Kind.PASSES
            or step in steps
            or edge.kind is Kind.COMPUTES
            and step is not None
            and primitives.is_linear(step.primitive)
        )

    is_sum = lambda edge: (
        edge.step not in steps and primitives.is_psum(edge.step.primitive) and axis in edge.step.eqn.params["axes"]
    )
    shares = reached(seeds, lambda edge: is_linear(edge) and not is_sum(edge))
    is_square = lambda edge: (
        edge.step not in steps and edge.step.primitive in primitives.products() and shares >= set(edge.step.operands)
    )
    return shares | reached(
        edge.target for node in shares for edge in node.readers if not is_linear(edge) or is_square(edge)
    )


def _results(steps: Iterable[Step]) -> list[Node]:
    return [node for step in steps for node in step.results]


def _reaches(body: Body, nodes: set[Node]) -> bool:
    return not nodes.isdisjoint(body.nodes)
