"""Random samplers given a shared key and varying parameters. Every device draws with that key."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jaxshim._compat import is_at_least
from jaxshim._edits import Edit, wrap
from jaxshim._patch import Patch, Releases
from jaxshim.patches._jaxprs import union
from jaxshim.patches._probing import data, expect, jax, mapped
from jaxshim.patches.vma._tracker import axes_of, cast, check_flag


def cast_key(wrapped: Callable[..., Any], name: str, key: Any, *args: Any) -> Any:
    return wrapped(name, cast(key, union(map(axes_of, args))) if check_flag().value else key, *args)


def edits() -> list[Edit]:
    module = "jax._src.random.core" if is_at_least("0.10.2") else "jax._src.random"
    return [wrap(f"{module}:random_insert_pvary", cast_key, takes=("name", "key"))]


def probe() -> None:
    draws = jax.jit(mapped(lambda x: jax.random.gamma(jax.random.key(0), x[0] ** 2)[None]))(data())
    expect(draws, [jax.random.gamma(jax.random.key(0), x**2) for x in data()])


PATCH = Patch(
    name="shared-keys",
    summary="jax.random.gamma, permutation and other samplers, with a replicated key and varying parameters",
    symptom='"gamma requires all arguments to have matching type"',
    requires={"jax": Releases("0.7.1")},
    edits=edits,
    probe=probe,
)
