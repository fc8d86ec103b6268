"""Decide which patches are wanted and fit, apply each whole or not at all, and undo them."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Literal, NamedTuple

import wrapt

from jaxshim._engine import config
from jaxshim._engine.edits import Edit, Undo, WhenImported
from jaxshim._engine.errors import PatchError, warn
from jaxshim._engine.patch import Patch, Unread

State = Literal["applied", "off", "unneeded", "waiting", "broken"]


class Status(NamedTuple):
    name: str
    state: State
    reason: str
    summary: str


class Engine:
    def __init__(self, patches: Iterable[Patch | Unread], check: Callable[[Patch], None] = lambda _: None) -> None:
        """`check` raises if a patch cannot work with the packages as they are, whatever its edits find."""
        self._listed, self._check = {patch.name: patch for patch in sorted(patches, key=lambda each: each.name)}, check
        self._lock = threading.RLock()
        self._versions: dict[str, str] = {}  # of the packages that have finished importing
        self._off: dict[str, str] = {}  # with the reason, as in _broken
        self._broken: dict[str, str] = {}
        self._applied: dict[str, contextlib.ExitStack] = {}
        self._waiting: dict[str, list[tuple[str, WhenImported]]] = {}  # of applied patches, by module
        self._strict = False

    @property
    def patches(self) -> dict[str, Patch]:
        return {name: self._patch(name) for name in self._listed}

    def _patch(self, name: str) -> Patch:
        if isinstance(patch := self._listed[name], Unread):
            patch = self._listed[name] = patch.read()
        return patch

    def activate(self) -> None:
        """Apply each patch as soon as the packages that it fixes are imported."""
        self._off = self._read_toggles()
        for package in self._packages():
            wrapt.register_post_import_hook(self._on_import, package)

    def status(self) -> list[Status]:
        """Report each patch's state, and the reason for it."""
        self.load("jax")
        with self._lock:
            return [Status(name, *self._state(name), patch.summary) for name, patch in self.patches.items()]

    def apply(self, *names: str) -> None:
        """Apply the named patches and what they need; with no names, all that the environment allows.

        Raises PatchError, and changes nothing, if one of them fits but cannot be applied.
        """
        self.load("jax")
        with self._lock:
            before = self._off
            wanted = self._with_needs(self.known(names)) if names else self._listed.keys() - self._read_toggles()
            self._broken = {name: reason for name, reason in self._broken.items() if name not in wanted}
            self._switch_off({name: reason for name, reason in before.items() if name not in wanted})
            if failures := [self._describe(name) for name in sorted(wanted) if self._state(name)[0] == "broken"]:
                self._switch_off(before)
                raise PatchError("\n".join(failures))

    def undo(self, *names: str) -> None:
        """Undo the named patches and those that need them; with no names, all."""
        with self._lock:
            self._switch_off({**dict.fromkeys(self.known(names or ["all"]), "undone"), **self._off})

    @contextlib.contextmanager
    def disabled(self, *names: str) -> Iterator[None]:
        """Undo the named patches, or all, until the block ends. This holds for every thread."""
        with self._lock:
            paused = self.known(names or ["all"]) - self._off.keys()
            self._switch_off({**self._off, **dict.fromkeys(paused, "inside jaxshim.disabled()")})
        try:
            yield
        finally:
            with self._lock:
                self._switch_off({name: reason for name, reason in self._off.items() if name not in paused})

    def require(self, *names: str) -> None:
        """Raise PatchError if the bug of a named patch, or of any, is present and not fixed."""
        required = sorted(self.known(names or ["all"]))
        for name in required if names else ():
            self.load(*self._patch(name).requires)
        for module, waiting in list(self._waiting.items()):
            if names and any(name in required for name, _ in waiting):
                with contextlib.suppress(ImportError):  # Then no program can meet its bug.
                    importlib.import_module(module)
        states = {status.name: status.state for status in self.status()}
        if failures := [self._describe(name) for name in required if states[name] in ("off", "broken")]:
            raise PatchError("\n".join(failures))

    def load(self, *packages: str) -> None:
        """Import those of the packages that are installed."""
        for package in packages:
            if package not in self._versions and importlib.util.find_spec(package):
                self._on_import(importlib.import_module(package))

    def load_all(self) -> None:
        self.load(*self._packages())

    def _packages(self) -> list[str]:
        return list(dict.fromkeys(package for patch in self._listed.values() for package in patch.requires))

    def _on_import(self, module: ModuleType) -> None:
        # Another thread may be midway through this import. Wait for it before taking the lock.
        importlib.import_module(module.__name__)
        with self._lock:
            if module.__name__ in self._versions:
                return
            if module.__name__ == "jax":
                _hide_frames()
            self._reporting(lambda: self._versions.update({module.__name__: module.__version__}))

    def _on_late_import(self, module: ModuleType) -> None:
        def apply_waiting() -> None:
            for name, late in self._waiting.pop(module.__name__):
                self._apply_edits(name, self._applied[name], late.edits)

        self._reporting(apply_waiting)

    def _reporting(self, change: Callable[[], None]) -> None:
        """Make a change on behalf of an import, and tell of the patches that it leaves broken."""
        with self._lock:
            known = self._all_broken()
            change()
            self._switch_off(self._off)
            failures = [self._describe(name) for name in self._all_broken() if name not in known]
            if failures and self._strict:
                self.undo()
                raise PatchError("\n".join(failures))
        if failures:
            warn("\n".join(failures))

    def _read_toggles(self) -> dict[str, str]:
        toggles = config.read(self._listed)
        self._strict = toggles.strict
        for mistake in toggles.mistakes:
            if toggles.strict:
                raise ValueError(mistake)
            warn(mistake)
        left_out = self._listed.keys() - self._with_needs(toggles.only) if toggles.only else ()
        return {
            **dict.fromkeys(left_out, f"not in {config.ONLY}"),
            **dict.fromkeys(toggles.disable, f"named in {config.DISABLE}"),
        }

    def _switch_off(self, off: dict[str, str]) -> None:
        """Leave off just these patches, and bring the applied ones in line."""
        self._off = off
        before = set(self._applied)
        for name in reversed(list(self._applied)):
            if self._state(name)[0] != "applied":
                self._applied.pop(name).close()
        for name in self._listed:
            self._try(name)
        if set(self._applied) != before:
            sys.modules["jax"].clear_caches()

    def _try(self, name: str) -> None:
        if name in self._applied or self._state(name)[0] != "applied":
            return
        for needed in self._patch(name).needs:
            self._try(needed)
        if self._state(name)[0] == "broken":
            return
        with contextlib.ExitStack() as undo:
            self._apply_edits(name, undo, functools.partial(self._checked_edits, self._patch(name)))
            if name not in self._broken:
                self._applied[name] = undo.pop_all()

    def _checked_edits(self, patch: Patch) -> Iterable[Edit | WhenImported]:
        self._check(patch)
        return patch.edits()

    def _apply_edits(
        self, name: str, undo: contextlib.ExitStack, edits: Callable[[], Iterable[Edit | WhenImported]]
    ) -> None:
        try:
            for edit in edits():
                if not isinstance(edit, WhenImported):
                    undo.callback(edit())
                elif edit.module in sys.modules:
                    self._apply_edits(name, undo, edit.edits)
                else:
                    undo.callback(self._wait(name, edit))
        except Exception as error:  # A later JAX can differ in any way, and the import must survive.
            self._broken[name] = str(error)

    def _wait(self, name: str, late: WhenImported) -> Undo:
        if late.module not in self._waiting:
            self._waiting[late.module] = []
            wrapt.register_post_import_hook(self._on_late_import, late.module)
        waiting = self._waiting[late.module]
        waiting.append((name, late))
        return functools.partial(waiting.remove, (name, late))

    def _state(self, name: str) -> tuple[State, str]:
        """The state that a patch has once the applied ones are in line."""
        patch = self._listed[name]
        for package, releases in patch.requires.items():
            if package not in self._versions:
                return "waiting", f"{package} is not imported"
            if not releases.include(self._versions[package]):
                return "unneeded", f"for {package}{releases}"
        if isinstance(patch, Unread):
            self._patch(name)
            return self._state(name)
        if name in self._off:
            return "off", self._off[name]
        if name in self._broken:
            return "broken", self._broken[name]
        for needed in patch.needs:
            if needed not in self._listed:
                return "broken", f"needs {needed}, which is no patch"
            state, _ = self._state(needed)
            if state in ("off", "broken"):
                return state, f"needs {needed}, which is {state}"
        return "applied", ", ".join(f"{package} {self._versions[package]}" for package in patch.requires)

    def _all_broken(self) -> list[str]:
        return [name for name in self._listed if self._state(name)[0] == "broken"]

    def _describe(self, name: str) -> str:
        state, reason = self._state(name)
        return f"jaxshim's patch {name} is {state} ({reason}). This bug is left: {self._patch(name).symptom}"

    def known(self, texts: Iterable[str]) -> frozenset[str]:
        """Read names of patches, and raise ValueError for an unknown one."""
        names = config.parse_names(texts, self._listed)
        if message := config.describe_unknown(names, self._listed):
            raise ValueError(message)
        return names

    def _with_needs(self, names: Iterable[str]) -> set[str]:
        known = filter(self._listed.__contains__, names)
        return {each for name in known for each in (name, *self._with_needs(self._patch(name).needs))}


def _hide_frames() -> None:
    for module in ("jax._src.traceback_util", "jax._src.source_info_util"):
        # Only a nicety, so a JAX that has moved these must still import.
        with contextlib.suppress(ImportError, AttributeError):
            importlib.import_module(module).register_exclusion(os.path.dirname(os.path.dirname(__file__)) + os.sep)
