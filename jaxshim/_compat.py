"""Names that mean the same on every supported JAX."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Hashable
from typing import Any, TypeVar, overload

from jaxshim._lazy import lazy
from jaxshim._patch import Releases

jax = lazy("jax")
experimental = lazy("jax.experimental.shard_map")

Function = TypeVar("Function", bound=Callable[..., Any])
_INFER: Any = object()


def is_at_least(release: str) -> bool:
    return Releases(release).include(jax.__version__)


def shard_map(f, *, out_specs, in_specs=_INFER, mesh=None, axis_names=frozenset(), check_vma=True):
    if is_at_least("0.6.1"):
        return jax.shard_map(f, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=check_vma)
    return experimental.shard_map(f, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_rep=check_vma)
