"""Move each pvary of a linear jaxpr to where its psum costs least, just before the jaxpr is transposed.

The replicated values between the inputs and their varying uses form a graph. A value that is made *wide*
varies, so its cotangent stays a share on each device. One that stays replicated beside a wide reader needs
a pvary, which costs its bytes on each trip. The cheapest choice is a minimum cut. In

    a = tanh(t) @ u;  y = x * pvary(a) + z * pvary(a)

it may keep one pvary of `a`, or put one on each of `t` and `u`. A reader that must stay replicated takes a
wide value through `pinvariant`, which costs nothing.

Inside a cond whose predicate varies there is no choice: only some devices would reach a psum there.
A jaxpr with several call sites stands in the graph once, priced for all of them. So they all get the same
rewritten jaxpr, and JAX still transposes it once.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from jaxshim._jax import vma
from jaxshim._jax.holders import Held, Holder, Kind
from jaxshim._jax.jaxprs import Axes, byte_count, cached_per_jaxpr, is_ref, like, loses_precision, opened
from jaxshim._jax.names import jx
from jaxshim._jax.origins import name_of
from jaxshim._jax.releases import is_at_least
from jaxshim._rules import primitives
from jaxshim._rules.contents import contents
from jaxshim._rules.flow import Frame
from jaxshim._rules.linear_jaxprs import LinearValues, is_varying_cond
from jaxshim._rules.linearity import is_linear_from
from jaxshim._rules.min_cut import Network
from jaxshim._rules.widening import with_wide_values

if TYPE_CHECKING:
    from jax._src.core import Atom, Jaxpr, JaxprEqn

Node = tuple[Frame, "Atom"]

_UNDER_A_PREDICATE = 2**64
"""A psum along one axis under a predicate that varies along another is safe, but it is a last resort."""
_SINK = object()


class Options(NamedTuple):
    axes: tuple[Hashable, ...]
    """The manual ones, in the mesh's order."""
    saves_bytes: bool = True
    """Otherwise a pvary moves only out of a varying cond."""
    has_axis_index: bool = True
    """The transpose of `pinvariant` needs it."""


def place(jaxpr: Jaxpr, is_linear: Sequence[bool], options: Options) -> Jaxpr:
    """`is_linear` tells of each constant and input. The same jaxpr comes back unless there is something to gain."""
    if contents(jaxpr).names.isdisjoint(("pvary", "cond") if options.saves_bytes else ("cond",)):
        return jaxpr
    return _placed(jaxpr, tuple(is_linear), options) or jaxpr


@cached_per_jaxpr
def _placed(jaxpr: Jaxpr, is_linear: tuple[bool, ...], options: Options) -> Jaxpr | None:
    first = best = _Problem(jaxpr, is_linear, options)
    if not is_at_least("0.7") and any(frame.context.does_any_vary for frame in best.frames):
        # An operand that no branch uses would get a psum of zeros. Later releases have dropped it already.
        live, _ = jx.dce_jaxpr(opened(jaxpr), [True] * len(opened(jaxpr).outvars), instantiate=True)
        first = best = _Problem(like(jaxpr, live), is_linear, options)
    for axis in options.axes:
        if best.forced(frozenset([axis])):
            first = best = best.solved(frozenset([axis]), takes_every_branch=True)
    settled: set[Axes] = set()
    # Axes move apart, and one may then ride on another's pvary for nothing.
    for _ in options.axes:
        groups = best.groups()
        for axes in (axes for axes in groups if axes not in settled):
            # One branch of a cond runs, but a cut can only add up their costs. So try both bounds.
            tries = [best.solved(axes, flag) for flag in ((True, False) if best.has_conds else (True,))]
            before, best = best, min([*tries, best] if len(groups) > 1 else [best, *tries], key=lambda each: each.cost)
            settled = {axes} if best is not before and best.shares_a_pvary(axes, before) else settled | {axes}
    best = best if best.cost < first.cost else first
    return None if best.jaxpr is jaxpr else best.jaxpr


class _Caller(NamedTuple):
    frame: Frame
    eqn: JaxprEqn
    holder: Holder
    held: Held


class _Choice(NamedTuple):
    """What it takes to make one value wide."""

    is_allowed: bool
    needs: Iterable[Node] = ()
    """These must vary where they go into it."""
    tied: Iterable[Node] = ()
    """These have one type with it, so that all are wide or none is."""


class _Problem:
    def __init__(self, jaxpr: Jaxpr, is_linear: tuple[bool, ...], options: Options) -> None:
        self.jaxpr, self._is_linear, self._options = jaxpr, is_linear, options
        self._top = LinearValues(frozenset(options.axes)).of(jaxpr, is_linear)
        self.frames = self._top.frames()
        self._callers: dict[Frame, list[_Caller]] = collections.defaultdict(list)
        self._pvarys: list[tuple[Node, Axes]] = []
        for frame in self.frames:
            for eqn in frame.eqns:
                if eqn.primitive is jx.pvary_p:
                    self._pvarys += [((frame, a), frozenset(eqn.params["axes"])) for a in eqn.invars if frame.read(a)]
                elif id(eqn) in frame.inner:
                    holder, inner = frame.inner[id(eqn)]
                    for held, each in zip(holder.held, inner):
                        self._callers[each].append(_Caller(frame, eqn, holder, held))
        self.has_conds = any(each.holder.kind is Kind.COND for callers in self._callers.values() for each in callers)

    @functools.cached_property
    def cost(self) -> int:
        """The bytes that the transpose all-reduces."""
        own: dict[Frame, int] = collections.Counter()
        for (frame, atom), _ in self._pvarys:
            own[frame] += byte_count(atom.aval)

        @functools.cache
        def total(frame: Frame) -> int:
            holders = (
                [(eqn, *frame.inner[id(eqn)]) for eqn in frame.eqns if id(eqn) in frame.inner] if frame.inner else []
            )
            return own[frame] + sum(_trips(eqn, holder) * max(map(total, inner)) for eqn, holder, inner in holders)

        return total(self._top)

    def groups(self) -> list[Axes]:
        """Axes that share every pvary move as one."""
        groups: dict[tuple[int, ...], list[Hashable]] = collections.defaultdict(list)
        for axis in self._options.axes:
            groups[tuple(n for n, (_, axes) in enumerate(self._pvarys) if axis in axes)].append(axis)
        return [frozenset(axes) for pvarys, axes in groups.items() if pvarys]

    def shares_a_pvary(self, axes: Axes, before: _Problem) -> bool:
        """Whether moving these axes may have opened a way for the others."""
        has_shared = lambda problem: any(axes & each and each - axes for _, each in problem._pvarys)
        return has_shared(self) or has_shared(before) or len(self._pvarys) > len(before._pvarys)

    def forced(self, axes: Axes) -> list[Node]:
        """The replicated values that must be made wide. `check_rep` has done that while rewriting."""
        frames = [frame for frame in self.frames if axes & frame.context.apart]
        nodes = [(f, v) for f in frames for v in (*f.inputs, *(v for eqn in f.eqns for v in eqn.outvars))]
        return [node for node in nodes if _is_replicated(node, axes)]

    def solved(self, axes: Axes, takes_every_branch: bool) -> _Problem:
        """Unless `takes_every_branch`, each branch is priced at its share of a cond."""
        sinks = [node for node, own in self._pvarys if axes <= own]
        forced = self.forced(axes) if len(axes) == 1 else []
        choices = self._choices([*sinks, *forced], set(forced), axes)
        for node in forced:
            forced += [each for each in choices[node].tied if each not in forced]
        wide = set(forced)
        if not wide and len(set(sinks)) == len(sinks) and not any(each.is_allowed for each in choices.values()):
            return self
        network, runs = Network(), self._runs(takes_every_branch)
        # Each value has two vertices: whether it is wide, and whether a varying copy of it is at hand.
        number = {node: 2 * n for n, node in enumerate(choices)}
        is_wide = lambda node: _SINK if node in wide else number[node]
        for node in sinks:
            network.add(number[node] + 1, _SINK)
        for node, choice in choices.items():
            if node not in wide:
                network.add(number[node], number[node] + 1, runs[node[0]] * byte_count(node[1].aval))
            for other in choice.needs:
                network.add(number[other] + 1, is_wide(node))
            for other in choice.tied if node not in wide else ():
                network.add(number[node], number[other])
        fixed = [number[node] for node, choice in choices.items() if not choice.is_allowed and node not in wide]
        side = network.sink_side(fixed, _SINK)
        wide.update(node for node in choices if number[node] in side)
        if not wide and len(set(sinks)) == len(sinks):
            return self
        jaxpr = with_wide_values(self._top, wide, axes, self._options.axes)
        if not self._options.has_axis_index and "pinvariant" in contents(jaxpr).names:
            return self
        return _Problem(jaxpr, self._is_linear, self._options)

    def _choices(self, nodes: list[Node], forced: set[Node], axes: Axes) -> dict[Node, _Choice]:
        """Those of these values, and of all that they may need."""
        found: dict[Node, _Choice] = {}
        for node in nodes:
            if node not in found:
                is_allowed, needs, tied = self._choice(node, axes)
                is_needed = is_allowed or node in forced or bool(tied and forced)
                needs = [each for each in needs if _is_replicated(each, axes)] if is_needed else []
                tied = [each for each in tied if _is_replicated(each, axes)]
                is_allowed = is_allowed and not is_ref(node[1].aval)
                is_allowed = is_allowed and (self._options.saves_bytes or node[0].context.does_any_vary)
                found[node] = _Choice(is_allowed, needs, tied)
                nodes += [*needs, *tied]
        return found

    def _choice(self, node: Node, axes: Axes) -> _Choice:
        frame, variable = node
        if id(variable) not in frame.definitions:
            return self._input_choice(frame, variable)
        eqn, position = frame.definitions[id(variable)]
        if id(eqn) in frame.inner:
            holder, inner = frame.inner[id(eqn)]
            if position < len(holder.carry):
                return _Choice(True, (), [(inner[0], inner[0].inputs[holder.carry[position]])])
            return _Choice(True, [(each, each.outputs[position]) for each in inner])
        if eqn.primitive is jx.pvary_p:
            # Adding an axis to an existing pvary costs no extra all-reduce, so its operand can stay replicated.
            return _Choice(True)
        if primitives.pairs_operands_with_results(eqn.primitive):
            operands, results = [eqn.invars[position]], []
        else:
            operands, results = [atom for atom in eqn.invars if frame.read(atom)], eqn.outvars
        is_lossy = any(is_ref(atom.aval) or loses_precision(atom.aval, variable.aval) for atom in operands)
        tied = [(frame, each) for each in results if each is not variable]
        return _Choice(not is_lossy and _takes_shares(frame, eqn, axes), [(frame, atom) for atom in operands], tied)

    def _input_choice(self, frame: Frame, variable: Atom) -> _Choice:
        needs: list[Node] = []
        tied: list[Node] = []
        position = self._positions(frame).get(id(variable)) if frame in self._callers else None
        if position is None:
            return _Choice(False)
        for outer, eqn, holder, held in self._callers[frame]:
            operand = held.operands[position]
            needs.append((outer, eqn.invars[operand]))
            tied += [(each, each.inputs[position]) for each in outer.inner[id(eqn)][1] if each is not frame]
            if operand in holder.carry:
                needs.append((frame, frame.outputs[operand - holder.carry.start]))
                tied.append((outer, eqn.outvars[operand - holder.carry.start]))
        return _Choice(bool(needs), needs, tied)

    @functools.cached_property
    def _positions(self) -> functools._lru_cache_wrapper[dict[int, int]]:
        return functools.cache(lambda frame: {id(variable): n for n, variable in enumerate(frame.inputs)})

    def _runs(self, takes_every_branch: bool) -> dict[Frame, int]:
        """How often each frame runs, in units so small that a share of a cond is a whole number of them."""
        found = {self._top: 1 if takes_every_branch else 2**32}

        def runs(frame: Frame) -> int:
            if frame not in found:
                found[frame] = sum(
                    runs(outer) * _trips(eqn, holder) // (1 if takes_every_branch else len(holder.held))
                    for outer, eqn, holder, _ in self._callers[frame]
                )
            return found[frame]

        return {frame: runs(frame) for frame in self.frames}


def _is_replicated(node: Node, axes: Axes) -> bool:
    """Among the values that get a cotangent."""
    return bool(node[0].read(node[1])) and not axes <= vma.varying(node[1].aval)


def _takes_shares(frame: Frame, eqn: JaxprEqn, axes: Axes) -> bool:
    """Whether a leaf's transpose gives the same on each share and then summed as on their sum."""
    name = name_of(eqn.primitive)
    if name == "custom_linear_solve":  # An iterative solver does not.
        solver = eqn.params["jaxprs"].transpose_solve
        is_linear = bool(solver) and is_linear_from(solver, eqn.params["const_lengths"].transpose_solve)
    else:
        is_linear = primitives.is_linear_in(name, [n for n, atom in enumerate(eqn.invars) if frame.read(atom)])
    if not is_linear or name in primitives.ARITHMETIC:
        return is_linear
    has_state = any(not isinstance(effect, jx.NamedAxisEffect) for effect in eqn.effects)
    return not (has_state or eqn.params.get("counts_devices") or primitives.named_axes(eqn.primitive, eqn.params, axes))


def _trips(eqn: JaxprEqn, holder: Holder) -> int:
    if holder.kind is Kind.SCAN:
        return length if isinstance(length := eqn.params["length"], int) else 2**10
    return _UNDER_A_PREDICATE if is_varying_cond(eqn, holder) else 1
