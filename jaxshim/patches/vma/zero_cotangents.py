"""Give a zero cotangent that leaves a shard_map the type of its operand outside."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jaxshim._api import shard_map
from jaxshim._engine.edits import Edit, wrap_entry
from jaxshim._engine.patch import Patch, Releases
from jaxshim._jax.names import jx
from jaxshim._jax.releases import jax
from jaxshim._probing import data, expect, spec


def transpose(wrapped: Callable[..., Any], cotangents: Any, *operands: Any, **params: Any) -> Any:
    results = wrapped(cotangents, *operands, **params)
    is_zero = lambda result, operand: isinstance(result, jx.Zero) and isinstance(operand, jx.UndefinedPrimal)
    return [None if is_zero(result, operand) else result for result, operand in zip(results, operands)]


def edits() -> list[Edit]:
    return [wrap_entry(jx.transposes, jx.shard_map_p, transpose)]


def probe() -> None:
    mesh = jax.make_mesh((4,), ("i",), axis_types=(jax.sharding.AxisType.Explicit,))
    gate = jax.custom_vjp(lambda x, mask: x * mask)
    gate.defvjp(lambda x, mask: (x * mask, mask), lambda mask, g: (g * mask, None))
    gated = shard_map(gate, mesh=mesh, in_specs=spec("i"), out_specs=spec("i"))
    x = jax.device_put(data(), jax.NamedSharding(mesh, spec("i")))
    with jax.set_mesh(mesh):
        expect(jax.grad(lambda x, mask: gated(x, mask).sum(), (0, 1))(x, x), [data(), 0 * data()])


PATCH = Patch(
    name="zero-cotangents",
    summary="a backward rule that gives None for an argument that is sharded on an explicit mesh",
    symptom='"the expected cotangent type is float32[8@d] but got float32[8]{V:d}"',
    requires={"jax": Releases("0.8.1", "0.9")},
    edits=edits,
    probe=probe,
    fails_with="expected cotangent type|AssertionError: $",
)
