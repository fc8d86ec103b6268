"""JAX's public modules, imported only when used, and the installed release."""

from __future__ import annotations

import functools
import importlib
from typing import Any

from jaxshim._engine.patch import Releases

VMA = Releases("0.6")
"""The releases with `check_vma`."""
REP = Releases("0.4.26", "0.6")
"""The releases with `check_rep`."""
EVERY = Releases("0.4.26")


class _LazyModule:
    def __init__(self, name: str) -> None:
        self.__name = name

    def __getattr__(self, attribute: str) -> Any:
        value = getattr(importlib.import_module(self.__name), attribute)
        setattr(self, attribute, value)
        return value


def lazy(module: str) -> Any:
    """Stand in for a public module, since patches are declared before JAX is imported."""
    return _LazyModule(module)


jax, jnp, lax, np = map(lazy, ("jax", "jax.numpy", "jax.lax", "numpy"))


@functools.cache
def is_at_least(release: str) -> bool:
    return Releases(release).include(jax.__version__)


def has_vma() -> bool:
    return is_at_least(VMA.start)
