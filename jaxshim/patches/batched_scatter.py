"""An untiled psum_scatter under vmap. JAX's rule misplaces a batch dimension that follows the scattered one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jaxshim._engine.edits import Edit, wrap_entry
from jaxshim._engine.patch import Patch
from jaxshim._jax.names import Names
from jaxshim._jax.releases import EVERY, jax, jnp, lax, np
from jaxshim._probing import expect, mapped

names = Names(
    reduce_scatter_p="lax.parallel:reduce_scatter_p",
    rules="interpreters.batching:primitive_batchers -0.4.36, interpreters.batching:fancy_primitive_batchers",
)


def batch(wrapped: Callable[..., Any], *args: Any, **params: Any) -> Any:
    *context, (operand,), (dimension,) = args
    if dimension is None or params["tiled"] or dimension <= params["scatter_dimension"]:
        return wrapped(*args, **params)
    return wrapped(*context, [jnp.moveaxis(operand, dimension, 0)], [0], **params)


def edits() -> list[Edit]:
    return [names, wrap_entry(names.rules, names.reduce_scatter_p, batch)]


def probe() -> None:
    rows = np.arange(16 * 2 * 3, dtype="float32").reshape(16, 2, 3)
    scattered = jax.vmap(mapped(lambda x: lax.psum_scatter(x, "i")), in_axes=1)
    expect(jax.jit(scattered)(rows), rows.reshape(4, 4, 2, 3).sum(0).swapaxes(0, 1).reshape(2, 12))


PATCH = Patch(
    name="batched-scatter",
    summary="an untiled psum_scatter under vmap (with the check off too)",
    symptom='"tuple index out of range", "axis 3 is out of bounds", or a transposed result',
    requires={"jax": EVERY},
    edits=edits,
    probe=probe,
    fails_with="out of (range|bounds)|got .*, not",
)
