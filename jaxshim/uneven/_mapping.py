"""`uneven.shard_map`: pad the arguments, trace the body for each variant of tile shapes, and unpad."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from jaxshim import _compat
from jaxshim._catalogue import ENGINE
from jaxshim._lazy import lazy
from jaxshim.patches import constant_sums
from jaxshim.uneven._padding import crop, join_tiles, pad_to_divide, padded_shape
from jaxshim.uneven._running import Runner, differing
from jaxshim.uneven._steps import Graph
from jaxshim.uneven._tiling import Tiling, axes_by_dimension, tile_count

jax = lazy("jax")
jnp = lazy("jax.numpy")
np = lazy("numpy")

Shape = tuple[int, ...]


def shard_map(f: Callable[..., Any] | None = None, *, mesh: Any, in_specs: Any, out_specs: Any) -> Callable[..., Any]:
    """As `jaxshim.shard_map`, for sizes that the mesh need not divide. Without `f`, a decorator.

    Each device's body sees its true tile, with no padding. A sharded result is the concatenation of
    what the devices return.
    """
    if f is None:
        return functools.partial(shard_map, mesh=mesh, in_specs=in_specs, out_specs=out_specs)
    plain = _compat.shard_map(f, mesh=mesh, in_specs=in_specs, out_specs=out_specs)

    @functools.wraps(f)
    def mapped(*args: Any) -> Any:
        leaves, structure = jax.tree_util.tree_flatten(args)
        specs = _spec_of_each_leaf("in_specs", tuple(in_specs) if isinstance(in_specs, list) else in_specs, args)
        positions = [n for n, spec in enumerate(specs) if spec is not None]
        arrays, specs = [leaves[n] for n in positions], [specs[n] for n in positions]
        shapes = list(map(jnp.shape, arrays))
        if list(map(functools.partial(padded_shape, mesh), specs, shapes)) == shapes:
            return plain(*args)
        ENGINE.require("cond-rule", "cond-axes", "constant-sums")

        def body(*tiles: Any) -> Any:
            given = dict(zip(positions, tiles))
            return f(*structure.unflatten([given.get(n, leaf) for n, leaf in enumerate(leaves)]))

        # The jit is made afresh, since `f` may read state that has changed since the last call.
        return jax.jit(_Call(body, mesh, specs, shapes, out_specs).run)(*arrays)

    return mapped


class _Call:
    def __init__(self, body: Any, mesh: Any, specs: Sequence[Any], shapes: Sequence[Shape], out_specs: Any) -> None:
        self.body, self.mesh, self.specs, self.out_specs = body, mesh, specs, out_specs
        self.grid = tuple(mesh.shape.values())
        sizes = [self._sizes_at(spec, shape) for spec, shape in zip(specs, shapes)]
        tiles = [tuple(tuple(int(at[device]) for at in each) for each in sizes) for device in np.ndindex(self.grid)]
        self.variants = list(dict.fromkeys(tiles))
        self.variant_at = np.reshape([self.variants.index(each) for each in tiles], self.grid)
        self.result_sizes: list[tuple[Any, list[list[int]]]] = []

    def run(self, *arrays: Any) -> Any:
        padded = [pad_to_divide(self.mesh, spec, array) for spec, array in zip(self.specs, arrays)]
        mapped = _compat.shard_map(self.on_device, mesh=self.mesh, in_specs=tuple(self.specs), out_specs=self.out_specs)
        results, structure = jax.tree_util.tree_flatten(mapped(*padded))
        return structure.unflatten([join_tiles(self.mesh, *layout, x) for layout, x in zip(self.result_sizes, results)])

    def on_device(self, *blocks: Any) -> Any:
        traces = constant_sums.trace_each(
            [functools.partial(self._trace, n, blocks) for n in range(len(self.variants))]
        )
        jaxprs, structs = zip(*traces)
        kinds = [jax.tree_util.tree_map(lambda x: f"{x.dtype} of rank {x.ndim}", each) for each in structs]
        for variant, kind in enumerate(kinds):
            if kind != kinds[0]:
                raise ValueError(
                    f"The body returns {kinds[0]} for the first tile, but {kind} for {self._name(variant)}."
                )
        specs = _spec_of_each_leaf("out_specs", self.out_specs, structs[0])
        columns = zip(*(jax.tree_util.tree_leaves(each) for each in structs))
        self.result_sizes = [
            (spec, self._sizes_of_result(spec, [x.shape for x in column])) for spec, column in zip(specs, columns)
        ]
        graph = Graph(frozenset(self.mesh.axis_names), differing(self.mesh.axis_names, self.variant_at), blocks)
        replicated = [np.prod(list(map(len, sizes))) < np.prod(self.grid) for _, sizes in self.result_sizes]
        for jaxpr in jaxprs:
            graph.add(jaxpr, replicated)
        results = Runner(graph, self.mesh.axis_names, self.variant_at).run()
        return jax.tree_util.tree_structure(structs[0]).unflatten(results)

    def _trace(self, variant: int, blocks: Sequence[Any]) -> Any:
        tiles = list(map(crop, blocks, self.variants[variant]))
        try:
            return jax.make_jaxpr(lambda *args: self.body(*args), return_shape=True)(*tiles)
        except Exception as error:
            if variant == 0:  # A full tile is not the cause.
                raise
            raise ValueError(f"The body cannot handle {self._name(variant)}: {error}") from error

    def _name(self, variant: int) -> str:
        device = dict(zip(self.mesh.axis_names, np.argwhere(self.variant_at == variant)[0].tolist()))
        kind = "empty" if any(0 in shape for shape in self.variants[variant]) else "short"
        return f"the {kind} tile of device {device}, whose arguments have shapes {list(self.variants[variant])}"

    def _tile_at(self, axes: Sequence[Hashable]) -> Any:
        """Each device's place along a dimension that is split over these axes."""
        coordinates, place = dict(zip(self.mesh.axis_names, np.indices(self.grid))), np.zeros(self.grid, int)
        for axis in axes:
            place = place * self.mesh.shape[axis] + coordinates[axis]
        return place

    def _sizes_at(self, spec: Any, shape: Shape) -> list[Any]:
        """For each dimension of an argument, each device's size."""
        axes = axes_by_dimension(self.mesh, spec, len(shape))
        is_split = any(tile_count(self.mesh, each) > 1 for each in axes)
        sizes = Tiling.from_spec(shape, self.mesh, spec).sizes if is_split else [(size,) for size in shape]
        return [np.take(each, self._tile_at(names)) for each, names in zip(sizes, axes)]

    def _sizes_of_result(self, spec: Any, shapes: Sequence[Shape]) -> list[list[int]]:
        """For each dimension of a result, each tile's size."""
        found = []
        for dimension, axes in enumerate(axes_by_dimension(self.mesh, spec, len(shapes[0]))):
            size_at, tile_at = np.take([shape[dimension] for shape in shapes], self.variant_at), self._tile_at(axes)
            sizes = np.zeros(tile_count(self.mesh, axes), int)
            sizes[tile_at] = size_at
            if (sizes[tile_at] != size_at).any():
                raise ValueError(
                    f"Results of shapes {sorted(set(shapes))} cannot be put together by {spec}: "
                    f"their dimension {dimension} differs between devices that it is not split over."
                )
            found.append(sizes.tolist())
        return found


def _spec_of_each_leaf(name: str, specs: Any, tree: Any) -> list[Any]:
    leaves, prefix = jax.tree_util.tree_flatten(specs, is_leaf=lambda spec: spec is None)
    try:
        subtrees = prefix.flatten_up_to(tree)
    except ValueError as error:
        raise ValueError(f"{name} must be a tree prefix of the values that it describes: {error}") from None
    return [spec for spec, subtree in zip(leaves, subtrees) for _ in jax.tree_util.tree_leaves(subtree)]
