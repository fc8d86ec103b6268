"""Along which axes each value of a body can really differ between devices, and because of which equation.

It holds for both checks and with the check off. Types, where there are any, only speak for primitives that
nothing else is known about.
"""

from __future__ import annotations

import collections
import enum
import math
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from jaxshim._jax import vma
from jaxshim._jax.jaxprs import NO_AXES, Axes, union
from jaxshim._jax.marks import Mark
from jaxshim._jax.names import jx
from jaxshim._rules import primitives
from jaxshim._rules.graph import Edge, Graph, Kind, Node, Step, propagate
from jaxshim._rules.identities import pinvariant_p, pvary_later_p


class Sense(enum.IntEnum):
    """Ways in which a value can be said to vary."""

    TYPED = 0
    """As the check types it."""
    STOCK = 1
    """As stock JAX types it, which overlooks predicates."""
    REAL = 2
    """As far as the body can show. An all_gather or a pvary makes nothing differ."""
    DATA = 3
    """The same, if the devices agree on every predicate."""
    DECIDED = 4
    """It stems from a predicate that is typed so."""


TYPES, VALUES = (Sense.TYPED, Sense.STOCK), (Sense.REAL, Sense.DATA)


class Added(Mark):
    """On a pvary that jaxshim adds around a branch or loop."""


class Effect(NamedTuple):
    """What a primitive does along the mesh's axes, beyond passing on how its operands vary."""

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


_PLAIN = Effect()


class Variance:
    def __init__(self, graph: Graph, inputs: Mapping[Node, Axes], sizes: Mapping[Hashable, int], typed: bool) -> None:
        """`typed` says whether the graph's types hold varying axes."""
        self.graph, self.sizes, self.mesh_axes, self._typed = graph, sizes, frozenset(sizes), typed
        self.split = frozenset(axis for axis, size in sizes.items() if size > 1)
        """The axes along which anything can differ at all."""
        self._bit = {axis: 1 << n for n, axis in enumerate(sizes)}
        self.effects = {step: effect for step in graph.leaves() if (effect := self._effect(step)) != _PLAIN}
        self._seeds: dict[Node, int] = collections.defaultdict(int)
        for node in graph.top.nodes.values() if typed else ():
            if node.step is None:
                self._seeds[node] = self._mask(vma.varying(node.aval), *TYPES, *VALUES)
        for node, axes in inputs.items():
            self._seeds[node] |= self._mask(axes, *TYPES, *VALUES)
        self._cleared = {}
        for step, effect in self.effects.items():
            self._cleared[step] = self._mask(effect.reduces, *Sense) | self._mask(effect.equalizes, *VALUES)
            types = self._mask(effect.types, *(TYPES[:1] if _follows_another(step) else TYPES))
            for node in step.results:
                self._seeds[node] |= self._mask(effect.varies, *TYPES, *VALUES) | types
        self._predicates = self._mask(self.mesh_axes, Sense.TYPED, Sense.REAL)
        self._bits = propagate(self._seeds, self._passes)

    def axes(self, node: Node | None, sense: Sense = Sense.REAL) -> Axes:
        bits = self._bits.get(node, 0) >> sense * len(self._bit) if node else 0
        return frozenset(axis for axis, bit in self._bit.items() if bits & bit) if bits else NO_AXES

    def equalized(self, step: Step | None) -> Axes:
        """The axes along which a step's result is the same everywhere, whatever its operands."""
        effect = self.effects.get(step, _PLAIN) if step else _PLAIN
        return effect.reduces | effect.equalizes

    def cause(self, node: Node, axis: Hashable) -> tuple[Node, list[Edge]]:
        """Where a node's difference along an axis begins, and the shortest way from there."""
        wanted = self._mask(frozenset([axis]), Sense.REAL)
        paths: dict[Node, list[Edge]] = {node: []}
        pending = [node]
        for each in pending:
            if self._seeds.get(each, 0) & wanted:
                return each, paths[each]
            for edge in each.sources:
                if edge.source not in paths and self._passes(edge, self._bits.get(edge.source, 0)) & wanted:
                    paths[edge.source] = [edge, *paths[each]]
                    pending.append(edge.source)
        return pending[-1], paths[pending[-1]]

    def _mask(self, axes: Axes, *senses: Sense) -> int:
        return sum(
            self._bit[axis] << sense * len(self._bit)
            for sense in senses
            for axis in axes & (self.split if sense in VALUES else self.mesh_axes)
        )

    def _passes(self, edge: Edge, bits: int) -> int:
        if edge.kind is Kind.DECIDES:
            typed = bits & self._mask(self.mesh_axes, Sense.TYPED)
            return bits & self._predicates | typed << Sense.DECIDED * len(self._bit)
        if edge.step is None or (effect := self.effects.get(edge.step)) is None:
            return bits
        for sense in VALUES if effect.shuffles else ():
            if bits & (mask := self._mask(effect.shuffles, sense)):
                bits |= mask
        if effect.is_opaque:
            bits |= self._mask(frozenset(axis for axis, bit in self._bit.items() if bits & bit), *VALUES)
        return bits & ~self._cleared[edge.step]

    def _effect(self, step: Step) -> Effect:
        primitive, params = step.primitive, step.eqn.params
        if primitives.is_arithmetic(primitive) and not step.eqn.effects:
            return _PLAIN
        if declaration := primitives.DECLARED.get(primitive):
            return Effect(varies=declaration.varies(params), reduces=declaration.reduces(params))
        named = primitives.named_axes(primitive, params, self.mesh_axes)
        if primitive in (jx.pvary_p, jx.reduced_vary_cast_p, pvary_later_p()):
            return Effect(types=named)
        if primitive is pinvariant_p():
            return Effect(reduces=named)
        if effect := primitives.is_collective(primitive) and _collective(step, named, self.sizes):
            return effect
        varies = named | primitives.state_axes(primitive, step.eqn.effects, self.mesh_axes)
        if not self._typed:
            return Effect(varies=varies)
        before, after = (union(vma.varying(node.aval) for node in nodes) for nodes in (step.operands, step.results))
        is_known = primitives.is_from_jax(primitive) and not {"result_avals", "out_avals"} & params.keys()
        is_opaque = not is_known and primitive is not jx.pure_callback_p
        return Effect(varies=after & varies | after - before, reduces=before - after, is_opaque=is_opaque)


def _follows_another(step: Step) -> bool:
    """Whether a pvary only matches the type of some other value, so that it is there only if that one varies."""
    if step.primitive is not jx.pvary_p:
        return False
    readers = [edge.step for node in step.results for edge in node.readers]
    is_automatic = len(set(readers)) == 1 and readers[0] and not readers[0].scopes and len(readers[0].operands) > 1
    return bool(is_automatic) or any(isinstance(mark, Added) for mark, _ in step.marks)


def _collective(step: Step, axes: Axes, sizes: Mapping[Hashable, int]) -> Effect | None:
    primitive, params = step.primitive, step.eqn.params
    groups, count = params.get("axis_index_groups"), math.prod(sizes[axis] for axis in axes)
    if primitives.is_elementwise_reduction(primitive) and groups is None:
        return Effect(reduces=axes)
    if primitive in (jx.all_gather_invariant_p, jx.all_gather_reduced_p, jx.unreduced_psum_p):
        return Effect(reduces=axes)
    if primitive is jx.pbroadcast_p:
        return Effect(types=axes, equalizes=axes)
    if primitives.is_elementwise_reduction(primitive) or primitive is jx.all_gather_p:
        if groups is None or len(groups) == 1:
            return Effect(types=axes, equalizes=axes)
        return Effect(types=axes, shuffles=axes) if len(set(map(len, groups))) == 1 else Effect(varies=axes)
    if primitive is jx.ppermute_p:  # A device that receives nothing gets zeros.
        return Effect(types=axes, shuffles=axes) if len(params["perm"]) == count else Effect(varies=axes)
    return None
