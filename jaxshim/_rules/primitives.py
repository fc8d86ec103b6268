"""What can be told about a primitive, for both checks."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple

from jaxshim._jax.jaxprs import NO_AXES, Axes, Params, equations, jaxprs_in_params, operation_in, union, unwrapped
from jaxshim._jax.names import jx

if TYPE_CHECKING:
    from jax._src.core import Primitive


class Declaration(NamedTuple):
    """The axes that a primitive acts along, each as a function of its parameters."""

    reduces: Callable[[Params], Axes]
    varies: Callable[[Params], Axes]

    def type(self, common: Axes, params: Params, mesh_axes: Axes) -> tuple[Axes, Axes]:
        """The axes of the operands after their pvary, and those of the results."""
        reduced = self.reduces(params) & mesh_axes
        operands = common | reduced | self.varies(params) & mesh_axes
        return operands, operands - reduced


DECLARED: dict[Primitive, Declaration] = {}
OWN: set[Primitive] = set()
"""jaxshim's own primitives, which are all identities."""
HARMLESS_EFFECTS: set[object] = set()
"""Those of jaxshim's own primitives."""


def is_higher_order(primitive: Primitive) -> bool:
    """Whether it is of one of JAX's classes for calls, whose bodies give their types."""
    return type(primitive) is not jx.Primitive and type(primitive).__module__.startswith("jax.")


@functools.lru_cache(maxsize=4096)
def is_from_jax(primitive: Primitive) -> bool:
    return primitive in OWN or is_higher_order(primitive) or _is_in(primitive, ("jax.",))


@functools.lru_cache(maxsize=4096)
def is_collective(primitive: Primitive) -> bool:
    """This includes axis_index, but not pvary."""
    return primitive is jx.psum_invariant_p or _is_in(primitive, ("jax._src.lax.parallel",))


@functools.lru_cache(maxsize=4096)
def is_arithmetic(primitive: Primitive) -> bool:
    """Whether it is one of JAX's pure functions of arrays, other than a call."""
    modules = ("lax", "slicing", "special", "trig", "convolution", "fft", "linalg", "windowed_reductions")
    if primitive in (jx.name_p, jx.add_any_p):
        return True
    is_plain = primitive not in (jx.rng_uniform_p, jx.composite_p, jx.pvary_p) and not is_collective(primitive)
    return is_plain and _is_in(primitive, tuple(f"jax._src.lax.{module}" for module in modules))


def is_psum(primitive: Primitive) -> bool:
    return primitive is jx.psum_invariant_p or primitive is jx.psum_p


def is_elementwise_reduction(primitive: Primitive) -> bool:
    return is_psum(primitive) or primitive is jx.pmax_p or primitive is jx.pmin_p


def pairs_operands_with_results(primitive: Primitive) -> bool:
    """Whether each result follows one operand alone."""
    separate = (jx.pvary_p, jx.device_put_p, jx.optimization_barrier_p, jx.shard_alike_p)
    return primitive in separate or is_elementwise_reduction(primitive)


def has_backward_rule(primitive: Primitive, params: Params) -> bool:
    """Whether a rule of the user's, or of a library's, gives its cotangents."""
    if primitive is jx.hijax_p and type(operation_in(params)).__module__.startswith("jax."):
        return type(operation_in(params)) is jx.CustomVJPTraced
    return primitive in (jx.custom_vjp_call_p, jx.custom_lin_p, jx.linear_call_p, jx.hijax_p, jx.hijax_linearized_p)


def is_linear(primitive: Primitive) -> bool:
    """Whether it has a transpose. A product has one, though it is linear in one factor only."""
    return primitive in jx.transposes or primitive in (jx.fancy_transposes or ())


def products() -> tuple[Primitive, ...]:
    return jx.mul_p, jx.div_p, jx.dot_general_p, jx.conv_p


def _is_in(primitive: Primitive, prefixes: tuple[str, ...]) -> bool:
    """Whether a module whose name has one of these prefixes holds the primitive."""
    return id(primitive) in _held_by(prefixes, len(sys.modules))


@functools.lru_cache(maxsize=8)
def _held_by(prefixes: tuple[str, ...], _modules_loaded: int) -> frozenset[int]:
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(prefixes) and module]
    kind = jx.Primitive
    return frozenset(id(v) for module in modules for v in list(vars(module).values()) if issubclass(type(v), kind))


def named_axes(primitive: Primitive, params: Params, mesh_axes: Axes) -> Axes:
    """The mesh axes that a primitive's parameters name, at any depth of the jaxprs among them."""
    held = [eqn for jaxpr in jaxprs_in_params(params) for eqn in equations(jaxpr)]
    return _named(primitive, params, mesh_axes) | union(_named(e.primitive, e.params, mesh_axes) for e in held)


def _named(primitive: Primitive, params: Params, mesh_axes: Axes) -> Axes:
    # JAX's other strings are labels, which may match an axis by chance.
    is_known = is_from_jax(primitive)
    values = [params[key] for key in (params.keys() & {"axes", "axis_name"} if is_known else params)]
    names = [name for v in values for name in (v if isinstance(v, (tuple, list, set, frozenset)) else [v])]
    return mesh_axes.intersection(n for n in names if isinstance(n, str) or is_known and not isinstance(n, int))


def exchange_axes(primitive: Primitive, params: Params, mesh_axes: Axes) -> Axes:
    """The axes along which every device must reach this very primitive."""
    primitive = unwrapped(primitive)
    if declaration := DECLARED.get(primitive):
        return (declaration.reduces(params) | declaration.varies(params)) & mesh_axes
    is_local = (
        primitive in (jx.axis_index_p, jx.preduced_p, jx.vary_unreduced_cast_p)
        or is_from_jax(primitive)
        and not is_collective(primitive)
    )
    return NO_AXES if is_local else _named(primitive, params, mesh_axes)


def state_axes(primitive: Primitive, effects: Iterable[object], mesh_axes: Axes) -> Axes:
    """The axes along which results can differ whatever the operands do: a device may have state of its own."""
    axes = mesh_axes if primitive is jx.rng_uniform_p else NO_AXES
    for effect in effects:
        if isinstance(effect, jx.NamedAxisEffect):
            axes |= mesh_axes & {effect.name}
        elif effect not in HARMLESS_EFFECTS and not isinstance(
            effect, (jx.DebugEffect, jx.OrderedDebugEffect, jx.RefEffect, jx.NewRefEffect or ())
        ):
            return mesh_axes
    return axes
