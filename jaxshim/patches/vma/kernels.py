"""ffi_call and pallas_call: a result varies with the operands, unless its struct declares its axes."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import Any

from jaxshim._edits import Edit, entry, when_imported, wrap
from jaxshim._lazy import lazy
from jaxshim._patch import Patch
from jaxshim.patches._context import setting
from jaxshim.patches._jaxprs import NO_AXES, Axes, Params, union
from jaxshim.patches._primitives import named_axes
from jaxshim.patches._probing import data, expect, gradient, jax
from jaxshim.patches.vma import _tracker
from jaxshim.patches.vma._tracker import axes_of, core, manual_axes, widened
from jaxshim.patches.vma.primitives import BIND_RULES, RESULT_RULES, bind_common


class _Results(tuple[Any, ...]):
    """The types of a kernel's results, and what they rest on."""

    declared: Sequence[bool] = ()
    operands: Axes | None = None
    """Once bound. If the operands are later widened, no declaration was made for the new axes."""


_declared_to_pallas: contextvars.ContextVar[Sequence[bool]] = contextvars.ContextVar("declared", default=())


def declares_axes(struct: Any) -> bool:
    return any(getattr(struct, name, None) is not None for name in ("manual_axis_type", "vma"))


def bind_kernel(key: str, declared: Sequence[bool], bind: Any, operands: Sequence[Any], params: Params) -> Any:
    common, before = union(map(axes_of, operands)), getattr(params[key], "operands", None)
    if before is None:
        default = manual_axes() if params.get("has_side_effect") else named_axes(bind.__self__, params, manual_axes())
        further = [NO_AXES if flag else common | default for flag in declared]
    else:
        further = [common - before] * len(params[key])
    results = _Results(map(widened, params[key], further))
    results.operands = common
    return bind_common(bind, operands, {**params, key: results})


def bind_ffi(bind: Any, operands: Sequence[Any], params: Params) -> Any:
    declared = getattr(params["result_avals"], "declared", ()) or [False] * len(params["result_avals"])
    return bind_kernel("result_avals", declared, bind, operands, params)


def bind_pallas(bind: Any, operands: Sequence[Any], params: Params) -> Any:
    # JAX's transformations bind a kernel again with types that already hold.
    declared = _declared_to_pallas.get() or [True] * len(params["out_avals"])
    with setting(_declared_to_pallas, ()):
        return bind_kernel("out_avals", declared, bind, operands, params)


def ffi_result_avals(wrapped: Callable[..., Any], structs: Sequence[Any]) -> Any:
    # Older releases drop the axes that a struct declares.
    results = _Results(widened(aval, getattr(x, "vma", None) or NO_AXES) for aval, x in zip(wrapped(structs), structs))
    results.declared = [isinstance(struct, jax.ShapeDtypeStruct) and declares_axes(struct) for struct in structs]
    return results if any(results.declared) else tuple(results)


def ffi_results(wrapped: Callable[..., Any], avals: Sequence[Any], params: Params) -> Any:
    results, effects = wrapped(*avals, **params)
    return tuple(map(_tracker.with_varying, results, map(_tracker.varying, params["result_avals"]))), effects


def pallas_call(wrapped: Callable[..., Any], kernel: Any, out_shape: Any, **options: Any) -> Any:
    structs, structure = jax.tree_util.tree_flatten(out_shape)
    declared = [declares_axes(struct) or not isinstance(struct, jax.ShapeDtypeStruct) for struct in structs]
    if all(declared) or not _tracker.check_flag().value:
        return wrapped(kernel, out_shape, **options)
    structs = [struct if flag else _declared_replicated(struct) for struct, flag in zip(structs, declared)]
    call = wrapped(kernel, structure.unflatten(structs), **options)

    @functools.wraps(call)
    def call_with_defaults(*args: Any) -> Any:
        with setting(_declared_to_pallas, declared):
            return call(*args)

    return call_with_defaults


def _declared_replicated(struct: Any) -> Any:
    if hasattr(struct, "manual_axis_type"):
        return struct.update(manual_axis_type=core.ManualAxisType())
    return struct.update(vma=NO_AXES) if hasattr(struct, "vma") else struct


def edits() -> list[Edit]:
    return [
        wrap("jax._src.ffi:_result_avals", ffi_result_avals, takes=("results",)),
        when_imported("jax._src.pallas.pallas_call", wrap("jax._src.pallas.pallas_call:_pallas_call", pallas_call)),
        entry(BIND_RULES, "ffi_call", bind_ffi),
        entry(BIND_RULES, "pallas_call", bind_pallas),
        entry(RESULT_RULES, "ffi_call", ffi_results),
    ]


def probe() -> None:
    def kernel(x: Any, out: Any) -> None:
        out[...] = abs(x[...])

    def body(x: Any, w: Any) -> Any:
        struct = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return w * lazy("jax.experimental.pallas").pallas_call(kernel, struct, interpret=True)(x)

    expect(gradient(body)(1.0), abs(data()).sum())


PATCH = Patch(
    name="kernel-axes",
    summary="ffi_call and pallas_call whose output structs do not declare their varying axes",
    symptom='a silently wrong gradient after ffi_call, or "`vma` on `jax.ShapeDtypeStruct` must not be `None`"',
    requires={"jax": _tracker.RELEASES},
    needs=("cond-axes", "loop-axes"),
    edits=edits,
    probe=probe,
)
