"""Descriptors that give a primitive's methods a rule, but only while the check is on.

They run for every operation that JAX traces. A wrapper would leave a frame in each recorded
traceback, and cost 8% outside shard_map; these hand out JAX's own method there.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import MethodType
from typing import TYPE_CHECKING, Any

from jaxshim._engine.edits import Switch
from jaxshim._jax.modes import BODY
from jaxshim._jax.names import jx
from jaxshim._jax.origins import name_of

if TYPE_CHECKING:
    from jax._src.core import Primitive


class Bind:
    """Stands in for `Primitive.bind`. `checked` is a method that must itself test whether the check is on."""

    def __init__(self, original: Callable[..., Any], checked: Callable[..., Any]) -> None:
        self._original, self._checked, self._flag = original, checked, jx.check_flag

    def __get__(self, primitive: Primitive | None, owner: type | None = None) -> Callable[..., Any]:
        if primitive is None:
            return self._checked
        # A library may keep its primitive's `bind`, to call it later inside shard_map.
        is_plain = not self._flag.value and not BODY.get() and name_of(primitive)
        return MethodType(self._original if is_plain else self._checked, primitive)


class AbstractEval:
    """Stands in for `Primitive.abstract_eval`, which each primitive keeps in its own dict."""

    def __init__(
        self,
        default: Callable[..., Any],
        rule: Callable[..., Any],
        needs_rule: Callable[[Primitive], bool],
        switch: Switch,
    ) -> None:
        self._default, self._rule, self._needs_rule = default, rule, needs_rule
        self._flag, self._switch = jx.check_flag, switch

    def __get__(self, primitive: Primitive | None, owner: type | None = None) -> Callable[..., Any]:
        if primitive is None:
            return self._default
        own = primitive.__dict__.get("abstract_eval") or MethodType(self._default, primitive)
        if self._flag.value and self._switch and self._needs_rule(primitive):
            return functools.partial(self._rule, primitive, own)
        return own

    def __set__(self, primitive: Primitive, function: Callable[..., Any]) -> None:
        primitive.__dict__["abstract_eval"] = function
