"""The gradient of a result whose claim of replication is proven, though its type varies.

    g = all_gather x;  y = f g;  r = pinvariant y

The transpose of `pinvariant` gives the whole cotangent to the first device and zeros to the others. Those are
shares, and the transpose of the all_gather sums them. That is right as long as `f` is linear in them, which a backward
rule or an iterative solver need not be. If such a leaf is local, every device gets the sum and the first keeps
what the leaf makes of it. If it is not, the gradient is refused. A leaf may also have operands and results that are
replicated or sharded, so its own transpose tells which of them the shares reach.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, NoReturn

from jaxshim._jax import vma
from jaxshim._jax.identities import agreed_p
from jaxshim._jax.jaxprs import (
    NO_AXES,
    Axes,
    in_order,
    unary_eqn,
)
from jaxshim._jax.lines import line_of
from jaxshim._jax.marks import Flag, marked, marks_on
from jaxshim._jax.names import jx
from jaxshim._jax.origins import name_of
from jaxshim._jax.releases import has_vma
from jaxshim._rules import primitives
from jaxshim._rules.contents import contents
from jaxshim._rules.flow import BackwardFlow, Frame, Reach, rebuilt
from jaxshim._rules.gradients import Agreed
from jaxshim._rules.linear_jaxprs import LinearValues
from jaxshim._rules.linearity import DEPENDS, NONLINEAR, OFFSET, Shares
from jaxshim._rules.pullbacks import Pullback
from jaxshim._rules.refusals import refusal
from jaxshim._rules.variance import Variance

if TYPE_CHECKING:
    from jax._src.core import Atom, Jaxpr, JaxprEqn


_USED = 1
_HOLDS_SHARES = 2
"""Its cotangent holds the shares that a claim has made."""
_OWN = 4
"""Each device may have a cotangent of its own for it, from some other use."""


class Claimed(Flag):
    """On the pinvariant of a proven claim."""


def safe_to_transpose(
    jaxpr: Jaxpr, is_linear: Sequence[bool], sizes: Mapping[Hashable, int], input_axes: Sequence[Axes] = ()
) -> Jaxpr:
    """With `check_rep` no type tells along which axes the inputs vary, so `input_axes` must."""
    if Claimed() not in contents(jaxpr).marks:
        return jaxpr
    for axis in (axis for axis, size in sizes.items() if size > 1):
        top = LinearValues(frozenset(sizes)).of(jaxpr, is_linear)
        types = [vma.varying(v.aval) for v in top.inputs] if has_vma() else input_axes
        inputs = [top.read(v) and axis in types[n] for n, v in enumerate(top.inputs)]
        jaxpr = _Region(axis, sizes, _differing(top, inputs, axis)).rewritten()
    return jaxpr


def _differing(top: Frame, inputs: Sequence[int], axis: Hashable) -> Frame:
    return Reach(stops=lambda _, eqn: _equalizes(eqn, axis), floats_only=True).run_over(top, inputs)


def _equalizes(eqn: JaxprEqn, axis: Hashable) -> bool:
    name = name_of(eqn.primitive)
    if name == "pvary":
        return axis in eqn.params["axes"]
    gives_all_the_same = name in ("all_gather", "pbroadcast") or name in primitives.SUMS
    return gives_all_the_same and bool(primitives.meeting_axes(eqn, frozenset([axis])))


class _Region(BackwardFlow):
    """The values between the claims and the collectives that make them true."""

    def __init__(self, axis: Hashable, sizes: Mapping[Hashable, int], differing: Frame) -> None:
        """`differing` tells which linear values may differ between the devices, and its base which are linear."""
        super().__init__()
        self._axis, self._sizes = axis, sizes
        self._pullbacks: dict[tuple[int, tuple[int, ...]], Pullback] = {}
        self._top = self.run(differing, [_USED | _OWN] * len(differing.outputs))

    def leaf(self, frame: Frame, eqn: JaxprEqn, results: int, position: int) -> int:
        if not results or not frame.base.base.read(eqn.invars[position]):
            return 0
        name = name_of(eqn.primitive)
        if name == "pinvariant" and marks_on(eqn, Claimed) and self._axis in eqn.params["axes"]:
            return results | _HOLDS_SHARES
        if _equalizes(eqn, self._axis):
            return _USED if name == "pvary" else _USED | _OWN
        if (pullback := self._pullback(frame, eqn)) and position not in self._taking_shares(frame, pullback):
            return _USED | _OWN
        # Old JAX passes each tangent of a custom_vjp through a `tie`, which changes nothing.
        return results if name in ("pvary", "tie") or name in primitives.ARITHMETIC else results | _OWN

    def rewritten(self) -> Jaxpr:
        return rebuilt(self._top, self._changed)

    def _pullback(self, frame: Frame, eqn: JaxprEqn) -> Pullback | None:
        """That of a leaf which gets shares, and is not known to be linear."""
        linear = tuple(n for n, atom in enumerate(eqn.invars) if frame.base.base.read(atom))
        if not _holding_shares(frame, eqn) or primitives.is_linear_in(name_of(eqn.primitive), linear):
            return None
        if (id(eqn), linear) not in self._pullbacks:
            self._pullbacks[id(eqn), linear] = Pullback(eqn, linear)
        return self._pullbacks[id(eqn), linear]

    def _taking_shares(self, frame: Frame, pullback: Pullback) -> set[int]:
        """A replicated operand takes none: its cotangent is summed, or stems from that of a replicated result."""
        is_sum = lambda eqn: name_of(eqn.primitive) in primitives.SUMS and _equalizes(eqn, self._axis)
        return pullback.reached(_holding_shares(frame, pullback.eqn), stops=is_sum)

    def _changed(self, frame: Frame, eqn: JaxprEqn) -> list[JaxprEqn] | None:
        if (pullback := self._pullback(frame, eqn)) is None:
            return None
        reached = pullback.reached(_holding_shares(frame, eqn))
        differing = {n for n in pullback.linear if frame.base.read(eqn.invars[n])}
        if not self._needs_the_sum(pullback, reached, differing):
            return None
        # Only the results that hold shares are proven equal, so only their cotangents may be summed.
        may_vary = lambda v: self._axis in vma.varying(v.aval) or not has_vma()
        others = [v for v in eqn.outvars if frame.read(v) and not frame.read(v) & _HOLDS_SHARES]
        own = pullback.reached([v for v in others if frame.read(v) & _OWN and may_vary(v)])
        # A whole cotangent reaches a varying operand only where the function communicates.
        taking = self._taking_shares(frame, pullback)
        if reached & (differing | own) or taking & pullback.reached(others):
            self._refuse(eqn)
        if pullback.names(self._axis):  # It may be just the psum that the check adds for a replicated operand.
            eqn = marked(eqn, Agreed(self._axis))
            if own or differing or Pullback(eqn, pullback.linear).names(self._axis):
                self._refuse(eqn)
        return self._on_the_sum(eqn, taking, _holding_shares(frame, eqn))

    def _needs_the_sum(self, pullback: Pullback, reached: Collection[int], differing: Collection[int]) -> bool:
        count = pullback.residual_count
        inputs = [frozenset([self._axis]) if differing else NO_AXES] * count + [NO_AXES] * len(pullback.results)
        variance = Variance(pullback.jaxpr, inputs, self._sizes, is_typed=has_vma())
        facts = [OFFSET] * count + [DEPENDS] * len(pullback.results)
        shares = Shares(variance, self._axis).run_over(variance.top, facts)
        return any(
            n in reached and shares.read(atom) & (NONLINEAR | DEPENDS * (n in differing))
            for n, atom in zip(pullback.owners, shares.outputs)
        )

    def _refuse(self, eqn: JaxprEqn) -> NoReturn:
        raise refusal(
            "proven-claims",
            f"The call at {line_of(eqn.source_info)} has a derivative rule of its own, and leads to a result that "
            f"out_specs claims to be replicated along the axis {self._axis!r}. That rule may expect the whole "
            "cotangent on every device or each device's share, and the two give different gradients. Use "
            f"lax.all_gather itself, with no rule around it, or name {self._axis!r} in out_specs.",
        )

    def _on_the_sum(self, eqn: JaxprEqn, taking: Collection[int], holding: Collection[Atom]) -> list[JaxprEqn]:
        def passing(operand: Atom, result: Atom, cotangent: str) -> JaxprEqn:
            params = {"axes": in_order(frozenset([self._axis]), self._sizes), "cotangent": cotangent}
            return unary_eqn(agreed_p(), params, operand, result, eqn)

        operands = [jx.gensym()(atom.aval) if n in taking else atom for n, atom in enumerate(eqn.invars)]
        results = [jx.gensym()(v.aval) if v in holding else v for v in eqn.outvars]
        before = [passing(old, new, "share") for old, new in zip(eqn.invars, operands) if new is not old]
        after = [passing(new, old, "sum") for old, new in zip(eqn.outvars, results) if new is not old]
        return [*before, eqn.replace(invars=operands, outvars=results), *after]


def _holding_shares(frame: Frame, eqn: JaxprEqn) -> list[Atom]:
    return [result for result in eqn.outvars if frame.read(result) & _HOLDS_SHARES]
