"""Move work on replicated values out of a cond whose predicate varies, for both checks.

Inside such a branch a cotangent cannot be summed, so it stays a share. That is wrong for a backward rule
that expects the sum, lossy before a cast to a narrower dtype, and costly before a large input. So

    cond p { y = clip w; r = mul y x }      becomes      v t = open_gate w; y = clip v
                                                         cond p { u = close_gate y t; r = mul u x }

The gate gives `w` a zero cotangent if no device takes the branch. Each inner branch has gates of its own.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from jaxshim._jax import jaxprs
from jaxshim._jax.holders import Holder, Kind, can_take_functions, with_functions
from jaxshim._jax.identities import close_gate_p, open_gate_p
from jaxshim._jax.jaxprs import Axes, Environment, Value, byte_count, is_differentiable, is_variable, within
from jaxshim._jax.origins import name_of
from jaxshim._jax.releases import has_vma, lax
from jaxshim._rules import primitives
from jaxshim._rules.contents import contents_of
from jaxshim._rules.flow import Frame
from jaxshim._rules.variance import Sense, Variance

if TYPE_CHECKING:
    from jax._src.core import Atom, Jaxpr, JaxprEqn

_HARMLESS = (
    primitives.ARITHMETIC
    | primitives.PASSING
    | primitives.BACKWARD_RULES
    | primitives.PLAIN_HOLDERS
    | {"pvary", "custom_linear_solve", "note"}
)
"""Moved work runs though no device may want it, so it must end, raise nothing and wait for no one."""


class _Input(NamedTuple):
    is_live: bool
    """Whether it may be differentiated."""
    size: int | None
    """The bytes of the largest live operand of the cond that it needs. None if it cannot be had beforehand."""


class _Gated(NamedTuple):
    value: Value
    tokens: Sequence[Value]


class _Prepared(NamedTuple):
    results: Mapping[int, Callable[[], Value]]
    """By the identity of the variable."""
    inner: Mapping[int, Sequence[_Prepared]]


class _Split:
    """One jaxpr of a branch, and which of its equations move."""

    def __init__(self, branch: Branch, frame: Frame, inputs: Sequence[_Input], is_in_loop: bool) -> None:
        self.frame, self._branch, self._is_in_loop = frame, branch, is_in_loop
        self._live = {id(variable) for variable, each in zip(frame.inputs, inputs) if each.is_live}
        self._sizes = {id(variable): each.size for variable, each in zip(frame.inputs, inputs)}
        self.inner: dict[int, list[_Split]] = {}
        gaining = set()
        for eqn in frame.eqns:
            if any(id(atom) in self._live for atom in eqn.invars):
                self._live.update(id(result) for result in eqn.outvars if is_differentiable(result.aval))
            size = None
            if id(eqn) in frame.inner and _may_hold_a_gain(eqn):
                self._open(eqn, *frame.inner[id(eqn)])
            elif self._can_move(eqn):
                size = max((self._size(atom) or 0 for atom in eqn.invars), default=0)
                gaining |= {id(eqn)} if self._gains(eqn, size) else set()
            self._sizes.update(dict.fromkeys(map(id, eqn.outvars), size))
        self.moved: set[int] = set()
        self.needed: set[int] = set()
        """The variables that the moved work reads, here or further in."""
        for eqn in reversed(frame.eqns):
            if id(eqn) in gaining or not self.needed.isdisjoint(map(id, eqn.outvars)):
                self.moved.add(id(eqn))
                self.needed.update(map(id, eqn.invars))
            for held, split in zip(frame.inner[id(eqn)][0].held, self.inner[id(eqn)]) if id(eqn) in self.inner else ():
                taken = zip(held.operands, split.frame.inputs)
                self.needed.update(id(eqn.invars[n]) for n, variable in taken if id(variable) in split.needed)
        self.moves_a_rule: bool = any(id(eqn) in self.moved and _holds_rule(eqn) for eqn in frame.eqns) or any(
            split.moves_a_rule for splits in self.inner.values() for split in splits
        )

    def _size(self, atom: Atom) -> int | None:
        return self._sizes.get(id(atom), 0)

    def _open(self, eqn: JaxprEqn, holder: Holder, frames: Sequence[Frame]) -> None:
        is_fixed = lambda n: not holder.is_loop or n < holder.carry.start
        given = [_Input(id(a) in self._live, self._size(a) if is_fixed(n) else None) for n, a in enumerate(eqn.invars)]
        splits = [
            self._branch.split(frame, tuple(given[n] for n in held.operands), self._is_in_loop or holder.is_loop)
            for held, frame in zip(holder.held, frames)
        ]
        if any(split.moved or split.inner for split in splits):
            self.inner[id(eqn)] = splits

    def _can_move(self, eqn: JaxprEqn) -> bool:
        if eqn.effects or any(self._size(atom) is None for atom in eqn.invars):
            return False
        if self._is_in_loop and _holds_rule(eqn):  # A rule sees the cotangent of each trip apart.
            return False
        is_replicated = any(self._branch.is_replicated(self.frame, result) for result in eqn.outvars)
        return is_replicated and contents_of([eqn]).names <= _HARMLESS

    def _gains(self, eqn: JaxprEqn, size: int) -> bool:
        results, operands = ([a.aval for a in atoms if id(a) in self._live] for atoms in (eqn.outvars, eqn.invars))
        is_widening = any(jaxprs.loses_precision(operand, result) for operand in operands for result in results)
        is_smaller = self._branch.saves_bytes and all(byte_count(result) < size for result in results)
        return bool(results) and (_needs_the_sum(eqn) or is_widening or is_smaller)

    def prepare(self, inputs: Sequence[Callable[[], _Gated]], has_gates: bool) -> _Prepared:
        """Run the moved work. Each input is computed only if that needs it."""
        params = {"counts_devices": self._branch.moves_a_rule}
        constants = Environment(self.frame.jaxpr, ())

        def gated(variable: Atom, get: Callable[[], _Gated]) -> _Gated:
            if not has_gates or id(variable) not in self._live:
                return get()
            value, token = open_gate_p().bind(get().value, **params)
            return _Gated(value, [*get().tokens, token])

        def closed(result: _Gated) -> Value:
            return functools.reduce(lambda x, t: close_gate_p().bind(x, t, **params), result.tokens, result.value)

        values = {id(v): functools.cache(functools.partial(gated, v, get)) for v, get in zip(self.frame.inputs, inputs)}
        getter = lambda atom: values.get(id(atom)) or (lambda: _Gated(constants.read([atom])[0], ()))
        staying = [eqn.invars for eqn in self.frame.eqns if id(eqn) not in self.moved]
        read_later = {id(atom) for atoms in (*staying, self.frame.outputs) for atom in atoms}
        results, inner = {}, {}
        for eqn in self.frame.eqns:
            if id(eqn) in self.inner:
                holder = self.frame.inner[id(eqn)][0]
                inner[id(eqn)] = [
                    split.prepare([getter(eqn.invars[n]) for n in held.operands], holder.kind is Kind.COND)
                    for held, split in zip(holder.held, self.inner[id(eqn)])
                ]
            elif id(eqn) in self.moved:
                operands = [getter(atom)() for atom in eqn.invars]
                tokens = list({id(token): token for each in operands for token in each.tokens}.values())
                for variable, value in zip(eqn.outvars, jaxprs.evaluate(eqn, [each.value for each in operands])):
                    result = _Gated(value, tokens if id(variable) in self._live else ())
                    values[id(variable)] = functools.cache(lambda result=result: result)
                    if id(variable) in read_later:
                        # To count the devices that take it, a gate closes inside the branch.
                        early = result if self._branch.moves_a_rule else _Gated(closed(result), ())
                        results[id(variable)] = functools.partial(closed, early)
        return _Prepared(results, inner)

    def run(self, prepared: _Prepared, *args: Value) -> list[Value]:
        values = Environment(self.frame.jaxpr, args)
        for eqn in self.frame.eqns:
            if id(eqn) in self.moved:
                values.update((v, prepared.results[id(v)]()) for v in eqn.outvars if id(v) in prepared.results)
            elif id(eqn) in self.inner:
                functions = map(
                    functools.partial, (split.run for split in self.inner[id(eqn)]), prepared.inner[id(eqn)]
                )
                values.update(zip(eqn.outvars, with_functions(eqn, list(functions), values.read(eqn.invars))))
            else:
                values.run(eqn)
        return values.read(self.frame.outputs)


class Branch:
    """A branch, and what in it should be computed beforehand."""

    def __init__(
        self,
        jaxpr: Jaxpr,
        inputs: Sequence[Axes],
        live: Sequence[bool],
        index: Axes,
        sizes: Mapping[Hashable, int],
        saves_bytes: bool = True,
    ) -> None:
        """`live` tells which inputs may be differentiated. Without `saves_bytes`, work moves only to be right."""
        self._variance, self._index = Variance(jaxpr, inputs, sizes, is_typed=has_vma()), index
        self.saves_bytes = saves_bytes
        self.split = functools.cache(functools.partial(_Split, self))
        top = self._variance.top
        given = [self._input(variable, flag) for variable, flag in zip(top.inputs, live)]
        self._top = self.split(top, tuple(given), False)
        self.has_moved_work, self.moves_a_rule = bool(self._top.moved or self._top.inner), self._top.moves_a_rule

    def _input(self, variable: Atom, is_live: bool) -> _Input:
        if not jaxprs.is_array(variable.aval):
            return _Input(False, None)
        is_live = is_live and is_differentiable(variable.aval)
        return _Input(is_live, byte_count(variable.aval) if is_live else 0)

    def is_replicated(self, frame: Frame, atom: Atom) -> bool:
        return is_variable(atom) and not self._index <= self._variance.axes(frame, atom, Sense.TYPED)

    def prepared(self, args: Sequence[Value]) -> Callable[[], list[Value]]:
        """Run the moved work, and give the branch without it."""
        inputs = [functools.partial(_Gated, arg, ()) for arg in args]
        return functools.partial(self._top.run, self._top.prepare(inputs, has_gates=True), *args)


def cond_after(branches: Sequence[Branch], index: Value, *args: Value) -> list[Value]:
    return lax.switch(index, [branch.prepared(args) for branch in branches])


def _may_hold_a_gain(eqn: JaxprEqn) -> bool:
    """A call is kept whole unless it may hold something to move."""
    if not can_take_functions(eqn) or name_of(eqn.primitive) == "while":
        return False
    is_cast = lambda e: name_of(e.primitive) == "convert_element_type" and is_differentiable(e.invars[0].aval)
    return _needs_the_sum(eqn) or any(is_cast(e) and is_differentiable(e.outvars[0].aval) for e in within(eqn))


def _holds_rule(eqn: JaxprEqn) -> bool:
    return any(map(primitives.has_backward_rule, within(eqn)))


def _needs_the_sum(eqn: JaxprEqn) -> bool:
    return _holds_rule(eqn) or "reduce_precision" in contents_of([eqn]).names
