"""Padding, which exists only for transport: between devices, and out of a switch."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from jaxshim._jax.jaxprs import Value
from jaxshim._jax.releases import is_at_least, jax, lax, lazy
from jaxshim.uneven._tiling import axes_by_dimension, tile_count

if TYPE_CHECKING:
    from jax.sharding import Mesh, PartitionSpec
    from jax.typing import DTypeLike


def zeros(shape: Sequence[int], dtype: DTypeLike) -> Value:
    return lax.full(tuple(shape), 0, dtype)


def crop(array: Value, shape: Sequence[int]) -> Value:
    return array if jax.numpy.shape(array) == tuple(shape) else lax.slice(array, [0] * len(shape), shape)


def pad(array: Value, shape: Sequence[int]) -> Value:
    if jax.numpy.shape(array) == tuple(shape):
        return array
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):  # XLA's pad cannot take keys.
        return lax.dynamic_update_slice(zeros(shape, array.dtype), array, [0] * len(shape))
    widths = [(0, wanted - size, 0) for size, wanted in zip(array.shape, shape)]
    return lax.pad(array, zeros((), array.dtype), widths)


def padded_shape(mesh: Mesh, spec: PartitionSpec, shape: Sequence[int]) -> tuple[int, ...]:
    counts = [tile_count(mesh, axes) for axes in axes_by_dimension(mesh, spec, len(shape))]
    return tuple(size + -size % count for size, count in zip(shape, counts))


def pad_to_divide(mesh: Mesh, spec: PartitionSpec, array: Value, balanced: bool) -> Value:
    shape = padded_shape(mesh, spec, array.shape)
    ragged = [dimension for dimension, size in enumerate(array.shape) if size != shape[dimension]]
    for dimension in ragged if balanced else ():
        count = tile_count(mesh, axes_by_dimension(mesh, spec, len(shape))[dimension])
        array = _pad_short_tiles(array, dimension, count)
    return placed_as_specified(mesh, spec, _whole_along(ragged, mesh, spec, pad(array, shape)))


def _pad_short_tiles(array: Value, dimension: int, count: int) -> Value:
    """Give each short tile of a balanced cut one more entry."""
    before, after = array.shape[:dimension], array.shape[dimension + 1 :]
    short, longer = divmod(array.shape[dimension], count)
    first = lax.slice_in_dim(array, 0, longer * (short + 1), axis=dimension)
    rest = lax.slice_in_dim(array, longer * (short + 1), None, axis=dimension).reshape(
        *before, count - longer, short, *after
    )
    rest = pad(rest, (*before, count - longer, short + 1, *after)).reshape(
        *before, (count - longer) * (short + 1), *after
    )
    return lax.concatenate([first, rest], dimension)


def placed_as_specified(mesh: Mesh, spec: PartitionSpec, array: Value) -> Value:
    """On an explicit mesh, shard_map refuses an argument that lies otherwise, as any NumPy array does."""
    if not _is_explicit(mesh):
        return array
    now = axes_by_dimension(mesh, jax.typeof(array).sharding.spec, jax.numpy.ndim(array))
    wanted = axes_by_dimension(mesh, spec, len(now))
    return (
        array
        if all(a[: len(b)] == b for a, b in zip(now, wanted)) and any(wanted) or now == wanted
        else _placed(array, mesh, spec)
    )


def join_tiles(mesh: Mesh, spec: PartitionSpec, sizes: Sequence[Sequence[int]], array: Value) -> Value:
    """Drop the padding from a result, given each tile's size along each dimension."""
    ragged = [dimension for dimension, each in enumerate(sizes) if len(set(each)) > 1]
    array = _whole_along(ragged, mesh, spec, array)
    for dimension in ragged:
        array = unpad(array, dimension, sizes[dimension])
    return array


def _whole_along(dimensions: Sequence[int], mesh: Mesh, spec: PartitionSpec, array: Value) -> Value:
    """Keep the unpadded array from being split unevenly, where that cannot be done rightly.

    An explicit mesh refuses it. Before JAX 0.8 XLA's partitioner can miscompute such an array, and
    before 0.10 it can give one a sharding that JAX cannot name.
    """
    if not dimensions or is_at_least("0.10") and not _is_explicit(mesh):
        return array
    whole = jax.sharding.PartitionSpec(*[None if n in dimensions else entry for n, entry in enumerate(spec)])
    return _placed(array, mesh, whole)


def _placed(array: Value, mesh: Mesh, spec: PartitionSpec) -> Value:
    sharding = jax.sharding.NamedSharding(mesh, spec)
    if not _is_explicit(mesh):
        return lax.with_sharding_constraint(array, sharding)
    return (jax.sharding if is_at_least("0.7") else lazy("jax.experimental.shard")).reshard(array, sharding)


def _is_explicit(mesh: Mesh) -> bool:
    return bool(getattr(mesh, "explicit_axes", ()))


def unpad(array: Value, dimension: int, sizes: Sequence[int]) -> Value:
    """Keep the first `sizes[n]` entries of the nth equal part of a dimension."""
    width = array.shape[dimension] // len(sizes)
    if all(size == min(width, max(0, sum(sizes) - n * width)) for n, size in enumerate(sizes)):
        return lax.slice_in_dim(array, 0, sum(sizes), axis=dimension)
    before, after = array.shape[:dimension], array.shape[dimension + 1 :]
    parts, runs, start = array.reshape(*before, len(sizes), width, *after), [], 0
    for size, run in itertools.groupby(sizes):
        count = len(list(run))
        kept = crop(lax.slice_in_dim(parts, start, start + count, axis=dimension), (*before, count, size, *after))
        runs.append(kept.reshape(*before, count * size, *after))
        start += count
    return lax.concatenate(runs, dimension)
