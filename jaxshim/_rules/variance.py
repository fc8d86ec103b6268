"""Along which axes each value of a body can really differ between devices.

It holds for both checks and with the check off. Types, where there are any, only speak for opaque primitives.
"""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from jaxshim._jax import calls, vma
from jaxshim._jax.holders import Held, Holder, Kind
from jaxshim._jax.jaxprs import NO_AXES, Axes, opened, union
from jaxshim._jax.marks import Mark, marks_on
from jaxshim._jax.names import jx
from jaxshim._jax.origins import OWN, name_of
from jaxshim._jax.releases import has_vma
from jaxshim._rules import primitives
from jaxshim._rules.flow import AxisBits, Flow, Frame, joined
from jaxshim._rules.gradients import Added, Gradient, InRule, Written

if TYPE_CHECKING:
    from jax._src.core import Atom, Jaxpr, JaxprEqn

_TRANSPARENT = primitives.ARITHMETIC | primitives.PASSING | primitives.REF_OPERATIONS | {"pure_callback"}


class Sense(enum.IntEnum):
    """Ways in which a value can be said to vary."""

    TYPED = 0
    """As the check types it."""
    STOCK = 1
    """As stock JAX types it, which overlooks predicates."""
    DECIDED = 2
    """It stems from a predicate that is typed so."""
    REAL = 3
    """As far as the body can show. An all_gather or a pvary makes nothing differ."""
    DATA = 4
    """The same, if the devices agree on every predicate."""
    GIVEN = 5
    """The same as REAL, if `axis_index` were equal everywhere."""


TYPES, VALUES = (Sense.TYPED, Sense.STOCK), (Sense.REAL, Sense.DATA, Sense.GIVEN)


class Action(NamedTuple):
    """What a leaf does along the mesh's axes, beyond passing on how its operands vary."""

    varies: Axes = NO_AXES
    types: Axes = NO_AXES
    """The result is typed as varying along these."""
    equalizes: Axes = NO_AXES
    """All devices get the same value."""
    reduces: Axes = NO_AXES
    """They do, and the type says so."""
    shuffles: Axes = NO_AXES
    """Devices trade values, so a difference along one of these axes becomes one along all."""
    is_opaque: bool = False
    """It may differ wherever its type allows."""


class Surroundings(NamedTuple):
    """What the equations around a jaxpr tell."""

    is_typed: bool
    predicates: int = 0
    gradients: tuple[Mark, ...] = ()
    """Each is a Gradient or an InRule."""
    only_decided: Axes = NO_AXES
    """Along these, some value that was made before varies only through a predicate."""


class Variance(Flow):
    def __init__(self, jaxpr: Jaxpr, inputs: Sequence[Axes], sizes: Mapping[Hashable, int], is_typed: bool) -> None:
        """`inputs` are the axes along which each can differ. `is_typed` says whether types hold varying axes."""
        super().__init__()
        self.sizes, self.mesh_axes = sizes, frozenset(sizes)
        self.split = frozenset(axis for axis, size in sizes.items() if size > 1)
        """The axes along which anything can differ at all."""
        self._bits = AxisBits(sizes)
        self._mask, self._axes = functools.cache(self._bits_for), functools.cache(self._bits.axes)
        self._only_decided: dict[Frame, Axes] = {}
        facts = [
            self._mask(axes, *TYPES, *VALUES) | self._mask(vma.varying(variable.aval), *TYPES)
            for axes, variable in zip(inputs, opened(jaxpr).invars)
        ]
        self.top = self.run(jaxpr, facts, Surroundings(is_typed))

    def axes(self, frame: Frame, atom: Atom, sense: Sense = Sense.REAL) -> Axes:
        """The frame may be one of an analysis that builds on this one."""
        return self.axes_in(frame.base.read(atom), sense)

    def output_axes(self, sense: Sense = Sense.REAL) -> list[Axes]:
        return [self.axes(self.top, atom, sense) for atom in self.top.outputs]

    def predicate_axes(self, frame: Frame, sense: Sense = Sense.REAL) -> Axes:
        """Those of the predicates and trip counts that decide whether a frame runs."""
        return self.axes_in(frame.base.context.predicates, sense)

    def only_decided(self, fact: int) -> Axes:
        return self.axes_in(fact, Sense.DECIDED) - self.axes_in(fact, Sense.STOCK)

    def axes_in(self, fact: int, sense: Sense) -> Axes:
        return self._axes(fact >> sense * len(self.sizes))

    def _bits_for(self, axes: Axes, *senses: Sense) -> int:
        return sum(
            self._bits.fact(axes & self.split if sense in VALUES else axes) << sense * len(self.sizes)
            for sense in senses
        )

    def constant(self, atom: Atom) -> int:
        return self._mask(vma.varying(atom.aval), *TYPES, *VALUES)

    def decided(self, predicate: int) -> int:
        passed = predicate & self._mask(self.mesh_axes, Sense.TYPED, Sense.REAL, Sense.GIVEN)
        return passed | self._mask(self.axes_in(predicate, Sense.TYPED), Sense.DECIDED)

    def context(self, frame: Frame, eqn: JaxprEqn, holder: Holder, held: Held, predicate: int) -> Surroundings:
        outer: Surroundings = frame.context
        only_decided = self._only_decided.get(frame, outer.only_decided)
        return Surroundings(
            outer.is_typed and (holder.kind is not Kind.MAP or calls.is_checked(eqn.params)),
            outer.predicates | predicate,
            (*outer.gradients, *marks_on(eqn, Gradient, InRule)),
            only_decided | self.axes_in(predicate, Sense.TYPED) if holder.is_loop else only_decided,
        )

    def holder(self, frame: Frame, eqn: JaxprEqn, holder: Holder, operands: list[int]) -> list[int]:
        results = super().holder(frame, eqn, holder, operands)
        if axes := union(map(self.only_decided, {*results, *operands})):
            self._only_decided[frame] = axes | self._only_decided.get(frame, frame.context.only_decided)
        return results

    def leaf(self, frame: Frame, eqn: JaxprEqn, operands: Sequence[int], result: Atom) -> int:
        fact, name = joined(operands), name_of(eqn.primitive)
        if name in _TRANSPARENT and eqn.primitive not in primitives.DECLARED:
            return fact
        if name == "pvary":
            axes = frozenset(eqn.params["axes"])
            return fact | self._mask(axes, Sense.TYPED) | self._mask(self._on_stock(frame, eqn, axes), Sense.STOCK)
        action = self.action(frame, eqn, result)
        for sense in VALUES if action.shuffles else ():
            if fact & (mask := self._mask(action.shuffles, sense)):
                fact |= mask
        fact |= self._mask(action.types, *TYPES)
        if action.is_opaque:
            fact |= self._mask(self.axes_in(fact, Sense.TYPED), *VALUES)
        fact &= ~(self._mask(action.reduces, *Sense) | self._mask(action.equalizes, *VALUES))
        senses = (*TYPES, Sense.REAL, Sense.DATA) if name == "axis_index" else (*TYPES, *VALUES)
        return fact | self._mask(action.varies, *senses)

    def _on_stock(self, frame: Frame, eqn: JaxprEqn, axes: Axes) -> Axes:
        """The axes of a pvary that stock JAX would have too.

        One that JAX put there matches the type of some earlier value, so it is in doubt if any of those is.
        """
        if marks_on(eqn, Added):
            return NO_AXES
        doubted = self._only_decided.get(frame, frame.context.only_decided)
        return axes - doubted if doubted and not marks_on(eqn, Written) else axes

    def action(self, frame: Frame, eqn: JaxprEqn, result: Atom) -> Action:
        primitive, params, name = eqn.primitive, eqn.params, name_of(eqn.primitive)
        if declaration := primitives.DECLARED.get(primitive):
            return Action(varies=declaration.varies(params), reduces=declaration.reduces(params))
        if name in _TRANSPARENT:
            return Action()
        named = primitives.named_axes(primitive, params, self.mesh_axes)
        if name in ("pvary", "reduced_vary_cast", "pvary_later"):
            return Action(types=named)
        if name == "pinvariant":
            return Action(reduces=named)
        if name in primitives.CASTS and name != "vary_unreduced_cast" or primitive in OWN:
            return Action()
        if name in primitives.COLLECTIVES or name == "axis_index":
            return self._collective(eqn, name, named)
        varies = named | primitives.state_axes(primitive, eqn.effects, self.mesh_axes)
        if frame.base.context.is_typed:
            before, after = union(vma.varying(atom.aval) for atom in eqn.invars), vma.varying(result.aval)
            return Action(varies=after & varies | after - before, reduces=before - after, is_opaque=True)
        has_own_rule = not name and not has_vma() and primitive in jx.check_rules
        return Action(varies=self.mesh_axes if has_own_rule else varies, is_opaque=True)

    def equalized(self, frame: Frame, eqn: JaxprEqn) -> Axes:
        """The axes along which a leaf's results are the same everywhere, whatever its operands."""
        actions = [self.action(frame, eqn, result) for result in eqn.outvars]
        return frozenset.intersection(*[each.reduces | each.equalizes for each in actions] or [NO_AXES])

    def _collective(self, eqn: JaxprEqn, name: str, axes: Axes) -> Action:
        groups = eqn.params.get("axis_index_groups")
        if name in primitives.REDUCTIONS and groups is None:
            return Action(reduces=axes)
        if name in ("all_gather_invariant", "all_gather_reduced", "unreduced_psum"):
            return Action(reduces=axes)
        is_shared = name in primitives.REDUCTIONS or name in ("all_gather", "pbroadcast")
        if is_shared and not primitives.is_grouped(eqn):
            return Action(types=axes, equalizes=axes)
        # Along an axis of an inner shard_map, the operand may differ without this analysis knowing.
        names = eqn.params.get("axes", eqn.params.get("axis_name"))
        is_known = len(names if isinstance(names, tuple) else [names]) == len(axes)
        if is_known and is_shared and len(set(map(len, groups))) == 1:
            return Action(types=axes, shuffles=axes)
        if is_known and name == "ppermute" and len(eqn.params["perm"]) == math.prod(map(self.sizes.__getitem__, axes)):
            return Action(types=axes, shuffles=axes)  # Otherwise some device gets zeros.
        return Action(varies=axes)


def gradients_at(frame: Frame, eqn: JaxprEqn) -> list[Gradient]:
    """Those that made an equation, outermost first, but for any that a backward rule takes."""
    found = []
    for mark in (*frame.base.context.gradients, *marks_on(eqn, Gradient, InRule)):
        if not isinstance(mark, Gradient):
            break
        found.append(mark)
    return found
