"""`jax.experimental.shard_map` takes `auto` again, as libraries written before JAX 0.8 expect."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from jaxshim._engine.edits import Edit, entry, find
from jaxshim._engine.edits import around as around_function
from jaxshim._engine.errors import TargetError
from jaxshim._engine.patch import Patch, Releases
from jaxshim._jax.releases import jax, lax
from jaxshim._probing import (
    data,
    expect,
    mesh_of,
    spec,
)

if TYPE_CHECKING:
    from jax.sharding import Mesh


MODULE = "jax.experimental.shard_map"


def with_auto(
    wrapped: Callable[..., Any], f: Any, mesh: Mesh, in_specs: Any, out_specs: Any, check_rep: bool = True, auto: Any = frozenset()
) -> Any:
    if not auto:
        return wrapped(f, mesh, in_specs, out_specs, check_rep)
    if not set(auto) < set(mesh.axis_names):
        raise ValueError(f"auto={set(auto)} must be some, but not all, of the mesh's axes, {mesh.axis_names}")
    manual = set(mesh.axis_names) - set(auto)
    return jax.shard_map(f, mesh=mesh, in_specs=in_specs, out_specs=out_specs, axis_names=manual, check_vma=check_rep)


def edits() -> list[Edit]:
    deprecated = find(f"{MODULE}:_deprecations")
    warning, function = deprecated["shard_map"]
    if list(inspect.signature(function).parameters) != list(inspect.signature(with_auto).parameters)[1:-1]:
        raise TargetError(f"{MODULE}:shard_map now takes {inspect.signature(function)}")
    return [entry(deprecated, "shard_map", (warning, around_function(function, with_auto, f"{MODULE}:shard_map")))]


def probe() -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        old = find(f"{MODULE}:shard_map")
    expect(jax.jit(old(lambda x: lax.psum(x, "i"), mesh_of(i=2, j=2), spec("i"), spec(), auto=frozenset("j")))(data()), [4, -6])


PATCH = Patch(
    name="old-signature",
    summary='jax.experimental.shard_map takes `auto` (with the check off too)',
    symptom='"shard_map() got an unexpected keyword argument \'auto\'"',
    requires={"jax": Releases("0.8")},
    edits=edits,
    probe=probe,
    fails_with='unexpected keyword',
)
