"""Padding, which exists only for transport: between devices, and out of a switch."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from jaxshim._lazy import lazy

jax = lazy("jax")
lax = lazy("jax.lax")


def zeros(shape: Sequence[int], dtype: Any) -> Any:
    return lax.full(tuple(shape), 0, dtype)


def crop(array: Any, shape: Sequence[int]) -> Any:
    return array if jax.numpy.shape(array) == tuple(shape) else lax.slice(array, [0] * len(shape), shape)


def pad(array: Any, shape: Sequence[int]) -> Any:
    if jax.numpy.shape(array) == tuple(shape):
        return array
    widths = [(0, wanted - size, 0) for size, wanted in zip(array.shape, shape)]
    return lax.pad(array, zeros((), array.dtype), widths)


def unpad(array: Any, dimension: int, sizes: Sequence[int]) -> Any:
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
