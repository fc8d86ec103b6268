"""jaxshim's own primitives. Each passes its operand on, and matters only to types and gradients."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

from jaxshim._jax import vma
from jaxshim._jax.jaxprs import NO_AXES, Axes, Value, is_array, is_differentiable, type_of
from jaxshim._jax.names import jx
from jaxshim._jax.origins import OWN, OWN_EFFECTS
from jaxshim._jax.releases import has_vma, jax, jnp, lax, np

if TYPE_CHECKING:
    from jax._src.core import AbstractValue, Primitive


def identity(name: str, abstract_eval: Callable[..., Any], transpose: Callable[..., Any]) -> Primitive:
    primitive = jx.Primitive(name)
    primitive.def_impl(lambda value, *_, **__: value)
    primitive.def_abstract_eval(abstract_eval)
    jx.register_lowering(primitive, lambda _context, value, *_, **__: [value])
    jx.batchers[primitive] = lambda args, dimensions, **params: (primitive.bind(*args, **params), dimensions[0])
    jx.jvps[primitive] = functools.partial(_jvp, primitive)
    jx.transposes[primitive] = transpose
    OWN.add(primitive)
    return primitive


def _jvp(primitive: Primitive, primals: Sequence[Value], tangents: Sequence[Value], **params: Any) -> tuple[Any, Any]:
    results = primitive.bind(*primals, **params)
    if isinstance(tangents[0], jx.Zero):
        return results, jax.tree_util.tree_map(
            lambda x: jx.Zero(vma.with_varying(tangents[0].aval, vma.axes_of(x))), results
        )
    return results, primitive.bind(*map(jx.ad.instantiate_zeros, tangents), **params)


def _retyping(name: str, retype: Callable[[Axes, Axes], Axes], transpose: Callable[[Value, Axes], Value]) -> Primitive:
    """A primitive that changes the varying axes by its parameter `axes`."""

    def abstract_eval(aval: AbstractValue, *, axes: Sequence[Hashable]) -> AbstractValue:
        return vma.with_varying(aval, retype(vma.varying(aval), frozenset(axes))) if vma.is_checking() else aval

    def pull_back(cotangent: Value, operand: Any, *, axes: Sequence[Hashable]) -> list[Value]:
        return [jx.Zero(operand.aval) if isinstance(cotangent, jx.Zero) else transpose(cotangent, frozenset(axes))]

    def check(mesh: Any, rep: set[Hashable] | None, *, axes: Sequence[Hashable]) -> set[Hashable]:
        names = set(mesh.axis_names)
        return names - retype(NO_AXES if rep is None else frozenset(names - rep), frozenset(axes))

    primitive = identity(name, abstract_eval, pull_back)
    if not has_vma():
        jx.check_rules[primitive] = check
        jx.rewrite_rules[primitive] = lambda mesh, reps, x, *, axes: (
            [primitive.bind(x, axes=axes)],
            [check(mesh, *reps, axes=axes)],
        )
    return primitive


@functools.cache
def pvary_later_p() -> Primitive:
    """A pvary that the user asked for, where there is none to bind yet.

    `check_rep` learns what varies only after tracing, and JAX's pbroadcast would sum the gradient even of
    a value that varied already. With `check_vma`, it records the request on a value that varies already.
    """
    primitive = _retyping("pvary_later", lambda have, axes: have if has_vma() else have | axes, lambda ct, _: ct)
    if not has_vma():
        jx.rewrite_rules[primitive] = _rewrite_pvary
    return primitive


def pvary_later(value: Value, axes: Axes) -> Value:
    return pvary_later_p().bind(value, axes=tuple(sorted(axes, key=str)))


def _rewrite_pvary(mesh: Any, reps: Sequence[set[Hashable]], value: Value, *, axes: Sequence[Hashable]) -> Any:
    missing = tuple(name for name in mesh.axis_names if name in axes and name in reps[0])
    return [jx.pbroadcast(value, missing) if is_array(type_of(value)) else value], [reps[0] - set(axes)]


@functools.cache
def pinvariant_p() -> Primitive:
    """Types a value as replicated, once all devices are known to agree on it."""
    return _retyping("pinvariant", lambda have, axes: have - axes, as_share)


def pinvariant(value: Value, axes: Axes) -> Value:
    return pinvariant_p().bind(value, axes=tuple(sorted(axes, key=str))) if axes else value


@functools.cache
def agreed_p() -> Primitive:
    """On a value that varies by its type, though all devices agree on it.

    Its transpose gives every device the "sum" of the shares, or makes a "share" of what they all hold.
    """

    def transpose(ct: Value, operand: Any, *, axes: Sequence[Hashable], cotangent: str) -> list[Value]:
        if isinstance(ct, jx.Zero):
            return [jx.Zero(operand.aval)]
        if cotangent == "share":
            return [as_share(ct, frozenset(axes), is_replicated=False)]
        if has_vma():
            return [vma.pvary(lax.psum(ct, axes), frozenset(axes))]
        return [jx.pbroadcast(jx.psum_invariant_p.bind(ct, axes=axes, axis_index_groups=None)[0], axes)]

    return identity("agreed", lambda aval, **_: aval, transpose)


def as_share(total: Value, axes: Axes, is_replicated: bool = True) -> Value:
    """Shares whose psum is exactly `total`: the first device holds all of it."""
    if not axes:
        return total
    names = tuple(sorted(axes, key=str))
    total = vma.pvary(total, axes) if has_vma() else jx.pbroadcast(total, names) if is_replicated else total
    shared = [lax.axis_index(name) == 0 for name in names if lax.psum(1, name) > 1]
    return jnp.where(functools.reduce(jnp.logical_and, shared), total, jnp.zeros((), total.dtype)) if shared else total


@functools.cache
def _from_unreduced_p() -> Primitive:
    def abstract_eval(aval: AbstractValue, *, axes: Sequence[Hashable]) -> AbstractValue:
        return vma.widened(vma.without_unreduced(aval, frozenset(axes)), frozenset(axes))

    def refuse(*_: Any, **__: Any) -> list[Value]:
        raise NotImplementedError("A second derivative of a reduced value, in a branch that differs between devices")

    def to_lojax(value: Value, *, axes: Sequence[Hashable]) -> Value:
        """From JAX 0.12, an unreduced value is a hijax type around a varying one."""
        return abstract_eval(aval := type_of(value), axes=axes).raise_val(*aval.lower_val(value))

    primitive = identity("from_unreduced", abstract_eval, refuse)
    primitive.is_high, primitive.to_lojax = lambda aval, **_: aval.is_high, to_lojax
    return primitive


def from_unreduced(value: Value, axes: Axes) -> Value:
    """The terms of an unreduced value are shares, and this types them as varying."""
    return _from_unreduced_p().bind(value, axes=vma.ordered(axes)) if axes else value


@functools.cache
def _no_gradient_p() -> Primitive:
    def refuse(cotangent: Value, operand: Any, *, reason: str) -> list[Value]:
        if not isinstance(cotangent, jx.Zero):
            raise ValueError(reason)
        return [jx.Zero(operand.aval)]

    return identity("no_gradient", lambda aval, **_: aval, refuse)


def without_gradient(value: Value, reason: str) -> Value:
    """The same value, but a cotangent that reaches it raises ValueError."""
    may_get_one = isinstance(value, jx.Tracer) and is_differentiable(value.aval)
    return _no_gradient_p().bind(value, reason=reason) if may_get_one else value


@functools.cache
def constant_p() -> Primitive:
    """Stands where `uneven` saw a psum of numbers."""

    class Kept(jx.Effect):  # type: ignore[misc, name-defined]
        pass

    for allowed in (jx.in_control_flow, jx.in_checkpoint, jx.in_custom_derivatives, jx.in_lowering):
        allowed.add_type(Kept)
    primitive, effect = jx.Primitive("constant_sum"), Kept()
    primitive.multiple_results = True
    primitive.def_impl(lambda **_: [])
    primitive.def_effectful_abstract_eval(lambda **_: ([], {effect}))
    jx.register_lowering(primitive, lambda _context, **_: [])
    OWN.add(primitive)
    OWN_EFFECTS.add(effect)
    return primitive


@functools.cache
def open_gate_p() -> Primitive:
    """With `close_gate_p`, it guards work that was moved out of a branch, which perhaps no device takes.

    It gives its operand and a token. The token's cotangent is zero if the work went unused, and then the
    operand's is zero too, where the chain rule would give 0 * inf or whatever a backward rule makes of zero.
    """

    def abstract_eval(aval: AbstractValue, **_: Any) -> list[AbstractValue]:
        return [aval, vma.with_varying(type_of(np.float32(0)), vma.varying(aval))]

    def transpose(cotangents: Sequence[Value], operand: Any, *, counts_devices: bool) -> list[Value]:
        cotangent, uses = cotangents
        if isinstance(cotangent, jx.Zero):
            return [jx.Zero(operand.aval)]
        # A cotangent may be zero by chance, and its own derivative still matter.
        keeps = (jx.ad.instantiate_zeros(uses) != 0) | (False if counts_devices else jnp.isfinite(cotangent))
        return [jnp.where(keeps, cotangent, jnp.zeros((), cotangent.dtype))]

    def jvp(primals: Sequence[Value], tangents: Sequence[Value], **params: Any) -> tuple[Any, Any]:
        return primitive.bind(*primals, **params), primitive.bind(jx.ad.instantiate_zeros(tangents[0]), **params)

    primitive = identity("open_gate", abstract_eval, transpose)
    primitive.multiple_results = True
    primitive.def_impl(lambda value, **_: [value, jnp.zeros((), "float32")])
    jx.register_lowering(primitive, jx.lower_fun(primitive.impl, multiple_results=True))
    jx.batchers[primitive] = lambda args, dims, **params: (primitive.bind(*args, **params), [dims[0], None])
    jx.jvps[primitive] = jvp
    return primitive


@functools.cache
def close_gate_p() -> Primitive:
    """Takes a result of the guarded work and the token. Inside the branch, it counts the devices that take it."""

    def transpose(cotangent: Value, value: Any, token: Any, *, counts_devices: bool) -> list[Value]:
        if isinstance(cotangent, jx.Zero):
            return [None, None]
        uses = (jnp.any(cotangent != 0) | counts_devices).astype("float32")
        return [x if isinstance(each, jx.UndefinedPrimal) else None for x, each in ((cotangent, value), (uses, token))]

    return identity("close_gate", lambda aval, _token, **_: aval, transpose)
