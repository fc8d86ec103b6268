"""Along which axes the operands and results of cond, while and scan vary, for both checks."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from jaxshim._jax.jaxprs import NO_AXES, Axes, Params, is_array, opened, scan_counts, union
from jaxshim._jax.releases import has_vma
from jaxshim._rules.graph import Graph
from jaxshim._rules.variance import Sense, Variance

if TYPE_CHECKING:
    from jax._src.core import Jaxpr

Types = tuple[Axes, ...]


class Check(Protocol):
    """What differs between `check_rep` and `check_vma`."""

    @property
    def sizes(self) -> Mapping[Hashable, int]:
        """Those of the manual axes."""

    def infer(self, jaxpr: Jaxpr, inputs: Types) -> Types:
        """The axes of a jaxpr's results, from those of its inputs."""

    def retype(self, jaxpr: Jaxpr, inputs: Types, results: Types) -> Jaxpr:
        """The jaxpr with each pvary that it needs for inputs and results on these axes."""


class Typing(NamedTuple):
    operands: Types
    """Each operand gets a pvary to these beforehand."""
    results: Types
    params: Callable[[], Params]


Rule = Callable[[Check, Types, Params], Typing]


def type_cond(check: Check, operands: Types, params: Params) -> Typing:
    index, inputs, branches = operands[0], operands[1:], params["branches"]
    columns = zip(*(check.infer(branch, inputs) for branch in branches))
    results = _of_arrays([index | union(column) for column in columns], branches[0])
    retyped = lambda: {**params, "branches": tuple(check.retype(branch, inputs, results) for branch in branches)}
    return Typing(operands, results, retyped)


def type_while(check: Check, operands: Types, params: Params) -> Typing:
    test, body = params["cond_jaxpr"], params["body_jaxpr"]
    split, start = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    test_constants, body_constants = operands[:split], operands[split:start]
    carry = operands[start:]
    while True:
        carry = fixed_point(check, body, body_constants, carry)
        (trip_count,) = check.infer(test, test_constants + carry)
        if (wider := _of_arrays([axes | trip_count for axes in carry], body)) == carry:
            break
        carry = wider
    retyped = lambda: {
        **params,
        "cond_jaxpr": check.retype(test, test_constants + carry, (trip_count,)),
        "body_jaxpr": check.retype(body, body_constants + carry, carry),
    }
    return Typing(test_constants + body_constants + carry, carry, retyped)


def type_scan(check: Check, operands: Types, params: Params) -> Typing:
    body, (start, count) = params["jaxpr"], scan_counts(params)
    constants, sliced = operands[:start], operands[start + count :]
    carry = fixed_point(check, body, constants, operands[start : start + count], sliced)
    inputs = constants + carry + sliced
    results = carry + check.infer(body, inputs)[count:]
    return Typing(inputs, results, lambda: {**params, "jaxpr": check.retype(body, inputs, results)})


def fixed_point(check: Check, body: Jaxpr, before: Types, carry: Types, after: Types = ()) -> Types:
    """The narrowest carry that a step does not widen. Axes are only ever added, so this ends."""
    while True:
        wider = tuple(old | new for old, new in zip(carry, check.infer(body, before + carry + after)))
        if wider == carry:
            return carry
        carry = _looking_ahead(check, body, before + wider + after, len(before), len(carry))


def _looking_ahead(check: Check, body: Jaxpr, inputs: Types, start: int, count: int) -> Types:
    """Follow the axes round the loop in its graph, since a carry may take a step for each of its leaves."""
    if count == 1:
        return inputs[start : start + 1]
    graph = Graph.of(body)
    carry = graph.top.inputs[start : start + count]
    graph.feed_back(carry)
    variance = Variance(graph, dict(zip(graph.top.inputs, inputs)), check.sizes, typed=has_vma())
    return _of_arrays([variance.axes(node, Sense.TYPED) | axes for node, axes in zip(carry, inputs[start:])], body)


def _of_arrays(results: Sequence[Axes], jaxpr: Jaxpr) -> Types:
    """A token has no axes in its type."""
    pairs = zip(results, opened(jaxpr).outvars)
    return tuple(axes if is_array(variable.aval) or not has_vma() else NO_AXES for axes, variable in pairs)
