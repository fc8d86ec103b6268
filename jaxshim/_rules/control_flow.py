"""Along which axes the operands and results of cond, while and scan vary, for both checks."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from jaxshim import _rules
from jaxshim._jax.holders import decoded
from jaxshim._jax.jaxprs import NO_AXES, Axes, Params, is_array, opened, union
from jaxshim._jax.releases import has_vma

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
    holder = decoded("while", params)
    test, body = holder.held[1].jaxpr, holder.held[0].jaxpr
    split, start = holder.held[0].operands[0] if holder.held[0].operands else len(operands), holder.carry.start
    test_constants, body_constants, carry = operands[:split], operands[split:start], operands[start:]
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
    body, places = params["jaxpr"], decoded("scan", params).carry
    constants, sliced = operands[: places.start], operands[places.stop :]
    carry = fixed_point(check, body, constants, operands[places.start : places.stop], sliced)
    inputs = constants + carry + sliced
    results = carry + check.infer(body, inputs)[len(carry) :]
    return Typing(inputs, results, lambda: {**params, "jaxpr": check.retype(body, inputs, results)})


def fixed_point(check: Check, body: Jaxpr, before: Types, carry: Types, after: Types = ()) -> Types:
    """The narrowest carry that a step does not widen. Axes are only ever added, so this ends."""
    while True:
        wider = tuple(old | new for old, new in zip(carry, check.infer(body, before + carry + after)))
        if wider == carry:
            return carry
        carry = _looking_ahead(check, body, before + wider + after, len(before), len(carry))


def _looking_ahead(check: Check, body: Jaxpr, inputs: Types, start: int, count: int) -> Types:
    """Follow the axes round the loop without retyping, since a carry may take a step for each of its leaves."""
    carry = list(inputs[start : start + count])
    if count == 1:
        return tuple(carry)
    variance = _rules.variance.Variance(body, inputs, check.sizes, is_typed=has_vma())
    leaves = [1 << n - start if start <= n < start + count else 0 for n in range(len(inputs))]
    for axis in check.sizes:
        varying = [axis in a | b for a, b in zip(carry, variance.output_axes(_rules.variance.Sense.TYPED))]
        reduces = lambda frame, eqn, axis=axis: any(axis in variance.action(frame, eqn, v).reduces for v in eqn.outvars)
        top = _rules.flow.Reach(stops=reduces).run_over(variance.top, leaves)
        sources, wide, before = (
            list(map(top.read, top.outputs[:count])),
            sum(flag << n for n, flag in enumerate(varying)),
            0,
        )
        while wide != before:
            before, wide = wide, wide | sum(1 << n for n, bits in enumerate(sources) if bits & wide)
        carry = [axes | {axis} if wide >> n & 1 else axes for n, axes in enumerate(carry)]
    return _of_arrays(carry, body)


def _of_arrays(results: Sequence[Axes], jaxpr: Jaxpr) -> Types:
    """A token has no axes in its type."""
    pairs = zip(results, opened(jaxpr).outvars)
    return tuple(axes if is_array(variable.aval) or not has_vma() else NO_AXES for axes, variable in pairs)
