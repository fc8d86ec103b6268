"""Give a traced body new input types without running its Python again.

With the rules of `binding` in place, evaluating a jaxpr on wider operands adds each pvary that is now
missing and skips each that is now needless. Results are cached, so nested bodies cost time in proportion
to their depth.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from jaxshim._jax import vma
from jaxshim._jax.jaxprs import Axes, Params, Value, cached_per_jaxpr, call, like, opened, trace
from jaxshim._jax.marks import marking
from jaxshim._jax.modes import AS_WRITTEN, IN_RULE, RETYPING, setting
from jaxshim._jax.names import jx
from jaxshim._jax.vma import axes_of, input_axes, result_axes
from jaxshim._rules.contents import contents
from jaxshim._rules.control_flow import Rule, Types
from jaxshim._rules.gradients import Added, Gradient
from jaxshim._vma.replaying import call_as_written

if TYPE_CHECKING:
    from jax._src.core import Jaxpr


class Vma:
    """`check_vma`, as the shared rules see it."""

    @property
    def sizes(self) -> Mapping[Hashable, int]:
        return vma.manual_sizes()

    def infer(self, jaxpr: Jaxpr, inputs: Types) -> Types:
        return result_axes(self.retype(jaxpr, inputs, ()))

    def retype(self, jaxpr: Jaxpr, inputs: Types, results: Types = ()) -> Jaxpr:
        """The jaxpr whose inputs and results vary along at least these axes."""
        if any(wanted - axes for wanted, axes in zip(inputs, input_axes(jaxpr))):
            jaxpr = _retraced(jaxpr, inputs, result_axes(jaxpr), AS_WRITTEN.get(), IN_RULE.get())
        if any(wanted - axes for wanted, axes in zip(results, result_axes(jaxpr))):
            jaxpr = _with_results(jaxpr, results)
        return jaxpr


VMA = Vma()


@cached_per_jaxpr
def _retraced(jaxpr: Jaxpr, inputs: Types, results: Types, as_written: bool, _in_rule: bool) -> Jaxpr:
    """The modes are arguments so that the cache tells them apart."""

    def evaluate(*args: Value) -> list[Value]:
        has_gradient = as_written and contents(jaxpr).marked(Gradient)
        return add_pvary((call_as_written if has_gradient else call)(jaxpr, *args), results)

    avals = [vma.widened(variable.aval, axes) for variable, axes in zip(opened(jaxpr).invars, inputs)]
    with contextlib.nullcontext() if jx.auto_pcast is None else jx.auto_pcast(True), setting(RETYPING, True):
        traced = trace(evaluate, avals, opened(jaxpr).debug_info)
    return traced if type(traced) is type(jaxpr) else traced.jaxpr


@cached_per_jaxpr
def _with_results(jaxpr: Jaxpr, results: Types) -> Jaxpr:
    """Append the pvarys, and leave the rest as it is."""
    body = opened(jaxpr)
    tail = opened(trace(lambda *outputs: add_pvary(outputs, results), [atom.aval for atom in body.outvars]))
    atoms = dict(zip(tail.invars, body.outvars))
    eqns = [eqn.replace(invars=[atoms.get(v, v) for v in eqn.invars]) for eqn in tail.eqns]
    return like(jaxpr, body.replace(eqns=[*body.eqns, *eqns], outvars=[atoms.get(v, v) for v in tail.outvars]))


def add_pvary(values: Sequence[Value], axes: Sequence[Axes]) -> list[Value]:
    if all(wanted <= axes_of(value) for value, wanted in zip(values, axes)):
        return list(values)
    with marking(Added()):
        return list(map(vma.pvary, values, axes))


def bind_typed(rule: Rule, recorded: Types, bind: Callable[..., Any], operands: Sequence[Value], params: Params) -> Any:
    """An operand varies along its own axes, and along those that the body was traced with."""
    typing = rule(VMA, tuple(axes_of(operand) | axes for operand, axes in zip(operands, recorded)), params)
    return bind(*add_pvary(operands, typing.operands), **typing.params())
