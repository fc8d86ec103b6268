"""Tell whether a library's primitive has a rule of its own for varying axes.

Its results cannot tell: an all-reduce and a primitive that forgets both give a replicated type.
So look for the names of those axes in the library's code for its abstract evaluation.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Iterator
from typing import Any

_NAMES = {"vma", "varying", "manual_axis_type", "update_vma", "update_manual_axis_type", "standard_vma_rule"}


@functools.lru_cache(maxsize=1024)
def reads_varying_axes(abstract_eval: Any) -> bool:
    pending, seen = [abstract_eval], set()
    while pending:
        function = pending.pop()
        if id(function) in seen:
            continue
        seen.add(id(function))
        if isinstance(function, functools.partial):
            pending += [function.func, *function.args, *function.keywords.values()]
        elif isinstance(function, types.MethodType):
            pending += [function.__func__, *vars(type(function.__self__)).values()][: 1 if _is_jax(function) else None]
        elif isinstance(function, types.FunctionType):
            pending += _closed_over(function)
            if function.__name__ in _NAMES:
                return True
            if not _is_jax(function):
                names = set(_names_in(function.__code__))
                if names & _NAMES:
                    return True
                pending += _globals_named(function, names)
    return False


def _is_jax(function: Any) -> bool:
    return getattr(function, "__globals__", {}).get("__name__", "").startswith("jax.")


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
        else:  # Keywords are kept as a tuple of strings.
            yield from (text for text in (constant if isinstance(constant, tuple) else [constant]) if type(text) is str)


def _closed_over(function: types.FunctionType) -> list[Any]:
    return [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]


def _globals_named(function: types.FunctionType, names: set[str]) -> list[Any]:
    found = [function.__globals__[name] for name in names & function.__globals__.keys()]
    modules = [vars(value) for value in found if isinstance(value, types.ModuleType)]
    return found + [module[name] for module in modules for name in names & module.keys()]
