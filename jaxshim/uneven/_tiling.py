"""How an array is cut into tiles."""

from __future__ import annotations

import dataclasses
import itertools
import math
import operator
from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jax.sharding import Mesh, PartitionSpec


@dataclasses.dataclass(frozen=True, init=False)
class Tiling:
    """A cut of `shape` into `tiles` tiles along each dimension, by XLA's rule: they must cover it.

    `tile_shape` defaults to the rounded-up quotient. The last tiles may be short or empty. If it is
    `balanced`, the first tiles are one longer than the rest instead.
    """

    shape: tuple[int, ...]
    tiles: tuple[int, ...]
    tile_shape: tuple[int, ...]
    balanced: bool

    def __init__(
        self,
        shape: Iterable[int],
        tiles: Iterable[int],
        tile_shape: Iterable[int] | None = None,
        *,
        balanced: bool = False,
    ) -> None:
        if balanced and tile_shape is not None:
            raise ValueError("A balanced tiling chooses its own tile_shape. Give only one of the two.")
        shape = _integers("shape", shape, least=0)
        tiles = _integers("tiles", tiles, least=1, rank=len(shape))
        if tile_shape is None:
            tile_shape = (-(-size // count) for size, count in zip(shape, tiles))
        tile_shape = _integers("tile_shape", tile_shape, least=0, rank=len(shape))
        if math.prod(tiles) == 1:
            raise ValueError("A single tile is no tiling. Replicate the array, or place it on one device.")
        for dimension, (size, count, width) in enumerate(zip(shape, tiles, tile_shape)):
            if size > count * width:
                raise ValueError(
                    f"Too few tiles: dimension {dimension} has size {size}, "
                    f"but {count} tiles of size {width} cover only {count * width}."
                )
        vars(self).update(shape=shape, tiles=tiles, tile_shape=tile_shape, balanced=bool(balanced))

    @classmethod
    def from_spec(cls, shape: Iterable[int], mesh: Mesh, spec: PartitionSpec, *, balanced: bool = False) -> Tiling:
        """The tiling that a PartitionSpec gives on a mesh."""
        shape = _integers("shape", shape, least=0)
        return cls(
            shape, [tile_count(mesh, axes) for axes in axes_by_dimension(mesh, spec, len(shape))], balanced=balanced
        )

    @property
    def sizes(self) -> tuple[tuple[int, ...], ...]:
        """For each dimension, the size of each tile along it."""
        return tuple(tuple(cut.stop - cut.start for cut in cuts) for cuts in self._cuts())

    @property
    def slices(self) -> dict[tuple[int, ...], tuple[slice, ...]]:
        """For each tile's position in the grid, in row-major order, the slices that select it."""
        return dict(zip(itertools.product(*map(range, self.tiles)), itertools.product(*self._cuts())))

    def _cuts(self) -> list[list[slice]]:
        def start(n: int, size: int, count: int, width: int) -> int:
            return n * (size // count) + min(n, size % count) if self.balanced else min(n * width, size)

        dimensions = zip(self.shape, self.tiles, self.tile_shape)
        return [[slice(start(n, *each), start(n + 1, *each)) for n in range(each[1])] for each in dimensions]


def axes_by_dimension(mesh: Mesh, spec: PartitionSpec, rank: int) -> list[tuple[Hashable, ...]]:
    entries = [() if entry is None else entry if isinstance(entry, tuple) else (entry,) for entry in spec]
    if len(entries) > rank:
        raise ValueError(f"{spec} has {len(entries)} entries, but the array has rank {rank}.")
    named = [axis for entry in entries for axis in entry]
    if not set(named) <= set(mesh.axis_names) or len(set(named)) < len(named):
        raise ValueError(f"{spec} may name only the mesh's axes {mesh.axis_names}, each at most once.")
    return entries + [()] * (rank - len(entries))


def tile_count(mesh: Mesh, axes: Iterable[Hashable]) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


def _integers(name: str, values: Iterable[int], least: int, rank: int | None = None) -> tuple[int, ...]:
    try:
        integers = tuple(map(operator.index, values))
    except TypeError:
        raise TypeError(f"{name} must be a sequence of integers, not {values!r}.") from None
    if rank is not None and len(integers) != rank:
        raise ValueError(f"{name}={integers} has rank {len(integers)}, but the shape has rank {rank}.")
    if any(value < least for value in integers):
        raise ValueError(f"Every entry of {name} must be at least {least}, but it is {integers}.")
    return integers
