"""Which body a call runs. Libraries wrap the user's function, so the wrappers are looked through."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from jaxshim._audit.report import Finding, Place
from jaxshim._jax.lines import is_installed, lines_of
from jaxshim._jax.names import jx


class Site:
    """The call that is being made now."""

    def __init__(self, body: Callable[..., Any]) -> None:
        self._parts = _parts(body)
        self.file, self.line = lines_of(jx.current_source())[0]
        functions = [each for each in self._parts if inspect.isfunction(each)]
        self.is_pmap = any(each.__module__ == "jax._src.pmap" for each in functions[:1]) or isinstance(
            getattr(body, "__self__", None), jx.WrappedFun
        )
        outside = [each for each in functions if jx.is_user_filename(each.__code__.co_filename)]
        own = [each for each in outside if not is_installed(each.__code__.co_filename)]
        self.body = next(map(_describe, [*own, *outside, *functions]), type(body).__name__)
        # The names that a function uses tell two lambdas on one line apart.
        self.identity = repr((self.file, self.line, [(_describe(each), each.__code__.co_names) for each in outside]))

    def settings(self) -> tuple[object, ...]:
        """What the body's wrappers and closures hold, which may make it another program from call to call."""
        values = [value for part in self._parts for value in _held(part) if not callable(value)]
        return tuple(value if isinstance(value, (bool, int, str)) else type(value) for value in values)

    def place(self, is_checked: bool, findings: list[Finding]) -> Place:
        return Place(self.file, self.line, self.body, is_checked, findings)


def _describe(function: Any) -> str:
    return f"{function.__code__.co_name} at {function.__code__.co_filename}:{function.__code__.co_firstlineno}"


def _parts(body: Callable[..., Any]) -> list[Any]:
    """The body and the callables that it holds, outermost first. One that only wraps another stands after that."""
    parts, seen = [body], {id(body)}
    for part in parts:
        for each in _held(part):
            if (callable(each) or isinstance(each, jx.WrappedFun)) and id(each) not in seen:
                seen.add(id(each))
                parts.append(each)
    is_wrapper = lambda part: inspect.isfunction(part) and hasattr(part, "__wrapped__")
    return sorted(parts, key=is_wrapper)


def _held(part: Any) -> Iterator[Any]:
    if isinstance(part, functools.partial):
        yield from (part.func, *part.args, *part.keywords.values())
    elif isinstance(part, jx.WrappedFun):
        yield part.f
    elif inspect.ismethod(part):
        yield part.__self__ if isinstance(part.__self__, jx.WrappedFun) else part.__func__
    elif inspect.isfunction(part):
        for cell in part.__closure__ or ():
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                yield cell.cell_contents
        yield from part.__defaults__ or ()
    elif not inspect.isclass(part):
        attributes = getattr(part, "__dict__", {})
        yield attributes.get("__wrapped__") or attributes.get("f") or type(part).__call__
