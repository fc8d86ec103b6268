"""Tell whether a library's primitive has a rule of its own for varying axes.

Its results cannot tell: an all-reduce and a primitive that forgets both give a replicated type. So its
abstract evaluation is watched, to see whether it reads or sets the varying axes of any operand.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import wrapt

from jaxshim._jax.jaxprs import Params, is_array

if TYPE_CHECKING:
    from jax._src.core import AbstractValue

_AXES = {"vma", "varying", "update_vma", "update_manual_axis_type"}
_HOLDERS = {"mat", "manual_axis_type"}


class _Watched(wrapt.ObjectProxy):  # type: ignore[type-arg]
    def __init__(self, wrapped: object, uses: list[str]) -> None:
        super().__init__(wrapped)
        self._self_uses = uses

    def __getattr__(self, name: str) -> Any:
        self._self_uses += {name} & _AXES
        value = getattr(self.__wrapped__, name)
        return _Watched(value, self._self_uses) if name in _HOLDERS else value

    def update(self, **changes: Any) -> Any:
        self._self_uses += changes.keys() & (_AXES | _HOLDERS)
        return self.__wrapped__.update(**{name: getattr(v, "__wrapped__", v) for name, v in changes.items()})

    # A cache of the library's must not answer for it.
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        return bool(self.__wrapped__ == getattr(other, "__wrapped__", other))


def handles_varying_axes(abstract_eval: Callable[..., Any], avals: Sequence[AbstractValue], params: Params) -> bool:
    uses: list[str] = []
    # It took these types a moment ago, so an error means that it insists on their very class.
    with contextlib.suppress(TypeError, AssertionError):
        abstract_eval(*[_Watched(aval, uses) if is_array(aval) else aval for aval in avals], **params)
    return bool(uses)
