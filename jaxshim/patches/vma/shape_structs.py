"""Inside shard_map, structs are equal whatever manual sharding and varying axes eval_shape gave them.

The structs keep both, since pallas_call and ffi_call read them. Only the comparison changes.
"""

from __future__ import annotations

from typing import Any

from jaxshim._edits import Edit, uses, wrap
from jaxshim._patch import Patch, Releases
from jaxshim.patches._probing import data, expect, jax, mapped
from jaxshim.patches.vma._tracker import manual_axes


def plain(struct: Any) -> Any:
    """The struct without what shard_map added to it."""
    sharding = struct.sharding
    is_manual = isinstance(sharding, jax.sharding.NamedSharding) and sharding.mesh.manual_axes
    changes = {name: None for name in ("manual_axis_type", "vma") if getattr(struct, name, None) is not None}
    if is_manual and not any(sharding.spec):
        changes["sharding"] = None
    return struct.update(**changes) if changes else struct


def equal(wrapped: Any, other: Any) -> bool:
    if wrapped(other):
        return True
    if not isinstance(other, jax.ShapeDtypeStruct) or not manual_axes():
        return False
    first, second = plain(wrapped.__self__), plain(other)
    return (first is not wrapped.__self__ or second is not other) and first == second


def hashed(wrapped: Any) -> int:
    struct = plain(wrapped.__self__)
    return wrapped() if struct is wrapped.__self__ else hash(struct)


def edits() -> list[Edit]:
    return [
        uses("jax:ShapeDtypeStruct.update"),
        wrap("jax:ShapeDtypeStruct.__eq__", equal, takes=("self", "other")),
        wrap("jax:ShapeDtypeStruct.__hash__", hashed),
    ]


def probe() -> None:
    same = mapped(lambda x: x * (jax.eval_shape(lambda: x) == jax.ShapeDtypeStruct(x.shape, x.dtype)))
    expect(same(data()), data())


PATCH = Patch(
    name="shape-structs",
    summary="comparing what jax.eval_shape gives inside shard_map (with the check off too)",
    symptom='lineax: "Vector and operator structures do not match", and the like in optimistix and diffrax',
    requires={"jax": Releases("0.7")},
    edits=edits,
    probe=probe,
)
