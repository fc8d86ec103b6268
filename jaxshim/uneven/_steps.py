"""Merge the body's jaxprs, one for each variant of tile shapes, into one graph.

Work that several variants do alike becomes a single step. So what all devices compute alike can
run outside any switch, and stay replicated.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from jaxshim.patches import _equations
from jaxshim.patches._comparing import Describer
from jaxshim.patches._equations import Equation
from jaxshim.patches._jaxprs import Axes


@dataclasses.dataclass(eq=False)
class Value:
    aval: Any
    variants: set[int] = dataclasses.field(default_factory=set)


@dataclasses.dataclass(eq=False)
class Step:
    eqn: Any
    operands: Sequence[Value]
    results: Sequence[Value]
    variants: set[int] = dataclasses.field(default_factory=set)
    has_effects: bool = False


class Program(NamedTuple):
    """One variant. Each stage but the last is followed by a collective."""

    stages: Sequence[Sequence[Step]]
    collectives: Sequence[tuple[Hashable, Step]]
    results: Sequence[Value]


class Graph:
    def __init__(self, mesh_axes: Axes, uneven_axes: Axes, blocks: Sequence[Any]) -> None:
        self.programs: list[Program] = []
        self.arrays: dict[Value, Any] = {}
        """An array that starts with each argument's or constant's entries."""
        self._mesh_axes, self._uneven_axes, self._blocks = mesh_axes, uneven_axes, blocks
        self._values: dict[Hashable, Value] = {}
        self._steps: dict[Hashable, Step] = {}
        self._describe = Describer()

    def add(self, jaxpr: Any, replicated: Sequence[bool]) -> None:
        """Add the next variant. `replicated` marks the results that out_specs claims some replication for."""
        variant, flat = len(self.programs), _equations.flatten(jaxpr, self._mesh_axes, self._uneven_axes)
        values = {}
        for position, (name, block) in enumerate(zip(flat.inputs, self._blocks)):
            values[name] = self._given(("argument", position, name.aval.shape), name.aval, block)
        for name, constant in flat.constants.items():
            values[name] = self._given(self._describe.constant(constant, name.aval), name.aval, constant)
        shared = _feeding(flat.equations, [name for name, flag in zip(flat.results, replicated) if flag])
        stages: list[list[Step]] = [[]]
        collectives: list[tuple[Hashable, Step]] = []
        for position, equation in enumerate(flat.equations):
            eqn, operands = equation.eqn, tuple(values[name] for name in equation.operands)
            operation = self._describe.operation(eqn)
            if equation.communicates:
                keys = [("collective", len(stages), n, name.aval.shape) for n, name in enumerate(equation.results)]
                step = Step(eqn, operands, [self._value(k, name.aval) for k, name in zip(keys, equation.results)])
                collectives.append((operation, step))
                stages.append([])
            else:
                # Rules of custom derivatives cannot be compared, so each variant keeps its own if it can.
                apart = equation.has_effects or equation.has_rules and position not in shared
                key = (len(stages), operation, operands, (variant, position) if apart else None)
                if key not in self._steps:
                    results = [Value(name.aval) for name in equation.results]
                    self._steps[key] = Step(eqn, operands, results, has_effects=equation.has_effects)
                stages[-1].append(step := self._steps[key])
            step.variants.add(variant)
            values.update(zip(equation.results, step.results))
        for value in values.values():
            value.variants.add(variant)
        self.programs.append(Program(stages, collectives, [values[name] for name in flat.results]))

    def _value(self, key: Hashable, aval: Any) -> Value:
        return self._values.setdefault(key, Value(aval))

    def _given(self, key: Hashable, aval: Any, array: Any) -> Value:
        self.arrays.setdefault(value := self._value(key, aval), array)
        return value


def _feeding(equations: Sequence[Equation], results: Sequence[Any]) -> set[int]:
    """The positions of the equations that lead to these results, other than through a collective."""
    needed, positions = set(results), set()
    for position, equation in reversed(list(enumerate(equations))):
        if not equation.communicates and needed.intersection(equation.results):
            positions.add(position)
            needed.update(equation.operands)
    return positions
