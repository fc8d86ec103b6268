"""Why a result varies, in the user's own lines, and what to do about it."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from jaxshim._jax.jaxprs import Axes, in_order
from jaxshim._jax.marks import current_line, line_of
from jaxshim._jax.names import jx
from jaxshim._rules import primitives
from jaxshim._rules.bodies import Body
from jaxshim._rules.graph import Edge, Kind, Node, Step

_MOST_LINES = 6


class FalseClaim:
    """No tuple, since it stands as a leaf in the tree of results."""

    def __init__(self, body: Body, node: Node, axes: Axes) -> None:
        self._reasons = [why(body, node, axis) for axis in in_order(axes, body.sizes)]

    def about(self, result: str) -> str:
        return "\n".join(f"{result} {reason}" for reason in self._reasons)


def false_claims(body: Body, claims: Sequence[Axes]) -> dict[int, FalseClaim]:
    unproven = [(node, claim & body.variance.axes(node)) for node, claim in zip(body.nodes, claims)]
    return {position: FalseClaim(body, node, axes) for position, (node, axes) in enumerate(unproven) if node and axes}


def why(body: Body, node: Node, axis: Hashable) -> str:
    root, path = body.variance.cause(node, axis)
    lines = "".join(f"\n  {line}" for line in chain(body, root, path))
    fix = _fix(root, path, repr(axis))
    return f"is claimed to be replicated along the axis {axis!r}, but can differ along it:{lines}\n{fix}"


def chain(body: Body, root: Node, path: list[Edge]) -> list[str]:
    """Where a difference begins, each predicate that passes it on, and some of the lines in between."""
    lines = {(line_of(root.step.eqn.source_info) if root.step else current_line()): _beginning(body, root)}
    decisions = {}
    for edge in path:
        if edge.step is None:
            continue
        line = line_of(edge.step.eqn.source_info)
        if edge.kind is Kind.DECIDES:
            decisions[line] = f"it decides the {'branch' if edge.step.primitive is jx.cond_p else 'trip count'} here"
        if line and (edge.kind is not Kind.PASSES):
            lines.setdefault(line, f"it passes through {edge.step.primitive}")
    first, *rest = lines
    plain = [line for line in rest if line not in decisions]
    kept = {*decisions, *plain[: _MOST_LINES // 2], *plain[-(_MOST_LINES // 2) :]}
    start = [f"{first}: {lines[first]}", *([f"{first}: {decisions[first]}"] if first in decisions else [])]
    return start + [f"{line}: {decisions.get(line, lines[line])}" for line in rest if line in kept]


def _beginning(body: Body, root: Node) -> str:
    if root.step:
        return f"{_name(root.step)} gives each device a value of its own"
    if root not in body.inputs:
        return "the body closes over a value that varies"
    return f"the call's array argument {body.inputs.index(root)} is split by in_specs"


def _name(step: Step) -> str:
    is_known = primitives.is_collective(step.primitive) or step.primitive is jx.rng_uniform_p
    return str(step.primitive) if is_known else f"the callback or primitive {step.primitive}"


def _fix(root: Node, path: list[Edge], axis: str) -> str:
    keep = f"To keep each device's own result, name {axis} in its out_specs."
    if any(edge.kind is Kind.DECIDES for edge in path):
        return f"If the devices must decide alike, apply lax.pmax(..., {axis}) to that predicate or bound. {keep}"
    if root.step is None:
        return f"Combine the devices' values with lax.psum, lax.pmean or lax.all_gather along {axis}. {keep}"
    if primitives.is_collective(root.step.primitive):
        return f"If the devices end up agreeing, show it with lax.pmax(result, {axis}). {keep}"
    return (
        f"If it gives the same on every device, apply lax.pmax(..., {axis}) to what it gives, or describe a primitive "
        f"of your own with jaxshim.declare_primitive. {keep}"
    )
