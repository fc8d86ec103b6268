"""Tilings whose last tiles are short or empty, and a `shard_map` that accepts them."""

from jaxshim.uneven._mapping import offset, shard_map
from jaxshim.uneven._tiling import Tiling

__all__ = ["Tiling", "offset", "shard_map"]
