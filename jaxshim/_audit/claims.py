"""The false claims of a body, one finding for each cause, and what the devices really held."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxshim._audit.replica import Replica
from jaxshim._audit.report import FALSE_CLAIM, Finding
from jaxshim._jax.lines import line_of
from jaxshim._jax.releases import np
from jaxshim._rules.explaining import Cause, Spot, name_results
from jaxshim._rules.flow import Flow, Frame, joined
from jaxshim._rules.variance import Variance

if TYPE_CHECKING:
    from jax._src.core import Atom, JaxprEqn


class FalseClaim(NamedTuple):
    message: str
    results: Sequence[tuple[int, Hashable]]
    """The position of each, with an axis along which it can differ."""

    def finding(self, replica: Replica, rows: Sequence[Any] | None) -> Finding:
        """`rows` holds each result of each device, if the body ran."""
        split = [(n, axis) for n, axis in self.results if replica.sizes[axis] > 1]
        if rows is None or not split:
            note = "" if split else "\nThat axis has size 1 here. On more devices the result would be one device's."
            return Finding(FALSE_CLAIM, self.message + note)
        spread, position = max((_spread(rows[n], replica, axis), n) for n, axis in split)
        if not spread:
            return Finding(FALSE_CLAIM, f"{self.message}\nIn this run the devices agreed.", observed=False)
        where = f"result{replica.result_paths[position]}"
        return Finding(
            FALSE_CLAIM, f"{self.message}\nIn this run they differed by up to {spread:.3g}, in the {where}.", True
        )


def _spread(rows: Any, replica: Replica, axis: Hashable) -> float:
    devices = rows.reshape(*replica.sizes.values(), rows[0].size)
    first = devices.take([0], list(replica.sizes).index(axis))
    is_same = (devices == first) | (devices != devices) & (first != first)
    with np.errstate(all="ignore"):
        gaps = np.nan_to_num(abs(devices.astype(complex) - first.astype(complex)), nan=np.inf, posinf=np.inf)
    return float(gaps[~is_same].max(initial=0))


class _Origins(Flow):
    """A bit for each argument and each line that a value's difference along the axis stems from."""

    def __init__(self, variance: Variance, axis: Hashable, bits: dict[str, int]) -> None:
        super().__init__()
        self._variance, self._axis, self._bits = variance, axis, bits

    def leaf(self, frame: Frame, eqn: JaxprEqn, operands: Sequence[int], result: Atom) -> int:
        if self._axis not in self._variance.axes(frame, result):
            return 0
        is_origin = self._axis in self._variance.action(frame, eqn, result).varies
        return joined(operands) | (self._bits[line_of(eqn.source_info)] if is_origin else 0)


def false_claims(replica: Replica, variance: Variance, axes: Sequence[Hashable], call_line: str) -> list[FalseClaim]:
    """Those along `axes`. Results that share an origin have one cause."""
    top = variance.top
    bits: dict[str, int] = collections.defaultdict(lambda: 1 << len(bits))
    arguments = [("", "")] * (len(top.inputs) - len(replica.arguments)) + replica.arguments
    groups: list[tuple[int, list[tuple[int, Hashable]]]] = []
    claims = replica.claims()
    for axis in axes:
        false = [n for n, atom in enumerate(top.outputs) if axis in claims[n] and axis in variance.axes(top, atom)]
        if not false:
            continue
        inputs = [bits[name] * (axis in variance.axes(top, v)) for (name, _), v in zip(arguments, top.inputs)]
        origins = _Origins(variance, axis, bits).run_over(top, inputs)
        for n in false:
            own = origins.read(top.outputs[n]) or bits[""]
            related = [*(group for group in groups if group[0] & own), (own, [(n, axis)])]
            groups = [group for group in groups if not group[0] & own]
            groups.append((joined(mask for mask, _ in related), [each for _, results in related for each in results]))
    names = ["".join(each) for each in arguments]
    return [FalseClaim(_message(replica, variance, results, call_line, names), results) for _, results in groups]


def _message(
    replica: Replica, variance: Variance, results: Sequence[tuple[int, Hashable]], call_line: str, names: Sequence[str]
) -> str:
    position, axis = results[0]
    cause = Cause(variance, Spot(variance.top, variance.top.outputs[position]), axis, call_line, names)
    paths = [replica.result_paths[n] for n in sorted({n for n, _ in results})]
    others = "".join(
        f" The same holds along {each!r}." for each in dict.fromkeys(a for _, a in results) if each != axis
    )
    return f"{name_results(paths)} {cause.as_false_claim()}{others}"
