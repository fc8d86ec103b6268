"""The kinds of change that a patch can make. Each checks its target first and can be undone.

A target is written "module:attribute", and the attribute may be dotted.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import operator
import pkgutil
import threading
from collections.abc import Callable, Hashable, MutableMapping, Sequence
from typing import Any, NamedTuple

import wrapt

from jaxshim._engine.errors import TargetError

Undo = Callable[[], None]
Edit = Callable[[], Undo]
Switch = list[bool]
"""On until it is cleared. wrapt tests it on every call, and a list's truth costs no Python frame."""
Wrapper = Callable[..., Any]
"""Called with the original function (bound, for a method), and then with the caller's arguments."""


class WhenImported(NamedTuple):
    """Edits that wait for a module which is slow to import, and which most programs never do import."""

    module: str
    edits: Callable[[], Sequence[Edit]]


def find(target: str) -> Any:
    module, _, path = target.partition(":")
    try:
        return functools.reduce(getattr, filter(None, path.split(".")), importlib.import_module(module))
    except (ImportError, AttributeError) as error:
        raise TargetError(f"{target} is missing") from error


def apply_all(edits: Sequence[Edit]) -> Undo:
    """Apply every edit, or none."""
    with contextlib.ExitStack() as undo:
        for edit in edits:
            undo.callback(edit())
        return undo.pop_all().close


def shared(edits: Callable[[], Sequence[Edit]]) -> Edit:
    """Make one edit of hooks that several patches list. They stay for as long as one of those does."""
    undos: list[Undo] = []

    def apply() -> Undo:
        undos.append((lambda: None) if undos else apply_all(edits()))
        return lambda: undos.pop()()

    return apply


class Dormant:
    """Edits that would slow down every program, and so wait until `wake` is called. Their targets are checked now."""

    def __init__(self) -> None:
        self._lock, self._is_awake = threading.RLock(), False
        self._waiting: dict[contextlib.ExitStack, Callable[[], Sequence[Edit]]] = {}

    def __call__(self, edits: Callable[[], Sequence[Edit]]) -> Edit:
        def apply() -> Undo:
            with self._lock:
                undo = apply_all(edits())
                if self._is_awake:
                    return undo
                undo()
                later = contextlib.ExitStack()
                self._waiting[later] = edits
                later.callback(self._waiting.pop, later)
                return later.close

        return apply

    def wake(self) -> None:
        if not self._is_awake:
            with self._lock:
                for undo, edits in [] if self._is_awake else list(self._waiting.items()):
                    undo.callback(apply_all(edits()))
                self._is_awake = True


def wrap(target: str, wrapper: Wrapper, *, ends_with: Sequence[str] = ()) -> Edit:
    """Wrap a function or method, whose parameters must suit the wrapper's.

    `ends_with` names the last parameters, for a wrapper that counts its arguments from the end.
    """

    def apply() -> Undo:
        _check_parameters(target, find(target), wrapper, ends_with)
        return _layer(*_owner(target), lambda function, switch: _wrapped(function, wrapper, switch, target))

    return apply


def wrap_inside(target: str, wrapper: Wrapper, *, function: Any = None) -> Edit:
    """Wrap a decorated function beneath its decorator, which reaches those who already hold it.

    Give the `function` itself where looking it up would warn.
    """

    def apply() -> Undo:
        layers = [function or find(target)]
        inner = inspect.unwrap(layers[0])
        _check_parameters(target, layers[0], wrapper, ())
        for layer in layers:
            for cell in getattr(layer, "__closure__", None) or ():
                if inspect.isfunction(held := cell.cell_contents) and held not in layers:
                    if inspect.unwrap(held) is inner:
                        return _layer(cell, "cell_contents", lambda held, on: _wrapped(held, wrapper, on, target))
                    layers.append(held)
        raise TargetError(f"{target} is no longer decorated")

    return apply


def shadow(target: str, **wrappers: Wrapper) -> Edit:
    """Wrap an object's functions only for the module that knows the object as `target`."""

    def view(original: Any, switch: Switch) -> Any:
        members = {
            name: staticmethod(_wrapped(_Latest(original, name), wrapper, switch, f"{target}.{name}"))
            for name, wrapper in wrappers.items()
        }
        pickling = {"__reduce_ex__": lambda *_: (pkgutil.resolve_name, (target,))}
        return type("Shadow", (wrapt.ObjectProxy,), {**members, **pickling})(original)

    def apply() -> Undo:
        for name in wrappers:
            find(f"{target}.{name}")
        return _layer(*_owner(target), view)

    return apply


def assign(target: str, build: Callable[[Switch], Any]) -> Edit:
    """Set an attribute, which need not exist yet. Others may keep the value, so it must heed its switch."""

    def apply() -> Undo:
        (owner, name), switch = _owner(target), [True]
        put, remove = functools.partial(setattr, owner), functools.partial(delattr, owner)
        return _swap(vars(owner), name, build(switch), put, remove, switch)

    return apply


def entry(table: MutableMapping[Any, Any], key: Hashable, value: Any) -> Edit:
    """Set an entry in a table of rules."""
    return lambda: _swap(table, key, value, table.__setitem__, table.__delitem__, [])


def wrap_entry(table: MutableMapping[Any, Any], key: Hashable, wrapper: Wrapper) -> Edit:
    """Wrap a function in a table of rules."""

    def apply() -> Undo:
        if key not in table:
            raise TargetError(f"the rule for {key} is missing")
        switch = [True]
        table[key] = layer = _wrapped(table[key], wrapper, switch, None)
        return _peeler(layer, switch, lambda: table[key], functools.partial(table.__setitem__, key))

    return apply


def around(function: Callable[..., Any], wrapper: Wrapper) -> Any:
    """Wrap a function that is handed to users. It pickles as the function alone."""
    return _wrapped(function, wrapper, [True], None)


class _Latest:
    """Calls an object's function as it is at the time, since another edit may wrap it later."""

    def __init__(self, owner: Any, name: str) -> None:
        self._owner, self.__name__ = owner, name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(self._owner, self.__name__)(*args, **kwargs)


class _Layer(wrapt.FunctionWrapper):  # type: ignore[type-arg]
    """Pickles as what it wraps, so that it loads in a process without jaxshim."""

    _self_target: str | None

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        if self._self_target:
            return pkgutil.resolve_name, (self._self_target,)
        return operator.getitem, ((self.__wrapped__,), 0)

    def __deepcopy__(self, memo: object) -> _Layer:
        return self

    __copy__ = lambda self: self


def _wrapped(function: Any, wrapper: Wrapper, switch: Switch, target: str | None) -> Any:
    def call(wrapped: Any, instance: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Called through its class, a method would come as a proxy with no `__self__`. And before
        # wrapt 1.17, one that was bound already comes with an instance too.
        is_ready = instance is None or wrapped is function
        return wrapper(wrapped if is_ready else function.__get__(instance, type(instance)), *args, **kwargs)

    layer = _Layer(function, call, enabled=switch)  # type: ignore[arg-type]
    layer._self_target = target
    return layer


def _swap(
    view: Any, key: Any, value: Any, put: Callable[[Any, Any], None], remove: Callable[[Any], None], switch: Switch
) -> Undo:
    restore = functools.partial(put, key, view[key]) if key in view else functools.partial(remove, key)
    put(key, value)

    def undo() -> None:
        switch.clear()
        if view.get(key) is value:  # What someone else has put there since is theirs to keep.
            restore()

    return undo


def _layer(owner: Any, name: str, build: Callable[[Any, Switch], Any]) -> Undo:
    switch = [True]
    # Read from its class, a wrapped method would come bound, and be taken for another library's.
    top = lambda: getattr(owner, "__dict__", {}).get(name) or getattr(owner, name)
    setattr(owner, name, layer := build(top(), switch))
    return _peeler(layer, switch, top, functools.partial(setattr, owner, name))


_undone: dict[int, Any] = {}
"""Layers that are switched off but still lie beneath a later one, by identity."""


def _peeler(layer: Any, switch: Switch, top: Callable[[], Any], put: Callable[[Any], None]) -> Undo:
    """Once undone a layer is inert, even if others have wrapped it."""

    def undo() -> None:
        switch.clear()
        _undone[id(layer)] = layer
        while id(top()) in _undone:
            put(_undone.pop(id(top())).__wrapped__)

    return undo


def _owner(target: str) -> tuple[Any, str]:
    module, _, path = target.partition(":")
    parents, _, name = path.rpartition(".")
    return find(f"{module}:{parents}"), name


def _check_parameters(target: str, function: Any, wrapper: Wrapper, last: Sequence[str]) -> None:
    """The wrapper's names must be the target's, and it must pass on any parameter that it does not name."""
    if not callable(function):
        raise TargetError(f"{target} is no longer a function")
    if last and isinstance(function, functools.partial):
        function = function.args[0]
    theirs = list(inspect.signature(function).parameters.values())[inspect.isclass(_owner(target)[0]) :]
    ours = list(inspect.signature(wrapper).parameters.values())[1:]
    named = [each.name for each in theirs if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    kinds = {each.kind for each in ours}
    passes_on = {inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD} <= kinds
    suits = (
        all(named[n : n + 1] == [each.name] for n, each in enumerate(ours) if each.kind == each.POSITIONAL_OR_KEYWORD)
        and all(each.name in named for each in ours if each.kind == each.KEYWORD_ONLY)
        and (passes_on or len(theirs) == len(ours))
        and named[len(named) - len(last) :] == list(last)
    )
    if not suits:
        raise TargetError(f"{target} now takes ({', '.join(each.name for each in theirs)})")
