"""Turn the psum that follows a backward rule into a pvary of the linear jaxpr, which placement can move.

Only the rule can tell whether the cotangent of a replicated operand needs a sum. So it is traced now, in place of
later, and what it does is kept without that sum:

    y = custom_lin x dx dw          becomes         dv = pvary dw;  y = traced_rule x dx dv
"""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from jaxshim._jax import vma
from jaxshim._jax.jaxprs import Axes, Value, at, cached_per_jaxpr, call, is_array, is_variable, like, opened, trace
from jaxshim._jax.marks import marks_on, unmarked
from jaxshim._jax.names import jx
from jaxshim._jax.origins import OWN, name_of
from jaxshim._jax.releases import jax
from jaxshim._rules.contents import contents
from jaxshim._rules.flow import Frame
from jaxshim._rules.gradients import Mixed, is_absent, is_added_sum, is_linear_input
from jaxshim._rules.linear_jaxprs import LinearValues, is_varying_cond
from jaxshim._rules.widening import pvary_eqn

if TYPE_CHECKING:
    from jax._src.core import Jaxpr, JaxprEqn, Primitive
    from jax.tree_util import PyTreeDef

Order = tuple[Hashable, ...]
"""The manual axes, in the mesh's order."""


def exposed(jaxpr: Jaxpr, is_linear: Sequence[bool], order: Order, inputs: Sequence[Value] = ()) -> Jaxpr:
    """`is_linear` tells of each constant and input, and `inputs` has those of their values that are known."""
    if "custom_lin" not in contents(jaxpr).names:
        return jaxpr
    # The sum for an input with one reader has nowhere to go, so that rule can be traced in its turn.
    readers = collections.Counter(id(atom) for eqn in opened(jaxpr).eqns for atom in eqn.invars)
    settled = {id(variable) for variable in opened(jaxpr).invars if readers[id(variable)] == 1}
    return _rewritten(jaxpr, is_linear, order, inputs, settled) or jaxpr


def _rewritten(
    jaxpr: Jaxpr, is_linear: Sequence[bool], order: Order, inputs: Sequence[Value], settled: Collection[int] = ()
) -> Jaxpr | None:
    frame = LinearValues(frozenset(order)).of(jaxpr, is_linear)
    # A rule may read a residual with NumPy, where that is no tracer.
    concrete = {id(v): x for v, x in zip(frame.inputs, inputs) if not frame.read(v) and not isinstance(x, jx.Tracer)}
    eqns = []
    for eqn in frame.eqns:
        if id(eqn) in frame.inner:
            eqns.append(_with_inner_rewritten(frame, eqn, order))
        else:
            eqns += _traced(frame, eqn, concrete, order) if _may_sum(frame, eqn, settled) else [eqn]
    is_same = all(new is old for new, old in zip(eqns, frame.eqns))
    return None if is_same else like(jaxpr, opened(jaxpr).replace(eqns=eqns))


@cached_per_jaxpr
def _rewritten_once(jaxpr: Jaxpr, is_linear: tuple[bool, ...], order: Order) -> Jaxpr | None:
    """JAX too transposes an inner jaxpr once, however often it is called."""
    if "custom_lin" not in contents(jaxpr).names:
        return None
    return _rewritten(jaxpr, is_linear, order, getattr(jaxpr, "consts", ()))


def _with_inner_rewritten(frame: Frame, eqn: JaxprEqn, order: Order) -> JaxprEqn:
    holder, inner = frame.inner[id(eqn)]
    if is_varying_cond(eqn, holder):  # Its rules are yet to be given wider types.
        return eqn
    flags = lambda each: tuple(bool(each.read(v)) for v in (*opened(each.jaxpr).constvars, *each.inputs))
    jaxprs = [_rewritten_once(each.jaxpr, flags(each), order) or each.jaxpr for each in inner]
    is_same = all(jaxpr is each.jaxpr for jaxpr, each in zip(jaxprs, inner))
    return eqn if is_same else eqn.replace(params=holder.with_jaxprs(eqn.params, jaxprs))


def _may_sum(frame: Frame, eqn: JaxprEqn, settled: Collection[int]) -> bool:
    # Which cotangents are symbolic zeros is known only later.
    if eqn.primitive is not jx.custom_lin_p or eqn.params["symbolic_zeros"]:
        return False
    avals = [atom.aval for atom in (*eqn.invars, *eqn.outvars)]
    if not all(is_array(aval) and not any(vma.reduced_and_unreduced(aval)) for aval in avals):
        return False
    linear = [vma.varying(atom.aval) for atom in eqn.invars if frame.read(atom) and id(atom) not in settled]
    is_mixed = any(vma.varying(aval) - axes for axes in set(linear) for aval in avals)
    return is_mixed or bool(linear and marks_on(eqn, Mixed))


@dataclasses.dataclass(eq=False)
class _Rule:
    jaxpr: Jaxpr
    """From the operands at `residuals` and the cotangents, to those of the operands at `owners` and any logs."""
    residuals: Sequence[int]
    owners: Sequence[int]
    logs: PyTreeDef


def _traced(frame: Frame, eqn: JaxprEqn, concrete: Mapping[int, Value], order: Order) -> list[JaxprEqn]:
    try:
        rule = _trace_rule(frame, eqn, concrete)
    except Exception:  # Then no sum moves. The error comes again if the backward pass reaches this rule.
        return [eqn]
    rule.jaxpr, summed = _without_last_sums(rule.jaxpr, len(rule.owners))
    pvarys = {rule.owners[n]: pvary_eqn(eqn.invars[rule.owners[n]], axes, order, eqn) for n, axes in summed.items()}
    operands = [pvarys[n].outvars[0] if n in pvarys else atom for n, atom in enumerate(eqn.invars)]
    params = {"rule": rule, "out_avals": tuple(result.aval for result in eqn.outvars)}
    # The rule's own equations have its marks.
    return [*pvarys.values(), unmarked(eqn).replace(primitive=_traced_rule_p(), invars=operands, params=params)]


def _trace_rule(frame: Frame, eqn: JaxprEqn, concrete: Mapping[int, Value]) -> _Rule:
    known = {n: concrete[id(atom)] for n, atom in enumerate(eqn.invars) if id(atom) in concrete}
    known.update((n, atom.val) for n, atom in enumerate(eqn.invars) if not is_variable(atom))
    residuals = [n for n, atom in enumerate(eqn.invars) if n not in known and not frame.read(atom)]
    linear, found = [n for n, atom in enumerate(eqn.invars) if frame.read(atom)], list[Any]()
    has_accumulators = eqn.primitive not in jx.transposes

    def transpose(*args: Value) -> list[Value]:
        kind = jx.ValAccum if has_accumulators else jx.UndefinedPrimal
        given = {**known, **dict(zip(residuals, args)), **{n: kind(eqn.invars[n].aval) for n in linear}}
        operands = [given[n] for n in range(len(eqn.invars))]
        with at(eqn):
            table = jx.fancy_transposes if has_accumulators else jx.transposes
            result = table[eqn.primitive](list(args[len(residuals) :]), *operands, **eqn.params)
        cotangents = {n: operands[n].freeze() if has_accumulators else result[n] for n in linear}
        owners = [n for n in linear if not is_absent(cotangents[n])]
        leaves, logs = jax.tree_util.tree_flatten(result if has_accumulators else None)
        found.extend([owners, logs])
        return [*map(cotangents.get, owners), *leaves]

    jaxpr = trace(transpose, [*(eqn.invars[n].aval for n in residuals), *(result.aval for result in eqn.outvars)])
    return _Rule(jaxpr, residuals, *found)


def _without_last_sums(jaxpr: Jaxpr, count: int) -> tuple[Jaxpr, Mapping[int, Axes]]:
    """Those that nothing reads but one of the first `count` outputs. Also their axes, by the output's position."""
    body = opened(jaxpr)
    is_note = lambda eqn: name_of(eqn.primitive) == "note"
    readers = collections.Counter(map(id, body.outvars))
    readers.update(id(atom) for eqn in body.eqns if not is_note(eqn) for atom in eqn.invars)
    sums = {id(eqn.outvars[0]): eqn for eqn in body.eqns if is_added_sum(eqn) and len(eqn.outvars) == 1}
    last = {n: sums[id(v)] for n, v in enumerate(body.outvars[:count]) if id(v) in sums and readers[id(v)] == 1}
    gone = {id(eqn.outvars[0]) for eqn in last.values()}
    eqns = [eqn for eqn in body.eqns if gone.isdisjoint(map(id, (*eqn.invars, *eqn.outvars)))]
    outputs = [last[n].invars[0] if n in last else atom for n, atom in enumerate(body.outvars)]
    axes = {n: frozenset(eqn.params["axes"]) for n, eqn in last.items()}
    return like(jaxpr, body.replace(eqns=eqns, outvars=outputs)), axes


@functools.cache
def _traced_rule_p() -> Primitive:
    """Like `custom_lin`, it can only be transposed."""

    def run(cotangents: Sequence[Value], operands: Sequence[Value], rule: _Rule) -> tuple[dict[int, Value], Any]:
        residuals = [operands[n] for n in rule.residuals]
        residuals = [jx.zeros_like_aval(x.aval) if is_linear_input(x) else x for x in residuals]
        results = call(rule.jaxpr, *residuals, *map(jx.ad.instantiate_zeros, cotangents))
        found = {n: x for n, x in zip(rule.owners, results) if is_linear_input(operands[n])}
        return found, rule.logs.unflatten(results[len(rule.owners) :])

    def transpose(cotangents: Sequence[Value], *operands: Value, rule: _Rule, **_: Any) -> list[Value]:
        return list(map(run(cotangents, operands, rule)[0].get, range(len(operands))))

    def accumulate(cotangents: Sequence[Value], *operands: Value, rule: _Rule, **_: Any) -> Any:
        found, logs = run(cotangents, operands, rule)
        for n, cotangent in found.items():
            operands[n].accum(cotangent)
        return logs

    primitive = jx.Primitive("traced_rule")
    primitive.multiple_results = True
    primitive.def_abstract_eval(lambda *_, out_avals, **__: out_avals)
    if jx.custom_lin_p in jx.transposes:
        jx.transposes[primitive] = transpose
    else:
        jx.fancy_transposes[primitive] = accumulate
    OWN.add(primitive)
    return primitive
