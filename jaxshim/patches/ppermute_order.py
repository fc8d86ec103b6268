"""ppermute along several axes that are named against the mesh's order.

JAX numbers the devices in the mesh's order there, though `axis_index` and every other collective go by the order given.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from jaxshim._api import shard_map
from jaxshim._engine.edits import Edit
from jaxshim._engine.patch import Patch, Releases
from jaxshim._hooks.lowering import wrap_lowering
from jaxshim._jax.jaxprs import as_axes, in_order
from jaxshim._jax.releases import jax, lax, np
from jaxshim._probing import data, expect, mesh_of, spec


def lower(wrapped: Callable[..., Any], context: Any, *args: Any, axis_name: Any, perm: Sequence[Sequence[int]]) -> Any:
    mesh = getattr(context.module_context.axis_context, "mesh", None)
    ordered = in_order(as_axes(axis_name), mesh.axis_names) if mesh else ()
    if mesh and len(ordered) > 1 and len(ordered) == len(axis_name):
        sizes = [mesh.shape[name] for name in ordered]
        numbers = np.arange(np.prod(sizes)).reshape(sizes)
        renumbered = numbers.transpose([ordered.index(name) for name in axis_name]).ravel().tolist()
        axis_name, perm = ordered, tuple(tuple(renumbered[n % len(renumbered)] for n in pair) for pair in perm)
    return wrapped(context, *args, axis_name=axis_name, perm=perm)


def edits() -> list[Edit]:
    return [wrap_lowering(lax.ppermute_p, lower)]


def probe() -> None:
    axes = ("j", "i")
    shift = lambda x: lax.ppermute(x, axes, [(n, (n + 1) % 4) for n in range(4)])
    rolled = shard_map(shift, mesh=mesh_of(i=2, j=2), in_specs=spec(axes), out_specs=spec(axes), check_vma=False)
    expect(jax.jit(rolled)(data()), np.roll(data(), 1))


PATCH = Patch(
    name="ppermute-order",
    summary="ppermute along axes that are named against the mesh's order (with the check off too)",
    symptom='values silently go to the wrong devices, or "Make sure that the axis_name ... is in the same order"',
    requires={"jax": Releases("0.4.26")},
    edits=edits,
    probe=probe,
    fails_with="got .*, not|same order",
)
