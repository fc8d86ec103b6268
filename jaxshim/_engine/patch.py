"""What a patch is."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from packaging.version import Version

from jaxshim._engine.edits import Edit, WhenImported


@functools.cache
def _release(version: str) -> Version:
    """A nightly counts as the release that it leads to."""
    return Version(Version(version).base_version)


class Releases(NamedTuple):
    """The releases from `start` up to, but not including, `stop`."""

    start: str
    stop: str | None = None

    def include(self, version: str) -> bool:
        release = _release(version)
        return _release(self.start) <= release and (self.stop is None or release < _release(self.stop))

    def __str__(self) -> str:
        return f">={self.start}" + (f",<{self.stop}" if self.stop else "")


class Patch(NamedTuple):
    """One bug and its fix."""

    name: str
    summary: str
    symptom: str
    """What users see without the patch."""
    requires: Mapping[str, Releases]
    """The releases of each package that have the bug."""
    edits: Callable[[], Sequence[Edit | WhenImported]]
    """Called once the required packages are imported."""
    probe: Callable[[], None]
    """A small program for four devices that raises while the bug is present."""
    fails_with: str
    """A pattern that the probe's error then matches, written as "Type: message"."""
    needs: tuple[str, ...] = ()
    """The patches that this one builds on."""


class Unread(NamedTuple):
    """Stands for a patch whose module need not be imported unless the patch may fit."""

    name: str
    requires: Mapping[str, Releases]
    """The patch's own releases lie within these."""
    read: Callable[[], Patch]
