"""Tell XLA that a loop's operands are manually sharded. It takes a constant for replicated."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jaxshim._edits import Edit, find, uses, wrap_entry
from jaxshim._lazy import lazy
from jaxshim._patch import Patch, Releases
from jaxshim.patches._probing import data, expect, jax, lax, mapped
from jaxshim.patches.rep._tracker import core

mlir = lazy("jax._src.interpreters.mlir")
pxla = lazy("jax._src.interpreters.pxla")


def lower(wrapped: Callable[..., Any], context: Any, *operands: Any, **params: Any) -> Any:
    axes = context.module_context.axis_context

    def mark(operand: Any, aval: Any) -> Any:
        if not isinstance(aval, core.ShapedArray):
            return operand
        aval = core.physical_aval(aval)
        return mlir.wrap_with_sharding_op(context, operand, aval, pxla.manual_proto(aval, axes.manual_axes, axes.mesh))

    # On a partly manual mesh the marks cure nothing, and make XLA abort on loops that it can compile without them.
    if getattr(axes, "manual_axes", None) and axes.manual_axes == set(axes.mesh.axis_names):
        operands = tuple(map(mark, operands, context.avals_in))
    return wrapped(context, *operands, **params)


def edits() -> list[Edit]:
    return [
        uses("jax._src.interpreters.pxla:manual_proto", "jax._src.interpreters.mlir:wrap_with_sharding_op"),
        wrap_entry(mlir._lowerings, find("jax._src.lax.control_flow.loops:while_p"), lower),
    ]


def probe() -> None:
    count = mapped(lambda x, w: lax.fori_loop(0, x[0].astype(int), lambda _, v: v + w, x), shared=1, check=False)
    expect(jax.jit(count)(data(), 1.0), [2, -2, 6, -4])


PATCH = Patch(
    name="while-sharding",
    summary="a loop that a constant feeds, under jit (with the check off too)",
    symptom='XLA: "Inconsistent while sharding among instructions"',
    requires={"jax": Releases("0.4.26", "0.4.32")},
    edits=edits,
    probe=probe,
)
