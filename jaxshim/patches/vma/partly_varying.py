"""psum and pcast of a value that already varies along some of the axes, or for pcast along all.

A cast that was written for stock JAX must still be accepted where jaxshim has widened its operand.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jaxshim._edits import Edit, entry, find, wrap
from jaxshim._patch import Patch, Releases
from jaxshim.patches._probing import data, expect, jax, lax, np
from jaxshim.patches.vma import _tracker

MODULE = "jax._src.lax.parallel"


def state_along(wrapped: Callable[..., str], aval: Any, axes: Any, *args: Any) -> str:
    rest = [axis for axis in axes if axis not in _tracker.varying(aval)]
    if 0 < len(rest) < len(axes) and wrapped(aval, rest, *args) == "invarying" and _tracker.casts_automatically():
        return "varying"
    return wrapped(aval, axes, *args)


def edits() -> list[Edit]:
    return [
        wrap(f"{MODULE}:_get_from", state_along, takes=("aval", "axes")),
        entry(find(f"{MODULE}:_pcast_funcs"), ("varying", "varying"), _tracker.core.pvary),
    ]


def probe() -> None:
    mesh, spec = jax.sharding.Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("i", "j")), jax.sharding.PartitionSpec

    def body(x: Any) -> Any:
        return lax.psum(lax.pcast(x, "i", to="varying"), ("i", "j"))

    expect(jax.shard_map(body, mesh=mesh, in_specs=spec("i"), out_specs=spec())(data()), [8, -12])


PATCH = Patch(
    name="partly-varying",
    summary="psum and pcast of a value that already varies along some or all of the axes",
    symptom='"can only accept axis_name which corresponds to one of varying, ...", or "Unsupported pcast from=varying"',
    requires={"jax": Releases("0.8.2")},
    needs=("primitive-axes",),
    edits=edits,
    probe=probe,
)
