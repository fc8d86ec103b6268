"""Let one module of JAX accept types that differ only in varying axes, where a patch adds the casts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jaxshim._edits import Edit, shadow
from jaxshim.patches.vma._tracker import check_flag, varying, widened


def same_but_for_axes(wrapped: Callable[..., bool], first: Any, second: Any, *args: Any, **kwargs: Any) -> bool:
    if wrapped(first, second, *args, **kwargs):
        return True
    return check_flag().value and wrapped(
        widened(first, varying(second)), widened(second, varying(first)), *args, **kwargs
    )


def leave_axes_to_patch(module: str) -> Edit:
    return shadow(f"{module}:core", typematch=same_but_for_axes, typecompat=same_but_for_axes)
