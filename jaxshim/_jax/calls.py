"""Reading a call of shard_map, whose parameters have other names every few releases."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Union

from jaxshim._jax.jaxprs import NO_AXES, Axes, Params, as_axes, union
from jaxshim._jax.releases import jax

if TYPE_CHECKING:
    from jax.sharding import PartitionSpec

Spec = Union["PartitionSpec", Mapping[int, tuple[Hashable, ...]]]
"""Before JAX 0.6.1, a traced call holds the axes of each dimension."""


def manual_sizes(params: Params) -> dict[Hashable, int]:
    """The axes that this very call makes manual, in the mesh's order."""
    mesh = params["mesh"]
    axes = params.get("newly_manual_axes") or params.get("manual_axes") or set(mesh.axis_names) - params["auto"]
    return {name: size for name, size in mesh.shape.items() if name in axes - set(getattr(mesh, "manual_axes", ()))}


def is_checked(params: Params) -> bool:
    return params["check_vma" if "check_vma" in params else "check_rep"]


def specs(params: Params, side: str) -> list[Spec]:
    """`side` is "in" or "out"."""
    names = (f"{side}_specs", f"{side}_names", f"{side}_specs_thunk", f"{side}_names_thunk")
    (found,) = (params[name] for name in names if name in params)
    return list(found() if callable(found) else found)


def as_partition_spec(spec: Spec) -> PartitionSpec:
    if not isinstance(spec, dict):
        return spec
    return jax.sharding.PartitionSpec(*[spec.get(n) for n in range(max(spec, default=-1) + 1)])


def mentioned(spec: Spec) -> Axes | None:
    """The axes along which a spec lets devices differ. None for a hijax type's own kind of spec."""
    spec = as_partition_spec(spec)
    if not isinstance(spec, jax.sharding.PartitionSpec):
        return None
    entries = spec.partitions if hasattr(spec, "partitions") else spec
    return union(as_axes(entry) for entry in entries if entry is not None) | as_axes(
        getattr(spec, "unreduced", None) or NO_AXES
    )
