"""Random samplers given a shared key and varying parameters. Every device draws with that key."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jaxshim._engine.edits import Edit, wrap
from jaxshim._engine.patch import Patch, Releases
from jaxshim._jax import vma
from jaxshim._jax.jaxprs import Value, union
from jaxshim._jax.releases import is_at_least, jax
from jaxshim._jax.vma import axes_of
from jaxshim._probing import data, expect, mapped


def pvary_key(wrapped: Callable[..., Any], name: str, key: Value, *args: Value, **kwargs: Any) -> Any:
    return wrapped(name, vma.pvary(key, union(map(axes_of, args))) if vma.is_checking() else key, *args, **kwargs)


def edits() -> list[Edit]:
    module = "jax._src.random.core" if is_at_least("0.10.2") else "jax._src.random"
    return [wrap(f"{module}:random_insert_pvary", pvary_key)]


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
    fails_with="matching type",
)
