"""The kinds of change that a patch can make. Each checks its target first and can be undone.

A target is written "module:attribute", and the attribute may be dotted.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
from collections.abc import Callable, Hashable, MutableMapping
from typing import Any

import wrapt

from jaxshim._errors import TargetError, warn

Undo = Callable[[], None]
Edit = Callable[[], Undo]
_Switch = list[bool]
"""On until it is cleared. wrapt tests it on every call, and a list's truth costs no Python frame."""
Wrapper = Callable[..., Any]
"""Called with the original function (bound, for a method), and then with the caller's arguments."""


def find(target: str) -> Any:
    module, _, path = target.partition(":")
    try:
        return functools.reduce(getattr, filter(None, path.split(".")), importlib.import_module(module))
    except (ImportError, AttributeError) as error:
        raise TargetError(f"{target} is missing") from error


def uses(*targets: str) -> Edit:
    """Change nothing, but fail unless the names that the patch will call are there."""

    def apply() -> Undo:
        for target in targets:
            find(target)
        return lambda: None

    return apply


def wrap(target: str, wrapper: Wrapper, *, takes: tuple[str, ...] = ()) -> Edit:
    """Wrap a function or method whose parameters start with `takes`."""

    def apply() -> Undo:
        _check_parameters(target, takes)
        return _layer(*_owner(target), lambda function, switch: _wrapped(function, wrapper, switch))

    return apply


def wrap_inside(target: str, wrapper: Wrapper, *, takes: tuple[str, ...] = ()) -> Edit:
    """Wrap a decorated function beneath its decorator, which reaches those who already hold it."""

    def apply() -> Undo:
        _check_parameters(target, takes)
        layers, inner = [find(target)], inspect.unwrap(find(target))
        for layer in layers:
            for cell in getattr(layer, "__closure__", None) or ():
                if inspect.isfunction(held := cell.cell_contents) and held not in layers:
                    if inspect.unwrap(held) is inner:
                        return _layer(cell, "cell_contents", lambda held, switch: _wrapped(held, wrapper, switch))
                    layers.append(held)
        raise TargetError(f"{target} is no longer decorated")

    return apply


def shadow(target: str, **wrappers: Wrapper) -> Edit:
    """Wrap an object's functions only for the module that knows the object as `target`."""

    def view(original: Any, switch: _Switch) -> Any:
        members = {name: staticmethod(_wrapped(getattr(original, name), w, switch)) for name, w in wrappers.items()}
        return type("Shadow", (wrapt.ObjectProxy,), members)(original)

    def apply() -> Undo:
        for name in wrappers:
            find(f"{target}.{name}")
        return _layer(*_owner(target), view)

    return apply


def assign(target: str, value: Any) -> Edit:
    """Set an attribute of a class or module, which need not have it yet."""

    def apply() -> Undo:
        owner, name = _owner(target)
        return _swap(vars(owner), name, value, functools.partial(setattr, owner), functools.partial(delattr, owner))

    return apply


def entry(table: MutableMapping[Any, Any], key: Hashable, value: Any) -> Edit:
    """Set an entry in a table of rules."""
    return lambda: _swap(table, key, value, table.__setitem__, table.__delitem__)


def wrap_entry(table: MutableMapping[Any, Any], key: Hashable, wrapper: Wrapper) -> Edit:
    """Wrap a function in a table of rules."""

    def apply() -> Undo:
        if key not in table:
            raise TargetError(f"the rule for {key} is missing")
        return entry(table, key, functools.partial(wrapper, table[key]))()

    return apply


def when_imported(module: str, edit: Edit) -> Edit:
    """Put off an edit to a module that is slow to import, and that most programs never do import."""

    def apply() -> Undo:
        undo, switch = contextlib.ExitStack(), [True]

        def on_import(_: Any) -> None:
            try:
                if switch:
                    undo.callback(edit())
            except TargetError as error:  # The user's import must survive.
                warn(f"jaxshim leaves {module} unpatched: {error}")

        undo.callback(switch.clear)
        wrapt.register_post_import_hook(on_import, module)
        return undo.close

    return apply


def _swap(view: Any, key: Any, value: Any, put: Callable[[Any, Any], None], remove: Callable[[Any], None]) -> Undo:
    restore = functools.partial(put, key, view[key]) if key in view else functools.partial(remove, key)
    put(key, value)
    # What someone else has put there since is theirs to keep.
    return lambda: restore() if view.get(key) is value else None


def _wrapped(function: Any, wrapper: Wrapper, switch: _Switch) -> Any:
    def call(wrapped: Any, instance: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Called through its class, a method would come as a proxy with no `__self__`. And before
        # wrapt 1.17, one that was bound already comes with an instance too.
        is_ready = instance is None or wrapped is function
        return wrapper(wrapped if is_ready else function.__get__(instance), *args, **kwargs)

    return wrapt.FunctionWrapper(function, call, enabled=switch)  # type: ignore[arg-type]


_undone: dict[int, Any] = {}
"""Layers that are switched off but still lie beneath a later one, by identity."""


def _layer(owner: Any, name: str, build: Callable[[Any, _Switch], Any]) -> Undo:
    """Put a proxy over an attribute. Once undone it is inert, even if others have wrapped it."""
    switch = [True]
    layer = build(getattr(owner, name), switch)
    setattr(owner, name, layer)

    def undo() -> None:
        switch.clear()
        _undone[id(layer)] = layer
        while id(top := getattr(owner, "__dict__", {}).get(name) or getattr(owner, name)) in _undone:
            setattr(owner, name, _undone.pop(id(top)).__wrapped__)

    return undo


def _owner(target: str) -> tuple[Any, str]:
    module, _, path = target.partition(":")
    parents, _, name = path.rpartition(".")
    return find(f"{module}:{parents}"), name


def _check_parameters(target: str, expected: tuple[str, ...]) -> None:
    function = find(target)
    if not callable(function):
        raise TargetError(f"{target} is no longer a function")
    found = tuple(inspect.signature(function).parameters)
    if found[: len(expected)] != expected:
        raise TargetError(f"{target} takes ({', '.join(found)}), not ({', '.join(expected)}, ...)")
