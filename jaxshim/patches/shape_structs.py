"""Inside shard_map, equinox's `tree_equal` overlooks the manual sharding and varying axes of structs.

lineax, optimistix and diffrax compare the shapes of their inputs with it. The structs themselves still differ,
as JAX's caches need.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jaxshim._engine.edits import Edit, wrap
from jaxshim._engine.patch import Patch, Releases
from jaxshim._jax.names import Names
from jaxshim._jax.releases import jax, lazy
from jaxshim._jax.vma import manual_axes
from jaxshim._probing import data, expect, mapped


def plain(leaf: Any) -> Any:
    """A struct without what shard_map added to it."""
    if not isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf
    is_manual = isinstance(leaf.sharding, jax.sharding.NamedSharding) and leaf.sharding.mesh.manual_axes
    changes = {name: None for name in ("manual_axis_type", "vma") if getattr(leaf, name, None) is not None}
    if is_manual and not any(leaf.sharding.spec):
        changes["sharding"] = None
    return leaf.update(**changes) if changes else leaf


def tree_equal(wrapped: Callable[..., Any], *trees: Any, **options: Any) -> Any:
    if not manual_axes():
        return wrapped(*trees, **options)
    return wrapped(*[jax.tree_util.tree_map(plain, tree) for tree in trees], **options)


def edits() -> list[Edit]:
    return [
        Names(update="jax:ShapeDtypeStruct.update"),
        *(wrap(f"{module}:tree_equal", tree_equal) for module in ("equinox", "equinox._ad")),
    ]


def probe() -> None:
    equal = lazy("equinox").tree_equal
    same = mapped(lambda x: x * equal(jax.eval_shape(lambda: x), jax.ShapeDtypeStruct(x.shape, x.dtype)))
    expect(same(data()), data())


PATCH = Patch(
    name="shape-structs",
    summary="equinox.tree_equal of what jax.eval_shape gives inside shard_map (with the check off too)",
    symptom='lineax: "Vector and operator structures do not match", and the like in optimistix and diffrax',
    requires={"jax": Releases("0.7"), "equinox": Releases("0.11")},
    edits=edits,
    probe=probe,
    fails_with="got .*, not",
)
