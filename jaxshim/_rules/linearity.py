"""Whether a graph is linear in some of its values, so that it may run on each device's share before the psum."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from jaxshim._jax.jaxprs import Value, cached_per_jaxpr, is_differentiable, is_variable
from jaxshim._jax.names import jx
from jaxshim._jax.releases import np
from jaxshim._rules import primitives
from jaxshim._rules.graph import Edge, Graph, Kind, Node, Step, reached

if TYPE_CHECKING:
    from jax._src.core import Jaxpr


@cached_per_jaxpr
def is_linear_from(jaxpr: Jaxpr, start: int) -> bool:
    """In its inputs from this one on."""
    graph = Graph.of(jaxpr)
    nodes = reached(graph.top.inputs[start:], carries_floats)
    return not nonlinear_step(graph, nodes) and nodes.union(graph.top.outputs).isdisjoint(nonzero(graph, nodes))


def nonlinear_step(graph: Graph, nodes: set[Node]) -> Step | None:
    divisors = {jx.div_p: 1, jx.triangular_solve_p: 0}
    for step in graph.leaves() if nodes else ():
        places = [n for n, node in enumerate(step.operands) if node in nodes]
        is_product = step.primitive in primitives.products() and len(places) > 1
        is_divisor = divisors.get(step.primitive) in places
        if places and step.results and (is_product or is_divisor or not primitives.is_linear(step.primitive)):
            return step
    return None


def nonzero(graph: Graph, nodes: set[Node], absorbs: Callable[[Step], bool] = lambda _: False) -> set[Node]:
    """The nodes with a term that need not be zero, and that is no multiple of one of `nodes`."""
    scaling = (*primitives.products(), jx.triangular_solve_p)
    is_absorbed = lambda step: step.primitive in scaling and not nodes.isdisjoint(step.operands) or absorbs(step)
    is_cast = lambda step: step.primitive is jx.convert_p and not is_differentiable(step.operands[0].aval)
    making = [step for step in graph.leaves() if is_cast(step) or not primitives.is_linear(step.primitive)]
    seeds = [node for node in graph.nodes if not node.sources and node not in nodes]
    seeds += [node for step in making for node in step.results]
    seeds = [node for node in seeds if is_differentiable(node.aval) and scalar_at(node) != 0]
    return reached(seeds, lambda edge: carries_floats(edge) and not (edge.step and is_absorbed(edge.step)))


def carries_floats(edge: Edge) -> bool:
    aval = getattr(edge.target.aval, "inner_aval", edge.target.aval)
    return edge.kind is not Kind.DECIDES and is_differentiable(aval)


def origin(node: Node) -> Node:
    """Look back through calls, and through steps that change no value."""
    unchanged = (jx.pvary_p, jx.convert_p, jx.broadcast_p, jx.stage_p)
    while len(node.sources) == 1 and (edge := node.sources[0]).step:
        if edge.kind is not Kind.PASSES and edge.step.primitive not in unchanged:
            break
        node = edge.source
    return node


def scalar_at(node: Node) -> Value:
    """The value of a literal, or None."""
    atom = origin(node).atom
    return None if is_variable(atom) or np.ndim(atom.val) else atom.val
