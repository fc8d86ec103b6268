"""Run the merged steps on each device: shared steps and collectives directly, the rest in switches."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, NoReturn

from jaxshim._jax import jaxprs
from jaxshim._jax.holders import can_take_functions, holder_of, with_functions
from jaxshim._jax.identities import without_gradient
from jaxshim._jax.jaxprs import NO_AXES, Axes, Value, is_array, jaxprs_in_params, union
from jaxshim._jax.lines import line_of
from jaxshim._jax.marks import Apart, marking
from jaxshim._jax.origins import name_of
from jaxshim._jax.releases import jax, jnp, lax
from jaxshim._rules import primitives
from jaxshim._rules.contents import contents_of
from jaxshim.uneven._padding import crop, pad, zeros
from jaxshim.uneven._steps import Input, Item, Merged, Step
from jaxshim.uneven._watching import weigh_p

if TYPE_CHECKING:
    from jax._src.core import AbstractValue, Jaxpr, JaxprEqn
    from jax.typing import DTypeLike

_SMALL = 2**14
"""Up to these bytes, a product costs about as little as copying it out of a branch."""
_RESHAPED = ("all_gather_dimension", "scatter_dimension", "split_axis", "concat_axis")


@dataclasses.dataclass
class _Slot:
    """One result of a switch. Values that no device has both of can share it."""

    shape: tuple[int, ...]
    dtype: DTypeLike
    values: list[Item]

    def admits(self, value: Item) -> bool:
        shape = value.aval.shape
        if value.aval.dtype != self.dtype or len(shape) != len(self.shape):
            return False
        is_compact = math.prod(map(max, shape, self.shape)) <= math.prod(shape) + math.prod(self.shape)
        return is_compact and not any(value.variants & other.variants for other in self.values)


class Runner:
    def __init__(self, merged: Merged) -> None:
        self._merged, self._layout, self._programs, self._arrays = (
            merged,
            merged.layout,
            merged.programs,
            dict(merged.arrays),
        )
        self._axes: dict[Item, Axes] = {}
        self._readers: dict[Item, set[Step | None]] = collections.defaultdict(set)
        for program in self._programs:
            for step in [*(step for stage in program.stages for step in stage), *program.collectives]:
                for value in step.operands:
                    self._readers[value].add(step)
            for value in program.results:
                self._readers[value].add(None)

    def run(self) -> list[Value]:
        """Each result, padded to the largest shape that it has on any device."""
        self._check_collectives()
        for number, stage in enumerate(zip(*(program.stages for program in self._programs))):
            if number:
                self._run_collective([program.collectives[number - 1] for program in self._programs])
            self._run_stage(list(dict.fromkeys(step for steps in stage for step in steps)))
        return [self._joined(values) for values in zip(*(program.results for program in self._programs))]

    def _check_collectives(self) -> None:
        sequences = [[step.eqn.primitive.name for step in program.collectives] for program in self._programs]
        if any(sequence != sequences[0] for sequence in sequences):
            raise ValueError(f"Every device must reach the same collectives, but the tiles lead to {sequences}.")

    def _run_collective(self, steps: Sequence[Step]) -> None:
        eqn, is_alike = steps[0].eqn, len({step.operation for step in steps}) == 1
        weights = self._merged.bodies.weights
        has_weights = any(each.primitive is weigh_p() and each.params["site"] in weights for each in jaxprs.within(eqn))
        if eqn.primitive is weigh_p():
            (operand,) = self._operands(steps)
            results = [self._weighed(operand, eqn) if has_weights else operand]
        elif can_take_functions(eqn):
            results = list(self._run_holder(steps))
        elif is_alike and not has_weights and self._passes_padding(steps):
            results = jaxprs.evaluate(eqn, self._operands(steps))
        else:
            _refuse(steps)
        for step in steps:
            self._arrays.update(zip(step.results, results))

    def _operands(self, steps: Sequence[Step]) -> list[Value]:
        return [self._joined(items) for items in zip(*(step.operands for step in steps))]

    def _weighed(self, operand: Value, eqn: JaxprEqn) -> Value:
        with jaxprs.at(eqn):
            weight = self._layout.own_entry(self._merged.bodies.weights[eqn.params["site"]]).astype(operand.dtype)
            return jnp.where(weight != 0, operand, 0) * weight

    def _passes_padding(self, steps: Sequence[Step]) -> bool:
        """Whether devices that exchange values hold the same shapes, and padding stays at the far end."""
        eqn, types = steps[0].eqn, [[(item.aval.shape, item.aval.dtype) for item in step.operands] for step in steps]
        differing = self._differing([types.index(each) for each in types])
        if not differing:
            return True
        columns = [list(zip(*column)) for column in zip(*types)]
        padded = {n for shapes, _ in columns for n, sizes in enumerate(zip(*shapes)) if len(set(sizes)) > 1}
        moved = {eqn.params[name] for name in _RESHAPED if name in eqn.params and eqn.params.get("tiled")}
        is_positional = any(isinstance(axis, int) for axis in eqn.params.get("axes", ()))
        is_plain = name_of(eqn.primitive) in primitives.COLLECTIVES and all(
            len(set(dtypes)) == 1 for _, dtypes in columns
        )
        return is_plain and not (is_positional or padded & moved or primitives.exchange_axes(eqn, differing))

    def _run_holder(self, steps: Sequence[Step]) -> Sequence[Value]:
        """Cut each body at its collectives too. What it closes over may differ between variants, in number too."""
        eqn = steps[0].eqn
        forms = {
            (len(step.results), len(_bodies(step)), *map(step.eqn.params.get, ("length", "reverse"))) for step in steps
        }
        counts = {len(step.operands) - _closed_over(step) for step in steps}
        if len(forms) > 1 or len(counts) > 1:
            _refuse(steps)
        (count,), start = counts, _closed_over(steps[0])

        def run_body(number: int, *args: Value) -> list[Value]:
            passed = [Input(n, array) for n, array in enumerate(args[len(args) - count :])]
            bodies = [_bodies(step)[number] for step in steps]
            inputs = [[Input(item, self._arrays[item]) for item in items] + passed for _, items in bodies]
            merged = self._merged
            return Runner(Merged(self._layout, merged.bodies, [jaxpr for jaxpr, _ in bodies], inputs)).run()

        operands = [self._arrays[item] for item in steps[0].operands[:start]]
        operands += [self._joined(items) for items in zip(*(step.operands[_closed_over(step) :] for step in steps))]
        if name_of(eqn.primitive) == "cond":
            operands[0] = self._joined([step.operands[0] for step in steps])
        return with_functions(eqn, [functools.partial(run_body, n) for n in range(len(_bodies(steps[0])))], operands)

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

        def branch(steps: Sequence[Step]) -> list[Value]:
            arrays = self._evaluated(steps)
            found = [[arrays[value] for value in slot.values if value in arrays] for slot in slots]
            return [pad(x[0], slot.shape) if x else zeros(slot.shape, slot.dtype) for x, slot in zip(found, slots)]

        choices = [branches.index(each) for each in work]
        index = self._on_device(choices)
        with marking(Apart(self._differing(choices))):
            results = lax.switch(
                index, [_with_few_residuals(functools.partial(branch, each), each) for each in branches]
            )
        for slot, array in zip(slots, results):
            self._arrays.update(dict.fromkeys(slot.values, array))

    def _evaluated(self, steps: Sequence[Step]) -> dict[Item, Value]:
        arrays: dict[Item, Value] = {}
        for step in steps:
            if not step.has_effects and all(_is_empty(value.aval) for value in step.results):
                # There is nothing to compute, and some of JAX's derivatives fail on empty arrays.
                arrays.update((value, zeros(value.aval.shape, value.aval.dtype)) for value in step.results)
                continue
            operands = [arrays[value] if value in arrays else self._read(value) for value in step.operands]
            if step.has_unknown_rule and len(step.variants) > 1:
                operands = [without_gradient(x, _unknown_rule(step.eqn)) for x in operands]
            arrays.update(zip(step.results, jaxprs.evaluate(step.eqn, operands)))
        return arrays

    def _read(self, value: Item) -> Value:
        return crop(self._arrays[value], value.aval.shape)

    def _joined(self, values: Sequence[Item]) -> Value:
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
        return self._layout.differing(self._layout.by_device(by_variant))

    def _on_device(self, by_variant: Sequence[int]) -> Value:
        return self._layout.own_entry(self._layout.by_device(by_variant).astype("int32"))


def _with_few_residuals(branch: Callable[[], list[Value]], steps: Sequence[Step]) -> Callable[[], list[Value]]:
    """Every branch must fill in the residuals of all the others. So save only what is costly to compute again."""
    if not contents_of(step.eqn for step in steps).names <= primitives.ARITHMETIC | {"jit", "custom_jvp_call", "pvary"}:
        return branch
    is_small = all(jaxprs.byte_count(item.aval) <= _SMALL for step in steps for item in (*step.operands, *step.results))
    return jax.checkpoint(branch, policy=None if is_small else jax.checkpoint_policies.dots_saveable, prevent_cse=False)


def _closed_over(step: Step) -> int:
    """How many operands of a call, cond or loop are the same on every trip."""
    holder = holder_of(step.eqn)
    return holder.carry.start if holder and holder.is_loop else len(step.operands)


def _bodies(step: Step) -> list[tuple[Jaxpr, Sequence[Item]]]:
    """Each jaxpr that it holds, with what that closes over."""
    holder, count = holder_of(step.eqn), _closed_over(step)
    return (
        [(held.jaxpr, [step.operands[n] for n in held.operands if n < count]) for held in holder.held] if holder else []
    )


def _refuse(steps: Sequence[Step]) -> NoReturn:
    eqn, shapes = steps[0].eqn, {tuple(item.aval.shape for item in step.operands) for step in steps}
    name = eqn.primitive.name.removesuffix("_invariant")
    what = f"the collective inside the {name}" if any(True for _ in jaxprs_in_params(eqn.params)) else f"the {name}"
    raise ValueError(
        f"uneven.shard_map cannot place {what} at {line_of(eqn.source_info)} safely: it depends on the tile, with "
        f"operands of shapes {sorted(shapes)}. Call collectives on values whose shape is the same for every tile, "
        "as in psum(v.sum(), axis), and outside custom derivatives, solvers and loops over a tile's rows."
    )


def _unknown_rule(eqn: JaxprEqn) -> str:
    return (
        f"uneven.shard_map cannot tell whether the custom derivative at {line_of(eqn.source_info)} is the same for "
        "every tile, since its rule cannot be traced with every operand perturbed. Call it outside the map."
    )


def _is_empty(aval: AbstractValue) -> bool:
    return is_array(aval) and 0 in aval.shape


def _slots(values: Sequence[Item]) -> list[_Slot]:
    slots: list[_Slot] = []
    for value in values:
        if not is_array(value.aval):
            raise ValueError(f"uneven.shard_map cannot keep a {value.aval} across a collective. Read it beforehand.")
        if slot := next((slot for slot in slots if slot.admits(value)), None):
            slot.shape = tuple(map(max, slot.shape, value.aval.shape))
            slot.values.append(value)
        else:
            slots.append(_Slot(value.aval.shape, value.aval.dtype, [value]))
    return slots
