"""psum and pcast of a value that already varies along some of the axes, or for pcast along all.

A pcast that was written for stock JAX must still be accepted where jaxshim has widened its operand.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jaxshim._engine.edits import Edit, entry, find, wrap
from jaxshim._engine.patch import Patch, Releases
from jaxshim._jax import vma
from jaxshim._jax.names import jx
from jaxshim._jax.releases import jax, lax
from jaxshim._jax.vma import varying
from jaxshim._probing import data, expect, mesh_of, spec
from jaxshim._vma.binding import every_primitive

MODULE = "jax._src.lax.parallel"


def state_along(wrapped: Callable[..., str], aval: Any, axes: Any, *args: Any, **kwargs: Any) -> str:
    rest = [axis for axis in axes if axis not in varying(aval)]
    if 0 < len(rest) < len(axes) and wrapped(aval, rest, *args, **kwargs) == "invarying" and vma.inserts_pvary():
        return "varying"
    return wrapped(aval, axes, *args, **kwargs)


def edits() -> list[Edit]:
    return [
        every_primitive,
        wrap(f"{MODULE}:_get_from", state_along),
        entry(find(f"{MODULE}:_pcast_funcs"), ("varying", "varying"), jx.pvary),
    ]


def probe() -> None:
    def body(x: Any) -> Any:
        return lax.psum(lax.pcast(x, "i", to="varying"), ("i", "j"))

    expect(jax.shard_map(body, mesh=mesh_of(i=2, j=2), in_specs=spec("i"), out_specs=spec())(data()), [8, -12])


PATCH = Patch(
    name="partly-varying",
    summary="psum and pcast of a value that already varies along some or all of the axes",
    symptom='"can only accept axis_name which corresponds to one of varying, ...", or "Unsupported pcast from=varying"',
    requires={"jax": Releases("0.8.2")},
    needs=("primitive-axes",),
    edits=edits,
    probe=probe,
    fails_with="Unsupported pcast|can only accept",
)
