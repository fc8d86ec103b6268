"""Prove that what the devices reduce does not depend on how the rows are cut into tiles.

Each value of the model is a sum of *terms*. A term has a form, and is multiplied by a power of the number of rows n:

    a = mul v w             ROWS
    b = reduce_sum a        SUM
    c = div b n             SUM / n         a mean: a pmean may take it, and then weighs each tile by n
    d = mul c c             CUT             no collective may reduce it

Whatever has no rule here is CUT.
"""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from jaxshim._jax.holders import Holder, Kind
from jaxshim._jax.jaxprs import Axes, Value, is_differentiable, opened
from jaxshim._jax.marks import marks_on
from jaxshim._jax.names import jx
from jaxshim._jax.origins import name_of
from jaxshim._jax.releases import jnp, np
from jaxshim._rules import primitives
from jaxshim._rules.flow import Flow, Frame, joined
from jaxshim._rules.variance import Variance
from jaxshim.uneven._matching import Matches, value_of
from jaxshim.uneven._rows import RowDimensions
from jaxshim.uneven._watching import AllRows, Offset, Site

if TYPE_CHECKING:
    from jax._src.core import Atom, JaxprEqn


class Form(enum.IntEnum):
    SHARED = 0
    """The rows do not enter into it, and all devices agree on it."""
    OWN = 1
    """They do not, but devices differ."""
    ROWS = 2
    """Each entry stems from one row."""
    SUM = 3
    """Over the rows."""


_POWERS = range(-2, 3)


def term(form: Form, power: int = 0) -> int:
    return 1 << form * len(_POWERS) + _POWERS.index(power) if power in _POWERS else CUT


# The rest are whole values, and have no powers.
CUT, MAXIMUM, MINIMUM, POSITION, OFFSET, SPREAD = (1 << len(Form) * len(_POWERS) + n for n in range(6))
"""POSITION counts a tile's rows from 0, and OFFSET is where they start. SPREAD is CUT, and known to every device."""
SHARED, OWN, ROWS, SUM = map(term, Form)
_WHOLE = CUT | MAXIMUM | MINIMUM | POSITION | OFFSET | SPREAD
_ADDS_UP = SHARED | OWN | SUM | term(Form.SHARED, 1)
"""Its sum over the devices is the same for every cut."""
_EXTREMES = {"reduce_max": MAXIMUM, "reduce_or": MAXIMUM, "reduce_min": MINIMUM, "reduce_and": MINIMUM}
_KEEP_EXTREMES = {"max": MAXIMUM, "or": MAXIMUM, "pmax": MAXIMUM, "min": MINIMUM, "and": MINIMUM, "pmin": MINIMUM}
_MOVING = primitives.PASSING | primitives.CASTS
_MOVING |= {"broadcast_in_dim", "reshape", "squeeze", "transpose", "convert_element_type", "copy", "name", "stage"}
_MOVING |= {"stop_gradient", "concatenate", "stack"}


def _terms(fact: int) -> Iterator[tuple[Form, int]]:
    return ((form, power) for form in Form for power in _POWERS if fact & term(form, power))


def _cut(*facts: int) -> int:
    return CUT | joined(facts) & SPREAD


def _times(first: int, second: int) -> int:
    if not first or not second:
        return 0
    if (first | second) & _WHOLE:
        return _cut(first, second)
    may_meet = lambda a, b: Form.SHARED in (a, b) or a is b is not Form.SUM
    pairs = [(a, b, p + q) for a, p in _terms(first) for b, q in _terms(second)]
    return joined(term(max(a, b), power) if may_meet(a, b) else CUT for a, b, power in pairs)


def _any_function(facts: Iterable[int]) -> int:
    fact = joined(facts) | SHARED
    return next((each for each in (SHARED, OWN, ROWS) if fact == each | SHARED), _cut(fact))


def _reciprocal(fact: int) -> int:
    return next(
        (term(Form.SHARED, -power) for power in _POWERS if fact == term(Form.SHARED, power)), 0
    ) or _any_function([fact])


class Terms(Flow):
    def __init__(self, variance: Variance, rows: int, axes: Axes, matches: Matches) -> None:
        """The variance is the model's. It has `rows` rows, which are split along `axes`."""
        super().__init__()
        self._variance, self._rows, self._axes, self._matches = variance, rows, axes, matches
        self._dimensions = RowDimensions(rows)
        self._values = {id(v): value_of(f, v) for f in variance.top.frames() for v in opened(f.jaxpr).constvars}
        self.is_mean: dict[Site, bool] = {}
        self.unproven: list[JaxprEqn] = []
        """The collectives that may depend on the cut."""
        top = variance.top
        self.top = self.run_over(
            top, [ROWS if self._dimensions.of(v) else self._without_rows(top, v) for v in top.inputs]
        )

    def _without_rows(self, frame: Frame, atom: Atom) -> int:
        return OWN if self._axes & self._variance.axes(frame, atom) else SHARED

    def constant(self, atom: Atom) -> int:
        """A number counts as a power of n only if it is that in every tile too."""
        value, tiles = self._values.get(id(atom), getattr(atom, "val", None)), self._matches.constants.get(id(atom), ())
        if id(atom) in self._matches.unlike:
            return CUT
        if not all(map(_is_numeric, (value, *(each for _, each in tiles)))):
            return SHARED if all(each is value for _, each in tiles) and not self._dimensions.of(atom) else CUT
        if self._dimensions.of(atom):
            counts = lambda length, x: np.array_equal(np.ravel(x), np.arange(length))
            return POSITION if counts(self._rows, value) and all(counts(*each) for each in tiles) else CUT
        if all(np.array_equal(each, value, equal_nan=is_differentiable(atom.aval)) for _, each in tiles):
            return SHARED if np.any(value) else 0
        rounding = 4 * float(jnp.finfo(atom.aval.dtype).eps) if is_differentiable(atom.aval) else 1e-12
        for power in _POWERS if not np.ndim(value) and not any(np.ndim(each) for _, each in tiles) else ():
            scaled = [
                (complex(each), complex(np.asarray(value)) * (length / self._rows) ** power) for length, each in tiles
            ]
            if all(abs(got - want) <= rounding * abs(want) < math.inf for got, want in scaled):
                return term(Form.SHARED, power)
        return CUT

    def decided(self, predicate: int) -> int:
        return 0 if predicate == SHARED else _cut(predicate)

    def holder(self, frame: Frame, eqn: JaxprEqn, holder: Holder, operands: list[int]) -> list[int]:
        if marks_on(eqn, Offset):
            super().holder(frame, eqn, holder, operands)
            return [self.leaf(frame, eqn, operands, result) for result in eqn.outvars]
        length = eqn.params["length"] if holder.kind is Kind.SCAN else 1
        if length and length % self._rows == 0:  # What it carries from row to row starts anew in each tile.
            operands[holder.carry.start : holder.carry.stop] = [CUT] * len(holder.carry)
        results = super().holder(frame, eqn, holder, operands)
        return [self._settled(fact, variable) for fact, variable in zip(results, eqn.outvars)]

    def leaf(self, frame: Frame, eqn: JaxprEqn, operands: Sequence[int], result: Atom) -> int:
        operands = [CUT if id(a) in self._matches.unlike else x for a, x in zip(self._operands(eqn, result), operands)]
        if offsets := marks_on(eqn, Offset):
            return OFFSET if (frozenset(offsets[0].axes), offsets[0].length) == (self._axes, self._rows) else CUT
        if marks_on(eqn, AllRows) and primitives.exchange_axes(eqn, self._axes):
            return (
                SHARED if name_of(eqn.primitive) == "all_gather" and operands[0] in (0, ROWS, SHARED) else CUT | SPREAD
            )
        if marks_on(eqn, AllRows):
            return operands[0]
        if name_of(eqn.primitive) == "weigh":
            return self._weighed(eqn, operands[0])
        if primitives.exchange_axes(eqn, self._axes):
            return self._exchanged(frame, eqn, joined(operands), result)
        return self._settled(self._computed(frame, eqn, operands, result), result)

    def _operands(self, eqn: JaxprEqn, result: Atom) -> Sequence[Atom]:
        is_paired = len(eqn.outvars) > 1 and primitives.pairs_operands_with_results(eqn.primitive)
        return [a for a, v in zip(eqn.invars, eqn.outvars) if v is result] if is_paired else eqn.invars

    def _settled(self, fact: int, result: Atom) -> int:
        """In a value with rows, what all rows share is part of each."""
        if id(result) in self._matches.unlike or len(self._dimensions.of(result)) > 1:
            return _cut(fact)
        if not self._dimensions.of(result):
            return fact
        of_rows = joined(term(Form.ROWS, p) if form in (Form.SHARED, Form.ROWS) else CUT for form, p in _terms(fact))
        return of_rows | (_cut(fact) if fact & _WHOLE & ~POSITION else fact & POSITION)

    def _computed(self, frame: Frame, eqn: JaxprEqn, operands: Sequence[int], result: Atom) -> int:
        name, atoms = name_of(eqn.primitive), self._operands(eqn, result)
        if not self._dimensions.of(result) and not any(map(self._dimensions.of, atoms)):
            fact = self._entrywise(eqn, name, operands, result)
            return OWN if fact == SHARED and self._without_rows(frame, result) == OWN else fact
        if name == "iota":
            return POSITION if self._dimensions.of(result) == [eqn.params["dimension"]] else ROWS
        if name in ("gather", "scatter", "scatter-add"):
            picks_own_row = lambda column: self._column(frame, atoms[1], column) == POSITION
            if not self._dimensions.keeps_indexed_rows(eqn, picks_own_row):
                return _cut(*operands)
            if self._dimensions.of(atoms[0]) and operands[1] & POSITION:
                operands = [operands[0], operands[1] & ~POSITION | ROWS, *operands[2:]]
        elif not self._dimensions.keeps_rows(eqn, atoms, result):
            return _cut(*operands)
        fact = self._entrywise(eqn, name, operands, result)
        if self._dimensions.of(result):
            return fact
        if name in _EXTREMES and fact == ROWS:
            return _EXTREMES[name]
        if name not in ("reduce_sum", "dot_general", "conv_general_dilated", "scatter-add") or fact & _WHOLE:
            return _cut(fact)
        return joined(term(Form.SUM if form is Form.ROWS else form, power) for form, power in _terms(fact))

    def _column(self, frame: Frame, indices: Atom, column: int) -> int:
        eqn = frame.definitions.get(id(indices), (None, 0))[0]
        if eqn is not None and name_of(eqn.primitive) in ("convert_element_type", "pvary"):
            return self._column(frame, eqn.invars[0], column)
        if eqn is not None and name_of(eqn.primitive) == "concatenate" and len(eqn.invars) == indices.aval.shape[-1]:
            return frame.read(eqn.invars[column])
        return frame.read(indices)

    def _entrywise(self, eqn: JaxprEqn, name: str, operands: Sequence[int], result: Atom) -> int:
        """What a leaf makes of its operands' terms, leaving aside where the entries go."""
        fact = joined(operands)
        if name == "add" and sorted(operands) == [POSITION, OFFSET]:
            return ROWS
        if name == "lt" and list(operands) == [POSITION, 0]:  # JAX tests each index for being negative.
            return 0
        if name == "select_n" and not operands[0]:
            return operands[1]
        if name in _KEEP_EXTREMES and fact & ~SHARED == _KEEP_EXTREMES[name]:
            return _KEEP_EXTREMES[name]
        if name == "convert_element_type" and _rounds(eqn.invars[0], result):
            return fact if fact in (MAXIMUM, MINIMUM) else _any_function(operands)
        if name in _MOVING:
            return fact
        if name in primitives.FACTORS:
            if name == "div" and is_differentiable(result.aval):
                return _times(operands[0], _reciprocal(operands[1]))
            if name in ("mul", "dot_general", "conv_general_dilated"):
                return _times(*operands)
            linear = primitives.FACTORS[name][0]
            if name != "div":
                return _times(operands[linear], _any_function(operands[:linear] + operands[linear + 1 :]))  # type: ignore[operator]
        elif name in primitives.ADDITIVE or name in primitives.LINEAR_COLLECTIVES:
            chooses = _CHOOSING.get(name, slice(0))
            values = joined(each for n, each in enumerate(operands) if n not in range(len(operands))[chooses])
            if name in ("scatter", "scatter-add"):
                return operands[0] | _times(operands[2], _any_function(operands[1:2]))
            return _times(values, _any_function(operands[chooses]))
        return _any_function(operands)

    def _weighed(self, eqn: JaxprEqn, fact: int) -> int:
        site: Site = eqn.params["site"]
        if site.axes.isdisjoint(self._axes):
            return fact
        if not eqn.params["is_transposed"]:
            is_mean = fact & ~SHARED == term(Form.SUM, -1) and site.axes >= self._axes and not site.is_grouped
            # In a loop it may be zero on the first trip, and a mean from then on.
            if self.is_mean.get(site) and not is_mean and fact & ~SHARED:
                return _cut(fact)
            self.is_mean[site] = is_mean or self.is_mean.get(site, False)
        return _times(fact, term(Form.SHARED, 1)) if self.is_mean.get(site) else fact

    def _exchanged(self, frame: Frame, eqn: JaxprEqn, fact: int, result: Atom) -> int:
        name, reduced = name_of(eqn.primitive), primitives.meeting_axes(eqn, self._axes)
        if not fact & ~(SHARED | OWN):
            return self._settled(self._without_rows(frame, result), result)
        if name != "ppermute" and (fact & ~SHARED == ROWS or any(map(self._dimensions.of, eqn.invars))):
            return CUT  # Its shape or its trip count differs between the tiles, which is refused in plainer words.
        if name not in (*primitives.REDUCTIONS, "reduce_scatter"):
            return CUT | (SPREAD if name != "ppermute" else fact & SPREAD)
        kept = _KEEP_EXTREMES.get(name, SUM)
        if not reduced or fact & ~(_ADDS_UP if kept == SUM else kept | SHARED | OWN):
            self.unproven.append(eqn)
            return CUT
        return self._without_rows(frame, result) if reduced == self._axes else kept


_CHOOSING = {"select_n": slice(1), "gather": slice(1, 2), "dynamic_slice": slice(1, None)}
_CHOOSING["dynamic_update_slice"] = slice(2, None)
"""The operands that only choose among the others."""


def _is_numeric(value: Value) -> bool:
    is_concrete = value is not None and not isinstance(value, jx.Tracer)
    return is_concrete and isinstance(getattr(value, "dtype", np.dtype(float)), np.dtype)


@functools.cache
def _rank_of_kind(dtype: object) -> int:
    return 0 if dtype == np.bool_ else 1 if jnp.issubdtype(dtype, np.integer) else 2


def _rounds(operand: Atom, result: Atom) -> bool:
    return _rank_of_kind(result.aval.dtype) < _rank_of_kind(operand.aval.dtype)
