"""The one interpreter behind every analysis. It carries facts through a jaxpr, forward or backward.

A *fact* is an integer whose bits an analysis defines. Where paths meet, their bits are joined by `|`. An analysis
only says what a *leaf* does, which is an equation that is not opened. Calls, branches, loops and refs are dealt
with here, by the table in `_jax.holders`.

A *frame* is a jaxpr with the facts of its values, for one set of facts about its inputs. Call sites that pass the
same facts get the same frame, so the work grows with the number of distinct jaxprs and not of calls.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from jaxshim._jax.holders import Held, Holder, Kind, holder_of
from jaxshim._jax.jaxprs import Axes, holds_floats, is_ref, like, opened
from jaxshim._jax.origins import name_of
from jaxshim._rules.primitives import pairs_operands_with_results, written_refs

if TYPE_CHECKING:
    from jax._src.core import Atom, Jaxpr, JaxprEqn


def joined(facts: Iterable[int]) -> int:
    return functools.reduce(operator.or_, facts, 0)


class AxisBits:
    """Sets of mesh axes as facts, with a bit for each axis. Other names have none."""

    def __init__(self, axes: Iterable[Hashable]) -> None:
        self._bits = {axis: 1 << n for n, axis in enumerate(axes)}
        self.every: Axes = frozenset(self._bits)

    def fact(self, axes: Iterable[Hashable]) -> int:
        return joined(self._bits.get(axis, 0) for axis in axes)

    def axes(self, fact: int) -> Axes:
        return frozenset(axis for axis, bit in self._bits.items() if fact & bit)


class Frame:
    def __init__(
        self, jaxpr: Jaxpr, inputs: Sequence[Atom], default: Callable[[Atom], int], context: Any, base: Frame | None
    ) -> None:
        self.jaxpr, self.inputs, self._default = jaxpr, inputs, default
        self.eqns: Sequence[JaxprEqn] = opened(jaxpr).eqns
        self.outputs: Sequence[Atom] = opened(jaxpr).outvars
        self.context = context
        """What the analysis knows of the equations around this jaxpr."""
        self.base: Frame = base or self
        """The frame of an earlier analysis at the same call site, if this one builds on that."""
        self.facts: dict[int, int] = {}
        """By the identity of each variable."""
        self.inner: dict[int, tuple[Holder, Sequence[Frame]]] = {}
        """By the identity of each equation that is opened."""
        self.written: set[int] = set()
        """The identities of the refs that it writes to."""

    def read(self, atom: Atom) -> int:
        fact = self.facts.get(id(atom))
        return self._default(atom) if fact is None else fact

    def add(self, atom: Atom, fact: int) -> None:
        self.facts[id(atom)] = self.read(atom) | fact

    @functools.cached_property
    def definitions(self) -> dict[int, tuple[JaxprEqn, int]]:
        """By the identity of a variable, the equation that gives it and its position among the results."""
        return {id(variable): (eqn, n) for eqn in self.eqns for n, variable in enumerate(eqn.outvars)}

    def frames(self) -> list[Frame]:
        """This one and all within it, each once."""
        found, seen = [self], {self}
        for frame in found:
            for _, inner in frame.inner.values():
                found += [each for each in dict.fromkeys(inner) if each not in seen]
                seen.update(inner)
        return found

    def leaves(self) -> Iterator[tuple[Frame, JaxprEqn]]:
        return ((frame, eqn) for frame in self.frames() for eqn in frame.eqns if id(eqn) not in frame.inner)


class Flow:
    """From operands to results. A subclass overrides `leaf`, and whichever other public method it needs to."""

    def __init__(self) -> None:
        self._frames: dict[Hashable, Frame] = {}
        self._jits: dict[int, Holder | None] = {}
        self._calls: dict[tuple[int, Frame], tuple[Holder, Sequence[Frame]]] = {}
        """Every function of `jax.numpy` is a jit. Their call sites share these, to spare the garbage collector."""

    def leaf(self, frame: Frame, eqn: JaxprEqn, operands: Sequence[int], result: Atom) -> int:
        """The fact of one result, or what a ref gains by being written to."""
        return joined(operands)

    def constant(self, atom: Atom) -> int:
        """The fact of a literal, or of a variable that the jaxpr closes over."""
        return 0

    def decided(self, predicate: int) -> int:
        """What a value gains from the predicate or trip count that it is made under."""
        return predicate

    def opens(self, frame: Frame, eqn: JaxprEqn, holder: Holder) -> bool:
        return frame.base is frame or id(eqn) in frame.base.inner

    def context(self, frame: Frame, eqn: JaxprEqn, holder: Holder, held: Held, predicate: int) -> Hashable:
        return None

    def run(self, jaxpr: Jaxpr, inputs: Sequence[int], context: Hashable = None) -> Frame:
        return self._run(jaxpr, opened(jaxpr).invars, tuple(inputs), context, None)

    def run_over(self, base: Frame, inputs: Sequence[int]) -> Frame:
        return self._run(base.jaxpr, base.inputs, tuple(inputs), None, base)

    def _run(
        self, jaxpr: Jaxpr, variables: Sequence[Atom], inputs: tuple[int, ...], context: Hashable, base: Frame | None
    ) -> Frame:
        key = id(jaxpr), inputs, context, base
        if key in self._frames:
            return self._frames[key]
        self._frames[key] = frame = Frame(jaxpr, variables, self.constant, context, base)
        facts, read, leaf = frame.facts, frame.read, self.leaf
        facts.update(zip(map(id, variables), inputs))
        for eqn in frame.eqns:
            operands = list(map(read, eqn.invars))
            if (holder := self._holder_of(eqn)) and self.opens(frame, eqn, holder):
                facts.update(zip(map(id, eqn.outvars), self.holder(frame, eqn, holder, operands)))
                continue
            if len(eqn.outvars) > 1 and pairs_operands_with_results(eqn.primitive):
                for result, operand in zip(eqn.outvars, operands):
                    facts[id(result)] = leaf(frame, eqn, [operand], result)
                continue
            for result in eqn.outvars:
                facts[id(result)] = leaf(frame, eqn, operands, result)
            for position in written_refs(eqn) if eqn.effects else ():
                frame.add(ref := eqn.invars[position], leaf(frame, eqn, operands, ref))
                frame.written.add(id(ref))
        return frame

    def _holder_of(self, eqn: JaxprEqn) -> Holder | None:
        if name_of(eqn.primitive) != "jit":
            return holder_of(eqn)
        if (key := id(eqn.params["jaxpr"])) not in self._jits:
            self._jits[key] = holder_of(eqn)
        return self._jits[key]

    def holder(self, frame: Frame, eqn: JaxprEqn, holder: Holder, operands: list[int]) -> list[int]:
        """The facts of an opened equation's results. A loop's jaxprs are run until nothing changes."""
        bases = [None] * len(holder.held) if frame.base is frame else frame.base.inner[id(eqn)][1]
        if holder.kind is Kind.CALL and not eqn.effects:  # Most are, and they need none of what follows.
            (held,) = holder.held
            each = self._run(
                held.jaxpr, held.inputs, tuple(operands), self.context(frame, eqn, holder, held, 0), bases[0]
            )
            if not each.written:
                frame.inner[id(eqn)] = self._calls.setdefault((id(holder), each), (holder, (each,)))
                return list(map(each.read, each.outputs))
        results, written = [0] * len(eqn.outvars), set[int]()
        predicate = operands[0] if holder.kind is Kind.COND else 0
        while True:
            before, inner = (list(operands), predicate), []
            for held, base in zip(holder.held, bases):
                inputs, context = (
                    tuple(operands[n] for n in held.operands),
                    self.context(frame, eqn, holder, held, predicate),
                )
                inner.append(self._run(held.jaxpr, held.inputs, inputs, context, base))
            if holder.kind is Kind.WHILE:
                predicate |= inner[1].read(inner[1].outputs[0])
            decided = self.decided(predicate) if predicate else 0
            for held, each in zip(holder.held, inner):
                for position, atom in zip(held.results, each.outputs):
                    results[position] |= each.read(atom) | decided
                for position, ref in zip(held.operands, each.inputs) if each.written else ():
                    if id(ref) in each.written:
                        operands[position] |= each.read(ref) | decided
                        written.add(position)
            for result, position in enumerate(holder.carry):
                operands[position] = results[result] = operands[position] | results[result]
            if not holder.is_loop or before == (operands, predicate):
                break
        frame.inner[id(eqn)] = holder, inner
        for position in written:
            if is_ref((ref := eqn.invars[position]).aval):
                frame.add(ref, operands[position])
                frame.written.add(id(ref))
        return results


def rebuilt(top: Frame, change: Callable[[Frame, JaxprEqn], Sequence[JaxprEqn] | None]) -> Jaxpr:
    """The jaxpr with other equations in place of the leaves that `change` gives some for, at the same types."""

    @functools.cache
    def rebuild(frame: Frame) -> Jaxpr:
        eqns: list[JaxprEqn] = []
        for eqn in frame.eqns:
            holder, inner = frame.inner.get(id(eqn), (None, ()))
            if holder is None:
                eqns += change(frame, eqn) or [eqn]
            elif holder.held[0].parameter and any(rebuild(each) is not each.jaxpr for each in inner):
                eqns.append(eqn.replace(params=holder.with_jaxprs(eqn.params, list(map(rebuild, inner)))))
            else:
                eqns.append(eqn)
        is_same = len(eqns) == len(frame.eqns) and all(new is old for new, old in zip(eqns, frame.eqns))
        return frame.jaxpr if is_same else like(frame.jaxpr, opened(frame.jaxpr).replace(eqns=eqns))

    return rebuild(top)


class Reach(Flow):
    """Which values stem from certain inputs, or from the leaves that `seeds` gives bits to."""

    def __init__(
        self,
        seeds: Callable[[Frame, JaxprEqn], int] = lambda *_: 0,
        stops: Callable[[Frame, JaxprEqn], bool] = lambda *_: False,
        floats_only: bool = False,
    ) -> None:
        super().__init__()
        self._seeds, self._stops, self._floats_only = seeds, stops, floats_only

    def leaf(self, frame: Frame, eqn: JaxprEqn, operands: Sequence[int], result: Atom) -> int:
        fact = joined(operands)
        fact = (0 if fact and self._stops(frame.base, eqn) else fact) | self._seeds(frame.base, eqn)
        return 0 if fact and self._floats_only and not holds_floats(result.aval) else fact

    def decided(self, predicate: int) -> int:
        return 0 if self._floats_only else predicate


class BackwardFlow:
    """From results to operands, over the frames of a forward analysis. A ref's fact tells of its later readers."""

    def __init__(self) -> None:
        self._frames: dict[Hashable, Frame] = {}

    def leaf(self, frame: Frame, eqn: JaxprEqn, results: int, position: int) -> int:
        """What one operand gains from the results that it goes into."""
        return results

    def deciding(self, results: int) -> int:
        """What a predicate gains from all that is made under it."""
        return results

    def run(self, base: Frame, outputs: Sequence[int], refs: Iterable[tuple[Atom, int]] = ()) -> Frame:
        refs = [(ref, fact) for ref, fact in refs if fact]
        key = base, tuple(outputs), tuple((id(ref), fact) for ref, fact in refs)
        if key in self._frames:
            return self._frames[key]
        self._frames[key] = frame = Frame(base.jaxpr, base.inputs, lambda _: 0, None, base)
        for atom, fact in (*zip(frame.outputs, outputs), *refs):
            frame.add(atom, fact)
        for eqn in reversed(frame.eqns):
            results = list(map(frame.read, eqn.outvars))
            if id(eqn) in base.inner:
                operands = self._holder(frame, eqn, results)
            elif len(results) > 1 and pairs_operands_with_results(eqn.primitive):
                operands = [self.leaf(frame, eqn, fact, n) for n, fact in enumerate(results)]
            elif any(results) or eqn.effects:
                fact = joined([*results, *(frame.read(eqn.invars[n]) for n in written_refs(eqn))])
                operands = [self.leaf(frame, eqn, fact, n) for n in range(len(eqn.invars))]
            else:
                continue
            for atom, fact in zip(eqn.invars, operands):
                frame.add(atom, fact)
        return frame

    def _holder(self, frame: Frame, eqn: JaxprEqn, results: list[int]) -> list[int]:
        holder, bases = frame.base.inner[id(eqn)]
        operands = [frame.read(atom) if is_ref(atom.aval) else 0 for atom in eqn.invars]
        later = joined(operands)
        while True:
            for result, position in enumerate(holder.carry):
                operands[position] = results[result] = operands[position] | results[result]
            before, deciding, inner = list(operands), self.deciding(joined(results) | later), []
            for held, base in zip(holder.held, bases):
                outputs = [results[n] for n in held.results] or [deciding] * (holder.kind is Kind.WHILE)
                refs = [(ref, before[n]) for ref, n in zip(base.inputs, held.operands) if is_ref(ref.aval)]
                inner.append(each := self.run(base, outputs, refs))
                for variable, position in zip(base.inputs, held.operands):
                    operands[position] |= each.read(variable)
            if not holder.is_loop or before == operands:
                break
        if holder.kind is Kind.COND:
            operands[0] |= deciding
        frame.inner[id(eqn)] = holder, inner
        return operands
