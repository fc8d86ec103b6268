"""An eager shard_map inside another, with an operand or a result that is replicated along an outer axis.

An eager body holds a value as one array, with a row for each device that it varies over. On the way into and
out of an inner body, JAX expects rows for all the outer axes.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from jaxshim._api import shard_map
from jaxshim._engine.edits import Edit, wrap
from jaxshim._engine.patch import Patch, Releases
from jaxshim._hooks.eager import NESTED_MOVES
from jaxshim._jax import calls
from jaxshim._jax.jaxprs import NO_AXES, Axes, Value
from jaxshim._jax.releases import jax, np
from jaxshim._probing import data, expect, mesh_of, spec

if TYPE_CHECKING:
    from jax.sharding import Mesh, PartitionSpec


def move(wrapped: Callable[..., Value], mesh: Mesh, prev_manual: Axes, spec: PartitionSpec, x: Value) -> Value:
    if isinstance(x, np.ndarray):  # The tangent of an integer has only a shape, and brings no devices with it.
        zeros = jax.make_array_from_callback(
            x.shape, jax.NamedSharding(mesh, jax.P()), lambda _: np.zeros(x.shape, bool)
        )
        return np.zeros(move(wrapped, mesh, prev_manual, spec, zeros).shape, x.dtype)
    rows = calls.mentioned(jax.P(*tuple(getattr(x.sharding, "spec", ()))[:1])) or NO_AXES
    is_all_of_them = len(x) == math.prod(mesh.shape[name] for name in rows)
    return wrapped(mesh, prev_manual & rows if is_all_of_them else prev_manual, spec, x)


def edits() -> list[Edit]:
    return [wrap(target, move) for target in NESTED_MOVES]


def probe() -> None:
    inner = shard_map(lambda x, w: x * w, in_specs=(spec("j"), spec()), out_specs=spec("j"), axis_names={"j"})
    outer = shard_map(
        inner, mesh=mesh_of(i=2, j=2), in_specs=(spec("i"), spec()), out_specs=spec("i"), axis_names={"i"}
    )
    expect(outer(data(), 2.0), 2 * data())


PATCH = Patch(
    name="eager-nesting",
    summary="a shard_map inside another, outside jit, with a replicated operand or result",
    symptom='"not evenly divisible by the corresponding mesh axis sizes", for a call that runs under jit',
    requires={"jax": Releases("0.7")},
    edits=edits,
    probe=probe,
    fails_with="not evenly divisible",
)
