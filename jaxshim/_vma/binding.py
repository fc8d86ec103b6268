"""One rule for every primitive: each operand gets a pvary to their common axes, and results vary along them.

The rule runs as each primitive is bound, so it also holds when JAX evaluates a jaxpr on operands that vary
along other axes than it was traced with. Patches put their own rules in BIND_RULES and RESULT_RULES.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from types import MethodType
from typing import TYPE_CHECKING, Any

from jaxshim._engine.edits import Edit, Switch, assign, entry, find, shadow, shared, wrap
from jaxshim._jax import vma
from jaxshim._jax.jaxprs import (
    Axes,
    Params,
    Value,
    called,
    equations,
    is_differentiable,
    is_ref,
    jaxprs_in_params,
    opened,
    union,
    unwrapped,
)
from jaxshim._jax.names import jx
from jaxshim._jax.vma import axes_of, manual_axes, varying, widened
from jaxshim._rules import gradients, primitives
from jaxshim._rules.identities import pvary_later
from jaxshim._rules.primitives import DECLARED, is_from_jax, named_axes
from jaxshim._vma import hooks
from jaxshim._vma.foreign import handles_varying_axes
from jaxshim._vma.modes import RETYPING
from jaxshim._vma.retyping import VMA

if TYPE_CHECKING:
    from jax._src.core import AbstractValue, Primitive, Var

Bind = Any
"""JAX's own `bind`, as a method of the primitive."""
BindRule = Callable[[Bind, Sequence[Value], Params], Any]
ResultRule = Callable[[Callable[..., Any], Sequence["AbstractValue"], Params], Any]
"""Gets JAX's own abstract evaluation, and the operands' types and the parameters."""

BIND_RULES: dict[Hashable, BindRule] = {}
RESULT_RULES: dict[Primitive, ResultRule] = {}
OPERAND_RULES: dict[str, Callable[[Primitive, Sequence[Value]], Sequence[Value]]] = {}
"""Each sees the operands first, and in a body with the check off too."""
BEFORE_SCAN: dict[str, Callable[[Sequence[Value], Params], Sequence[Value]]] = {}
"""Each may widen a scan's operands, before its rule retypes the body for them."""
WITH_REFS = object()
"""The key of the rule for any primitive that takes a ref."""


def _checked_bind(original: Callable[..., Any], switch: Switch) -> Callable[..., Any]:
    flag = jx.check_flag

    def bind(primitive: Primitive, /, *operands: Value, **params: Any) -> Any:
        for prepare in OPERAND_RULES.values():
            operands = prepare(primitive, operands)  # type: ignore[assignment]
        if not flag.value or not switch or _needs_nothing(primitive, operands, params):
            return original(primitive, *operands, **params)
        rule = BIND_RULES[WITH_REFS] if WITH_REFS in BIND_RULES and _takes_refs(operands) else bind_by_rule
        return rule(MethodType(original, primitive), operands, params)

    return bind


def _needs_nothing(primitive: Primitive, operands: Sequence[Value], params: Params) -> bool:
    """A short cut for the bulk of all operations."""
    if primitives.is_arithmetic(primitive):
        if len(operands) == 2:
            return axes_of(operands[0]) == axes_of(operands[1])
        return len(operands) < 2 or len(set(map(axes_of, operands))) < 2
    if primitive is jx.jit_p:
        return _is_typed_as_traced(opened(params["jaxpr"]).invars, operands)
    return primitive is jx.pvary_p and not jx.eager_constant_folding.value and not any(map(axes_of, operands))


def _is_typed_as_traced(inputs: Sequence[Var], operands: Sequence[Value]) -> bool:
    for variable, operand in zip(inputs, operands):
        aval = variable.aval
        if type(aval) is not jx.ShapedArray:
            return False
        if aval is not getattr(operand, "aval", None) and varying(aval) != axes_of(operand):
            return False
    return True


def bind_by_rule(bind: Bind, operands: Sequence[Value], params: Params) -> Any:
    primitive = unwrapped(bind.__self__)
    if primitive in DECLARED:
        axes, _ = DECLARED[primitive].type(union(map(axes_of, operands)), params, manual_axes())
        return _bind_varying(bind, operands, params, axes)
    return (BIND_RULES.get(primitive) or _kind(primitive))(bind, operands, params)


@functools.lru_cache(maxsize=4096)
def _kind(primitive: Primitive) -> BindRule:
    if not is_from_jax(primitive):
        return _bind_foreign
    if primitive in (jx.pvary_p, jx.reduced_vary_cast_p):
        return _bind_missing_pvary
    if primitive is jx.preduced_p:
        return _bind_reduced
    if primitive is jx.vary_unreduced_cast_p:  # A pvary would make each copy of a replicated value count.
        return _bind_as_it_is
    if primitives.is_collective(primitive):
        return bind_collective
    # Each result of these follows one operand, a body that JAX traces afresh, or a patch's own rule.
    typed_elsewhere = (
        *(jx.cond_p, jx.scan_p, jx.while_p, jx.linear_solve_p, jx.custom_lin_p, jx.hijax_p, jx.hijax_linearized_p),
        *(jx.new_ref_p, jx.empty_ref_p, jx.device_put_p, jx.optimization_barrier_p, jx.shard_alike_p),
    )
    if primitive in typed_elsewhere or primitive in primitives.OWN or primitives.is_higher_order(primitive):
        return _bind_as_it_is
    return _bind_native


def _bind_as_it_is(bind: Bind, operands: Sequence[Value], params: Params) -> Any:
    return bind(*operands, **params)


def bind_common(bind: Bind, operands: Sequence[Value], params: Params) -> Any:
    axes = set(map(axes_of, operands))
    return bind(*operands, **params) if len(axes) < 2 else _bind_varying(bind, operands, params, union(axes))


def _bind_varying(bind: Bind, operands: Sequence[Value], params: Params, axes: Axes) -> Any:
    floats_too = vma.inserts_pvary()
    return bind(
        *[vma.pvary(x, axes) if floats_too or not is_differentiable(jx.typeof(x)) else x for x in operands], **params
    )


def _bind_native(bind: Bind, operands: Sequence[Value], params: Params) -> Any:
    key = called(unwrapped(bind.__self__), len(operands), params) if params else None
    if key is None:
        is_kernel = "subfuns" in params or "out_avals" in params
        return bind(*operands, **params) if is_kernel else bind_common(bind, operands, params)
    return bind_call(key, bind, operands, params)


def bind_call(key: str, bind: Bind, operands: Sequence[Value], params: Params) -> Any:
    inputs = tuple(axes_of(operand) | axes for operand, axes in zip(operands, vma.input_axes(params[key])))
    return bind(*map(vma.pvary, operands, inputs), **{**params, key: VMA.retype(params[key], inputs)})


def _bind_missing_pvary(bind: Bind, operands: Sequence[Value], params: Params) -> Any:
    if jx.eager_constant_folding.value:  # A pvary has no value to compute while tracing.
        with jx.eager_constant_folding(False):
            return _bind_missing_pvary(bind, operands, params)
    if not any(axes_of(operand).intersection(params["axes"]) for operand in operands):
        return bind(*operands, **params)
    results = [vma.pvary(operand, frozenset(params["axes"])) for operand in operands]
    if gradients.IN_BODY.get() and not RETYPING.get():
        results = [pvary_later(result, frozenset(params["axes"])) for result in results]
    return results if bind.__self__.multiple_results else results[0]


def _bind_reduced(bind: Bind, operands: Sequence[Value], params: Params) -> Any:
    """A reduced value has an unreduced cotangent, and so does one that has been widened."""
    is_widened = RETYPING.get() and axes_of(operands[0]).intersection(params["axes"])
    return vma.pvary(operands[0], frozenset(params["axes"])) if is_widened else bind(*operands, **params)


def bind_collective(bind: Bind, operands: Sequence[Value], params: Params) -> Any:
    primitive = bind.__self__
    if any(any(vma.reduced_and_unreduced(x.aval)) for x in operands if isinstance(x, jx.Tracer)):
        return bind(*operands, **params)
    axes = named_axes(primitive, params, manual_axes())
    if not primitive.multiple_results:
        axes |= union(map(axes_of, operands))
    return _bind_varying(bind, operands, params, axes)


def _bind_foreign(bind: Bind, operands: Sequence[Value], params: Params) -> Any:
    """Operands are left alone where the primitive's own types hold. Its transpose may count on that."""
    primitive, avals = bind.__self__, list(map(jx.typeof, operands))
    own = vars(primitive).get("abstract_eval")
    if own is None:
        return bind_common(bind, operands, params) if type(primitive) is jx.Primitive else bind(*operands, **params)
    try:
        results, effects = own(*avals, **params)
    except (TypeError, ValueError):  # It insists on matching axes. Any other complaint will come again.
        return bind_common(bind, operands, params)
    return _bind_varying(bind, operands, params, _forgotten(primitive, own, avals, params, results, effects))


def _forgotten(
    primitive: Primitive,
    own: Callable[..., Any],
    avals: Sequence[AbstractValue],
    params: Params,
    results: Any,
    effects: Any,
) -> Axes:
    """The axes that a library's primitive should vary along, if its results do not and it has no rule for them."""
    axes = union(map(varying, avals)) | named_axes(primitive, params, manual_axes())
    axes |= primitives.state_axes(primitive, effects, manual_axes())
    if all(axes <= varying(aval) for aval in (results if primitive.multiple_results else [results])):
        return frozenset()
    is_call = any(
        vma.input_axes(jaxpr) == tuple(map(varying, avals))
        and any(map(primitives.is_psum, (e.primitive for e in equations(jaxpr))))
        for jaxpr in jaxprs_in_params(params)
    )
    return frozenset() if is_call or handles_varying_axes(own, avals, params) else axes


def _takes_refs(operands: Sequence[Value]) -> bool:
    return any(isinstance(operand, jx.Tracer) and is_ref(operand.aval) for operand in operands)


def _needs_widening(primitive: Primitive) -> bool:
    return primitive is not jx.pvary_p


def _abstract_eval(primitive: Primitive, own: Callable[..., Any], /, *avals: AbstractValue, **params: Any) -> Any:
    """Widen the results' types. A pvary afterwards would not do: its transpose is a psum."""
    if primitive in RESULT_RULES:
        return RESULT_RULES[primitive](own, avals, params)
    results, effects = own(*avals, **params)
    axes = union(map(varying, avals))
    if primitive in DECLARED:
        _, axes = DECLARED[primitive].type(axes, params, manual_axes())
        return map_results(lambda aval: vma.with_varying(aval, axes), results), effects
    if not is_from_jax(primitive):
        axes = _forgotten(primitive, own, avals, params, results, effects)
    elif primitive is jx.precv_p:
        axes = named_axes(primitive, params, manual_axes())
    elif _kind(primitive) is not _bind_native or "out_avals" in params or called(primitive, len(avals), params):
        return results, effects
    elif effects or primitive is jx.rng_uniform_p:
        axes |= primitives.state_axes(primitive, effects, manual_axes()) if not any(map(is_ref, avals)) else axes
    return map_results(lambda aval: widened(aval, axes), results), effects


def _random_bits(own: Callable[..., Any], avals: Sequence[AbstractValue], params: Params) -> Any:
    """Before JAX 0.8 it asserts that its key is replicated."""
    results, effects = own(vma.with_varying(avals[0], frozenset()), **params)
    return [widened(aval, varying(avals[0])) for aval in results], effects


def map_results(function: Callable[[AbstractValue], AbstractValue], results: Any) -> Any:
    return [function(aval) for aval in results] if isinstance(results, (list, tuple)) else function(results)


def _typecheck(wrapped: Callable[..., bool], aval: AbstractValue, x: Value, *args: Any, **kwargs: Any) -> bool:
    """With `jax_enable_checks`, evaluating a jaxpr insists on the types that it was traced with."""
    return wrapped(vma.with_varying(aval, axes_of(x)) if vma.is_checking() else aval, x, *args, **kwargs)


@shared
def every_primitive() -> list[Edit]:
    bind, default = find("jax._src.core:Primitive.bind"), find("jax._src.core:Primitive.abstract_eval")
    return [
        jx,
        entry(RESULT_RULES, jx.rng_bit_generator_p, _random_bits),
        assign("jax._src.core:Primitive.bind", lambda switch: hooks.Bind(bind, _checked_bind(bind, switch))),
        wrap("jax._src.core:typecheck", _typecheck),
        assign(
            "jax._src.core:Primitive.abstract_eval",
            functools.partial(hooks.AbstractEval, default, _abstract_eval, _needs_widening),
        ),
    ]


def _same_but_for_axes(wrapped: Callable[..., bool], first: Any, second: Any, *args: Any, **kwargs: Any) -> bool:
    if wrapped(first, second, *args, **kwargs):
        return True
    return vma.is_checking() and wrapped(
        widened(first, varying(second)), widened(second, varying(first)), *args, **kwargs
    )


def leave_axes_to_patch(module: str) -> Edit:
    """Let one module of JAX accept types that differ only in varying axes, where a patch adds each pvary."""
    return shadow(f"{module}:core", typematch=_same_but_for_axes, typecompat=_same_but_for_axes)
