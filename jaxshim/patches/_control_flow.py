"""Along which axes the operands and results of cond, while and scan vary, for both trackers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jaxshim.patches._jaxprs import Axes, Params, is_differentiable, scan_counts, union

Infer = Callable[[Any, tuple[Axes, ...]], Sequence[Axes]]
"""Gives the axes of a jaxpr's results from those of its inputs."""
Retype = Callable[[Any, tuple[Axes, ...], tuple[Axes, ...]], Any]
"""Gives a jaxpr with the casts that it needs for inputs and results on these axes."""


class Typing(NamedTuple):
    operands: Sequence[Axes]
    """What each operand is cast to beforehand."""
    results: Sequence[Axes]
    new_params: Callable[[Retype], Params]


Rule = Callable[[Infer, Sequence[Axes], Params], Typing]


def type_cond(infer: Infer, operands: Sequence[Axes], params: Params) -> Typing:
    index, branches = operands[0], params["branches"]
    # A cast inside a branch would become a sum that only some devices reach.
    inputs = tuple(
        axes | index if is_differentiable(aval) else axes for axes, aval in zip(operands[1:], branches[0].in_avals)
    )
    results = tuple(index | union(column) for column in zip(*(infer(branch, inputs) for branch in branches)))
    return Typing(
        (index, *inputs),
        results,
        lambda retype: {**params, "branches": tuple(retype(branch, inputs, results) for branch in branches)},
    )


def type_while(infer: Infer, operands: Sequence[Axes], params: Params) -> Typing:
    test, body = params["cond_jaxpr"], params["body_jaxpr"]
    split, start = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    test_constants, body_constants = tuple(operands[:split]), tuple(operands[split:start])

    def step(carry: tuple[Axes, ...]) -> Sequence[Axes]:
        (trip_count,) = infer(test, test_constants + carry)
        return [axes | trip_count for axes in infer(body, body_constants + carry)]

    carry = _fixed_point(step, operands[start:])
    return Typing(
        test_constants + body_constants + carry,
        carry,
        lambda retype: {
            **params,
            "cond_jaxpr": retype(test, test_constants + carry, tuple(infer(test, test_constants + carry))),
            "body_jaxpr": retype(body, body_constants + carry, carry),
        },
    )


def type_scan(infer: Infer, operands: Sequence[Axes], params: Params) -> Typing:
    body, (start, count) = params["jaxpr"], scan_counts(params)
    constants, sliced = tuple(operands[:start]), tuple(operands[start + count :])
    carry = _fixed_point(lambda carry: infer(body, constants + carry + sliced), operands[start : start + count])
    inputs = constants + carry + sliced
    results = (*carry, *infer(body, inputs)[count:])
    return Typing(inputs, results, lambda retype: {**params, "jaxpr": retype(body, inputs, results)})


def _fixed_point(step: Callable[[tuple[Axes, ...]], Sequence[Axes]], initial: Sequence[Axes]) -> tuple[Axes, ...]:
    """The narrowest carry that a step does not widen. Axes are only ever added, so this ends."""
    carry = tuple(initial)
    while (wider := tuple(before | after for before, after in zip(carry, step(carry)))) != carry:
        carry = wider
    return carry
