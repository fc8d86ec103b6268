"""Check that a tile's trace is the model's, but for the number of rows.

The *model* is the body traced on one more length: a prime that is the size of nothing else, so that any dimension
which it divides holds the rows. What is proven of the model holds for a tile only as far as the body's Python did
the same for both. Reshapes and calls are overlooked, since JAX leaves some out for a single row.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from jaxshim._jax.holders import Kind
from jaxshim._jax.jaxprs import Value, is_variable, opened
from jaxshim._jax.marks import marks_on
from jaxshim._jax.origins import name_of
from jaxshim._jax.releases import np
from jaxshim._rules.explaining import Callers, Spot
from jaxshim._rules.flow import Frame
from jaxshim.uneven._watching import AllRows, Offset

if TYPE_CHECKING:
    from jax._src.core import Atom, JaxprEqn

_OVERLOOKED = ("reshape", "squeeze", "broadcast_in_dim", "transpose", "convert_element_type", "copy", "pvary", "stage")
_CALLS = (Kind.CALL, Kind.CHECKPOINT, Kind.CUSTOM)


def spots_of(frame: Frame, names: Iterable[str], callers: Callers = ()) -> Iterator[tuple[JaxprEqn, list[Spot]]]:
    """The leaves with these names in the order in which they run, each with its operands."""
    for eqn in frame.eqns:
        if id(eqn) in frame.inner:
            for number, inner in enumerate(frame.inner[id(eqn)][1]):
                yield from spots_of(inner, names, (*callers, (frame, eqn, number)))
        elif name_of(eqn.primitive) in names and not marks_on(eqn, Offset):
            yield eqn, [Spot(frame, atom, callers) for atom in eqn.invars]


def value_of(frame: Frame, atom: Atom) -> Value:
    """That of a literal or a constant, or None."""
    if not is_variable(atom):
        return atom.val
    pairs = zip(opened(frame.jaxpr).constvars, getattr(frame.jaxpr, "consts", ()))
    return next((value for variable, value in pairs if variable is atom), None)


def resolved(spot: Spot) -> Spot:
    """Look back through calls, and through equations that change no number."""
    while True:
        frame, atom, callers = spot
        eqn, position = frame.definitions.get(id(atom), (None, 0))
        if eqn is not None and marks_on(eqn, Offset):
            return spot
        if eqn is not None and id(eqn) in frame.inner:
            holder, inner = frame.inner[id(eqn)]
            if holder.kind not in _CALLS:
                return spot
            spot = Spot(inner[0], inner[0].outputs[position], (*callers, (frame, eqn, 0)))
        elif eqn is not None:
            is_padding = marks_on(eqn, AllRows) and name_of(eqn.primitive) != "all_gather"
            if name_of(eqn.primitive) not in _OVERLOOKED and not is_padding:
                return spot
            spot = Spot(frame, eqn.invars[position], callers)
        elif callers and (number := _input_number(spot)) is not None:
            outer, eqn, which = callers[-1]
            holder = outer.inner[id(eqn)][0]
            operand = holder.held[which].operands[number]
            if holder.is_loop and operand >= holder.carry.start:
                return spot
            spot = Spot(outer, eqn.invars[operand], callers[:-1])
        else:
            return spot


def _input_number(spot: Spot) -> int | None:
    return next((n for n, variable in enumerate(spot.frame.inputs) if variable is spot.atom), None)


class Matches:
    def __init__(self, rows: int) -> None:
        """`rows` is the model's length."""
        self._rows = rows
        self.unlike: set[int] = set()
        """The identities of the model's values that some tile computes in another way."""
        self.constants: dict[int, list[tuple[int, Value]]] = collections.defaultdict(list)
        """For each of the model's constants, each tile's length and what that tile has in its place."""

    def add(self, length: int, pairs: Iterable[tuple[Spot, Spot]]) -> None:
        """Compare all that leads to each of these values of the model and of a tile."""
        pending, seen = list(pairs), set()
        for pair in pending:
            model, tile = map(resolved, pair)
            key = tuple((each.frame, id(each.atom), *(id(eqn) for _, eqn, _ in each.callers)) for each in (model, tile))
            if key not in seen:
                seen.add(key)
                if (further := self._sources(length, model, tile)) is None:
                    self.unlike.add(id(pair[0].atom) if is_variable(pair[0].atom) else id(model.atom))
                else:
                    pending += further

    def _sources(self, length: int, model: Spot, tile: Spot) -> list[tuple[Spot, Spot]] | None:
        """The pairs that must match for these to. None if they do not."""
        spots = model, tile
        (first, n), (second, m) = (each.frame.definitions.get(id(each.atom), (None, 0)) for each in spots)
        if first is None or second is None:
            return self._given(length, model, tile) if first is second else None
        if marks_on(first, Offset) and marks_on(second, Offset):
            return []
        if (name_of(first.primitive), n) != (name_of(second.primitive), m):
            return None
        if id(first) in model.frame.inner:
            return self._results(length, model, tile, n)
        if len(first.invars) != len(second.invars) or not self._is_alike(length, first, second):
            return None
        return [(model._replace(atom=a), tile._replace(atom=b)) for a, b in zip(first.invars, second.invars)]

    def _given(self, length: int, model: Spot, tile: Spot) -> list[tuple[Spot, Spot]] | None:
        numbers = [_input_number(each) for each in (model, tile)]
        if numbers == [None, None]:
            self.constants[id(model.atom)].append((length, value_of(tile.frame, tile.atom)))
            return []
        if None in numbers or bool(model.callers) != bool(tile.callers):
            return None
        if not model.callers:
            return [] if numbers[0] == numbers[1] else None
        # A loop's carry, or a slice of what it scans.
        sources, places = [], set()
        for (_frame, _, callers), number in zip((model, tile), numbers):
            outer, eqn, which = callers[-1]
            holder = outer.inner[id(eqn)][0]
            operand = holder.held[which].operands[number or 0]
            places.add(place := operand - holder.carry.start)
            carried = [eqn.outvars[place]] if operand in holder.carry else []
            sources.append([Spot(outer, atom, callers[:-1]) for atom in (eqn.invars[operand], *carried)])
        return list(zip(*sources)) if len(places) == 1 and len(sources[0]) == len(sources[1]) else None

    def _results(self, length: int, model: Spot, tile: Spot, position: int) -> list[tuple[Spot, Spot]] | None:
        sources, trips = [], []
        for frame, atom, callers in (model, tile):
            eqn = frame.definitions[id(atom)][0]
            if id(eqn) not in frame.inner:
                return None
            holder, inner = frame.inner[id(eqn)]
            outer = [*eqn.invars[: holder.kind is Kind.COND], *(eqn.invars[n] for n in holder.carry[position:][:1])]
            found = [Spot(frame, each, callers) for each in outer]
            for number, (held, each) in enumerate(zip(holder.held, inner)):
                outputs = each.outputs[position if held.results else 0 :][:1]
                found += [Spot(each, output, (*callers, (frame, eqn, number))) for output in outputs]
            sources.append(found)
            trips.append((eqn.params.get("length"), eqn.params.get("reverse")))
        return list(zip(*sources)) if len(sources[0]) == len(sources[1]) and self._fits(length, *trips) else None

    def _is_alike(self, length: int, model: JaxprEqn, tile: JaxprEqn) -> bool:
        if marks_on(model, AllRows):
            return bool(marks_on(tile, AllRows))
        size = lambda atom: math.prod(getattr(atom.aval, "shape", ()))
        is_reduction = any(size(atom) > size(model.outvars[0]) for atom in model.invars)
        sizes = [tuple(map(size, [*eqn.outvars, *(eqn.invars if is_reduction else ())])) for eqn in (model, tile)]
        # With a single row, JAX may number the dimensions otherwise.
        names = [name for name in model.params if length > 1 or name in ("y", "axis_name")]
        return self._fits(length, *sizes) and all(
            self._fits(length, model.params[k], tile.params.get(k)) for k in names
        )

    def _fits(self, length: int, model: object, tile: object) -> bool:
        """Whether the numbers in a parameter are the model's, with the tile's rows for its own."""
        if isinstance(model, (tuple, list)):
            theirs = tile if isinstance(tile, (tuple, list)) else None
            is_as_long = theirs is not None and len(model) == len(theirs)
            return is_as_long and all(self._fits(length, a, b) for a, b in zip(model, theirs or ()))
        if isinstance(model, (int, np.integer)):
            return tile == (model // self._rows * length if model % self._rows == 0 else model)
        return model == tile if isinstance(model, (str, float)) else True
