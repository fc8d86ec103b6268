"""Tell XLA that the operands of a loop or a psum are manually sharded. It takes a constant for replicated."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jaxshim._engine.edits import Edit, wrap_entry
from jaxshim._engine.patch import Patch, Releases
from jaxshim._jax.jaxprs import is_array
from jaxshim._jax.names import Names, jx
from jaxshim._jax.releases import jax, lax
from jaxshim._probing import data, expect, mapped

names = Names(
    manual_proto="interpreters.pxla:manual_proto",
    physical_aval="core:physical_aval",
    wrap_with_sharding_op="interpreters.mlir:wrap_with_sharding_op",
)


def lower(wrapped: Callable[..., Any], context: Any, *operands: Any, **params: Any) -> Any:
    axes = context.module_context.axis_context

    def mark(operand: Any, aval: Any) -> Any:
        if not is_array(aval):
            return operand
        aval = names.physical_aval(aval)
        return names.wrap_with_sharding_op(
            context, operand, aval, names.manual_proto(aval, axes.manual_axes, axes.mesh)
        )

    # On a partly manual mesh the marks cure nothing, and make XLA abort on loops that it can compile without them.
    if getattr(axes, "manual_axes", None) and axes.manual_axes == set(axes.mesh.axis_names):
        operands = tuple(map(mark, operands, context.avals_in))
    return wrapped(context, *operands, **params)


def edits() -> list[Edit]:
    return [
        names,
        *(wrap_entry(jx.lowerings, primitive, lower) for primitive in (jx.while_p, jx.psum_invariant_p)),
    ]


def probe() -> None:
    count = mapped(lambda x, w: lax.fori_loop(0, x[0].astype(int), lambda _, v: v + w, x), shared=1, check=False)
    expect(jax.jit(count)(data(), 1.0), [2, -2, 6, -4])


PATCH = Patch(
    name="while-sharding",
    summary="a psum or a loop that a constant feeds, under jit (the loop with the check off too)",
    symptom='XLA: "Inconsistent while sharding among instructions"',
    requires={"jax": Releases("0.4.26", "0.4.32")},
    edits=edits,
    probe=probe,
    fails_with="Inconsistent while sharding",
)
