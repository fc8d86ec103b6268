"""Tilings whose last tiles are short or empty, and a `shard_map` that accepts them."""

from jaxshim.uneven._mapping import shard_map
from jaxshim.uneven._tiling import Tiling

__all__ = ["Tiling", "shard_map"]
