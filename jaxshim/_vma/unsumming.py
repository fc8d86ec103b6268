"""Evaluate equations without the sums that gradients made, so that those give each device's own share."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from jaxshim._jax import vma
from jaxshim._jax.jaxprs import Axes, Value, evaluate, interpret, is_jaxpr, like, opened, operation_in, trace
from jaxshim._jax.modes import AS_WRITTEN, RETYPING, setting
from jaxshim._jax.operations import expansion
from jaxshim._jax.origins import name_of
from jaxshim._rules.contents import contents_of
from jaxshim._rules.gradients import Sum, is_added_sum

if TYPE_CHECKING:
    from jax._src.core import Jaxpr, JaxprEqn


def call_unsummed(jaxpr: Jaxpr, axes: Axes, args: Sequence[Value]) -> list[Value]:
    return interpret(jaxpr, args, functools.partial(evaluate_unsummed, axes))


def evaluate_unsummed(axes: Axes, eqn: JaxprEqn, operands: Sequence[Value]) -> Sequence[Value]:
    with setting(RETYPING, True), setting(AS_WRITTEN, False):
        return _unsummed(eqn, operands, axes)


def without_unused_sums(jaxpr: Jaxpr) -> Jaxpr:
    """A rule's gradient also sums the cotangents of operands that are not differentiated."""
    body = opened(jaxpr)
    read = {id(atom) for atoms in (body.outvars, *(eqn.invars for eqn in body.eqns)) for atom in atoms}
    is_unused = lambda eqn: _is_sum(eqn, vma.manual_axes()) and read.isdisjoint(map(id, eqn.outvars))
    return like(jaxpr, body.replace(eqns=[eqn for eqn in body.eqns if not is_unused(eqn)]))


def _unsummed(eqn: JaxprEqn, operands: Sequence[Value], axes: Axes) -> Sequence[Value]:
    if _is_sum(eqn, axes):
        rest = tuple(axis for axis in eqn.params["axes"] if axis not in axes)
        return evaluate(eqn.replace(params={**eqn.params, "axes": rest}), operands) if rest else operands
    if not axes or Sum() not in contents_of([eqn]).marks:
        return evaluate(eqn, operands)
    if name_of(eqn.primitive) == "call_hi_primitive":
        return call_unsummed(expansion(operation_in(eqn.params)), axes, operands)
    params = {key: _in_parameter(value, axes) for key, value in eqn.params.items()}
    return evaluate(eqn.replace(params=params), operands)


def _is_sum(eqn: JaxprEqn, axes: Axes) -> bool:
    return is_added_sum(eqn) and not axes.isdisjoint(eqn.params["axes"])


def _in_parameter(value: Any, axes: Axes) -> Any:
    if type(value) is tuple:
        return tuple(_in_parameter(each, axes) for each in value)
    if not is_jaxpr(value):
        return value
    results = vma.result_axes(value)
    evaluate_body = lambda *args: list(map(vma.pvary, call_unsummed(value, axes, args), results))
    traced = trace(evaluate_body, [v.aval for v in opened(value).invars], opened(value).debug_info)
    return traced if type(traced) is type(value) else traced.jaxpr
