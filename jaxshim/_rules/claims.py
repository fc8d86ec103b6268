"""The gradient of a result whose claim of replication is proven, though its type varies.

    g = all_gather x;  y = f g;  r = pinvariant y

The transpose of `pinvariant` gives the whole cotangent to the first device and zeros to the others. Those are
shares, and the transpose of the all_gather sums them. That is right as long as `f` is linear in them, which a backward
rule or an iterative solver need not be. If such a leaf is local, every device gets the sum and the first keeps
what the leaf makes of it. If it is not, the gradient is refused.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING

from jaxshim._jax import vma
from jaxshim._jax.identities import agreed_p
from jaxshim._jax.jaxprs import (
    NO_AXES,
    Axes,
    Value,
    evaluate,
    in_order,
    is_differentiable,
    is_variable,
    opened,
    trace,
    unary_eqn,
)
from jaxshim._jax.lines import line_of
from jaxshim._jax.marks import Flag, marks_on
from jaxshim._jax.names import jx
from jaxshim._jax.origins import name_of
from jaxshim._jax.releases import has_vma
from jaxshim._rules import primitives
from jaxshim._rules.contents import contents
from jaxshim._rules.flow import BackwardFlow, Frame, Reach, rebuilt
from jaxshim._rules.gradients import is_absent
from jaxshim._rules.linear_jaxprs import LinearValues
from jaxshim._rules.linearity import DEPENDS, NONLINEAR, OFFSET, Shares
from jaxshim._rules.refusals import refusal
from jaxshim._rules.variance import Variance

if TYPE_CHECKING:
    from jax._src.core import Atom, Jaxpr, JaxprEqn


_USED = 1
_HOLDS_SHARES = 2
"""Its cotangent holds the shares that a claim has made."""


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
        self._top = self.run(differing, [_USED] * len(differing.outputs))

    def leaf(self, frame: Frame, eqn: JaxprEqn, results: int, position: int) -> int:
        if not frame.base.base.read(eqn.invars[position]):
            return 0
        if name_of(eqn.primitive) == "pinvariant" and marks_on(eqn, Claimed) and self._axis in eqn.params["axes"]:
            return results | _HOLDS_SHARES
        return results & ~_HOLDS_SHARES if _equalizes(eqn, self._axis) else results

    def rewritten(self) -> Jaxpr:
        return rebuilt(self._top, self._changed)

    def _changed(self, frame: Frame, eqn: JaxprEqn) -> list[JaxprEqn] | None:
        holds_shares = any(frame.read(result) & _HOLDS_SHARES for result in eqn.outvars)
        return self._on_the_sum(frame, eqn) if holds_shares and self._needs_the_sum(frame, eqn) else None

    def _needs_the_sum(self, frame: Frame, eqn: JaxprEqn) -> bool:
        linear = [n for n, atom in enumerate(eqn.invars) if frame.base.base.read(atom)]
        if primitives.is_linear_in(name_of(eqn.primitive), linear):
            return False
        pullback, owners = _transposed(eqn, linear)
        differs = [bool(frame.base.read(eqn.invars[n])) for n in linear]
        residuals = [frozenset([self._axis]) if any(differs) else NO_AXES] * (len(eqn.invars) - len(linear))
        count = len(opened(pullback).invars) - len(residuals)
        variance = Variance(pullback, [*residuals, *[NO_AXES] * count], self._sizes, is_typed=has_vma())
        shares = Shares(variance, self._axis).run_over(variance.top, [OFFSET] * len(residuals) + [DEPENDS] * count)
        forbidden = [NONLINEAR | DEPENDS * differs[owner] for owner in owners]
        if not any(shares.read(atom) & bits for atom, bits in zip(shares.outputs, forbidden)):
            return False
        axes = frozenset([self._axis])
        names_the_axis = lambda e: (
            name_of(e.primitive) != "pvary" and primitives.named_axes(e.primitive, e.params, axes)
        )
        if any(differs) or any(names_the_axis(each) for _, each in variance.top.leaves()):
            raise refusal(
                "proven-claims",
                f"The call at {line_of(eqn.source_info)} has a derivative rule of its own, and leads to a result that "
                f"out_specs claims to be replicated along the axis {self._axis!r}. That rule may expect the whole "
                "cotangent on every device or each device's share, and the two give different gradients. Use "
                f"lax.all_gather itself, with no rule around it, or name {self._axis!r} in out_specs.",
            )
        return True

    def _on_the_sum(self, frame: Frame, eqn: JaxprEqn) -> list[JaxprEqn]:
        def passing(operand: Atom, result: Atom, cotangent: str) -> JaxprEqn:
            params = {"axes": in_order(frozenset([self._axis]), self._sizes), "cotangent": cotangent}
            return unary_eqn(agreed_p(), params, operand, result, eqn)

        is_linear, fresh = frame.base.base.read, lambda atom: jx.gensym()(atom.aval)
        operands, results = ([fresh(a) if is_linear(a) else a for a in atoms] for atoms in (eqn.invars, eqn.outvars))
        before = [passing(old, new, "share") for old, new in zip(eqn.invars, operands) if new is not old]
        after = [passing(new, old, "sum") for old, new in zip(eqn.outvars, results) if new is not old]
        return [*before, eqn.replace(invars=operands, outvars=results), *after]


def _transposed(eqn: JaxprEqn, linear: Sequence[int]) -> tuple[Jaxpr, list[int]]:
    """From the residuals and then the cotangents. Also which of the linear operands each output belongs to."""
    # A backward rule may use a literal residual in a shape, so that stays a literal.
    literals = {n: atom.val for n, atom in enumerate(eqn.invars) if not is_variable(atom) and n not in linear}
    bind = lambda *operands: evaluate(eqn, [literals.get(n, x) for n, x in enumerate(operands)])
    alone = trace(bind, [atom.aval for atom in eqn.invars])
    residuals = [atom.aval for n, atom in enumerate(eqn.invars) if n not in linear]
    owners: list[int] = []

    def transpose(*args: Value) -> list[Value]:
        given = iter(args)
        operands = [jx.UndefinedPrimal(a.aval) if n in linear else next(given) for n, a in enumerate(eqn.invars)]
        cotangents = [next(given) if is_differentiable(v.aval) else jx.Zero(v.aval) for v in eqn.outvars]
        results = jx.ad.backward_pass(opened(alone), False, alone.consts, operands, cotangents)
        owners.extend(owner for owner, n in enumerate(linear) if not is_absent(results[n]))
        return [results[linear[owner]] for owner in owners]

    return trace(transpose, [*residuals, *(v.aval for v in eqn.outvars if is_differentiable(v.aval))]), owners
