"""Give a traced body new input types without running its Python again.

With the rules of `primitives` in place, evaluating a jaxpr on wider operands adds the casts
that are now missing and skips those that are now needless. Each result is cached, so nested
bodies cost time in proportion to their depth.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from jaxshim.patches._control_flow import Rule, Typing
from jaxshim.patches._jaxprs import Axes, Params, cached_per_jaxpr, opened
from jaxshim.patches.vma._tracker import axes_of, cast, config, core, trace, varying, widened


def input_axes(jaxpr: Any) -> tuple[Axes, ...]:
    return tuple(varying(variable.aval) for variable in opened(jaxpr).invars)


def result_axes(jaxpr: Any) -> tuple[Axes, ...]:
    return tuple(varying(variable.aval) for variable in opened(jaxpr).outvars)


def infer(jaxpr: Any, inputs: tuple[Axes, ...]) -> tuple[Axes, ...]:
    return result_axes(retype(jaxpr, inputs, ()))


def retype(jaxpr: Any, inputs: tuple[Axes, ...], results: tuple[Axes, ...]) -> Any:
    """The jaxpr whose inputs and results vary along at least these axes."""
    if any(wanted - axes for wanted, axes in zip(inputs, input_axes(jaxpr))):
        jaxpr = _retraced(jaxpr, inputs, result_axes(jaxpr))
    if any(wanted - axes for wanted, axes in zip(results, result_axes(jaxpr))):
        jaxpr = _retraced(jaxpr, inputs, results)
    return jaxpr


@cached_per_jaxpr
def _retraced(jaxpr: Any, inputs: tuple[Axes, ...], results: tuple[Axes, ...]) -> Any:
    def evaluate(*args: Any) -> list[Any]:
        return list(map(cast, core.eval_jaxpr(opened(jaxpr), getattr(jaxpr, "consts", ()), *args), results))

    avals = [widened(variable.aval, axes) for variable, axes in zip(opened(jaxpr).invars, inputs)]
    with config.auto_pcast(True) if hasattr(config, "auto_pcast") else contextlib.nullcontext():
        traced = trace(evaluate, avals, opened(jaxpr).debug_info)
    return traced if type(traced) is type(jaxpr) else traced.jaxpr


def typing_of(rule: Rule, operands: Sequence[Any], recorded: Sequence[Axes], params: Params) -> Typing:
    """An operand varies along its own axes, and along those that the body was traced with."""
    return rule(infer, [axes_of(operand) | axes for operand, axes in zip(operands, recorded)], params)


def bind_typed(bind: Callable[..., Any], operands: Sequence[Any], typing: Typing) -> Any:
    return bind(*map(cast, operands, typing.operands), **typing.new_params(retype))
