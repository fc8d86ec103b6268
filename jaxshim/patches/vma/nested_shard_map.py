"""A shard_map inside a checked one.

Saved residuals must be split along the inner axes only. And an inner one with its check off
tracks nothing, so its operands get a pvary to all the outer axes and its results vary along them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from jaxshim._api import shard_map
from jaxshim._engine.edits import Edit, entry, find, wrap, wrap_entry
from jaxshim._engine.patch import Patch, Releases
from jaxshim._hooks.calls import CALL_RULES, Run, every_call
from jaxshim._jax import calls, vma
from jaxshim._jax.calls import Call
from jaxshim._jax.jaxprs import NO_AXES, Value, closure_converted
from jaxshim._jax.modes import SAVING_RESIDUALS, setting
from jaxshim._jax.names import jx
from jaxshim._jax.recording import is_staging
from jaxshim._jax.releases import is_at_least, jax
from jaxshim._jax.vma import manual_axes, varying, widened, with_varying
from jaxshim._probing import data, expect, mesh_of, spec
from jaxshim._vma.binding import every_primitive

if TYPE_CHECKING:
    from jax._src.core import AbstractValue
    from jax.sharding import Mesh


MODULE = "jax._src.shard_map"
PE, AD = "jax._src.interpreters.partial_eval", "jax._src.interpreters.ad"


def save_residuals(wrapped: Callable[..., Any], *args: Any, **params: Any) -> Any:
    with setting(SAVING_RESIDUALS, ((params or args[-1].params)["mesh"], NO_AXES)):
        return wrapped(*args, **params)


def order_new_axes(wrapped: Callable[..., Any], mesh: Mesh, axes: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_nested = mesh is SAVING_RESIDUALS.get()[0] and isinstance(mesh, jax.sharding.AbstractMesh)
    return wrapped(mesh, set(axes) - set(mesh.manual_axes) if is_nested else axes, *args, **kwargs)


def residual_spec(wrapped: Any, mesh: Mesh, check_vma: bool, *args: Any, **kwargs: Any) -> Any:
    aval = wrapped.__self__
    outer = varying(aval).intersection(mesh.manual_axes)
    if check_vma and outer:
        return with_varying(aval, varying(aval) - outer).nospec(mesh, check_vma, *args, **kwargs)
    return wrapped(mesh, check_vma, *args, **kwargs)


def run_unchecked(run: Run, call: Call, *operands: Value) -> list[Value]:
    if calls.is_checked(call.params) or not vma.is_checking():
        return run(*operands)
    widened_call = lambda: closure_converted(lambda: run(*operands), lambda value: vma.pvary(value, manual_axes()))
    return widened_call() if is_staging() else jax.jit(widened_call)()  # Op by op, JAX wants both checks alike.


def inner_type(
    wrapped: Callable[..., Any], mesh: Any, axes: Any, check: bool, spec: Any, aval: AbstractValue, *args: Any
) -> Any:
    return wrapped(mesh, axes, check, spec, aval if check else with_varying(aval, NO_AXES), *args)


def outer_type(wrapped: Callable[..., Any], mesh: Any, check: bool, *args: Any) -> Any:
    aval = wrapped(mesh, check, *args)
    return widened(aval, manual_axes()) if vma.is_checking() and not check else aval


def lower(wrapped: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The inner body must be lowered with the outer axes manual too, or `axis_index` maps over them again."""
    *first, mesh, in_specs, out_specs, axes, check_vma = args
    return wrapped(*first, mesh, in_specs, out_specs, axes.union(mesh.manual_axes), check_vma, **kwargs)


def lowering_edits() -> list[Edit]:
    if not is_at_least("0.7") or is_at_least("0.10.2"):
        return []
    last = ("mesh", "in_specs", "out_specs", "manual_axes", "check_vma")
    return [wrap(f"{MODULE}:_shard_map_lowering_shardy", lower, ends_with=last)]


def residual_edits() -> list[Edit]:
    if is_at_least("0.9.2"):
        return [wrap("jax._src.core:ShapedArray.nospec", residual_spec)]
    return [
        wrap(f"{PE}:JaxprTrace.process_shard_map", save_residuals),
        wrap(f"{AD}:LinearizeTrace.process_shard_map", save_residuals),
        wrap_entry(jx.checkpoint_rules, jx.shard_map_p, save_residuals),
        wrap(f"{MODULE}:order_wrt_mesh", order_new_axes),
    ]


def edits() -> list[Edit]:
    return [
        every_primitive,
        *residual_edits(),
        *lowering_edits(),
        every_call,
        entry(CALL_RULES, 3, run_unchecked),
        wrap_entry(find("jax._src.core:shard_aval_handlers"), jx.ShapedArray, inner_type),
        wrap_entry(find("jax._src.core:unshard_aval_handlers"), jx.ShapedArray, outer_type),
    ]


def probe() -> None:
    mesh = mesh_of(i=2, j=2)
    for check in (True, False):
        options: Any = {"in_specs": (spec("j"), spec()), "out_specs": spec("j"), "check_vma": check}
        inner = shard_map(lambda x, w: x * x * w, axis_names={"j"}, **options)
        outer = shard_map(inner, mesh=mesh, in_specs=(spec("i"), spec()), out_specs=spec("i"), axis_names={"i"})
        expect(jax.jit(jax.grad(lambda w, outer=outer: outer(data(), w).sum()))(1.0), 30)


PATCH = Patch(
    name="nested-shard-map",
    summary="gradients through a shard_map inside a checked one, whether or not the inner check is on; "
    "and axis_index in a nested one (with the check off too)",
    symptom='a silently wrong gradient, or "cannot contain `Manual` mixed with `Auto`", or "already bound by a parent"',
    requires={"jax": Releases("0.6.1")},
    needs=("primitive-axes",),
    edits=edits,
    probe=probe,
    fails_with="got .*, not|Manual|already bound|manual|varying",
)
