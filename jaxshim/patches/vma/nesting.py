"""A shard_map inside a checked one.

Saved residuals must be split along the inner axes only. And an inner one with its check off
tracks nothing, so its operands are cast to all the outer axes and its results vary along them.
"""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable
from typing import Any

from jaxshim._compat import is_at_least, shard_map
from jaxshim._edits import Edit, find, wrap, wrap_entry
from jaxshim._patch import Patch, Releases
from jaxshim.patches._context import setting
from jaxshim.patches._probing import data, expect, jax, np
from jaxshim.patches.vma import _tracker
from jaxshim.patches.vma._tracker import cast, check_flag, core, manual_axes, varying

MODULE = "jax._src.shard_map"
PE, AD = "jax._src.interpreters.partial_eval", "jax._src.interpreters.ad"

_saving_on: contextvars.ContextVar[Any] = contextvars.ContextVar("saving_on", default=None)
"""The mesh of the shard_map whose residuals are being given their specs."""


def save_residuals(wrapped: Callable[..., Any], *args: Any, **params: Any) -> Any:
    with setting(_saving_on, params["mesh"] if params else args[-1].params["mesh"]):
        return wrapped(*args, **params)


def order_new_axes(wrapped: Callable[..., Any], mesh: Any, axes: Any) -> Any:
    is_nested = mesh is _saving_on.get() and isinstance(mesh, jax.sharding.AbstractMesh)
    return wrapped(mesh, set(axes) - set(mesh.manual_axes) if is_nested else axes)


def residual_spec(wrapped: Any, mesh: Any, check: bool, *args: Any) -> Any:
    aval = wrapped.__self__
    outer = varying(aval).intersection(mesh.manual_axes)
    if check and outer:
        return _tracker.with_varying(aval, varying(aval) - outer).nospec(mesh, check, *args)
    return wrapped(mesh, check, *args)


def map_unchecked(wrapped: Callable[..., Any], f: Any, **options: Any) -> Any:
    mapped = wrapped(f, **options)

    @functools.wraps(mapped)
    def call(*args: Any) -> Any:
        if not check_flag().value:
            return mapped(*args)
        # Tracing it first turns closed-over values into operands, which can be cast.
        jaxpr, structs = jax.make_jaxpr(lambda: mapped(*args), return_shape=True)()
        results = core.eval_jaxpr(jaxpr.jaxpr, [cast(value, manual_axes()) for value in jaxpr.consts])
        return jax.tree_util.tree_structure(structs).unflatten(results)

    return mapped if options["check_vma"] else call


def inner_type(wrapped: Callable[..., Any], mesh: Any, axes: Any, check: bool, spec: Any, aval: Any) -> Any:
    return wrapped(mesh, axes, check, spec, aval if check else _tracker.with_varying(aval, frozenset()))


def outer_type(wrapped: Callable[..., Any], mesh: Any, check: bool, *args: Any) -> Any:
    aval = wrapped(mesh, check, *args)
    return _tracker.widened(aval, manual_axes()) if check_flag().value and not check else aval


def residual_edits() -> list[Edit]:
    if is_at_least("0.9.2"):
        return [wrap("jax._src.core:ShapedArray.nospec", residual_spec, takes=("self", "mesh", "check_vma"))]
    return [
        wrap(f"{PE}:JaxprTrace.process_shard_map", save_residuals),
        wrap(f"{AD}:LinearizeTrace.process_shard_map", save_residuals),
        wrap_entry(find(f"{PE}:partial_eval_jaxpr_custom_rules"), find(f"{MODULE}:shard_map_p"), save_residuals),
        wrap(f"{MODULE}:order_wrt_mesh", order_new_axes),
    ]


def edits() -> list[Edit]:
    return [
        *residual_edits(),
        wrap(f"{MODULE}:_shard_map", map_unchecked, takes=("f",)),
        wrap_entry(find("jax._src.core:shard_aval_handlers"), core.ShapedArray, inner_type),
        wrap_entry(find("jax._src.core:unshard_aval_handlers"), core.ShapedArray, outer_type),
    ]


def probe() -> None:
    mesh, spec = jax.sharding.Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("i", "j")), jax.sharding.PartitionSpec
    for check in (True, False):
        options: Any = {"in_specs": (spec("j"), spec()), "out_specs": spec("j"), "check_vma": check}
        inner = shard_map(lambda x, w: x * x * w, axis_names={"j"}, **options)
        outer = shard_map(inner, mesh=mesh, in_specs=(spec("i"), spec()), out_specs=spec("i"), axis_names={"i"})
        expect(jax.jit(jax.grad(lambda w, outer=outer: outer(data(), w).sum()))(1.0), 30)


PATCH = Patch(
    name="nested-shard-map",
    summary="gradients through a shard_map inside a checked one, whether or not the inner check is on",
    symptom='a silently wrong gradient, or "cannot contain `Manual` mixed with `Auto`", or "already bound by a parent"',
    requires={"jax": Releases("0.6.1")},
    needs=("primitive-axes",),
    edits=edits,
    probe=probe,
)
