"""`jax.experimental.shard_map` takes `auto` again, as libraries written before JAX 0.8 expect."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from jaxshim._engine.edits import Edit, find, wrap_inside
from jaxshim._engine.patch import Patch, Releases
from jaxshim._jax.releases import jax, lax
from jaxshim._probing import data, expect, mesh_of, spec

if TYPE_CHECKING:
    from jax.sharding import Mesh


MODULE = "jax.experimental.shard_map"


def with_auto(
    wrapped: Callable[..., Any], f: Any, mesh: Mesh, in_specs: Any, out_specs: Any, *args: Any, **kwargs: Any
) -> Any:
    options = {**dict(zip(("check_rep", "auto"), args)), **kwargs}
    if not (auto := set(options.pop("auto", ()))):
        return wrapped(f, mesh, in_specs, out_specs, **options)
    if not auto < set(mesh.axis_names):
        raise ValueError(f"auto={auto} must be some, but not all, of the mesh's axes, {mesh.axis_names}")
    options.update(axis_names=set(mesh.axis_names) - auto, check_vma=options.pop("check_rep", True))
    return jax.shard_map(f, mesh=mesh, in_specs=in_specs, out_specs=out_specs, **options)


def edits() -> list[Edit]:
    _, function = find(f"{MODULE}:_deprecations")["shard_map"]
    return [wrap_inside(f"{MODULE}:shard_map", with_auto, function=function)]


def probe() -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        old = find(f"{MODULE}:shard_map")
    expect(jax.jit(old(lambda x: lax.psum(x, "i"), mesh_of(i=4), spec("i"), spec(), auto=frozenset()))(data()), [-2])


PATCH = Patch(
    name="old-signature",
    summary="jax.experimental.shard_map takes `auto` (with the check off too)",
    symptom="\"shard_map() got an unexpected keyword argument 'auto'\"",
    requires={"jax": Releases("0.8")},
    edits=edits,
    probe=probe,
    fails_with="unexpected keyword",
)
