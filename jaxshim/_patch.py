"""What a patch is."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from packaging.version import Version

from jaxshim._edits import Edit


class Releases(NamedTuple):
    """The releases from `start` up to, but not including, `stop`."""

    start: str
    stop: str | None = None

    def include(self, version: str) -> bool:
        # A nightly counts as the release that it leads to.
        release = Version(Version(version).base_version)
        return Version(self.start) <= release and (self.stop is None or release < Version(self.stop))

    def __str__(self) -> str:
        return f">={self.start}" + (f",<{self.stop}" if self.stop else "")


class Patch(NamedTuple):
    """One fault and its mend."""

    name: str
    summary: str
    symptom: str
    """What users see without the patch."""
    requires: Mapping[str, Releases]
    """The releases of each package that have the fault."""
    edits: Callable[[], Sequence[Edit]]
    """Called once the required packages are imported."""
    probe: Callable[[], None]
    """A small program for four devices that raises while the fault is present."""
    needs: tuple[str, ...] = ()
    """The patches that this one builds on."""
