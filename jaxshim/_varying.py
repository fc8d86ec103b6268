"""Say what varies: of a value, or of a library's primitive."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any, TypeVar, Union

from jaxshim._compat import is_at_least, jax
from jaxshim.patches import _primitives
from jaxshim.patches._jaxprs import as_axes
from jaxshim.patches.rep import _pvary
from jaxshim.patches.vma import _tracker

Tree = TypeVar("Tree")
AxisNames = Union[Hashable, Collection[Hashable]]
AxesOf = Union[AxisNames, Callable[[Mapping[str, Any]], AxisNames]]


def pvary(tree: Tree, axes: AxisNames) -> Tree:
    """Type every leaf as varying along `axes`, which it may do already. Outside shard_map, do nothing."""
    cast, names = _tracker.pvary if is_at_least("0.6") else _pvary.pvary, tuple(sorted(as_axes(axes), key=str))
    return jax.tree_util.tree_map(lambda leaf: cast(leaf, names), tree) if names else tree


def declare_primitive(primitive: Any, *, reduces: AxesOf = (), varies: AxesOf = ()) -> None:
    """Say along which mesh axes a library's primitive communicates.

    Results are the same on all devices along `reduces`, as after an all-reduce, and differ along
    `varies`, as after a permutation. Along other axes they vary where an operand does. Give each
    as axis names, or as a function from the primitive's parameters to them.
    """
    if not _primitives.is_primitive(primitive):
        raise TypeError(f"declare_primitive needs a JAX Primitive, not {primitive!r}")
    if not callable(reduces) and not callable(varies) and (both := as_axes(reduces) & as_axes(varies)):
        raise ValueError(f"{primitive} cannot both reduce and vary along {sorted(both, key=str)}")
    _primitives.DECLARED[primitive] = _primitives.Declaration(_reader(reduces), _reader(varies))
    jax.clear_caches()


def _reader(axes: Any) -> Callable[[Mapping[str, Any]], frozenset[Hashable]]:
    return lambda params: as_axes(axes(params) if callable(axes) else axes)
