"""The rules of custom derivatives, which are hidden until they are traced."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from jaxshim._jax.holders import Kind, holder_of
from jaxshim._jax.jaxprs import (
    NO_AXES,
    Value,
    closed,
    equations,
    evaluate,
    is_differentiable,
    jaxprs_in_params,
    opened,
    trace,
    within,
)
from jaxshim._jax.lines import line_of
from jaxshim._jax.marks import marks_on
from jaxshim._jax.origins import name_of
from jaxshim._jax.releases import jax
from jaxshim._rules import primitives
from jaxshim._rules.gradients import Sum
from jaxshim.uneven._watching import Corrections, Watch

if TYPE_CHECKING:
    from jax._src.core import Jaxpr, JaxprEqn


def has_own_derivative(eqn: JaxprEqn) -> bool:
    if name_of(eqn.primitive) != "custom_jvp_call" and name_of(eqn.primitive) not in primitives.BACKWARD_RULES:
        return False
    return (holder := holder_of(eqn)) is None or holder.kind is not Kind.CHECKPOINT


class Rules:
    def __init__(self, jaxprs: Sequence[Jaxpr]) -> None:
        """Each jaxpr is one variant's."""
        self._traced: dict[int, Jaxpr | None] = {}
        """By the identity of the equation. None if its rule cannot be traced with every operand perturbed."""
        constants = []
        with Watch(Corrections(), NO_AXES).watching():
            for jaxpr in jaxprs:
                eqns = list(_outermost_rules(jaxpr, set()))
                self._traced.update((id(eqn), _rule(eqn)) for eqn in eqns if id(eqn) not in self._traced)
                rules = [rule for eqn in eqns if (rule := self._traced[id(eqn)])]
                constants.append(
                    [e for rule in rules for e in equations(rule) if name_of(e.primitive) == "constant_sum"]
                )
        values = [{eqn.params["constant"].values for eqn in variant} for variant in constants]
        for eqn in (eqn for variant in constants for eqn in variant):
            if not all(eqn.params["constant"].values in each for each in values):
                raise ValueError(
                    f"The psum at {line_of(eqn.source_info)}, in the rule of a custom derivative, takes a number that "
                    "depends on the tile. Compute it outside the rule, and pass it in."
                )

    def of(self, eqn: JaxprEqn) -> Jaxpr | None:
        return self._traced.get(id(eqn))

    def is_unknown(self, eqn: JaxprEqn) -> bool:
        """Whether it has a rule that could not be traced, and so may differ from any other."""
        return id(eqn) in self._traced and self._traced[id(eqn)] is None

    def within(self, eqn: JaxprEqn) -> list[JaxprEqn]:
        """An equation, all that it holds, and all that their rules do. A gradient's own sums move by themselves."""
        held = list(within(eqn))
        return held + [
            each for outer in held if (rule := self.of(outer)) for each in equations(rule) if not marks_on(each, Sum)
        ]


def _outermost_rules(jaxpr: Jaxpr, seen: set[Jaxpr]) -> Iterator[JaxprEqn]:
    seen.add(jaxpr)
    for eqn in opened(jaxpr).eqns:
        if has_own_derivative(eqn):
            yield eqn
        else:
            yield from (
                each
                for inner in jaxprs_in_params(eqn.params)
                if inner not in seen
                for each in _outermost_rules(inner, seen)
            )


def _rule(eqn: JaxprEqn) -> Jaxpr | None:
    try:
        if name_of(eqn.primitive) != "custom_jvp_call":
            return _pullback(eqn)
        thunk = (
            eqn.params.get("jvp_jaxpr_fun") or eqn.params["jvp_jaxpr_thunk"]
        )  # JAX keeps this trace for the gradient.
        operands = eqn.invars[eqn.params["num_consts"] :]
        zeros = [eqn.params["symbolic_zeros"] and not is_differentiable(v.aval) for v in operands]
        return closed(*getattr(thunk, "call_wrapped", thunk)(*zeros)[:2])
    except Exception:  # No gradient may ever be taken. If one is, `constant-sums` checks it when it is lowered.
        return None


def _pullback(eqn: JaxprEqn) -> Jaxpr:
    """From an equation's operands and its float results' cotangents, to those of its float operands.

    Values that a custom_vjp closes over come first and get none.
    """
    is_float = lambda atom: is_differentiable(atom.aval)
    places = [n for n, atom in enumerate(eqn.invars) if is_float(atom) and n >= eqn.params.get("num_consts", 0)]

    def pull_back(*args: Value) -> Sequence[Value]:
        def function(*floats: Value) -> list[Value]:
            given = dict(zip(places, floats))
            results = evaluate(eqn, [given.get(n, x) for n, x in enumerate(args[: len(eqn.invars)])])
            return [x for x, variable in zip(results, eqn.outvars) if is_float(variable)]

        return jax.vjp(function, *[args[n] for n in places])[1](list(args[len(eqn.invars) :]))

    return trace(pull_back, [atom.aval for atom in (*eqn.invars, *filter(is_float, eqn.outvars))])
