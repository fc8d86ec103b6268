"""Reading jaxprs, in ways that hold on every supported JAX."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from jaxshim._lazy import lazy

core = lazy("jax._src.core")
dtypes = lazy("jax._src.dtypes")
np = lazy("numpy")
util = lazy("jax._src.util")

Axes = frozenset[Hashable]
"""The mesh axes along which a value may differ between devices."""
Params = Mapping[str, Any]
Result = TypeVar("Result")

NO_AXES: Axes = frozenset()


def union(axes: Iterable[Axes]) -> Axes:
    return NO_AXES.union(*axes)


def as_axes(names: Any) -> Axes:
    """Read one axis name, or a collection of them."""
    return frozenset(names if isinstance(names, (tuple, list, set, frozenset)) else [names])


@functools.cache
def jaxpr_types() -> tuple[type, type]:
    """The open and the closed kind, which are one from JAX 0.11."""
    return core.Jaxpr, getattr(core, "ClosedJaxpr", core.Jaxpr)


def is_jaxpr(value: Any) -> bool:
    return isinstance(value, jaxpr_types())


def closed(jaxpr: Any, constants: Iterable[Any]) -> Any:
    return jaxpr_types()[1](jaxpr, list(constants))


def opened(jaxpr: Any) -> Any:
    return getattr(jaxpr, "jaxpr", jaxpr)


def held_jaxprs(params: Params) -> Iterator[Any]:
    for value in params.values():
        yield from map(opened, filter(is_jaxpr, value if isinstance(value, (tuple, list)) else [value]))


def equations(jaxpr: Any) -> Iterator[Any]:
    """Every equation at any depth. A jaxpr that is called many times is visited once."""
    pending = [opened(jaxpr)]
    seen = set(pending)
    while pending:
        for eqn in pending.pop().eqns:
            yield eqn
            held = set(held_jaxprs(eqn.params)) - seen
            seen |= held
            pending += held


def is_differentiable(aval: Any) -> bool:
    return isinstance(aval, core.ShapedArray) and dtypes.issubdtype(aval.dtype, np.inexact)


def scan_counts(params: Params) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carries."""
    if "ft_in" in params:  # from JAX 0.11
        constants, carries, _ = params["ft_in"].unpack()
        return len(constants), len(carries)
    return params["num_consts"], params["num_carry"]


def cached_per_jaxpr(function: Callable[..., Result]) -> Callable[..., Result]:
    """Cache while the first argument lives, or until `jax.clear_caches()`."""
    cache = functools.cache(lambda: util.weakref_lru_cache(function))
    return functools.wraps(function)(lambda *args: cache()(*args))


def describe_unknown_axes(unknown: Iterable[Hashable], known: Iterable[Hashable]) -> str:
    return f"pvary got the axes {tuple(unknown)}, but this shard_map's axes are {tuple(known)}"
