"""Which device holds which tile. A *variant* is one set of tile shapes, which several devices may share."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxshim._jax.jaxprs import Axes, Value
from jaxshim._jax.releases import jnp, lax, np
from jaxshim.uneven._tiling import Tiling, axes_by_dimension, tile_count

if TYPE_CHECKING:
    from jax.sharding import Mesh, PartitionSpec

Shape = tuple[int, ...]
Table = Any
"""A NumPy array with an entry for each device."""


class Rows(NamedTuple):
    """The dimensions of the arguments that are cut alike, and unevenly."""

    axes: Axes
    total: int
    lengths: Table
    is_split: Sequence[Sequence[bool]]
    """For each dimension of each argument, whether it is one of them."""

    def resized(self, shapes: Sequence[Shape], length: int) -> tuple[Shape, ...]:
        return tuple(
            tuple(length if flag else size for size, flag in zip(*pair)) for pair in zip(shapes, self.is_split)
        )

    def length_in(self, shapes: Sequence[Shape]) -> int:
        return next(size for pair in zip(shapes, self.is_split) for size, flag in zip(*pair) if flag)


class Layout:
    def __init__(
        self,
        mesh: Mesh,
        sizes: Mapping[Hashable, int],
        specs: Sequence[PartitionSpec],
        shapes: Sequence[Shape],
        balanced: bool,
    ) -> None:
        """`sizes` are those of the manual axes."""
        self.mesh, self.sizes, self.specs, self._grid = mesh, sizes, specs, tuple(sizes.values())
        self.balanced = balanced
        self.tile_sizes = [self._sizes_at(spec, shape) for spec, shape in zip(specs, shapes)]
        """For each dimension of each argument, a table."""
        tiles = [
            tuple(tuple(int(at[device]) for at in each) for each in self.tile_sizes)
            for device in np.ndindex(self._grid)
        ]
        self.variants: list[tuple[Shape, ...]] = list(dict.fromkeys(tiles))
        self.variant_at = np.reshape([self.variants.index(each) for each in tiles], self._grid)
        self.uneven_axes = self.differing(self.variant_at)
        cuts = [list(zip(axes_by_dimension(mesh, spec, len(shape)), shape)) for spec, shape in zip(specs, shapes)]
        lengths = {
            cut: table for pair in zip(cuts, self.tile_sizes) for cut, table in zip(*pair) if self.differing(table)
        }
        self.rows = [
            Rows(frozenset(cut[0]), cut[1], table, [[each == cut for each in argument] for argument in cuts])
            for cut, table in lengths.items()
        ]

    def by_device(self, by_variant: Sequence[int]) -> Table:
        return np.asarray(by_variant)[self.variant_at]

    def differing(self, table: Table) -> Axes:
        """The axes along which a table has different entries."""
        return frozenset(name for n, name in enumerate(self.sizes) if (table != table.take([0], n)).any())

    def own_entry(self, table: Table) -> Value:
        """It varies along no more axes than the entries do."""
        axes = self.differing(table)
        table = table[tuple(slice(None) if name in axes else 0 for name in self.sizes)]
        return jnp.asarray(table)[tuple(lax.axis_index(name) for name in self.sizes if name in axes)]

    def positions(self, axes: Sequence[Hashable]) -> tuple[int, ...]:
        return tuple(list(self.sizes).index(axis) for axis in axes)

    def along(self, axes: Sequence[Hashable], table: Table, variant: int) -> set[Shape]:
        """For each device of a variant, the entries of all devices in line with it along these axes."""
        lines = np.moveaxis(
            np.stack([table, self.variant_at]), [1 + n for n in self.positions(axes)], range(-len(axes), 0)
        )
        entries, variants = lines.reshape(2, -1, tile_count(self.mesh, axes))
        return {tuple(line.tolist()) for line, present in zip(entries, variants) if variant in present}

    def is_empty(self, variant: int) -> bool:
        return any(0 in shape for shape in self.variants[variant])

    def name(self, variant: int) -> str:
        device = dict(zip(self.sizes, np.argwhere(self.variant_at == variant)[0].tolist()))
        kind = "empty" if self.is_empty(variant) else "short"
        return f"the {kind} tile of device {device}, whose arguments have shapes {list(self.variants[variant])}"

    def sizes_of_result(self, spec: PartitionSpec, shapes: Sequence[Shape]) -> list[list[int]]:
        """For each dimension of a result, each tile's size, given its shape in each variant."""
        found = []
        for dimension, axes in enumerate(axes_by_dimension(self.mesh, spec, len(shapes[0]))):
            size_at, tile_at = self.by_device([shape[dimension] for shape in shapes]), self._tile_at(axes)
            sizes = np.zeros(tile_count(self.mesh, axes), int)
            sizes[tile_at] = size_at
            if (sizes[tile_at] != size_at).any():
                raise ValueError(
                    f"Results of shapes {sorted(set(shapes))} cannot be put together by {spec}: "
                    f"their dimension {dimension} differs between devices that it is not split over."
                )
            found.append(sizes.tolist())
        return found

    def _tile_at(self, axes: Sequence[Hashable]) -> Table:
        """Each device's place along a dimension that is split over these axes."""
        coordinates, place = dict(zip(self.sizes, np.indices(self._grid))), np.zeros(self._grid, int)
        for axis in axes:
            place = place * self.sizes[axis] + coordinates[axis]
        return place

    def _sizes_at(self, spec: PartitionSpec, shape: Shape) -> list[Table]:
        axes = axes_by_dimension(self.mesh, spec, len(shape))
        is_split = any(tile_count(self.mesh, each) > 1 for each in axes)
        sizes = (
            Tiling.from_spec(shape, self.mesh, spec, balanced=self.balanced).sizes
            if is_split
            else [(size,) for size in shape]
        )
        return [np.take(each, self._tile_at(names)) for each, names in zip(sizes, axes)]
