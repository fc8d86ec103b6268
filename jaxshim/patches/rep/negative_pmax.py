"""pmax of floats on CPU, computed as a pmin. XLA starts the maximum from the smallest positive number."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jaxshim._engine.edits import Edit, wrap_entry
from jaxshim._engine.patch import Patch, Releases
from jaxshim._jax.names import Names, jx
from jaxshim._jax.releases import jnp, lax
from jaxshim._probing import data, expect, mapped

names = Names(negate="jaxlib.mlir.dialects.stablehlo:negate")


def lower(wrapped: Callable[..., Any], context: Any, *operands: Any, **params: Any) -> Any:
    module = context.module_context
    if "cpu" not in module.platforms or not getattr(module.axis_context, "manual_axes", None):
        return wrapped(context, *operands, **params)

    def maximum(operand: Any, aval: Any, result_aval: Any) -> Any:
        own = context.replace(avals_in=[aval], avals_out=[result_aval])
        if not jnp.issubdtype(aval.dtype, jnp.floating):
            return wrapped(own, operand, **params)[0]
        return names.negate(jx.lowerings[lax.pmin_p](own, names.negate(operand), **params)[0])

    return list(map(maximum, operands, context.avals_in, context.avals_out))


def edits() -> list[Edit]:
    return [names, wrap_entry(jx.lowerings, lax.pmax_p, lower)]


def probe() -> None:
    expect(mapped(lambda x: lax.pmax(-abs(x), "i"), check=False)(data()), [-1] * 4)


PATCH = Patch(
    name="negative-pmax",
    summary="pmax of negative floats on CPU (with the check off too)",
    symptom="pmax silently gives 1.1754944e-38",
    requires={"jax": Releases("0.4.26", "0.4.30")},
    edits=edits,
    probe=probe,
    fails_with="got .*e-38",
)
