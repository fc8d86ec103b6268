"""Why a result varies, in the user's own lines, and what to do about it."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from jaxshim._jax.holders import Kind
from jaxshim._jax.jaxprs import is_ref
from jaxshim._jax.lines import current_line, line_of
from jaxshim._jax.marks import marks_on
from jaxshim._jax.origins import name_of
from jaxshim._jax.releases import has_vma
from jaxshim._rules import primitives
from jaxshim._rules.flow import Frame
from jaxshim._rules.gradients import Gradient
from jaxshim._rules.refusals import for_this_check, signature
from jaxshim._rules.variance import Variance

if TYPE_CHECKING:
    from jax._src.core import Atom, JaxprEqn

_MOST_LINES = 6

Callers = tuple[tuple[Frame, "JaxprEqn", int], ...]
"""The equations around a frame, outermost first, each with the number of the jaxpr that was entered."""


class Spot(NamedTuple):
    """A value at one call site."""

    frame: Frame
    atom: Atom
    callers: Callers = ()


class _Step(NamedTuple):
    eqn: JaxprEqn
    decides: bool


class Cause:
    """Where a value's difference along an axis begins, and the shortest way from there."""

    def __init__(
        self, variance: Variance, spot: Spot, axis: Hashable, call_line: str | None = None, names: Sequence[str] = ()
    ) -> None:
        """`names` are those of the body's inputs."""
        self._names = dict(enumerate(names))
        self._variance, self.axis, self._call_line = variance, axis, call_line or current_line()
        paths: dict[tuple[Frame, int], list[_Step]] = {(spot.frame, id(spot.atom)): []}
        pending = [spot]
        for self._root in pending:
            self._path = paths[self._root.frame, id(self._root.atom)]
            sources = [each for each in _sources(self._root) if axis in variance.axes(each[0].frame, each[0].atom)]
            if not sources or self._origin():
                break
            for source, step in sources:
                if (source.frame, id(source.atom)) not in paths:
                    paths[source.frame, id(source.atom)] = [step, *self._path] if step else self._path
                    pending.append(source)

    def _maker(self) -> JaxprEqn | None:
        return self._root.frame.definitions.get(id(self._root.atom), (None, 0))[0]

    def _origin(self) -> bool:
        eqn, (frame, atom, _) = self._maker(), self._root
        return (
            eqn is not None
            and id(eqn) not in frame.inner
            and self.axis in self._variance.action(frame, eqn, atom).varies
        )

    def beginning(self) -> str:
        if eqn := self._maker():
            name = name_of(eqn.primitive)
            is_known = name in primitives.COLLECTIVES or name in ("axis_index", "rng_uniform")
            what = eqn.primitive if is_known else f"the callback or primitive {eqn.primitive}"
            return f"{line_of(eqn.source_info)}: {what} gives each device a value of its own"
        for position, variable in enumerate(self._variance.top.inputs):
            if variable is self._root.atom:
                name = self._names.get(position) or f"the call's array argument {position}"
                return f"{self._call_line}: {name} is split by in_specs"
        return f"{self._call_line}: the body closes over a value that varies"

    def lines(self) -> str:
        """The beginning, each predicate that passes the difference on, and some of the lines in between."""
        texts: dict[str, str] = {}
        for eqn, decides in self._path:
            if decides:
                what = "branch" if name_of(eqn.primitive) == "cond" else "trip count"
                texts[line_of(eqn.source_info)] = f"it decides the {what} here"
            else:
                texts.setdefault(line_of(eqn.source_info), f"it passes through {eqn.primitive}")
        plain = [line for line, text in texts.items() if text.startswith("it passes")]
        left_out = {
            *plain[_MOST_LINES // 2 : -(_MOST_LINES // 2)],
            *(x for x in plain if self.beginning().startswith(f"{x}:")),
        }
        lines = [self.beginning(), *(f"{line}: {text}" for line, text in texts.items() if line not in left_out)]
        return "".join(f"\n  {line}" for line in lines)

    def fix(self) -> str:
        axis, eqn = repr(self.axis), self._maker()
        keep = f"To keep each device's own result, name {axis} in its out_specs."
        if any(step.decides for step in self._path):
            return f"{agreeing_on_a_predicate(self.axis)} {keep}"
        gradients = [mark for step in self._path for mark in marks_on(step.eqn, Gradient)]
        if gradients and not has_vma():  # Reducing the result instead would be wrong unless it is linear in them.
            return (
                f"Before JAX 0.6 each device has its own gradient at {line_of(gradients[0].source)}, even of a loss "
                f"that is summed. Apply lax.pmean(gradient, {axis}) there, before anything uses it. {keep}"
            )
        if eqn is None:
            return f"Combine the devices' values with lax.psum, lax.pmean or lax.all_gather along {axis}. {keep}"
        if name_of(eqn.primitive) in (*primitives.COLLECTIVES, "axis_index"):
            return f"If the devices end up agreeing, show it with lax.pmax(result, {axis}). {keep}"
        return (
            f"If it gives the same on every device, apply lax.pmax(..., {axis}) to what it gives, or describe a "
            f"primitive of your own with jaxshim.declare_primitive. {keep}"
        )

    def patch(self) -> str | None:
        """The one that sees a difference which stock JAX overlooks."""
        for eqn, decides in self._path:
            if decides and name_of(eqn.primitive) == "cond":
                return for_this_check("cond-axes", "cond-rule")
            if decides:
                return for_this_check("loop-axes", "while-rule")
        for eqn in [*filter(None, [self._maker()]), *(step.eqn for step in self._path)]:
            name = name_of(eqn.primitive)
            if name in ("pallas_call", "mpmd_map", "ffi_call", "core_map"):
                return for_this_check("kernel-axes", "default-rule")
            if primitives.is_grouped(eqn):
                return for_this_check("grouped-reductions", "reduction-rules")
            if name in primitives.REF_OPERATIONS:
                return for_this_check("ref-axes", "default-rule")
            if name not in primitives.ARITHMETIC | primitives.COLLECTIVES | primitives.CASTS | {"axis_index"}:
                return for_this_check("primitive-axes", "default-rule")
        return None

    def as_false_claim(self) -> str:
        claim = f"claimed to be replicated along the axis {self.axis!r}"
        return f"{claim}, but can differ along it:{self.lines()}\n{self.fix()}"

    def signature(self) -> str:
        return f"\n{signature(patch)}" if (patch := self.patch()) else ""


def list_some(names: Sequence[str]) -> str:
    shown = ", ".join(names[:_MOST_LINES])
    return shown if len(names) <= _MOST_LINES else f"{shown} and {len(names) - _MOST_LINES} more"


def name_results(paths: Sequence[str]) -> str:
    """The start of a sentence about the results at these paths in the tree."""
    return f"The result{paths[0]} is" if len(paths) == 1 else f"The results {list_some(paths)} are"


def agreeing_on_a_predicate(axis: Hashable) -> str:
    return (
        f"If the devices must decide alike, reduce the predicate: lax.pmin(predicate, {axis!r}) holds if it does on "
        f"all of them, as a test for finite values must, and lax.pmax(predicate, {axis!r}) if it does on any."
    )


def predicate_of(frame: Frame, eqn: JaxprEqn, callers: Callers) -> Spot | None:
    holder, inner = frame.inner[id(eqn)]
    if holder.kind is Kind.COND:
        return Spot(frame, eqn.invars[0], callers)
    return Spot(inner[1], inner[1].outputs[0], (*callers, (frame, eqn, 1))) if holder.kind is Kind.WHILE else None


def _sources(spot: Spot) -> Iterator[tuple[Spot, _Step | None]]:
    """The values that go into one, each with the equation to mention on the way."""
    frame, atom, callers = spot
    if id(atom) in frame.definitions:
        yield from _made_by(spot, *frame.definitions[id(atom)])
    elif callers:
        outer, eqn, number = callers[-1]
        holder = outer.inner[id(eqn)][0]
        for position in (n for n, variable in zip(holder.held[number].operands, frame.inputs) if variable is atom):
            yield Spot(outer, eqn.invars[position], callers[:-1]), None
            if holder.is_loop and position in holder.carry:
                yield Spot(outer, eqn.outvars[position - holder.carry.start], callers[:-1]), None
    for eqn in frame.eqns if is_ref(atom.aval) else ():
        if any(operand is atom for operand in eqn.invars):
            yield from _made_by(spot, eqn, None)


def _made_by(spot: Spot, eqn: JaxprEqn, result: int | None) -> Iterator[tuple[Spot, _Step | None]]:
    """With no `result`, the value is a ref that the equation takes."""
    frame, atom, callers = spot
    if id(eqn) not in frame.inner:
        is_paired = result is not None and primitives.pairs_operands_with_results(eqn.primitive)
        for operand in [eqn.invars[result]] if is_paired else eqn.invars:
            yield Spot(frame, operand, callers), _Step(eqn, False)
        return
    holder, inner = frame.inner[id(eqn)]
    if predicate := predicate_of(frame, eqn, callers):
        yield predicate, _Step(eqn, True)
    carried = holder.carry[result] if result is not None and result < len(holder.carry) else None
    if carried is not None:
        yield Spot(frame, eqn.invars[carried], callers), None
    for number, (held, each) in enumerate(zip(holder.held, inner)):
        inside = (*callers, (frame, eqn, number))
        yield from ((Spot(each, output, inside), None) for n, output in zip(held.results, each.outputs) if n == result)
        for n, variable in zip(held.operands, each.inputs):
            if id(variable) in each.written and (n == carried or eqn.invars[n] is atom):
                yield Spot(each, variable, inside), None
