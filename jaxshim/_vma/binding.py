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
from jaxshim._hooks.calls import every_call, from_the_first_call
from jaxshim._jax import vma
from jaxshim._jax.holders import Holder, Kind, decode
from jaxshim._jax.identities import pvary_later
from jaxshim._jax.jaxprs import (
    Axes,
    Params,
    Value,
    is_differentiable,
    is_ref,
    jaxprs_in_params,
    opened,
    union,
)
from jaxshim._jax.marks import current_marks
from jaxshim._jax.modes import RETYPING
from jaxshim._jax.names import jx
from jaxshim._jax.origins import OWN, has_own_class, name_of, unwrapped
from jaxshim._jax.vma import axes_of, manual_axes, varying, widened
from jaxshim._rules import primitives
from jaxshim._rules.contents import contents
from jaxshim._rules.gradients import Written
from jaxshim._rules.primitives import ARITHMETIC, DECLARED, named_axes
from jaxshim._vma import hooks
from jaxshim._vma.foreign import handles_varying_axes
from jaxshim._vma.retyping import VMA

if TYPE_CHECKING:
    from typing import TypeGuard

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
    name = name_of(primitive)
    if name == "jit":
        return _is_typed_as_traced(opened(params["jaxpr"]).invars, operands)
    if name in ARITHMETIC:
        if len(operands) == 2:
            first, second = getattr(operands[0], "aval", None), getattr(operands[1], "aval", None)
            return first is second or varying(first) == varying(second)
        return len(operands) < 2 or len(set(map(axes_of, operands))) < 2
    if name == "pvary" and len(operands) == 1:
        return not jx.eager_constant_folding.value and axes_of(operands[0]).isdisjoint(params["axes"])
    return False


def _is_typed_as_traced(inputs: Sequence[Var], operands: Sequence[Value]) -> bool:
    array = jx.ShapedArray
    for variable, operand in zip(inputs, operands):
        aval, given = variable.aval, getattr(operand, "aval", None)
        if type(aval) is not array or aval is not given and varying(aval) != varying(given):
            return False
    return True


def bind_by_rule(bind: Bind, operands: Sequence[Value], params: Params) -> Any:
    primitive = unwrapped(bind.__self__)
    if primitive in DECLARED:
        axes, _ = DECLARED[primitive].type(union(map(axes_of, operands)), params, manual_axes())
        return _bind_varying(bind, operands, params, axes)
    return (BIND_RULES.get(primitive) or _kind(primitive))(bind, operands, params)


_TYPED_ELSEWHERE = primitives.PASSING | {
    *("cond", "scan", "while", "custom_linear_solve", "custom_lin", "new_ref", "empty_ref"),
    *("call_hi_primitive", "call_hi_primitive_linearized"),
    "vary_unreduced_cast",  # A pvary would make each copy of a replicated value count.
}
"""Each result of these follows one operand, or a patch's own rule."""


@functools.lru_cache(maxsize=4096)
def _kind(primitive: Primitive) -> BindRule:
    name = name_of(primitive)
    if not name:
        return _bind_foreign
    if name in ("pvary", "reduced_vary_cast"):
        return _bind_missing_pvary
    if name == "preduced":
        return _bind_reduced
    if name in primitives.COLLECTIVES or name in primitives.SELF_TYPED_COLLECTIVES:
        return bind_collective
    if name in _TYPED_ELSEWHERE or primitive in OWN or has_own_class(primitive):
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
    if _is_call(holder := decode(bind.__self__, params)):
        return bind_call(holder, bind, operands, params)
    is_kernel = "subfuns" in params or "out_avals" in params
    return bind(*operands, **params) if is_kernel else bind_common(bind, operands, params)


def _is_call(holder: Holder | None) -> TypeGuard[Holder]:
    return holder is not None and holder.kind in (Kind.CALL, Kind.CHECKPOINT, Kind.CUSTOM)


def bind_call(holder: Holder, bind: Bind, operands: Sequence[Value], params: Params) -> Any:
    (held,), operands = holder.held, list(operands)
    inputs = tuple(axes_of(operands[n]) | axes for n, axes in zip(held.operands, vma.input_axes(held.jaxpr)))
    for position, axes in zip(held.operands, inputs):
        operands[position] = vma.pvary(operands[position], axes)
    return bind(*operands, **holder.with_jaxprs(params, [VMA.retype(held.jaxpr, inputs)]))


def _bind_missing_pvary(bind: Bind, operands: Sequence[Value], params: Params) -> Any:
    if jx.eager_constant_folding.value:  # A pvary has no value to compute while tracing.
        with jx.eager_constant_folding(False):
            return _bind_missing_pvary(bind, operands, params)
    if not any(axes_of(operand).intersection(params["axes"]) for operand in operands):
        return bind(*operands, **params)
    results = [vma.pvary(operand, frozenset(params["axes"])) for operand in operands]
    if current_marks(Written):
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
        vma.input_axes(jaxpr) == tuple(map(varying, avals)) and not contents(jaxpr).names.isdisjoint(primitives.SUMS)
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
    if not (name := name_of(primitive)):
        axes = _forgotten(primitive, own, avals, params, results, effects)
    elif name == "precv":
        axes = named_axes(primitive, params, manual_axes())
    elif _kind(primitive) is not _bind_native or "out_avals" in params or _is_call(decode(primitive, params)):
        return results, effects
    elif effects or name == "rng_uniform":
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


def _new_primitive(wrapped: Any, *args: Any, **kwargs: Any) -> None:
    """A library may keep its primitive's `bind`, to call it later inside shard_map."""
    if not has_own_class(wrapped.__self__):
        from_the_first_call.wake()
    wrapped(*args, **kwargs)


def _method_edits() -> list[Edit]:
    bind, default = find("jax._src.core:Primitive.bind"), find("jax._src.core:Primitive.abstract_eval")
    return [
        assign("jax._src.core:Primitive.bind", lambda switch: hooks.Bind(bind, _checked_bind(bind, switch))),
        wrap("jax._src.core:typecheck", _typecheck),
        assign(
            "jax._src.core:Primitive.abstract_eval",
            functools.partial(hooks.AbstractEval, default, _abstract_eval, _needs_widening),
        ),
    ]


@shared
def every_primitive() -> list[Edit]:
    return [
        every_call,
        entry(RESULT_RULES, jx.rng_bit_generator_p, _random_bits),
        wrap("jax._src.core:Primitive.__init__", _new_primitive),
        from_the_first_call(_method_edits),
    ]


def _same_but_for_axes(wrapped: Callable[..., bool], first: Any, second: Any, *args: Any, **kwargs: Any) -> bool:
    if wrapped(first, second, *args, **kwargs):
        return True
    return vma.is_checking() and wrapped(
        widened(first, varying(second)), widened(second, varying(first)), *args, **kwargs
    )


def leave_axes_to_patch(module: str) -> Edit:
    """Let one module of JAX accept types that differ only in varying axes, where a patch adds each pvary."""
    lenient = shadow(f"{module}:core", typematch=_same_but_for_axes, typecompat=_same_but_for_axes)
    return from_the_first_call(lambda: [lenient])
