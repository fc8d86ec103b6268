"""A minimum cut, by Dinic's method. SciPy has one, but it is slow to import and its capacities stop at 2**31."""

from __future__ import annotations

import collections
import math
from collections.abc import Collection, Hashable


class Network:
    def __init__(self) -> None:
        self._room: dict[Hashable, dict[Hashable, float]] = collections.defaultdict(dict)

    def add(self, start: Hashable, end: Hashable, capacity: float = math.inf) -> None:
        """It costs `capacity` to have `start` on the sources' side and `end` on the sink's."""
        room = self._room[start]
        room[end] = room.get(end, 0) + capacity
        self._room[end].setdefault(start, 0)

    def sink_side(self, sources: Collection[Hashable], sink: Hashable) -> set[Hashable]:
        """The smallest such side, among the cuts that cost least."""
        while not (nearer := self._steps_to(sink)).keys().isdisjoint(sources):
            for source in filter(nearer.__contains__, sources):
                self._fill(source, sink, nearer)
        return set(nearer)

    def _steps_to(self, sink: Hashable) -> dict[Hashable, list[Hashable]]:
        """For each vertex that can still send to the sink, its neighbours that are one step nearer."""
        nearer: dict[Hashable, list[Hashable]] = {sink: []}
        ring = [sink]
        while ring:
            further = collections.defaultdict(list)
            for end in ring:
                for start in self._room[end]:
                    if start not in nearer and self._room[start][end]:
                        further[start].append(end)
            nearer.update(further)
            ring = list(further)
        return nearer

    def _fill(self, source: Hashable, sink: Hashable, nearer: dict[Hashable, list[Hashable]]) -> None:
        """Send all that fits along those steps. One that is full or leads nowhere is struck off for later sources."""
        path = [source]
        while nearer[source]:
            start = path[-1]
            if start == sink:
                self._send(path)
                path = [source]
            elif not nearer[start]:
                path.pop()
                nearer[path[-1]].pop()
            elif self._room[start][nearer[start][-1]]:
                path.append(nearer[start][-1])
            else:
                nearer[start].pop()

    def _send(self, path: list[Hashable]) -> None:
        edges = list(zip(path, path[1:]))
        amount = min(self._room[start][end] for start, end in edges)
        for start, end in edges:
            for room, other, change in ((self._room[start], end, -amount), (self._room[end], start, amount)):
                if room[other] < math.inf:  # An amount may be too large for a float.
                    room[other] += change
