"""pmean, and psum of a number, within groups of unequal size. JAX counts the first group's devices for all."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jaxshim._engine.edits import Edit, wrap
from jaxshim._engine.patch import Patch, Releases
from jaxshim._jax.releases import jax, jnp, lax
from jaxshim._probing import data, expect, mapped


def psum(wrapped: Callable[..., Any], x: Any, axis_name: Any, *args: Any, **kwargs: Any) -> Any:
    groups = kwargs.get("axis_index_groups")
    leaves = jax.tree_util.tree_leaves(x) if groups is not None and len(set(map(len, groups))) > 1 else ()
    if all(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
        return wrapped(x, axis_name, *args, **kwargs)
    # JAX multiplies what is no tracer by that count. Each of these becomes one.
    is_device = lax.axis_index(axis_name) >= 0
    return wrapped(jax.tree_util.tree_map(lambda leaf: jnp.where(is_device, leaf, leaf), x), axis_name, *args, **kwargs)


def edits() -> list[Edit]:
    return [wrap(f"{module}:psum", psum) for module in ("jax.lax", "jax._src.lax.parallel")]


def probe() -> None:
    mean = mapped(lambda x: lax.pmean(x, "i", axis_index_groups=[[0], [1, 2, 3]]), check=False)
    expect(jax.jit(mean)(data()), [1, -1, -1, -1])


PATCH = Patch(
    name="unequal-groups",
    summary="pmean within axis_index_groups of unequal size (with the check off, and under pmap too)",
    symptom="each group's sum is silently divided by the size of the first",
    requires={"jax": Releases("0.4.26", "0.12.1")},
    edits=edits,
    probe=probe,
    fails_with="got .*, not",
)
