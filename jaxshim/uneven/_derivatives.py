"""The rules of custom derivatives, which are hidden until they are traced."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from jaxshim._jax.holders import checkpoint_params
from jaxshim._jax.jaxprs import closed, equations, is_differentiable, within
from jaxshim._jax.marks import line_of, marks_on
from jaxshim._jax.names import jx
from jaxshim._rules.backward import pullback
from jaxshim._rules.gradients import Sum
from jaxshim._rules.graph import Graph, Step
from jaxshim.uneven._watching import Plan, Watch, constant_p, watching

if TYPE_CHECKING:
    from jax._src.core import Jaxpr, JaxprEqn


def has_own_derivative(eqn: JaxprEqn) -> bool:
    is_checkpoint = checkpoint_params(eqn) is not None
    return (
        eqn.primitive in (jx.custom_jvp_call_p, jx.custom_vjp_call_p, jx.linear_call_p, jx.hijax_p)
        and not is_checkpoint
    )


class Rules:
    def __init__(self, graphs: Sequence[Graph]) -> None:
        self._traced: dict[int, Jaxpr | None] = {}
        """By the identity of the equation. None if its rule cannot be traced with every operand perturbed."""
        constants = []
        with watching(Watch(Plan(), frozenset())):
            for graph in graphs:
                eqns = [
                    step.eqn for step in graph.steps if has_own_derivative(step.eqn) and not _is_inside_a_rule(step)
                ]
                self._traced.update((id(eqn), _rule(eqn)) for eqn in eqns if id(eqn) not in self._traced)
                rules = [rule for eqn in eqns if (rule := self._traced[id(eqn)])]
                constants.append([each for rule in rules for each in equations(rule) if each.primitive is constant_p()])
        values = [{eqn.params["constant"].values for eqn in variant} for variant in constants]
        for eqn in (eqn for variant in constants for eqn in variant):
            if not all(eqn.params["constant"].values in each for each in values):
                raise ValueError(
                    f"The psum at {line_of(eqn.source_info)}, in the rule of a custom derivative, takes a number that "
                    "depends on the tile. Compute it outside the rule, and pass it in."
                )

    def of(self, eqn: JaxprEqn) -> Jaxpr | None:
        return self._traced.get(id(eqn))

    def within(self, eqn: JaxprEqn) -> list[JaxprEqn]:
        """An equation, all that it holds, and all that their rules do. A gradient's own sums move by themselves."""
        held = list(within(eqn))
        return held + [
            each for outer in held if (rule := self.of(outer)) for each in equations(rule) if not marks_on(each, Sum)
        ]


def _is_inside_a_rule(step: Step) -> bool:
    holder = step.scope.holder
    return holder is not None and (has_own_derivative(holder.eqn) or _is_inside_a_rule(holder))


def _rule(eqn: JaxprEqn) -> Jaxpr | None:
    try:
        if eqn.primitive is jx.custom_jvp_call_p:  # JAX keeps this trace for the gradient.
            thunk = eqn.params.get("jvp_jaxpr_fun") or eqn.params["jvp_jaxpr_thunk"]
            zeros = [
                eqn.params["symbolic_zeros"] and not is_differentiable(v.aval)
                for v in eqn.invars[eqn.params["num_consts"] :]
            ]
            return closed(*getattr(thunk, "call_wrapped", thunk)(*zeros)[:2])
        return pullback(eqn)
    except Exception:  # No gradient may ever be taken. If one is, `constant-sums` checks it when it is lowered.
        return None
