"""One rule for every primitive: operands are cast to their common axes, and results vary along them.

The rule runs as each primitive is bound, so it also holds when JAX evaluates a jaxpr on operands
that vary along other axes than it was traced with. The other patches for this tracker build on
that, and put their own rules in BIND_RULES and RESULT_RULES.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

from jaxshim._edits import Edit, assign, entry, find, uses, wrap
from jaxshim._patch import Patch
from jaxshim.patches._jaxprs import Axes, Params, held_jaxprs, is_differentiable, is_jaxpr, opened, union
from jaxshim.patches._primitives import (
    DECLARED,
    effect_axes,
    is_arithmetic,
    is_collective,
    is_from_jax,
    is_higher_order,
    named_axes,
)
from jaxshim.patches._probing import data, expect, gradient, jax, np
from jaxshim.patches._sums import summed_axes
from jaxshim.patches.vma import _hooks, _retyping, _tracker
from jaxshim.patches.vma._own_rules import reads_varying_axes
from jaxshim.patches.vma._tracker import axes_of, cast, core, manual_axes, varying, widened

BindRule = Callable[[Any, Sequence[Any], Params], Any]
"""Gets JAX's own `bind`, which is a method of the primitive, and the operands and parameters."""
ResultRule = Callable[[Callable[..., Any], Sequence[Any], Params], Any]
"""Gets JAX's own abstract evaluation, and the operands' types and the parameters."""

BIND_RULES: dict[str, BindRule] = {}
RESULT_RULES: dict[str, ResultRule] = {}
WITH_REFS = "any primitive that takes a ref"

# Each result of these follows one operand, or a body that JAX traces afresh.
_TYPED_BY_JAX = {
    *("call_hi_primitive", "call_hi_primitive_linearized", "cond", "custom_lin", "pallas_call", "scan", "while"),
    *("array_ref", "empty_ref", "new_ref"),
    *("device_put", "optimization_barrier", "shard_alike"),
}
_CASTS = ("pvary", "reduced_vary_cast", "reduced_vary_cast_p")
_HOLD_A_COMBINER = ("reduce", "reduce_window")


def checked_bind(original: Callable[..., Any]) -> Callable[..., Any]:
    flag = _tracker.check_flag()

    def bind(primitive: Any, /, *operands: Any, **params: Any) -> Any:
        if not flag.value or _needs_nothing(primitive, operands, params):
            return original(primitive, *operands, **params)
        rule = BIND_RULES[WITH_REFS] if WITH_REFS in BIND_RULES and _takes_refs(operands) else bind_by_rule
        return rule(MethodType(original, primitive), operands, params)

    return bind


def _needs_nothing(primitive: Any, operands: Sequence[Any], params: Params) -> bool:
    """A short cut for the bulk of all operations."""
    if _is_simple(primitive):
        return len(operands) < 2 or len(set(map(axes_of, operands))) < 2
    if not is_from_jax(primitive):
        return False
    if primitive.name == "jit":
        return _is_typed_as_traced(opened(params["jaxpr"]).invars, operands)
    return primitive.name == "pvary" and not any(map(axes_of, operands)) and not _tracker.folds_constants()


def _is_typed_as_traced(inputs: Sequence[Any], operands: Sequence[Any]) -> bool:
    for variable, operand in zip(inputs, operands):
        aval = variable.aval
        if type(aval) is not core.ShapedArray:
            return False
        if aval is not getattr(operand, "aval", None) and varying(aval) != axes_of(operand):
            return False
    return True


@functools.lru_cache(maxsize=4096)
def _is_simple(primitive: Any) -> bool:
    """Whether it is plain arithmetic, which needs nothing if its operands vary alike."""
    return is_arithmetic(primitive) and _kind(primitive) is _bind_native and primitive.name != "composite"


def bind_by_rule(bind: Any, operands: Sequence[Any], params: Params) -> Any:
    primitive = bind.__self__
    if primitive in DECLARED:
        axes, _ = DECLARED[primitive].type(union(map(axes_of, operands)), params, manual_axes())
        return _bind_cast(bind, operands, params, axes)
    if primitive.name in BIND_RULES and is_from_jax(primitive):
        return BIND_RULES[primitive.name](bind, operands, params)
    return _kind(primitive)(bind, operands, params)


@functools.lru_cache(maxsize=4096)
def _kind(primitive: Any) -> BindRule:
    if not is_from_jax(primitive):
        return _bind_foreign
    if primitive.name in _TYPED_BY_JAX or is_higher_order(primitive):
        return lambda bind, operands, params: bind(*operands, **params)
    if primitive.name in _CASTS:
        return _bind_missing_cast
    return bind_collective if is_collective(primitive) else _bind_native


def bind_common(bind: Any, operands: Sequence[Any], params: Params) -> Any:
    axes = set(map(axes_of, operands))
    return bind(*operands, **params) if len(axes) < 2 else _bind_cast(bind, operands, params, union(axes))


def _bind_cast(bind: Any, operands: Sequence[Any], params: Params, axes: Axes) -> Any:
    automatic = _tracker.casts_automatically()
    return bind(
        *[cast(x, axes) if automatic or not is_differentiable(core.typeof(x)) else x for x in operands], **params
    )


def _bind_native(bind: Any, operands: Sequence[Any], params: Params) -> Any:
    key = _called(bind.__self__, operands, params) if params else None
    if key is None:
        return bind(*operands, **params) if "subfuns" in params else bind_common(bind, operands, params)
    recorded = _retyping.input_axes(params[key])
    inputs = tuple(axes_of(operand) | axes for operand, axes in zip(operands, recorded))
    if bind.__self__.name == "linear_call":  # Its transpose is the user's, and has no sum.
        inputs = (union(inputs),) * len(inputs)
    return bind(*map(cast, operands, inputs), **{**params, key: _retyping.retype(params[key], inputs, ())})


def _called(primitive: Any, operands: Sequence[Any], params: Params) -> str | None:
    """The parameter that holds a jaxpr to be called on the operands."""
    if primitive.name in _HOLD_A_COMBINER or primitive.name == "run_state" and operands:
        return None
    for key, value in params.items():
        if is_jaxpr(value) and len(opened(value).invars) == len(operands):
            return key
    return None


def _bind_missing_cast(bind: Any, operands: Sequence[Any], params: Params) -> Any:
    if _tracker.folds_constants():  # A cast has no value to compute while tracing.
        with _tracker.config.eager_constant_folding(False):
            return _bind_missing_cast(bind, operands, params)
    if not any(axes_of(operand).intersection(params["axes"]) for operand in operands):
        return bind(*operands, **params)
    results = [cast(operand, frozenset(params["axes"])) for operand in operands]
    return results if bind.__self__.multiple_results else results[0]


def bind_collective(bind: Any, operands: Sequence[Any], params: Params) -> Any:
    primitive = bind.__self__
    if "reduced" in primitive.name:
        return bind(*operands, **params)
    axes = named_axes(primitive, params, manual_axes())
    if not primitive.multiple_results:
        axes |= union(map(axes_of, operands))
    return _bind_cast(bind, operands, params, axes)


def _bind_foreign(bind: Any, operands: Sequence[Any], params: Params) -> Any:
    primitive, avals = bind.__self__, [x.aval if isinstance(x, core.Tracer) else None for x in operands]
    common = union(map(varying, avals))
    if not _has_own_rule(primitive, avals, params):
        return _bind_cast(bind, operands, params, common | named_axes(primitive, params, manual_axes()))
    if any(varying(aval) != common for aval in avals):
        try:
            results, _ = primitive.abstract_eval(*map(core.typeof, operands), **params)
        except (TypeError, ValueError):  # The rule insists on casts. Any other complaint will come again.
            return bind_common(bind, operands, params)
        if all(common <= varying(aval) for aval in (results if primitive.multiple_results else [results])):
            return bind_common(bind, operands, params)
    return bind(*operands, **params)


def _has_own_rule(primitive: Any, avals: Sequence[Any], params: Params) -> bool:
    """A library's call of a body that sums across devices is typed by that body."""
    return reads_varying_axes(_hooks.own_abstract_eval(primitive)) or any(
        summed_axes(jaxpr) and _retyping.input_axes(jaxpr) == tuple(map(varying, avals))
        for jaxpr in held_jaxprs(params)
    )


def _takes_refs(operands: Sequence[Any]) -> bool:
    return any(isinstance(operand, core.Tracer) and _tracker.is_ref(operand.aval) for operand in operands)


@functools.lru_cache(maxsize=4096)
def _needs_widening(primitive: Any, own: Any) -> bool:
    return not (_kind(primitive) is _bind_missing_cast or _is_simple(primitive) and reads_varying_axes(own))


def abstract_eval(primitive: Any, wrapped: Callable[..., Any], /, *avals: Any, **params: Any) -> Any:
    """Widen the results' types. A cast afterwards would not do: its transpose is a sum."""
    if primitive.name in RESULT_RULES and is_from_jax(primitive):
        return RESULT_RULES[primitive.name](wrapped, avals, params)
    results, effects = wrapped(*avals, **params)
    common = union(map(varying, avals))
    if primitive in DECLARED:
        _, axes = DECLARED[primitive].type(common, params, manual_axes())
        return map_results(lambda aval: _tracker.with_varying(aval, axes), results), effects
    if is_from_jax(primitive):
        if _kind(primitive) is not _bind_native or _called(primitive, avals, params):
            return results, effects
    elif _has_own_rule(primitive, avals, params):
        return results, effects
    else:
        common |= named_axes(primitive, params, manual_axes())
    if effects and not any(map(_tracker.is_ref, avals)):
        common |= effect_axes(effects, manual_axes())
    return map_results(lambda aval: widened(aval, common), results), effects


def random_bits(wrapped: Callable[..., Any], avals: Sequence[Any], params: Params) -> Any:
    """Before JAX 0.8 it asserts that its key is replicated."""
    results, effects = wrapped(_tracker.with_varying(avals[0], frozenset()), **params)
    return [widened(aval, varying(avals[0])) for aval in results], effects


def map_results(function: Callable[[Any], Any], results: Any) -> Any:
    return [function(aval) for aval in results] if isinstance(results, (list, tuple)) else function(results)


def typecheck(wrapped: Callable[..., Any], aval: Any, value: Any) -> bool:
    """With `jax_enable_checks`, evaluating a jaxpr insists on the types that it was traced with."""
    return wrapped(_tracker.with_varying(aval, axes_of(value)) if _tracker.check_flag().value else aval, value)


def edits() -> list[Edit]:
    bind, default = find("jax._src.core:Primitive.bind"), find("jax._src.core:Primitive.abstract_eval")
    core_names = ("pvary", "typeof", "eval_jaxpr")
    return [
        uses(*(f"jax._src.core:{name}" for name in core_names)),
        uses("jax._src.interpreters.partial_eval:trace_to_jaxpr_dynamic", "jax._src.mesh:get_abstract_mesh"),
        entry(RESULT_RULES, "rng_bit_generator", random_bits),
        assign("jax._src.core:Primitive.bind", _hooks.Bind(bind, checked_bind(bind))),
        wrap("jax._src.core:typecheck", typecheck, takes=("aval", "x")),
        assign("jax._src.core:Primitive.abstract_eval", _hooks.AbstractEval(default, abstract_eval, _needs_widening)),
    ]


def probe() -> None:
    def body(x: Any, w: Any) -> Any:
        return w * jax.pure_callback(np.abs, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    expect(gradient(body)(1.0), abs(data()).sum())


PATCH = Patch(
    name="primitive-axes",
    summary="every primitive, in JAX or in a library, varies wherever its operands do",
    symptom='a silently wrong gradient through a callback, or "Primitive ... requires varying manual axes to match"',
    requires={"jax": _tracker.RELEASES},
    edits=edits,
    probe=probe,
)
