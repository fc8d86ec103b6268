"""The equations that a piece of Python has just bound, read without running it again.

While JAX stages, they are in its own frame. An eager shard_map keeps none, so they are kept as they run.
Those that wait to be transposed hang from their results, as recipes.
"""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxshim._jax.jaxprs import Params, Value, is_ref, is_variable, type_of
from jaxshim._jax.modes import EAGER_FRAME
from jaxshim._jax.names import jx
from jaxshim._jax.releases import is_at_least

if TYPE_CHECKING:
    from jax._src.core import AbstractValue, Atom, JaxprEqn, Primitive, Trace
    from jax._src.source_info_util import SourceInfo


class Variable:
    def __init__(self, aval: AbstractValue, is_typed: bool = True) -> None:
        """Until a tracer is seen that holds it, its type is that of the bare array."""
        self.aval, self.is_typed = aval, is_typed


class Equation(NamedTuple):
    primitive: Primitive
    params: Params
    invars: Sequence[Atom]
    outvars: Sequence[Atom]
    effects: Iterable[object]
    source_info: SourceInfo


class Recorded(NamedTuple):
    """It reads like a jaxpr, but may use variables that it does not define."""

    invars: Sequence[Atom]
    eqns: Sequence[JaxprEqn]
    outvars: Sequence[Atom]
    constvars: Sequence[Atom] = ()


class EagerFrame:
    def __init__(self) -> None:
        self.eqns: list[Equation] = []
        self._variables: dict[int, tuple[Callable[[], Value], Variable]] = {}

    def variable(self, tracer: Value) -> Variable:
        """Tracers are made anew around each call, so a variable goes by the array that they hold."""
        variable = self._find(tracer.val) or self.define(tracer.val, Variable(type_of(tracer)))
        if not variable.is_typed:
            variable.aval, variable.is_typed = type_of(tracer), True
        return variable

    def atom(self, value: Value) -> Atom:
        return self.variable(value) if isinstance(value, jx.ShardMapTracer) else _constant(value)

    def of_array(self, array: Value) -> Variable:
        return self._find(array) or self.define(array, Variable(type_of(array), is_typed=False))

    def _find(self, array: Value) -> Variable | None:
        held, variable = self._variables.get(id(array), (lambda: None, None))
        return variable if held() is array else None

    def define(self, array: Value, variable: Variable) -> Variable:
        held = weakref.ref(array) if type(array).__weakrefoffset__ else lambda: array
        self._variables[id(array)] = held, variable
        return variable


def _constant(value: Value) -> Atom:
    aval = type_of(value)
    is_scalar = not isinstance(value, jx.Tracer) and getattr(aval, "shape", None) == () and not is_ref(aval)
    return jx.Literal(value, aval) if is_scalar else Variable(aval)


def beneath(value: Value) -> Value:
    """What a tracer of jvp, vmap or the like stands for, one level down. Others come back as they are."""
    if isinstance(value, (jx.JVPTracer, jx.LinearizeTracer or jx.JVPTracer)):
        return value.primal
    if isinstance(value, (jx.BatchTracer, jx.RewriteTracer or jx.BatchTracer)):
        return value.val
    return value.pval.get_known() if isinstance(value, jx.JaxprTracer) and value.is_known() else value


def lowest(value: Value) -> Value:
    while (lower := beneath(value)) is not value:
        value = lower
    return value


class Recording:
    """What is bound from now on, beneath all transformations."""

    def __init__(self, trace: Trace | None = None) -> None:
        """While a trace processes a primitive none is current, so it must be given."""
        self._frame, self._trace = _current_frame(trace)
        self.is_direct = self._trace is not None and self._trace is jx.trace_ctx.trace
        """Whether no transformation lies in between."""
        self.is_eager = isinstance(self._frame, EagerFrame)
        self._start = len(self._entries())

    def is_current(self) -> bool:
        """Whether what is bound now lands here, and not in an inner jaxpr."""
        return _current_frame(None)[0] is self._frame

    def outline(self) -> list[JaxprEqn]:
        """The equations, perhaps without their operands. That costs less to read."""
        entries = self._entries()[self._start :]
        if entries and callable(entries[0]) or entries and callable(entries[-1]):
            return list(filter(None, (entry() if callable(entry) else entry for entry in entries)))
        return entries

    def jaxpr(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> Recorded:
        atoms: dict[int, Atom] = {}
        eqns = self._equations()

        def atom(value: Value) -> Atom:
            if (lower := self.lowered(value)) is not None and (found := self._atom(lower)) is not None:
                return found
            value = lowest(value)
            if id(value) not in atoms:
                atoms[id(value)] = _constant(value)
            return atoms[id(value)]

        invars = [each if is_variable(each) else Variable(each.aval) for each in map(atom, inputs)]
        for recipe in _recipes(outputs, set(atoms)):
            operands = [atom(_given(tracer)) for tracer in recipe.in_tracers]
            results = [Variable(aval) for aval in recipe.out_avals]
            atoms.update((id(held()), variable) for held, variable in zip(recipe.out_tracer_refs, results))
            eqns.append(
                Equation(recipe.primitive, recipe.params, operands, results, recipe.effects, recipe.source_info)
            )
        return Recorded(invars, eqns, [atom(_given(value)) for value in outputs])

    def lowered(self, value: Value) -> Value | None:
        """The value as this frame knows it. None for a tracer that no equation here has read or made."""
        while self._atom(value) is None and (lower := beneath(value)) is not value:
            value = lower
        return None if isinstance(value, jx.Tracer) and self._atom(value) is None else value

    def append(self, primitive: Primitive, operands: Sequence[Value], params: Params) -> None:
        """Add an equation that has no results, on values that this frame knows."""
        if self.is_eager:
            atoms = list(map(self._frame.atom, operands))
            self._frame.eqns.append(Equation(primitive, params, atoms, [], (), jx.current_source()))
        elif self._frame is not None:
            with jx.set_current_trace(self._trace) if self._trace else contextlib.nullcontext():
                jx.Primitive.bind(primitive, *operands, **params)

    def _equations(self) -> list[JaxprEqn]:
        entries = self.outline()
        if self.is_eager or not entries:
            return entries
        if not is_at_least("0.7"):  # Scalars become literals only once the jaxpr is built.
            constants = {v: _constant(x) for v, x in self._frame.constvar_to_val.items()}
            literals = {id(v): atom for v, atom in constants.items() if not is_variable(atom)}
            return [eqn.replace(invars=[literals.get(id(atom), atom) for atom in eqn.invars]) for eqn in entries]
        return [
            Equation(e.primitive, e.params, [x.val for x in e.in_tracers], e.outvars, e.effects, e.source_info)
            if hasattr(e, "in_tracers")
            else e
            for e in entries
        ]

    def _atom(self, value: Value) -> Atom | None:
        if self._frame is None:
            return None
        if self.is_eager:
            return self._frame.variable(value) if isinstance(value, jx.ShardMapTracer) else None
        tracer = self._frame.constid_to_tracer.get(id(value), value)
        if not isinstance(tracer, jx.DynamicJaxprTracer):
            return None
        if is_at_least("0.7"):
            return tracer.val if tracer._trace.frame is self._frame else None
        return self._frame.tracer_to_var.get(id(tracer))

    def _entries(self) -> list[Any]:
        if self._frame is None:
            return []
        return self._frame.eqns if self.is_eager or not is_at_least("0.7") else self._frame.tracing_eqns


def _given(value: Value) -> Value:
    """A constant that a linear equation reads is wrapped in a tracer of its own."""
    recipe = getattr(lowest(value), "recipe", None) if isinstance(lowest(value), jx.JaxprTracer) else None
    return getattr(recipe, "val", value)


def _recipes(outputs: Sequence[Value], inputs: set[int]) -> list[Any]:
    """Those that lead from the inputs to the outputs, each after the ones that it needs."""
    ordered, seen = [], set[int]()
    pending = [(False, value) for value in outputs]
    while pending:
        is_ready, each = pending.pop()
        if is_ready:
            ordered.append(each)
            continue
        tracer = lowest(each)
        recipe = tracer.recipe if isinstance(tracer, jx.JaxprTracer) and id(tracer) not in inputs else None
        if hasattr(recipe, "in_tracers") and id(recipe) not in seen:
            seen.add(id(recipe))
            pending += [(True, recipe), *zip(itertools.repeat(False), recipe.in_tracers)]  # type: ignore[union-attr]
    return ordered


def is_staging() -> bool:
    """Whether what is bound now lands in a jaxpr, and does not run."""
    frame, _ = _current_frame(None)
    return frame is not None and not isinstance(frame, EagerFrame)


def _current_frame(trace: Trace | None) -> tuple[Any, Trace | None]:
    """Also the trace that it belongs to, from JAX 0.4.36."""
    if jx.trace_ctx is None:
        for main in reversed(jx.thread_local_state.trace_state.trace_stack.stack):
            if main.trace_type is jx.DynamicJaxprTrace:
                return main.jaxpr_stack[-1], None
            if main.trace_type is jx.ShardMapTrace:
                return EAGER_FRAME.get(), None
        return None, None
    trace = trace or jx.trace_ctx.trace
    while trace is not None and not isinstance(trace, (jx.DynamicJaxprTrace, jx.ShardMapTrace)):
        trace = getattr(trace, "parent_trace", None)
    return EAGER_FRAME.get() if isinstance(trace, jx.ShardMapTrace) else getattr(trace, "frame", None), trace
