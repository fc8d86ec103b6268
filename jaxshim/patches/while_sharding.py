"""Tell XLA that the operands of a loop or a psum are manually sharded. It takes a constant for replicated."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jaxshim._engine.edits import Edit, around, wrap, wrap_entry
from jaxshim._engine.patch import Patch, Releases
from jaxshim._jax.context import setting
from jaxshim._jax.jaxprs import is_array
from jaxshim._jax.names import Names, jx, target
from jaxshim._jax.releases import jax, lax
from jaxshim._probing import data, expect, mapped
from jaxshim._rules import branches

names = Names(
    lowerings="interpreters.mlir:_lowerings",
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


def make_map(wrapped: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    mapped = wrapped(*args, **kwargs)
    return around(mapped, run_partly_manual) if kwargs.get("auto", args[-1]) else mapped


def run_partly_manual(mapped: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """On a partly manual mesh, the same bug aborts on a replicated operand that was computed just before a cond."""
    with setting(branches.SAVES_BYTES, False):
        return mapped(*args, **kwargs)


def edits() -> list[Edit]:
    return [
        jx,
        names,
        wrap(target("shard_map:_shard_map"), make_map, ends_with=["auto"]),
        *(wrap_entry(names.lowerings, primitive, lower) for primitive in (jx.while_p, jx.psum_invariant_p)),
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
