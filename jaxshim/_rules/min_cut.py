"""A minimum cut. SciPy has one, but it no longer comes with JAX, and its capacities stop at 2**31."""

from __future__ import annotations

import collections
import math
from collections.abc import Hashable, Iterable


class Network:
    def __init__(self) -> None:
        self._room: dict[Hashable, dict[Hashable, float]] = collections.defaultdict(dict)

    def add(self, start: Hashable, end: Hashable, capacity: float = math.inf) -> None:
        """It costs `capacity` to have `start` on the sources' side and `end` on the sink's."""
        room = self._room[start]
        room[end] = room.get(end, 0) + capacity
        self._room[end].setdefault(start, 0)

    def sink_side(self, sources: Iterable[Hashable], sink: Hashable) -> set[Hashable]:
        """The smallest such side, among the cuts that cost least."""
        cut_off: set[Hashable] = set()
        for source in sources:  # Flow from a later source opens no path for an earlier one.
            while path := self._path(source, sink, cut_off):
                amount = min(self._room[start][end] for start, end in path)
                for start, end in path:
                    self._room[start][end] -= amount if self._room[start][end] < math.inf else 0
                    self._room[end][start] += amount
        side, pending = {sink}, [sink]
        for end in pending:
            for start in self._room[end]:
                if start not in side and self._room[start][end] > 0:
                    side.add(start)
                    pending.append(start)
        return side

    def _path(self, source: Hashable, sink: Hashable, cut_off: set[Hashable]) -> list[tuple[Hashable, Hashable]]:
        """A shortest one with room left. If there is none, no node that was searched will ever have one."""
        before, pending = {source: source}, [source]
        for start in pending:
            for end, room in self._room[start].items():
                if room > 0 and end not in before and end not in cut_off:
                    before[end] = start
                    pending.append(end)
            if sink in before:
                break
        else:
            cut_off.update(pending)
            return []
        path, end = [], sink
        while end != source:
            path.append((before[end], end))
            end = before[end]
        return path
