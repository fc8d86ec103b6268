"""Run a merged graph on each device: shared steps and collectives directly, the rest in switches."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
from collections.abc import Collection, Hashable, Sequence
from typing import Any

from jaxshim._lazy import lazy
from jaxshim.patches import _equations
from jaxshim.patches._jaxprs import NO_AXES, Axes, union
from jaxshim.uneven._padding import crop, pad, zeros
from jaxshim.uneven._steps import Graph, Step, Value

jnp = lazy("jax.numpy")
lax = lazy("jax.lax")
np = lazy("numpy")


@dataclasses.dataclass
class _Slot:
    """One result of a switch. Values that no device has both of can share it."""

    shape: tuple[int, ...]
    dtype: Any
    values: list[Value]

    def admits(self, value: Value) -> bool:
        shape = value.aval.shape
        if value.aval.dtype != self.dtype or len(shape) != len(self.shape):
            return False
        is_compact = math.prod(map(max, shape, self.shape)) <= math.prod(shape) + math.prod(self.shape)
        return is_compact and not any(value.variants & other.variants for other in self.values)


class Runner:
    def __init__(self, graph: Graph, axis_names: Sequence[Hashable], variant_at: Any) -> None:
        """`variant_at` has the mesh's shape, and holds each device's variant."""
        self._programs, self._arrays = graph.programs, dict(graph.arrays)
        self._axis_names, self._variant_at = axis_names, variant_at
        self._axes: dict[Value, Axes] = {}
        self._readers: dict[Value, set[Step | None]] = collections.defaultdict(set)
        for program in self._programs:
            for step in [*(step for stage in program.stages for step in stage), *(s for _, s in program.collectives)]:
                for value in step.operands:
                    self._readers[value].add(step)
            for value in program.results:
                self._readers[value].add(None)

    def run(self) -> list[Any]:
        """Each result, padded to the largest shape that it has on any device."""
        self._check_collectives()
        for number, stage in enumerate(zip(*(program.stages for program in self._programs))):
            if number:
                self._run_collective([program.collectives[number - 1][1] for program in self._programs])
            self._run_stage(list(dict.fromkeys(step for steps in stage for step in steps)))
        return [self._merged(values) for values in zip(*(program.results for program in self._programs))]

    def _check_collectives(self) -> None:
        sequences = [[step.eqn.primitive.name for _, step in program.collectives] for program in self._programs]
        if any(sequence != sequences[0] for sequence in sequences):
            raise ValueError(f"Every device must reach the same collectives, but the tiles lead to {sequences}.")
        for column in zip(*(program.collectives for program in self._programs)):
            operations, steps = zip(*column)
            eqn = steps[0].eqn
            shapes = [tuple(value.aval.shape for value in step.operands) for step in steps]
            dtypes = {tuple(value.aval.dtype for value in step.operands) for step in steps}
            reduced = _equations.reduced_elementwise(eqn)
            differing = self._differing([shapes.index(each) for each in shapes])
            if len(set(operations)) > 1 or len(dtypes) > 1 or differing and (not reduced or differing & reduced):
                raise ValueError(
                    f"uneven.shard_map cannot place {_equations.describe_collective(eqn)} safely: it depends on the "
                    f"tile, with operands of shapes {sorted(set(shapes))}. Call collectives at the top level of the "
                    "body, on values whose shape is the same for every tile, as in psum(v.sum(), axis)."
                )

    def _run_collective(self, steps: Sequence[Step]) -> None:
        operands = [self._merged(values) for values in zip(*(step.operands for step in steps))]
        results = _equations.evaluate(steps[0].eqn, operands)
        for step in steps:
            self._arrays.update(zip(step.results, results))

    def _run_stage(self, steps: Sequence[Step]) -> None:
        groups: dict[Axes, list[Step]] = collections.defaultdict(list)
        for step in steps:
            axes = self._axes_of(step.variants) | union(self._axes.get(value, NO_AXES) for value in step.operands)
            if step.has_effects:  # One switch keeps them in order.
                axes = self._differing(range(len(self._programs)))
            self._axes.update(dict.fromkeys(step.results, axes))
            groups[axes].append(step)
        for axes in sorted(groups, key=len):
            if axes:
                self._run_switch(groups[axes])
            else:
                self._arrays.update(self._evaluated(groups[axes]))

    def _run_switch(self, steps: Sequence[Step]) -> None:
        inside = set(steps)
        slots = _slots([value for step in steps for value in step.results if self._readers[value] - inside])
        work = [tuple(step for step in steps if n in step.variants) for n in range(len(self._programs))]
        branches = list(dict.fromkeys(work))

        def branch(steps: Sequence[Step]) -> list[Any]:
            arrays = self._evaluated(steps)
            found = [[arrays[value] for value in slot.values if value in arrays] for slot in slots]
            return [pad(x[0], slot.shape) if x else zeros(slot.shape, slot.dtype) for x, slot in zip(found, slots)]

        index = self._on_device([branches.index(each) for each in work])
        for slot, array in zip(slots, lax.switch(index, [functools.partial(branch, each) for each in branches])):
            self._arrays.update(dict.fromkeys(slot.values, array))

    def _evaluated(self, steps: Sequence[Step]) -> dict[Value, Any]:
        arrays: dict[Value, Any] = {}
        for step in steps:
            if not step.has_effects and all(_is_empty(value.aval) for value in step.results):
                # There is nothing to compute, and some of JAX's derivatives fail on empty arrays.
                arrays.update((value, zeros(value.aval.shape, value.aval.dtype)) for value in step.results)
                continue
            operands = [arrays[value] if value in arrays else self._read(value) for value in step.operands]
            arrays.update(zip(step.results, _equations.evaluate(step.eqn, operands)))
        return arrays

    def _read(self, value: Value) -> Any:
        return crop(self._arrays[value], value.aval.shape)

    def _merged(self, values: Sequence[Value]) -> Any:
        """One array that holds, on each device, the value of that device's variant."""
        shape = tuple(map(max, zip(*(value.aval.shape for value in values))))
        arrays = {id(self._arrays[value]): self._arrays[value] for value in values}
        cases = [pad(crop(array, list(map(min, jnp.shape(array), shape))), shape) for array in arrays.values()]
        if len(cases) == 1:
            return cases[0]
        return lax.select_n(self._on_device([list(arrays).index(id(self._arrays[value])) for value in values]), *cases)

    def _axes_of(self, variants: Collection[int]) -> Axes:
        return self._differing([variant in variants for variant in range(len(self._programs))])

    def _differing(self, by_variant: Sequence[int]) -> Axes:
        return differing(self._axis_names, np.asarray(by_variant)[self._variant_at])

    def _on_device(self, by_variant: Sequence[int]) -> Any:
        """This device's entry. It varies along no more axes than the entries do."""
        axes, table = self._differing(by_variant), np.asarray(by_variant, "int32")[self._variant_at]
        table = table[tuple(slice(None) if name in axes else 0 for name in self._axis_names)]
        return jnp.asarray(table)[tuple(lax.axis_index(name) for name in self._axis_names if name in axes)]


def differing(axis_names: Sequence[Hashable], table: Any) -> Axes:
    """The axes along which a table with the mesh's shape has different entries."""
    return frozenset(name for n, name in enumerate(axis_names) if (table != table.take([0], n)).any())


def _is_empty(aval: Any) -> bool:
    return _equations.is_array(aval) and 0 in aval.shape


def _slots(values: Sequence[Value]) -> list[_Slot]:
    slots: list[_Slot] = []
    for value in values:
        if not _equations.is_array(value.aval):
            raise ValueError(f"uneven.shard_map cannot keep a {value.aval} across a collective. Read it beforehand.")
        if slot := next((slot for slot in slots if slot.admits(value)), None):
            slot.shape = tuple(map(max, slot.shape, value.aval.shape))
            slot.values.append(value)
        else:
            slots.append(_Slot(value.aval.shape, value.aval.dtype, [value]))
    return slots
