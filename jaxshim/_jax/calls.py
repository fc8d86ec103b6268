"""Reading a call of shard_map, whose parameters have other names every few releases."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Union

from jaxshim._jax.jaxprs import NO_AXES, Axes, Params, as_axes, union
from jaxshim._jax.releases import has_vma, is_at_least, jax, lazy

if TYPE_CHECKING:
    from jax.sharding import PartitionSpec
    from jax.tree_util import PyTreeDef

experimental = lazy("jax.experimental.shard_map")

Spec = Union["PartitionSpec", Mapping[int, tuple[Hashable, ...]]]
"""Before JAX 0.6.1, a traced call holds the axes of each dimension."""


class Call:
    """One that the program makes. Transformations bind a shard_map again without making one."""

    def __init__(self, function: Callable[..., Any], in_tree: PyTreeDef, mapped_leaves: Sequence[int]) -> None:
        self.function, self.in_tree = function, in_tree
        self.mapped_leaves = mapped_leaves
        """The positions of the arguments' leaves that have a spec, and so are operands."""
        self.params: Params = {}
        self.flat_function: Any = None
        """JAX's wrapper of the body, which takes the operands' blocks. These two are set once it is bound."""
        self.results_like: Any = None
        """From JAX 0.9.2, results go back to JAX in a tree of this form."""


def shard_map(f: Any, mesh: Any, in_specs: Any, out_specs: Any, axes: Axes, check: bool) -> Callable[..., Any]:
    """JAX's own, manual along `axes`."""
    if is_at_least("0.6.1"):
        return jax.shard_map(f, mesh=mesh, in_specs=in_specs, out_specs=out_specs, axis_names=axes, check_vma=check)
    return experimental.shard_map(f, mesh, in_specs, out_specs, check, auto=frozenset(mesh.axis_names) - axes)


def manual_sizes(params: Params) -> dict[Hashable, int]:
    """The axes that this very call makes manual, in the mesh's order."""
    mesh = params["mesh"]
    axes = (
        set(mesh.axis_names) - params["auto"]
        if "auto" in params
        else params.get("newly_manual_axes", params.get("manual_axes"))
    )
    return {name: size for name, size in mesh.shape.items() if name in axes - set(getattr(mesh, "manual_axes", ()))}


def is_checked(params: Params) -> bool:
    return params["check_vma" if "check_vma" in params else "check_rep"]


def is_rewritten(params: Params) -> bool:
    """Whether `check_rep` has rewritten the body. JAX 0.6.0 still says so, but no longer does it."""
    return not has_vma() and params["rewrite"]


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


def input_axes(params: Params) -> list[Axes]:
    """Along these, each argument of the body can differ between devices."""
    manual = frozenset(manual_sizes(params))
    return [manual if axes is None else axes for axes in map(mentioned, specs(params, "in"))]
