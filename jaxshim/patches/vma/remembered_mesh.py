"""A shard_map without a mesh of its own, under one context mesh and then another. JAX keeps the first."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jaxshim._engine.edits import around, wrap
from jaxshim._engine.patch import Patch, Releases
from jaxshim._jax.releases import is_at_least, jax, lax, np
from jaxshim._probing import data, expect, spec


def build(wrapped: Callable[..., Any], f: Any, *args: Any, mesh: Any, **options: Any) -> Any:
    anew = lambda: wrapped(f, *args, mesh=mesh, **options)
    return anew() if mesh is not None else around(anew(), lambda _, *operands: anew()(*operands))


def probe() -> None:
    counted = jax.shard_map(lambda x: x * lax.psum(1, "i"), in_specs=spec("i"), out_specs=spec("i"))
    for count in (4, 2):
        mesh = jax.sharding.Mesh(np.array(jax.devices()[:count]), ("i",))
        with (jax.set_mesh if is_at_least("0.7.1") else jax.sharding.use_mesh)(mesh):
            expect(jax.jit(lambda x: counted(x))(data()), count * data())


PATCH = Patch(
    name="remembered-mesh",
    summary="one shard_map under two context meshes in turn (with the check off too)",
    symptom='"The context mesh ... should match the mesh passed to shard_map", though none was passed',
    requires={"jax": Releases("0.6.1", "0.12.2")},
    edits=lambda: [wrap("jax._src.shard_map:_shard_map", build)],
    probe=probe,
    fails_with="should match|got .*, not",
)
