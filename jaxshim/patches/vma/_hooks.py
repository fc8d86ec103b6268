"""Descriptors that give a primitive's methods a rule, but only while the check is on.

They run for every operation that JAX traces. A wrapper would leave a frame in each recorded
traceback, and cost 8% outside shard_map; these hand out JAX's own method there.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

from jaxshim.patches._primitives import is_from_jax
from jaxshim.patches.vma._tracker import check_flag


class Bind:
    """Stands in for `Primitive.bind`. `checked` is a method that must itself test whether the check is on."""

    def __init__(self, original: Callable[..., Any], checked: Callable[..., Any]) -> None:
        self._original, self._checked, self._flag = original, checked, check_flag()

    def __get__(self, primitive: Any, owner: Any = None) -> Any:
        if primitive is None:
            return self._checked
        # A library may keep its primitive's `bind`, to call it later inside shard_map.
        is_plain = not self._flag.value and is_from_jax(primitive)
        return MethodType(self._original if is_plain else self._checked, primitive)


class AbstractEval:
    """Stands in for `Primitive.abstract_eval`, which each primitive keeps in its own dict."""

    def __init__(self, default: Any, rule: Callable[..., Any], needs_rule: Callable[[Any, Any], bool]) -> None:
        self._default, self._rule, self._needs_rule, self._flag = default, rule, needs_rule, check_flag()

    def __get__(self, primitive: Any, owner: Any = None) -> Any:
        if primitive is None:
            return self._default
        own = primitive.__dict__.get("abstract_eval") or MethodType(self._default, primitive)
        if self._flag.value and self._needs_rule(primitive, own):
            return functools.partial(self._rule, primitive, own)
        return own

    def __set__(self, primitive: Any, function: Any) -> None:
        primitive.__dict__["abstract_eval"] = function


def own_abstract_eval(primitive: Any) -> Any:
    return vars(primitive).get("abstract_eval") or type(primitive).abstract_eval
