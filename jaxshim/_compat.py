"""`shard_map` and `axis_size`, with one meaning on every supported JAX."""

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


@functools.cache
def is_at_least(release: str) -> bool:
    return Releases(release).include(jax.__version__)


@overload
def shard_map(
    f: Function,
    /,
    *,
    out_specs: Any,
    in_specs: Any = ...,
    mesh: Any = ...,
    axis_names: Collection[Hashable] = ...,
    check_vma: bool = ...,
) -> Function: ...


@overload
def shard_map(
    f: None = None,
    /,
    *,
    out_specs: Any,
    in_specs: Any = ...,
    mesh: Any = ...,
    axis_names: Collection[Hashable] = ...,
    check_vma: bool = ...,
) -> Callable[[Function], Function]: ...


def shard_map(
    f: Callable[..., Any] | None = None,
    /,
    *,
    out_specs: Any,
    in_specs: Any = _INFER,
    mesh: Any = None,
    axis_names: Collection[Hashable] = frozenset(),
    check_vma: bool = True,
) -> Any:
    """`jax.shard_map` with its newest signature. Without `f`, a decorator.

    Raises NotImplementedError, which names the release needed, for what this JAX cannot do.
    """
    manual = frozenset([axis_names] if isinstance(axis_names, str) else axis_names)
    options = {"out_specs": out_specs, "mesh": mesh, "axis_names": manual, "check_vma": check_vma}
    if f is None:
        return functools.partial(shard_map, in_specs=in_specs, **options)
    has_none = any(spec is None for spec in jax.tree_util.tree_leaves(in_specs, is_leaf=lambda spec: spec is None))
    if has_none:
        _require("0.4.31", "None in in_specs")
    if in_specs is None and not is_at_least("0.7.1"):  # There it is refused, or asks to infer them.
        return functools.wraps(f)(lambda *args: shard_map(f, in_specs=(None,) * len(args), **options)(*args))
    if is_at_least("0.6.1"):
        mapped = jax.shard_map(f, **options, **({} if in_specs is _INFER else {"in_specs": in_specs}))
    else:
        mapped = _experimental_shard_map(f, in_specs, out_specs, mesh, manual, check_vma)
    if is_at_least("0.7") or not manual or mesh is not None and manual == set(mesh.axis_names):
        return mapped
    # These releases cannot run a partly manual shard_map eagerly.
    return functools.wraps(f)(lambda *args: jax.jit(lambda: mapped(*args))()) if has_none else jax.jit(mapped)


def _experimental_shard_map(f: Any, in_specs: Any, out_specs: Any, mesh: Any, manual: Any, check: bool) -> Any:
    if mesh is None or in_specs is _INFER:
        _require("0.6.1", "Leaving out mesh or in_specs")
    if not manual <= set(mesh.axis_names):
        raise ValueError(f"axis_names={set(manual)} must be among the mesh's axes, {mesh.axis_names}")
    if auto := frozenset(mesh.axis_names) - manual if manual else frozenset():
        # JAX 0.4.28 takes `auto`, but its compiler then never returns.
        _require("0.4.29", "Leaving some of the mesh's axes out of axis_names")
    return experimental.shard_map(f, mesh, in_specs, out_specs, check_rep=check, auto=auto)


def _require(release: str, feature: str) -> None:
    if not is_at_least(release):
        raise NotImplementedError(f"{feature} needs JAX {release} or later, and this is JAX {jax.__version__}")


def axis_size(axis_name: Hashable | tuple[Hashable, ...]) -> int:
    """The number of devices along a mapped axis, or along several together."""
    return int(jax.lax.psum(1, axis_name))
