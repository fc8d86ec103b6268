"""Taking a jaxpr apart into equations, comparing them, and running them one by one."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxshim._lazy import lazy
from jaxshim.patches import _primitives
from jaxshim.patches._jaxprs import NO_AXES, Axes, as_axes, core, equations, held_jaxprs, is_jaxpr, opened

jax = lazy("jax")
np = lazy("numpy")
source_info_util = lazy("jax._src.source_info_util")

_LARGEST_COMPARED = 4096


@dataclasses.dataclass(eq=False)
class Name:
    """A variable. Unlike JAX's own, it is new each time a jaxpr is inlined."""

    aval: Any


class Equation(NamedTuple):
    eqn: Any
    operands: Sequence[Name]
    results: Sequence[Name]
    communicates: bool
    has_effects: bool
    has_rules: bool


class Flat(NamedTuple):
    inputs: Sequence[Name]
    constants: Mapping[Name, Any]
    equations: Sequence[Equation]
    results: Sequence[Name]


def flatten(jaxpr: Any, mesh_axes: Axes) -> Flat:
    """List a ClosedJaxpr's equations. A jit is inlined if it holds a collective or has several results."""
    constants: dict[Name, Any] = {}
    found: list[Equation] = []

    def constant(variable: Any, value: Any) -> Name:
        name = Name(variable.aval)
        constants[name] = value
        return name

    def inline(closed: Any, inputs: Sequence[Name]) -> list[Name]:
        def read(variables: Sequence[Any]) -> list[Name]:
            return [constant(v, v.val) if isinstance(v, core.Literal) else names[v] for v in variables]

        jaxpr = opened(closed)
        names = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*map(constant, jaxpr.constvars, closed.consts), *inputs]))
        for eqn in jaxpr.eqns:
            within = _within(eqn)
            communicates = any(_communicates(each, mesh_axes) for each in within)
            if eqn.primitive.name in ("jit", "pjit") and (communicates or len(eqn.outvars) > 1):
                results = inline(eqn.params["jaxpr"], read(eqn.invars))
            else:
                results = [Name(variable.aval) for variable in eqn.outvars]
                has_effects = any(type(effect).__name__ != "NamedAxisEffect" for effect in eqn.effects)
                has_rules = any(map(_has_rules, within))
                found.append(Equation(eqn, read(eqn.invars), results, communicates, has_effects, has_rules))
            names.update(zip(eqn.outvars, results))
        return read(jaxpr.outvars)

    inputs = [Name(aval) for aval in jaxpr.in_avals]
    return Flat(inputs, constants, found, inline(jaxpr, inputs))


def _within(eqn: Any) -> list[Any]:
    return [eqn, *(inner for jaxpr in held_jaxprs(eqn.params) for inner in equations(jaxpr))]


def _communicates(eqn: Any, mesh_axes: Axes) -> bool:
    if declaration := _primitives.DECLARED.get(eqn.primitive):
        return bool((declaration.reduces(eqn.params) | declaration.varies(eqn.params)) & mesh_axes)
    is_local = _primitives.is_from_jax(eqn.primitive) and not _primitives.is_collective(eqn.primitive)
    if eqn.primitive.name == "axis_index" or is_local and eqn.primitive.name != "psum2":
        return False
    return bool(_primitives.named_axes(eqn.primitive, eqn.params, mesh_axes))


def _has_rules(eqn: Any) -> bool:
    return eqn.primitive.name.startswith(("custom_jvp", "custom_vjp"))


def reduced_elementwise(eqn: Any) -> Axes:
    """The axes of a collective that padding passes through untouched, and none for any other."""
    is_elementwise = eqn.primitive.name in ("psum", "psum_invariant", "pmax", "pmin")
    axes = as_axes(eqn.params["axes"]) if is_elementwise else NO_AXES
    return NO_AXES if any(isinstance(axis, int) for axis in axes) else axes


def describe_collective(eqn: Any) -> str:
    name = eqn.primitive.name.removesuffix("_invariant")
    what = f"the collective inside the {name}" if any(True for _ in held_jaxprs(eqn.params)) else f"the {name}"
    return f"{what} at {source_info_util.summarize(eqn.source_info)}"


def is_array(aval: Any) -> bool:
    return isinstance(aval, core.ShapedArray)


def evaluate(eqn: Any, operands: Sequence[Any]) -> list[Any]:
    params = eqn.primitive.get_bind_params(eqn.params)
    functions, params = params if isinstance(params, tuple) else ((), params)  # a tuple before JAX 0.9.2
    stack = source_info_util.current_name_stack() + eqn.source_info.name_stack
    context = eqn.ctx.manager if hasattr(eqn, "ctx") else contextlib.nullcontext()
    with source_info_util.user_context(eqn.source_info.traceback, name_stack=stack), context:
        results = eqn.primitive.bind(*functions, *operands, **params)
    return list(results) if eqn.primitive.multiple_results else [results]


class Describer:
    """Gives keys that are equal only for things that compute alike."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._jaxprs: dict[Any, int] = {}

    def operation(self, eqn: Any) -> Hashable:
        params = {name: v for name, v in eqn.params.items() if not _has_rules(eqn) or is_jaxpr(v) or type(v) is int}
        return eqn.primitive, tuple((name, self._parameter(params[name])) for name in sorted(params))

    def constant(self, value: Any, aval: Any) -> Hashable:
        if isinstance(value, core.Tracer) or not is_array(aval) or not isinstance(aval.dtype, np.dtype):
            return id(value)
        if isinstance(value, jax.Array) and (value.size > _LARGEST_COMPARED or not value.is_fully_addressable):
            return id(value)
        return aval, hashlib.sha256(np.asarray(value).tobytes()).digest()

    def _parameter(self, value: Any) -> Hashable:
        if is_jaxpr(value):
            if value not in self._jaxprs:
                self._jaxprs[value] = self._numbers.setdefault(self._jaxpr(value), len(self._numbers))
            return "jaxpr", self._jaxprs[value]
        if isinstance(value, (tuple, list)):
            return tuple(map(self._parameter, value))
        return (type(value), value) if isinstance(value, Hashable) else id(value)

    def _jaxpr(self, closed: Any) -> Hashable:
        jaxpr = opened(closed)
        defined = [*jaxpr.constvars, *jaxpr.invars, *(variable for eqn in jaxpr.eqns for variable in eqn.outvars)]
        places = {variable: place for place, variable in enumerate(defined)}

        def read(variables: Sequence[Any]) -> Hashable:
            return tuple(self.constant(v.val, v.aval) if isinstance(v, core.Literal) else places[v] for v in variables)

        return (
            tuple(map(self.constant, getattr(closed, "consts", ()), (v.aval for v in jaxpr.constvars))),
            tuple(variable.aval for variable in jaxpr.invars),
            tuple((self.operation(eqn), read(eqn.invars)) for eqn in jaxpr.eqns),
            read(jaxpr.outvars),
        )
