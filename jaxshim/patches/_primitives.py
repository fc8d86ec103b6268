"""What can be told about a primitive that has no rule of its own, for both trackers."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from jaxshim._lazy import lazy
from jaxshim.patches._jaxprs import NO_AXES, Axes, Params, equations, held_jaxprs, union

core = lazy("jax._src.core")
debugging = lazy("jax._src.debugging")


class Declaration(NamedTuple):
    """The axes that a primitive acts along, each as a function of its parameters."""

    reduces: Callable[[Params], Axes]
    varies: Callable[[Params], Axes]

    def type(self, common: Axes, params: Params, mesh_axes: Axes) -> tuple[Axes, Axes]:
        """The axes of the operands once they are cast, and those of the results."""
        reduced = self.reduces(params) & mesh_axes
        operands = common | reduced | self.varies(params) & mesh_axes
        return operands, operands - reduced


DECLARED: dict[Any, Declaration] = {}


def is_primitive(value: Any) -> bool:
    return isinstance(value, core.Primitive)


def is_higher_order(primitive: Any) -> bool:
    """Whether it is of one of JAX's classes for calls, whose bodies give their types."""
    return type(primitive) is not core.Primitive and type(primitive).__module__.startswith("jax.")


@functools.lru_cache(maxsize=4096)
def is_from_jax(primitive: Any) -> bool:
    return is_higher_order(primitive) or is_in(primitive, ("jax.",))


@functools.lru_cache(maxsize=4096)
def is_collective(primitive: Any) -> bool:
    return is_in(primitive, ("jax._src.lax.parallel",))


@functools.lru_cache(maxsize=4096)
def is_arithmetic(primitive: Any) -> bool:
    modules = ("lax.lax", "lax.slicing", "lax.special", "lax.trig")
    return primitive.name == "name" or is_in(primitive, tuple(f"jax._src.{module}" for module in modules))


def is_in(primitive: Any, prefixes: tuple[str, ...]) -> bool:
    """Whether a module whose name has one of these prefixes holds the primitive."""
    return id(primitive) in _held_by(prefixes, len(sys.modules))


@functools.lru_cache(maxsize=8)
def _held_by(prefixes: tuple[str, ...], _modules_loaded: int) -> frozenset[int]:
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(prefixes) and module]
    kind = core.Primitive
    return frozenset(id(v) for module in modules for v in list(vars(module).values()) if issubclass(type(v), kind))


def named_axes(primitive: Any, params: Params, mesh_axes: Axes) -> Axes:
    """The mesh axes that a primitive's parameters name, at any depth of the jaxprs among them."""
    held = [eqn for jaxpr in held_jaxprs(params) for eqn in equations(jaxpr)]
    return _named(primitive, params, mesh_axes) | union(_named(e.primitive, e.params, mesh_axes) for e in held)


def _named(primitive: Any, params: Params, mesh_axes: Axes) -> Axes:
    # JAX's other strings are labels, which may match an axis by chance.
    keys = params.keys() & {"axes", "axis_name"} if is_from_jax(primitive) else params.keys()
    values = [params[key] for key in keys]
    names = [name for v in values for name in (v if isinstance(v, (tuple, list, set, frozenset)) else [v])]
    return mesh_axes.intersection(name for name in names if isinstance(name, str))


def effect_axes(effects: Iterable[Any], mesh_axes: Axes) -> Axes:
    """The axes along which effects can make results differ: a device may have state of its own."""
    axes = NO_AXES
    for effect in effects:
        if type(effect).__name__ == "NamedAxisEffect":
            axes |= mesh_axes & {effect.name}
        elif not isinstance(effect, (debugging.DebugEffect, debugging.OrderedDebugEffect)):
            return mesh_axes
    return axes
