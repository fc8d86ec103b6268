"""What an audit says of one body."""

from __future__ import annotations

from collections.abc import Iterator

from jaxshim._jax.jaxprs import in_order, is_differentiable
from jaxshim._jax.marks import line_of
from jaxshim._jax.releases import has_vma
from jaxshim._rules import ambiguity, primitives
from jaxshim._rules.backward import Cotangent, Output, Rule, pullback
from jaxshim._rules.bodies import Body
from jaxshim._rules.explaining import chain, false_claims
from jaxshim._rules.graph import Graph, Step
from jaxshim._rules.variance import Sense, Variance


def findings(body: Body) -> list[tuple[str, str]]:
    """Each is a kind and a message."""
    if "nodes" not in vars(body) and body.is_hidden():
        raise NotImplementedError("it was traced only to be transposed")
    found = [("false-claim", claim.about(f"Result {n}")) for n, claim in false_claims(body, body.claims).items()]
    found += [("changes-with-check", message) for message in _changes(body)]
    found += [("may-hang", message) for message in _hangs(body)]
    nothing = [] if body.is_checked else [("can-check", "With jaxshim imported, turning the check on changes nothing.")]
    return list(dict.fromkeys(found)) or nothing


def _changes(body: Body) -> Iterator[str]:
    if body.is_checked:
        yield from map(str, ambiguity.ambiguous(body) if has_vma() else ())
        return
    if has_vma():  # Before that, a gradient inside the body means the same with the check on.
        types = ambiguity.types_in(body.variance)
        if unknown := [
            gradient
            for gradient, _ in ambiguity.steps_by_gradient(body.variance.graph)
            if gradient not in types and gradient.point
        ]:
            raise NotImplementedError(f"the arguments of the gradient at {line_of(unknown[0].source)} are out of sight")
        yield from map(str, (*ambiguity.unsummed(body, types), *ambiguity.overcounted(body, types)))
    for step in body.variance.graph.steps:
        if primitives.has_backward_rule(step.primitive, step.eqn.params) and _rule_changes(body.variance, step):
            yield (
                f"The backward rule of the call at {line_of(step.eqn.source_info)} takes or gives the cotangent of a "
                "replicated value. With the check on that is the sum over the devices, and with it off each device's "
                "share, and this rule does not treat the two alike."
            )


def _rule_changes(variance: Variance, step: Step) -> bool:
    operands, results = (
        [variance.axes(node, Sense.TYPED) for node in nodes] for nodes in (step.operands, step.results)
    )
    floats = [
        [axes for axes, node in zip(*pair) if is_differentiable(node.aval)]
        for pair in ((operands, step.operands), (results, step.results))
    ]
    if all(variance.split <= axes for axes in (*floats[0], *floats[1])) or (jaxpr := pullback(step.eqn)) is None:
        return False
    graph = Graph.of(jaxpr)
    inner = Variance(graph, dict(zip(graph.top.inputs, [*operands, *floats[1]])), variance.sizes, typed=False)
    cotangents = [
        Cotangent(node, axes, axes, frozenset()) for node, axes in zip(graph.top.inputs[len(operands) :], floats[1])
    ]
    outputs = [Output(node, axes, axes) for node, axes in zip(graph.top.outputs[::-1], floats[0][::-1])]
    return Rule(inner, cotangents, outputs).depends_on_the_check()


def _hangs(body: Body) -> Iterator[str]:
    variance = body.variance
    for step in variance.graph.leaves():
        axes = (
            primitives.exchange_axes(step.primitive, step.eqn.params, variance.mesh_axes)
            if step.scope.predicates
            else ()
        )
        for predicate in step.scope.predicates if axes else ():
            for axis in in_order(variance.axes(predicate).intersection(axes), body.sizes)[:1]:
                lines = "".join(f"\n  {line}" for line in chain(body, *variance.cause(predicate, axis)))
                yield (
                    f"The {step.primitive} at {line_of(step.eqn.source_info)} waits for every device along the axis "
                    f"{axis!r}, but lies under a predicate or trip count that can differ along it:{lines}\n"
                    f"Move it out of the branch or loop, or apply lax.pmax(..., {axis!r}) to the predicate."
                )
