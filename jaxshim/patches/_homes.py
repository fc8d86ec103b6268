"""Where JAX keeps shard_map, for the patches that span both trackers."""

from __future__ import annotations

from jaxshim._compat import is_at_least


def shard_map_module() -> str:
    return "jax._src.shard_map" if is_at_least("0.6.1") else "jax.experimental.shard_map"
