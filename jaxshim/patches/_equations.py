"""Taking a jaxpr apart into equations, and running them one by one."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxshim._lazy import lazy
from jaxshim._varying import pvary
from jaxshim.patches import _primitives
from jaxshim.patches._jaxprs import (
    NO_AXES,
    Axes,
    as_axes,
    core,
    equations,
    held_jaxprs,
    is_differentiable,
    opened,
)

jax = lazy("jax")
source_info_util = lazy("jax._src.source_info_util")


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


def flatten(jaxpr: Any, mesh_axes: Axes, uneven_axes: Axes) -> Flat:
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
                has_rules = any(map(has_custom_rules, within))
                communicates = communicates or has_rules and _gradient_communicates(eqn, uneven_axes)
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
    if eqn.primitive.name in ("axis_index", "pvary_later") or is_local and eqn.primitive.name != "psum2":
        return False
    return bool(_primitives.named_axes(eqn.primitive, eqn.params, mesh_axes))


def _gradient_communicates(eqn: Any, axes: Axes) -> bool:
    """Custom rules are hidden until they are traced. Operands vary here, so that no cast becomes a sum."""

    def pull_back() -> Any:
        operands = pvary([jax.lax.full(v.aval.shape, 0, v.aval.dtype) for v in eqn.invars], axes)
        floats = {n: x for n, x in enumerate(operands) if is_differentiable(eqn.invars[n].aval)}

        def function(floats: Mapping[int, Any]) -> list[Any]:
            results = evaluate(eqn, [floats.get(n, x) for n, x in enumerate(operands)])
            return [x for x, v in zip(results, eqn.outvars) if is_differentiable(v.aval)]

        results, backward = jax.vjp(function, floats)
        return backward(results)

    try:
        gradient = jax.make_jaxpr(pull_back)()
    except Exception:  # It has no gradient, so it has none that could hang.
        return False
    return any(_communicates(each, axes) for each in equations(gradient))


def has_custom_rules(eqn: Any) -> bool:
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
