"""Gradients inside a body whose value depends on whether the check is on."""

from __future__ import annotations

import collections
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from jaxshim._jax import vma
from jaxshim._jax.jaxprs import NO_AXES, Axes, holds_floats, is_differentiable, is_ref, union
from jaxshim._jax.lines import line_of
from jaxshim._jax.marks import Mark
from jaxshim._jax.notes import groups_of
from jaxshim._jax.origins import name_of
from jaxshim._rules import primitives
from jaxshim._rules.flow import BackwardFlow, Frame, Reach, joined
from jaxshim._rules.gradients import Gradient, Sum, Transposed, is_added_sum, stems_from
from jaxshim._rules.linearity import DEPENDS, OFFSET, Shares
from jaxshim._rules.refusals import refusal
from jaxshim._rules.variance import Sense, Variance, gradients_at

if TYPE_CHECKING:
    from jax._src.core import Atom, JaxprEqn

_EITHER_MEANING = (
    "\n  For the gradient of all devices' data, differentiate at jaxshim.pvary(argument, {axis}), and then apply "
    "lax.pmean(gradient, {axis}) or lax.psum(gradient, {axis}).\n"
    "  For each device's own gradient, differentiate at jaxshim.pvary(argument, {axis}) and leave it at that."
)
_SUMMED = (
    "is ambiguous along the axis {axis}. Its argument is replicated and its loss is not, so with the check on it is "
    "summed over the devices, and with the check off it is each device's own. "
)
_NEEDLESS = _SUMMED + "The body is valid either way." + _EITHER_MEANING
_TWICE = _SUMMED + "The body then reduces it along that axis a second time." + _EITHER_MEANING
_DECIDED = (
    "is ambiguous along the axis {axis}. Its argument varies only through a predicate or a trip count, so stock JAX "
    "sums it over the devices, while with the check off it is each device's own." + _EITHER_MEANING
)
_THROUGH_A_PSUM = (
    "has a loss that is summed along the axis {axis}. With check_vma that sum counts once. With the check off, and "
    "before JAX 0.6, it counts once for each device, and this body does not undo that with a pmean.\n"
    "  Differentiate each device's own loss at jaxshim.pvary(argument, {axis}), and reduce the gradient afterwards.\n"
    "  If the loss is the same on all devices, its own part is "
    "jaxshim.pvary(loss, {axis}) / jaxshim.axis_size({axis}).\n"
    "  Or take the gradient outside shard_map."
)


class Ambiguity(NamedTuple):
    gradient: Gradient
    axis: Hashable
    reason: str

    def refusal(self) -> ValueError:
        message = f"The gradient at {line_of(self.gradient.source)} {self.reason.format(axis=repr(self.axis))}"
        return refusal("ambiguous-gradients", message)


class _Noted(NamedTuple):
    """The note of a gradient's point, at one of its call sites."""

    frame: Frame
    arguments: Sequence[Atom | None]
    outputs: Sequence[Atom | None]


def _gradients_and_points(variance: Variance) -> tuple[list[Gradient], dict[Mark | None, list[_Noted]]]:
    gradients: dict[Gradient, None] = {}
    points: dict[Mark | None, list[_Noted]] = collections.defaultdict(list)
    for frame, eqn in variance.top.leaves():
        if name_of(eqn.primitive) != "note":
            gradients.update(dict.fromkeys(gradients_at(frame, eqn)))
        elif len(groups := groups_of(eqn, eqn.invars)) == 2:
            points[eqn.params["subject"]].append(_Noted(frame, *groups))
    return list(gradients), points


def ambiguous(variance: Variance, claims: Sequence[Axes]) -> Iterator[Ambiguity]:
    """With `check_vma`. `claims` are the axes along which each output must be replicated."""
    gradients, points = _gradients_and_points(variance)
    decided = {gradient: _only_decided(variance, gradient, points[gradient.point]) for gradient in gradients}
    for axis in (axis for axis in variance.sizes if axis in variance.split):
        suspects = [each for each in gradients if axis in each.loss & each.replicated or axis in decided[each]]
        if not suspects:
            continue
        uses = _Uses(variance, axis, suspects)
        for frame, eqn in uses.of(claims).leaves():
            for gradient in filter(uses.lanes.__contains__, gradients_at(frame, eqn)):
                found = [uses.read(frame, result, gradient) for result in eqn.outvars]
                if axis in decided[gradient] and joined(found) & _SEEN:
                    yield Ambiguity(gradient, axis, _DECIDED)
                if axis in gradient.loss and is_added_sum(eqn) and axis in eqn.params["axes"]:
                    for operand, use in zip(eqn.invars, found):
                        if use & (_REDUCED | _WEIGHTED):
                            yield Ambiguity(gradient, axis, _TWICE)
                        elif use & _SEEN and not (use & _NEEDED and axis in variance.axes(frame, operand)):
                            yield Ambiguity(gradient, axis, _NEEDLESS)


def trapped(variance: Variance) -> Iterator[Ambiguity]:
    """Each implicit sum under a predicate that can differ. No claim can need it, and running it may hang."""
    for frame, eqn in variance.top.leaves():
        for gradient in gradients_at(frame, eqn) if is_added_sum(eqn) else ():
            for axis in gradient.loss & variance.predicate_axes(frame) & set(eqn.params["axes"]):
                yield Ambiguity(gradient, axis, _NEEDLESS)


def _only_decided(variance: Variance, gradient: Gradient, notes: Sequence[_Noted]) -> Axes:
    """The axes along which stock JAX would sum a gradient, since it overlooks why an argument varies."""
    found = NO_AXES
    for frame, arguments, outputs in notes or [_Noted(variance.top, [None], [None])]:
        if any(atom is None for atom in arguments):  # It may be any float that the gradient did not make itself.
            eqns = [(f, eqn) for f in variance.top.frames() for eqn in f.eqns if gradient not in gradients_at(f, eqn)]
            facts = {f.read(v) for f, eqn in eqns for v in eqn.outvars if is_differentiable(v.aval)}
        else:
            facts = set(map(frame.read, arguments))
        axes = union(map(variance.only_decided, facts))
        if axes and gradient.point and gradient.point.has_outputs and all(atom is not None for atom in outputs):
            axes &= union(variance.axes(frame, atom, Sense.STOCK) for atom in outputs)
        elif axes:
            made = [(f, eqn) for f, eqn in variance.top.leaves() if gradient in gradients_at(f, eqn)]
            axes &= union(variance.axes(f, atom, Sense.STOCK) for f, eqn in made for atom in eqn.invars)
        found |= axes
    return found


_SEEN = 1
"""It reaches a result, a ref from outside or a callback."""
_NEEDED = 2
"""Were it each device's own, a claim would be false, or a device would keep one slice of it and drop the rest."""
_REDUCED = 4
"""Its entries, perhaps scaled or clipped, go into a psum that the user wrote."""
_WEIGHTED = 8
"""The same, after a product with a number of the device's own, such as its count of tokens."""
_LANE = 4

_KEEPING_ENTRIES = primitives.ADDITIVE | primitives.PASSING | primitives.CASTS | primitives.REF_OPERATIONS
_BOUNDING = ("max", "min", "clamp")


class _Uses(BackwardFlow):
    """What becomes of each value along one axis. Each gradient has a lane of the four bits above.

    g = psum c          an implicit sum: SEEN, NEEDED and REDUCED, so it is refused
    a = is_finite g     SEEN and NEEDED, by way of the claim on r
    b = psum (pvary g)  SEEN
    r = select_n a w b  claimed as replicated
    """

    def __init__(self, variance: Variance, axis: Hashable, gradients: Sequence[Gradient]) -> None:
        super().__init__()
        self._variance, self._axis = variance, axis
        self.lanes = {gradient: _LANE * n for n, gradient in enumerate(gradients)}
        every = sum(1 << lane for lane in self.lanes.values())
        self._seen, self._needed, self._reduced = _SEEN * every, _NEEDED * every, _REDUCED * every
        self._again = (_REDUCED | _WEIGHTED) * every

    def of(self, claims: Sequence[Axes]) -> Frame:
        top = self._variance.top
        use = lambda is_claimed: self._seen | self._needed * is_claimed
        refs = {id(a): a for eqn in top.eqns for a in eqn.invars if is_ref(a.aval) and id(a) not in top.definitions}
        from_outside = [(ref, use(self._axis not in vma.varying(ref.aval))) for ref in refs.values()]
        return self.run(top, [use(self._axis in claim) for claim in claims], from_outside)

    def read(self, frame: Frame, atom: Atom, gradient: Gradient) -> int:
        return frame.read(atom) >> self.lanes[gradient] & (1 << _LANE) - 1

    def deciding(self, results: int) -> int:
        return results & ~self._again

    def leaf(self, frame: Frame, eqn: JaxprEqn, results: int, position: int) -> int:
        name, seen = name_of(eqn.primitive), results & self._seen
        if any(map(primitives.is_outward, eqn.effects)):
            return results & self._needed | self._seen
        if stems_from(eqn, Transposed) and self._axis in eqn.params.get("axes", ()):
            # With the check off, the transpose of the user's psum sums. So a sum that leads here is made either way.
            for gradient in filter(self.lanes.__contains__, gradients_at(frame, eqn)):
                results &= ~((1 << _LANE) - 1 << self.lanes[gradient])
            return results
        if name in (*primitives.SUMS, "reduce_scatter") and self._exchanges(eqn) and not gradients_at(frame, eqn):
            return seen | seen * _REDUCED
        if name not in primitives.ARITHMETIC and self._axis in self._variance.equalized(frame, eqn):
            return seen | results & self._again if name == "pinvariant" else seen
        if position == 0 and self._is_own_slice(frame, eqn):
            return seen | seen * _NEEDED
        return results & ~self._again | self._reduced_through(frame, eqn, results & self._again, position)

    def _exchanges(self, eqn: JaxprEqn) -> bool:
        return bool(primitives.exchange_axes(eqn, frozenset([self._axis])))

    def _differs(self, frame: Frame, atom: Atom, sense: Sense = Sense.REAL) -> bool:
        return self._axis in self._variance.axes(frame, atom, sense)

    def _is_own_slice(self, frame: Frame, eqn: JaxprEqn) -> bool:
        """Whether each device takes its part of a value that all agree on, by `axis_index` alone."""
        if name_of(eqn.primitive) not in ("dynamic_slice", "gather") or self._differs(frame, eqn.invars[0]):
            return False
        whole, part = (math.prod(atom.aval.shape) for atom in (eqn.invars[0], eqn.outvars[0]))
        is_part = isinstance(whole - part, int) and part * (self._variance.sizes[self._axis] - 1) < whole > part
        by_index = any(self._differs(frame, atom) for atom in eqn.invars[1:])
        return is_part and by_index and not any(self._differs(frame, atom, Sense.GIVEN) for atom in eqn.invars[1:])

    def _reduced_through(self, frame: Frame, eqn: JaxprEqn, again: int, position: int) -> int:
        """A norm of the gradient may be reduced, and so may a loss at the updated weights. Those do not count."""
        name, operand = name_of(eqn.primitive), eqn.invars[position]
        if not again or not holds_floats(operand.aval):
            return 0
        others = [atom for n, atom in enumerate(eqn.invars) if n != position and not is_ref(atom.aval)]
        differing = [atom for atom in others if self._differs(frame, atom)]
        if name == "mul" or name == "div" and position == 0:
            if others[0] is operand or differing and others[0].aval.shape:
                return 0
            return (again | again << 1) & self._reduced << 1 if differing else again
        if name in ("add", "sub"):
            return 0 if differing else again & self._reduced
        if name == "select_n" or name in _BOUNDING:
            return again
        return again if name in _KEEPING_ENTRIES and (name == "add_any" or not differing) else 0


def overcounted(variance: Variance) -> Iterator[Ambiguity]:
    """Without `check_vma`: each gradient of a replicated loss that would have another value with it.

    Each device then starts a cotangent of its own, so the mean over the devices is what `check_vma` gives.
    """
    gradients, points = _gradients_and_points(variance)
    for gradient in gradients:
        for frame, arguments, outputs in points[gradient.point] or [_Noted(variance.top, [None], ())]:
            typed = lambda atoms, frame=frame: union(
                variance.axes(frame, a, Sense.TYPED) for a in atoms if a is not None
            )
            replicated = NO_AXES if any(atom is None for atom in arguments) else variance.split - typed(arguments)
            for axis in variance.split - typed(outputs):
                if _is_overcounted(variance, gradient, axis, axis in replicated):
                    yield Ambiguity(gradient, axis, _THROUGH_A_PSUM)


def _is_overcounted(variance: Variance, gradient: Gradient, axis: Hashable, is_replicated: bool) -> bool:
    top = variance.top
    made = [(frame, eqn) for frame, eqn in top.leaves() if gradient in gradients_at(frame, eqn)]
    is_psum = lambda eqn: stems_from(eqn, Transposed) and axis in eqn.params.get("axes", ())
    sums = {id(eqn) for _, eqn in made if is_psum(eqn) and not stems_from(eqn, Sum)}
    if not sums:
        return False
    if is_replicated:
        own = {id(eqn) for f, eqn in made if any(axis in variance.axes(f, v, Sense.DATA) for v in eqn.outvars)}
        flow = Shares(variance, axis, lambda _, eqn: id(eqn) in (own or sums))
        frame = flow.run_over(top, [OFFSET] * len(top.inputs))
    else:
        frame = Reach(lambda _, eqn: DEPENDS * (id(eqn) in sums)).run_over(top, [0] * len(top.inputs))
    shown = [
        (f, atom) for f, eqn in frame.leaves() if any(map(primitives.is_outward, eqn.effects)) for atom in eqn.invars
    ]
    return any(f.read(atom) & DEPENDS for f, atom in (*shown, *((frame, atom) for atom in frame.outputs)))
