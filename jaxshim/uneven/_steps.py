"""Merge the body's jaxprs, one for each variant of tile shapes, into one list of steps.

Work that several variants do alike becomes a single step. So what all devices compute alike can
run outside any switch, and stay replicated.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from jaxshim._jax.holders import Kind, holder_of
from jaxshim._jax.jaxprs import Value, equations, is_variable, opened, within
from jaxshim._jax.names import jx
from jaxshim._jax.origins import OWN_EFFECTS, name_of
from jaxshim._rules import primitives
from jaxshim.uneven._comparing import Describer
from jaxshim.uneven._derivatives import Rules
from jaxshim.uneven._layout import Layout, Table
from jaxshim.uneven._watching import Site, weigh_p

if TYPE_CHECKING:
    from jax._src.core import AbstractValue, Atom, Jaxpr, JaxprEqn
    from jax._src.source_info_util import NameStack


@dataclasses.dataclass(eq=False)
class Item:
    """A value, which some of the variants have."""

    aval: AbstractValue
    variants: set[int] = dataclasses.field(default_factory=set)


@dataclasses.dataclass(eq=False)
class Step:
    eqn: JaxprEqn
    operands: Sequence[Item]
    results: Sequence[Item]
    variants: set[int] = dataclasses.field(default_factory=set)
    has_effects: bool = False
    has_unknown_rule: bool = False
    """Then the variants that share the step may each have another derivative."""
    operation: Hashable = None
    """For a collective, a key that is equal where the variants do the same."""


class Program(NamedTuple):
    """One variant. Each stage but the last is followed by a collective, or by a loop or call that holds one."""

    stages: list[list[Step]]
    collectives: list[Step]
    results: list[Item]


class Input(NamedTuple):
    key: Hashable
    """Equal where variants get the same array."""
    array: Value
    """It starts with the variant's entries."""


class Bodies(NamedTuple):
    """What is known of all the variants' jaxprs."""

    rules: Rules
    describe: Describer
    weights: Mapping[Site, Table]


class Merged:
    def __init__(
        self,
        layout: Layout,
        bodies: Bodies,
        jaxprs: Sequence[Jaxpr],
        inputs: Sequence[Sequence[Input]],
    ) -> None:
        self.layout, self.bodies, self.describe = layout, bodies, bodies.describe
        self.programs: list[Program] = []
        self.arrays: dict[Item, Value] = {}
        self._items: dict[Hashable, Item] = {}
        self._steps: dict[Hashable, Step] = {}
        # A rule on replicated values must stay outside the switch, so the loops around it are cut too, if they match.
        loops = {
            tuple((e.primitive, e.params.get("length")) for e in equations(each) if _wraps_a_rule(e)) for each in jaxprs
        }
        self._cuts_at_rules = len(loops) == 1
        for jaxpr, given in zip(jaxprs, inputs):
            self.programs.append(program := Program([[]], [], []))
            items = [
                self._given((each.key, v.aval.shape), v.aval, each.array)
                for each, v in zip(given, opened(jaxpr).invars)
            ]
            program.results.extend(self._add_jaxpr(jaxpr, items, jx.NameStack()))

    def _add_jaxpr(self, closed: Jaxpr, inputs: Sequence[Item], names: NameStack) -> list[Item]:
        def constant(atom: Atom, value: Value) -> Item:
            return self._given(self.describe.constant(value, atom.aval), atom.aval, value)

        def read(atoms: Sequence[Atom]) -> list[Item]:
            return [items[atom] if is_variable(atom) else constant(atom, atom.val) for atom in atoms]

        jaxpr = opened(closed)
        items = dict(
            zip(
                [*jaxpr.constvars, *jaxpr.invars],
                [*map(constant, jaxpr.constvars, getattr(closed, "consts", ())), *inputs],
            )
        )
        for eqn in jaxpr.eqns:
            if name_of(eqn.primitive) in ("constant_sum", "note"):
                continue
            held, stack = self.bodies.rules.within(eqn), names + eqn.source_info.name_stack
            communicates = any(map(self._communicates, held)) or self._cuts_at_rules and _wraps_a_rule(eqn)
            is_special = any(name_of(each.primitive) == "constant_sum" for each in held)
            # A call may also hold work that no tile's shape affects, beside other work.
            has_parts = len(eqn.outvars) > 1 or any(primitives.has_backward_rule(each) for each in held)
            holder = holder_of(eqn)
            if holder and holder.kind is Kind.CALL and (communicates or is_special or has_parts):
                results = self._add_jaxpr(holder.held[0].jaxpr, read(eqn.invars), stack)
            else:
                results = list(self._add_step(eqn, read(eqn.invars), stack, communicates))
            items.update(zip(eqn.outvars, results))
        return read(jaxpr.outvars)

    def _add_step(
        self, original: JaxprEqn, operands: Sequence[Item], names: NameStack, communicates: bool
    ) -> Sequence[Item]:
        variant, program = len(self.programs) - 1, self.programs[-1]
        eqn = original.replace(source_info=original.source_info.replace(name_stack=names))
        if communicates:
            keys = [
                ("collective", len(program.stages), n, getattr(v.aval, "shape", ())) for n, v in enumerate(eqn.outvars)
            ]
            step = Step(eqn, operands, [self._items.setdefault(k, Item(v.aval)) for k, v in zip(keys, eqn.outvars)])
            step.operation = self.describe.operation(original)
            program.collectives.append(step)
            program.stages.append([])
        else:
            has_effects = any(not isinstance(e, jx.NamedAxisEffect) and e not in OWN_EFFECTS for e in eqn.effects)
            # Two calls of a rule see their cotangents apart, so only the nth of each variant's are merged.
            key: Hashable = (
                len(program.stages),
                self.describe.operation(original),
                tuple(operands),
                variant if has_effects else None,
            )
            while eqn.primitive is not jx.pvary_p and key in self._steps and variant in self._steps[key].variants:
                key = (key,)
            if key not in self._steps:
                results = [Item(variable.aval) for variable in eqn.outvars]
                self._steps[key] = Step(eqn, operands, results, set(), has_effects)
            program.stages[-1].append(step := self._steps[key])
        step.has_unknown_rule |= any(map(self.bodies.rules.is_unknown, within(original)))
        step.variants.add(variant)
        for each in step.results:
            each.variants.add(variant)
        return step.results

    def _communicates(self, eqn: JaxprEqn) -> bool:
        if eqn.primitive is weigh_p():
            return True
        return bool(primitives.exchange_axes(eqn, frozenset(self.layout.sizes)))

    def _given(self, key: Hashable, aval: AbstractValue, array: Value) -> Item:
        item = self._items.setdefault(key, Item(aval))
        item.variants.add(len(self.programs) - 1)
        self.arrays.setdefault(item, array)
        return item


def _wraps_a_rule(eqn: JaxprEqn) -> bool:
    is_holder = (holder := holder_of(eqn)) is not None and holder.kind in (Kind.SCAN, Kind.CHECKPOINT)
    return is_holder and any(primitives.has_backward_rule(each) for each in within(eqn))
