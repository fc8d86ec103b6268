"""ffi_call, pallas_call and pl.kernel: a result varies with the operands, unless its struct declares its axes.

Where a Pallas kernel is seen not to communicate, each result varies with what it reads, whatever it declares.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from jaxshim._engine.edits import Edit, WhenImported, entry, find, shadow, wrap
from jaxshim._engine.patch import Patch
from jaxshim._jax import vma
from jaxshim._jax.jaxprs import NO_AXES, Axes, Params, Value, union
from jaxshim._jax.modes import DECLARED_SHAPES
from jaxshim._jax.names import Names, jx
from jaxshim._jax.releases import VMA, is_at_least, jax, lazy
from jaxshim._jax.vma import axes_of, manual_axes, varying, widened, with_varying
from jaxshim._probing import data, expect, gradient
from jaxshim._rules import primitives
from jaxshim._vma import kernels
from jaxshim._vma.binding import BIND_RULES, RESULT_RULES, Bind, bind_common, every_primitive

if TYPE_CHECKING:
    from jax._src.core import AbstractValue


PALLAS = "jax._src.pallas.pallas_call"
MPMD = "jax._src.pallas.mpmd"
MOSAIC_GPU = "jax._src.pallas.mosaic_gpu.core"
names = Names(ffi_call_p="ffi:ffi_call_p", ManualAxisType="core:ManualAxisType 0.10-")


class _Results(tuple["AbstractValue", ...]):
    """The types of a kernel's results, and what they rest on."""

    declared: Sequence[bool] = ()
    operands: Axes | None = None
    """Once bound. If the operands are later widened, no declaration was made for the new axes."""


def declares_axes(shape: object) -> bool:
    if isinstance(shape, jx.ShapedArray):  # The type of a value in the body, and not one made from a shape.
        return bool(varying(shape) or shape.sharding.mesh.manual_axes)
    is_struct = isinstance(shape, jax.ShapeDtypeStruct)
    return is_struct and any(getattr(shape, name, None) is not None for name in ("manual_axis_type", "vma"))


def bind_kernel(key: str, declared: Sequence[bool], bind: Bind, operands: Sequence[Value], params: Params) -> Any:
    common, before = union(map(axes_of, operands)), getattr(params[key], "operands", None)
    if before is None:
        named = primitives.named_axes(bind.__self__, params, manual_axes())
        default = common | (manual_axes() if params.get("has_side_effect") else named)
        further = [NO_AXES if flag else default for flag in declared]
    else:
        further = [common - before] * len(params[key])
    results = _Results(map(widened, params[key], further))
    results.operands = common
    # Declared results were written for these very operands.
    is_as_written = before is None and all(declared)
    return (
        bind(*operands, **{**params, key: results})
        if is_as_written
        else bind_common(bind, operands, {**params, key: results})
    )


def bind_ffi(bind: Bind, operands: Sequence[Value], params: Params) -> Any:
    declared = getattr(params["result_avals"], "declared", ()) or [False] * len(params["result_avals"])
    return bind_kernel("result_avals", declared, bind, operands, params)


def bind_pallas(bind: Bind, operands: Sequence[Value], params: Params) -> Any:
    # JAX's transformations bind a kernel again with types that already hold.
    count, noted = len(params["out_avals"]), DECLARED_SHAPES.get()
    DECLARED_SHAPES.set(())
    declared = noted[len(noted) - count :] if len(noted) >= count else [True] * count
    if all(declared) and all(manual_axes() <= varying(aval) for aval in params["out_avals"]):
        return bind(*operands, **params)  # There is nothing to add, and reading a kernel takes time.
    if (seen := kernels.output_axes(list(map(axes_of, operands)), params)) is None:
        return bind_kernel("out_avals", declared, bind, operands, params)
    return bind(*operands, **{**params, "out_avals": tuple(map(widened, params["out_avals"], seen))})


def ffi_result_avals(wrapped: Callable[..., Any], results: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
    # Older releases drop the axes that a struct declares.
    avals = wrapped(results, *args, **kwargs)
    typed = _Results(widened(aval, getattr(x, "vma", None) or NO_AXES) for aval, x in zip(avals, results))
    typed.declared = [isinstance(x, jax.ShapeDtypeStruct) and declares_axes(x) for x in results]
    return typed if any(typed.declared) else tuple(typed)


def ffi_results(own: Callable[..., Any], avals: Sequence[AbstractValue], params: Params) -> Any:
    results, effects = own(*avals, **params)
    return tuple(map(with_varying, results, map(varying, params["result_avals"]))), effects


def out_shape_aval(wrapped: Callable[..., AbstractValue], out_shape: Any, *args: Any, **kwargs: Any) -> AbstractValue:
    if vma.is_checking():
        DECLARED_SHAPES.set((*DECLARED_SHAPES.get(), declares_axes(out_shape)))
        if isinstance(out_shape, jax.ShapeDtypeStruct) and not declares_axes(out_shape):
            out_shape = _declared_replicated(out_shape)
    return wrapped(out_shape, *args, **kwargs)


def _declared_replicated(struct: Any) -> Any:
    if names.ManualAxisType:
        return struct.update(manual_axis_type=names.ManualAxisType())
    return struct.update(vma=NO_AXES) if hasattr(struct, "vma") else struct


def keep_check(wrapped: Callable[..., Any], _is_on: bool) -> Any:
    """`plgpu.kernel` turns the check off around its call, which would type every result as replicated."""
    return wrapped(vma.is_checking())


def pallas_edits() -> list[Edit]:
    home = "jax._src.pallas.core" if is_at_least("0.9.1") else PALLAS
    return [
        wrap(f"{home}:_convert_out_shape_to_aval", out_shape_aval),
        entry(BIND_RULES, find(f"{PALLAS}:pallas_call_p"), bind_pallas),
    ]


def edits() -> list[Edit | WhenImported]:
    mpmd = WhenImported(MPMD, lambda: [entry(BIND_RULES, find(f"{MPMD}:mpmd_map_p"), bind_pallas)])
    return [
        names,
        every_primitive,
        wrap("jax._src.ffi:_result_avals", ffi_result_avals),
        entry(BIND_RULES, names.ffi_call_p, bind_ffi),
        entry(RESULT_RULES, names.ffi_call_p, ffi_results),
        WhenImported(PALLAS, pallas_edits),
        *(
            [WhenImported(MOSAIC_GPU, lambda: [shadow(f"{MOSAIC_GPU}:config", _check_vma=keep_check)])]
            if is_at_least("0.11")
            else []
        ),
        *([mpmd] if is_at_least("0.9.2") else []),
    ]


def probe() -> None:
    def kernel(x: Value, out: Value) -> None:
        out[...] = abs(x[...])

    def body(x: Value, w: Value) -> Value:
        struct = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return w * lazy("jax.experimental.pallas").pallas_call(kernel, struct, interpret=True)(x)

    expect(gradient(body)(1.0), abs(data()).sum())


PATCH = Patch(
    name="kernel-axes",
    summary="ffi_call and Pallas kernels whose output structs declare no varying axes, or too few",
    symptom='a silently wrong gradient after ffi_call, or "`vma` on `jax.ShapeDtypeStruct` must not be `None`"',
    requires={"jax": VMA},
    needs=("cond-axes", "loop-axes"),
    edits=edits,
    probe=probe,
    fails_with="must not be `None`|got .*, not|varying manual axes|vma",
)
