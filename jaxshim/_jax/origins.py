"""Who defined a primitive, and the name by which jaxshim's tables know it."""

from __future__ import annotations

import functools
import sys
from typing import TYPE_CHECKING

from jaxshim._jax.names import jx

if TYPE_CHECKING:
    from jax._src.core import Primitive

OWN: set[Primitive] = set()
"""jaxshim's own primitives. None of them computes anything."""
OWN_EFFECTS: set[object] = set()
"""Theirs, which only keep JAX from dropping them."""

_RENAMED = {
    "pjit": "jit",
    "remat2": "checkpoint",
    "psum2": "psum_invariant",
    "array_ref": "new_ref",
    "mutable_array": "new_ref",
    "reduced_vary_cast_p": "reduced_vary_cast",
    "vary_unreduced_cast_p": "vary_unreduced_cast",
}


@functools.lru_cache(maxsize=4096)
def name_of(primitive: Primitive) -> str:
    """The same on every release. A library's primitive has none, so no table can take it for one of JAX's."""
    primitive = unwrapped(primitive)
    if primitive is jx.pvary_p:  # Before JAX 0.6 it has the name of a collective.
        return "pvary"
    if primitive in OWN or has_own_class(primitive) or id(primitive) in _held_by_jax(len(sys.modules)):
        return _RENAMED.get(primitive.name, primitive.name)
    return ""


def unwrapped(primitive: Primitive) -> Primitive:
    """From JAX 0.12, a call that waits to be transposed has a primitive that wraps the usual one."""
    return primitive.prim if type(primitive) is jx.VJPNode else primitive


def has_own_class(primitive: Primitive) -> bool:
    """JAX has classes for the primitives that take a Python function, and trace it anew on each bind."""
    return type(primitive) is not jx.Primitive and type(primitive).__module__.startswith("jax.")


@functools.lru_cache(maxsize=1)
def _held_by_jax(_modules_loaded: int) -> frozenset[int]:
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("jax.") and module]
    kind = jx.Primitive
    return frozenset(id(v) for module in modules for v in list(vars(module).values()) if issubclass(type(v), kind))
