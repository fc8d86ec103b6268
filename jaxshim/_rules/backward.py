"""What to make of the cotangents that a user's backward rule gives, for both checks.

A rule is traced once, at the types that it was written for. For a replicated operand it gives either the
whole cotangent or each device's share, which is then summed. A cotangent that is whole already must count
once where it meets shares, so the first device alone takes it. In

    f(x, w) = (2 * w, x * w)        dw = 2 * g0 + x * g1

`g0` is whole and `x * g1` is a share. That is exact only as far as the rule is linear, so that is checked.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from jaxshim._jax import vma
from jaxshim._jax.holders import Kind, holder_of
from jaxshim._jax.jaxprs import NO_AXES, Axes, Value, is_variable, opened, union
from jaxshim._jax.lines import current_line, line_of
from jaxshim._jax.marks import Mark, marks_on
from jaxshim._jax.origins import name_of
from jaxshim._jax.recording import Recording
from jaxshim._jax.releases import np
from jaxshim._rules import primitives
from jaxshim._rules.contents import contents_of
from jaxshim._rules.flow import AxisBits, Frame, Reach
from jaxshim._rules.gradients import Gradient, Sum
from jaxshim._rules.linearity import DEPENDS, OFFSET, Linearity, first_nonlinear
from jaxshim._rules.refusals import for_this_check, refusal
from jaxshim._rules.variance import Sense, Variance

if TYPE_CHECKING:
    from jax._src.core import AbstractValue, Atom, Jaxpr, JaxprEqn, Primitive

Leaf = tuple[Frame, "JaxprEqn"]


@dataclasses.dataclass(eq=False)
class Forward(Mark):
    """On the equation that a rule transposes: how its call looked before anything was widened."""

    primitive: Primitive | None = None
    operands: Sequence[Axes] = ()
    results: Sequence[Axes] = ()
    exchanged: Sequence[Axes] = ()
    """For each result, the axes along which the function communicates to make it."""
    meeting: Axes = NO_AXES
    """Those along which every device must make the call."""
    summed: Axes = NO_AXES
    """Those of the sums in the gradients that the forward rule takes."""
    implicit: Axes = NO_AXES
    """Those of them along which the gradient's loss varies."""

    @classmethod
    def of_types(
        cls, primitive: Primitive, operands: Iterable[AbstractValue], results: Iterable[AbstractValue]
    ) -> Forward:
        return cls(primitive, list(map(vma.varying, operands)), list(map(vma.varying, results)))

    def read(self, recording: Recording, results: Sequence[Value], sizes: Mapping[Hashable, int]) -> None:
        """Learn from the equations that the function or its forward rule has just bound."""
        self.exchanged = [NO_AXES] * len(results)
        if not primitives.are_silent(contents_of(recording.outline()).names):
            self.read_jaxpr(recording.jaxpr((), results), sizes)

    def read_jaxpr(self, jaxpr: Jaxpr, sizes: Mapping[Hashable, int]) -> None:
        mesh_axes, bits = frozenset(sizes), AxisBits(sizes)
        exchanges = Reach(lambda _, eqn: bits.fact(primitives.exchange_axes(eqn, mesh_axes)))
        top = exchanges.run(jaxpr, [0] * len(opened(jaxpr).invars))
        self.exchanged = [bits.axes(top.read(atom)) for atom in top.outputs]
        self.meeting = meeting_axes(jaxpr, mesh_axes)
        gradients = contents_of(top.eqns).marked(Gradient)
        sums = [eqn for _, eqn in top.leaves() if _is_sum(eqn) and marks_on(eqn, Sum)] if gradients else []
        self.summed = union(primitives.exchange_axes(eqn, mesh_axes) for eqn in sums)
        self.implicit = self.summed & union(each.loss & each.replicated for each in gradients)


def meeting_axes(jaxpr: Jaxpr, mesh_axes: Axes) -> Axes:
    """The axes along which all devices run a jaxpr or none does, since it is sure to reach a collective of theirs."""
    found, pending, seen = NO_AXES, [jaxpr], set[int]()
    while pending:
        for eqn in opened(pending.pop()).eqns:
            if name_of(eqn.primitive) in primitives.ARITHMETIC:
                continue
            found |= primitives.meeting_axes(eqn, mesh_axes) | union(m.meeting for m in marks_on(eqn, Forward)[-1:])
            holder = holder_of(eqn)
            if holder and holder.kind is not Kind.COND and eqn.params.get("length") != 0:
                sure = holder.held[-1].jaxpr  # Of a while_loop, that is the test.
                if id(sure) not in seen:
                    seen.add(id(sure))
                    pending.append(sure)
    return found


def _is_sum(eqn: JaxprEqn) -> bool:
    return name_of(eqn.primitive) in primitives.SUMS


_SAME_VALUE = ("pvary", "convert_element_type", "broadcast_in_dim", "stage")


def _is_mean(frame: Frame, eqn: JaxprEqn, sizes: Mapping[Hashable, int]) -> bool:
    """Whether a psum is half of a pmean: all that it gives, or all that it takes, is divided by the device count."""
    count = math.prod(sizes.get(axis, 1) for axis in eqn.params["axes"])

    def maker(atom: Atom) -> tuple[JaxprEqn | None, Atom]:
        eqn, position = frame.definitions.get(id(atom), (None, 0))
        return maker(eqn.invars[position]) if eqn and name_of(eqn.primitive) in _SAME_VALUE else (eqn, atom)

    def divides(eqn: JaxprEqn | None) -> bool:
        if eqn is None or (name := name_of(eqn.primitive)) not in ("div", "mul"):
            return False
        atoms = [maker(atom)[1] for atom in eqn.invars[name == "div" :]]
        numbers = [np.real(atom.val) for atom in atoms if not is_variable(atom) and not np.ndim(atom.val)]
        return any(np.isclose(float(number), count if name == "div" else 1 / count, rtol=1e-2) for number in numbers)

    gives = lambda atoms: any(maker(atom)[0] is eqn for atom in atoms)
    readers = [
        each for each in frame.eqns if name_of(each.primitive) not in (*_SAME_VALUE, "note") and gives(each.invars)
    ]
    is_divided_after = bool(readers) and all(map(divides, readers)) and not gives(frame.outputs)
    return is_divided_after or all(divides(maker(atom)[0]) for atom in eqn.invars)


class Cotangent(NamedTuple):
    """One that the rule takes."""

    position: int
    """Among the rule's inputs."""
    as_written: Axes
    actual: Axes
    exchanged: Axes


class Operand(NamedTuple):
    """The one that an output of the rule is the cotangent of."""

    as_written: Axes
    actual: Axes


class Plan(NamedTuple):
    dropped: Axes
    """Along these, the sums that the rule's own gradients make are left out."""
    masks: Sequence[Axes]
    """Along these, each cotangent that comes in is turned into shares."""
    shares: Sequence[Axes]
    """Along these, each one that goes out is a share. Along any other it is whole."""


class BackwardRule:
    def __init__(self, variance: Variance, cotangents: Sequence[Cotangent], operands: Sequence[Operand]) -> None:
        """The first outputs of the variance's jaxpr are the cotangents of `operands`."""
        self.variance, self.cotangents, self.operands = variance, cotangents, operands
        leaves = variance.top.leaves()
        self.exchanges = [leaf for leaf in leaves if primitives.exchange_axes(leaf[1], variance.mesh_axes)]

    def refuse_second_sums(self) -> None:
        variance = self.variance
        if not any(_is_sum(eqn) and not marks_on(eqn, Sum) for _, eqn in self.exchanges):
            return
        for frame, eqn in self.reach(self.cotangents).leaves():
            if _is_sum(eqn) and not marks_on(eqn, Sum):
                axes = primitives.exchange_axes(eqn, variance.split)
                twice = union(axes - variance.axes(frame, atom) for atom in eqn.invars if frame.read(atom))
                if twice and not _is_mean(frame, eqn, variance.sizes):
                    names = ", ".join(sorted(map(repr, twice)))
                    raise refusal(
                        for_this_check("custom-vjp-axes", "custom-vjp-rule"),
                        f"The backward rule's psum at {line_of(eqn.source_info)} is ambiguous. With the check on, its "
                        f"cotangent has been summed along {names} already, and with the check off it has not. Remove "
                        "that psum, and take the gradient around shard_map. In place of a custom_vjp that is the "
                        "identity with a psum backward, use jaxshim.pvary.",
                    )

    def plan(self, forward: Forward, is_strict: bool) -> Plan:
        """`is_strict` refuses a whole cotangent for a varying operand, as `check_vma` does, if a psum made it."""
        axes = [_AlongAxis(self, axis, forward, is_strict) for axis in self.variance.sizes]
        return Plan(
            frozenset(each.axis for each in axes if each.dropped),
            [frozenset(each.axis for each in axes if cotangent in each.masked) for cotangent in self.cotangents],
            [frozenset(each.axis for each in axes if each.is_share[n]) for n in range(len(self.operands))],
        )

    def reach(
        self, cotangents: Collection[Cotangent], leaves: Collection[Leaf] = (), floats_only: bool = True
    ) -> Frame:
        """The values that stem from these cotangents, or from the results of these leaves."""
        flow = Reach(_is_among(leaves), floats_only=floats_only)
        return flow.run_over(self.variance.top, self._inputs(cotangents, 1, 0))

    def linearity(self, cotangents: Collection[Cotangent], leaves: Collection[Leaf] = ()) -> Frame:
        return Linearity(_is_among(leaves)).run_over(self.variance.top, self._inputs(cotangents, DEPENDS, OFFSET))

    def _inputs(self, cotangents: Collection[Cotangent], chosen: int, other: int) -> list[int]:
        positions = {each.position for each in cotangents}
        return [chosen if n in positions else other for n in range(len(self.variance.top.inputs))]


def _is_among(leaves: Collection[Leaf]) -> Callable[[Frame, JaxprEqn], bool]:
    keys = {(frame, id(eqn)) for frame, eqn in leaves}
    return lambda frame, eqn: (frame.base, id(eqn)) in keys


class _AlongAxis:
    """The plan along one axis. Each method that starts with `_refuse` is a case that cannot be run rightly."""

    def __init__(self, rule: BackwardRule, axis: Hashable, forward: Forward, is_strict: bool) -> None:
        self._rule, self.axis, self._top = rule, axis, rule.variance.top
        self._outputs = list(zip(self._top.outputs, rule.operands))
        self.dropped: list[Leaf] = []
        self.masked: list[Cotangent] = []
        self.is_share = [self._varies(atom) for atom, _ in self._outputs]
        if axis not in rule.variance.split:
            return
        exchanges = [leaf for leaf in rule.exchanges if primitives.exchange_axes(leaf[1], frozenset([axis]))]
        self._sums = [leaf for leaf in exchanges if marks_on(leaf[1], Sum)]
        self._by_hand = [leaf for leaf in exchanges if not marks_on(leaf[1], Sum)]
        self._shares = [
            atom for atom, operand in self._outputs if self._varies(atom) and axis not in operand.as_written
        ]
        self._refuse_a_saved_sum(forward)
        self._refuse_a_total_typed_as_a_share()
        self.dropped = self._sums if self._must_leave_out_sums() else []
        whole = [each for each in rule.cotangents if axis not in each.as_written | each.exchanged]
        self._widened = [each for each in whole if axis in each.actual]
        self.masked = [each for each in whole if each not in self._widened and self._meets_a_share(each)]
        if self._widened or self.masked or self.dropped:
            split = rule.linearity([*self._widened, *self.masked], self.dropped)
            self._refuse_a_collective_on_shares(split)
            self._refuse_unless_linear(split)
            self.is_share = [
                flag or bool(split.read(a) & DEPENDS) for flag, (a, _) in zip(self.is_share, self._outputs)
            ]
        for is_share, (atom, operand) in zip(self.is_share, self._outputs):
            if not is_share:
                self._refuse_a_whole_that_counts_twice(atom, operand, is_strict)

    def _varies(self, atom: Atom, sense: Sense = Sense.TYPED) -> bool:
        return self.axis in self._rule.variance.axes(self._top, atom, sense)

    @functools.cached_property
    def _after_an_exchange(self) -> Frame:
        return self._rule.reach((), self._by_hand, floats_only=False)

    def _must_leave_out_sums(self) -> bool:
        """They would meet shares, or hang, or be summed again by the pvary that widened an operand."""
        is_trapped = any(self.axis in self._rule.variance.predicate_axes(frame, Sense.TYPED) for frame, _ in self._sums)
        is_widened = any(self.axis in operand.actual - operand.as_written for _, operand in self._outputs)
        return bool(self._shares) or is_trapped or is_widened

    def _meets_a_share(self, cotangent: Cotangent) -> bool:
        if not self._shares and not self.dropped:
            return False
        later = self._rule.reach([cotangent])
        if any(map(later.read, self._shares)):
            return True
        unsummed = self._rule.reach((), self.dropped)
        return any(later.read(atom) and unsummed.read(atom) for atom, _ in self._outputs)

    def _refuse_a_saved_sum(self, forward: Forward) -> None:
        gives_its_own = any(self.axis in operand.as_written for _, operand in self._outputs)
        if self._shares and self.axis in forward.summed or gives_its_own and self.axis in forward.implicit:
            self._refuse("gives each device's share, but its forward rule has saved a gradient that is summed")

    def _refuse_a_total_typed_as_a_share(self) -> None:
        equal = [atom for atom in self._shares if not self._varies(atom, Sense.DATA)]
        if equal and self._by_hand and any(map(self._after_an_exchange.read, equal)):
            self._refuse("gives a cotangent that it has summed itself, but that is typed as each device's share")

    def _refuse_a_collective_on_shares(self, split: Frame) -> None:
        is_by_hand = _is_among(self._by_hand)
        if any(is_by_hand(f, eqn) and any(f.read(a) & DEPENDS for a in eqn.invars) for f, eqn in split.leaves()):
            self._refuse("applies a collective to a cotangent that has not been summed yet")

    def _refuse_unless_linear(self, split: Frame) -> None:
        """Applying the rule to each share and adding up must give what applying it to their sum does.

        A rule that gives shares means what it would on a varying operand, so its own sums do not count.
        """
        if self._shares and self.dropped:
            split = self._rule.linearity([*self._widened, *self.masked])
        if eqn := first_nonlinear(split):
            self._refuse(f"needs the summed cotangent for the {eqn.primitive} at {line_of(eqn.source_info)}")
        for atom, _ in () if self._shares else self._outputs:
            if split.read(atom) & DEPENDS and (split.read(atom) & OFFSET or self._varies(atom, Sense.DATA)):
                self._refuse("combines the summed cotangent with other values")

    def _refuse_a_whole_that_counts_twice(self, atom: Atom, operand: Operand, is_strict: bool) -> None:
        is_widened = self.axis in operand.actual - operand.as_written and bool(self._widened)
        totals = [leaf for leaf in self._by_hand if _is_sum(leaf[1]) and not _is_mean(*leaf, self._rule.variance.sizes)]
        may_be_summed = is_strict and self.axis in operand.as_written and bool(totals)
        if not (is_widened or may_be_summed) or not self._rule.linearity(()).read(atom):  # Zero is right either way.
            return
        if is_widened and not self._after_an_exchange.read(atom):
            self._refuse("gives a cotangent that does not depend on the one that it takes")
        if may_be_summed and self._rule.reach((), totals, floats_only=False).read(atom):
            self._refuse("sums the cotangent of an operand that varies, which would then be summed again")

    def _refuse(self, reason: str) -> NoReturn:
        raise refusal(
            for_this_check("custom-vjp-axes", "custom-vjp-rule"),
            f"The custom derivative at {current_line()} has no clear gradient along the axis {self.axis!r}: its "
            f"backward rule {reason}. If it stands under a predicate that varies, call it before the branch or loop. "
            f"Otherwise apply jaxshim.pvary(..., {self.axis!r}) to its operands, and let the rule give each device's "
            "own cotangent.",
        )
