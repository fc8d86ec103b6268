"""The equations that a piece of Python has just bound, read without running it again.

While JAX stages, they are in its own frame. An eager shard_map keeps none, so they are noted as they run.
"""

from __future__ import annotations

import contextvars
import dataclasses
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxshim._engine.edits import Edit, shared, wrap
from jaxshim._jax.context import setting
from jaxshim._jax.jaxprs import Axes, Params, Value, is_variable, type_of
from jaxshim._jax.names import jx, target
from jaxshim._jax.releases import is_at_least

if TYPE_CHECKING:
    from jax._src.core import AbstractValue, Atom, JaxprEqn, Primitive, Trace
    from jax._src.source_info_util import SourceInfo
    from jax.sharding import Mesh, PartitionSpec


@dataclasses.dataclass(eq=False)
class _Variable:
    aval: AbstractValue
    is_typed: bool = True
    """Until a tracer is seen that holds it, its type is that of the bare array."""


class _Equation(NamedTuple):
    primitive: Primitive
    params: Params
    invars: Sequence[Atom]
    outvars: Sequence[Atom]
    effects: Iterable[object]
    source_info: SourceInfo


class _EagerFrame:
    def __init__(self) -> None:
        self.eqns: list[_Equation] = []
        self._variables: dict[int, tuple[Callable[[], Value], _Variable]] = {}

    def variable(self, tracer: Value) -> _Variable:
        """Tracers are made anew around each call, so a variable goes by the array that they hold."""
        variable = self._find(tracer.val) or self.define(tracer.val, _Variable(type_of(tracer)))
        if not variable.is_typed:
            variable.aval, variable.is_typed = type_of(tracer), True
        return variable

    def of_array(self, array: Value) -> _Variable:
        return self._find(array) or self.define(array, _Variable(type_of(array), is_typed=False))

    def _find(self, array: Value) -> _Variable | None:
        held, variable = self._variables.get(id(array), (lambda: None, None))
        return variable if held() is array else None

    def define(self, array: Value, variable: _Variable) -> _Variable:
        held = weakref.ref(array) if type(array).__weakrefoffset__ else lambda: array
        self._variables[id(array)] = held, variable
        return variable


NESTED_MOVES = ("jax._src.shard_map:_unmatch_spec2", "jax._src.shard_map:_match_spec2")

_eager: contextvars.ContextVar[_EagerFrame | None] = contextvars.ContextVar("eager", default=None)


def _run_eagerly(wrapped: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with setting(_eager, _EagerFrame()):
        return wrapped(*args, **kwargs)


BEFORE_RUNNING: dict[str, Callable[[JaxprEqn], None]] = {}
"""Each is shown an equation of an eager body once it is noted, and may refuse to let it run."""


def _note(
    wrapped: Callable[..., Any], primitive: Primitive, operands: Any, params: Params, /, *args: Any, **kw: Any
) -> Any:
    frame = _eager.get()
    if frame is None or "abstract_eval" not in vars(primitive):
        return wrapped(primitive, operands, params, *args, **kw)
    inputs = [frame.variable(x) if isinstance(x, jx.ShardMapTracer) else jx.Literal(*_constant(x)) for x in operands]
    avals, effects = primitive.abstract_eval(*[each.aval for each in inputs], **params)
    listed = lambda results: results if primitive.multiple_results else [results]
    eqn = _Equation(primitive, params, inputs, list(map(_Variable, listed(avals))), effects, jx.current_source())
    frame.eqns.append(eqn)
    for guard in BEFORE_RUNNING.values():
        guard(eqn)
    results = wrapped(primitive, operands, params, *args, **kw)
    for result, variable in zip(listed(results), eqn.outvars):
        frame.define(result.val, variable)
    return results


def _note_move(wrapped: Callable[..., Value], mesh: Mesh, prev_manual: Axes, spec: PartitionSpec, x: Value) -> Value:
    """A value goes into or out of a nested body as a new array, with no primitive bound."""
    moved = wrapped(mesh, prev_manual, spec, x)
    if (frame := _eager.get()) and moved is not x:
        frame.eqns.append(
            _Equation(jx.name_p, {}, [frame.of_array(x)], [frame.of_array(moved)], (), jx.current_source())
        )
    return moved


def _constant(value: Value) -> tuple[Value, AbstractValue]:
    aval = type_of(value)
    return None if getattr(aval, "shape", ()) else value, aval


@shared
def eager_notes() -> list[Edit]:
    return [
        wrap("jax._src.core:EvalTrace.process_shard_map", _run_eagerly),
        wrap(target("shard_map:ShardMapTrace.process_primitive"), _note),
        *(wrap(move, _note_move) for move in NESTED_MOVES if is_at_least("0.7")),
    ]


def beneath(value: Value) -> Value:
    """What a tracer of jvp, vmap or the like stands for, one level down. Others come back as they are."""
    if isinstance(value, (jx.JVPTracer, jx.LinearizeTracer or jx.JVPTracer)):
        return value.primal
    if isinstance(value, (jx.BatchTracer, jx.RewriteTracer or jx.BatchTracer)):
        return value.val
    return value.pval.get_known() if isinstance(value, jx.JaxprTracer) and value.is_known() else value


class Recording:
    """What is bound from now on, beneath all transformations."""

    def __init__(self, trace: Trace | None = None) -> None:
        """While a trace processes a primitive none is current, so it must be given."""
        self._frame, self.is_direct = _current_frame(trace)
        """Whether no transformation lies in between."""
        self.is_eager = isinstance(self._frame, _EagerFrame)
        self._start = len(self._entries())

    def is_current(self) -> bool:
        """Whether what is bound now lands here, and not in an inner jaxpr."""
        return _current_frame(None)[0] is self._frame

    def equations(self) -> list[JaxprEqn]:
        entries = self._entries()[self._start :]
        if self.is_eager or not entries:
            return entries
        if not is_at_least("0.7"):  # Scalars become literals only once the jaxpr is built.
            is_scalar = lambda variable, value: (
                not isinstance(value, jx.Tracer) and getattr(variable.aval, "shape", None) == ()
            )
            literals = {v: jx.Literal(x, v.aval) for v, x in self._frame.constvar_to_val.items() if is_scalar(v, x)}
            inline = lambda atom: literals.get(atom, atom) if is_variable(atom) else atom
            return [eqn.replace(invars=list(map(inline, eqn.invars))) for eqn in entries]
        alive = filter(None, (entry() if callable(entry) else entry for entry in entries))
        return [
            _Equation(e.primitive, e.params, [x.val for x in e.in_tracers], e.outvars, e.effects, e.source_info)
            if hasattr(e, "in_tracers")
            else e
            for e in alive
        ]

    def atom(self, value: Value) -> Atom | None:
        """A value's variable or literal. None stands for one that no equation here has read or made."""
        while self._frame is not None:
            if self.is_eager and isinstance(value, jx.ShardMapTracer):
                return self._frame.variable(value)
            if not self.is_eager and (atom := self._staged(value)) is not None:
                return atom
            if (lower := beneath(value)) is value:
                break
            value = lower
        return None

    def is_hidden(self, value: Value) -> bool:
        """Whether a value's equations are out of sight, as when it waits to be transposed."""
        while (lower := beneath(value)) is not value:
            value = lower
        return self._frame is None or isinstance(value, jx.JaxprTracer)

    def _staged(self, value: Value) -> Atom | None:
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


def is_staging() -> bool:
    """Whether what is bound now lands in a jaxpr, and does not run."""
    frame, _ = _current_frame(None)
    return frame is not None and not isinstance(frame, _EagerFrame)


def _current_frame(trace: Trace | None) -> tuple[Any, bool]:
    if jx.trace_ctx is None:
        for main in reversed(jx.thread_local_state.trace_state.trace_stack.stack):
            if main.trace_type is jx.DynamicJaxprTrace:
                return main.jaxpr_stack[-1], False
            if main.trace_type is jx.ShardMapTrace:
                return _eager.get(), False
        return None, False
    trace = trace or jx.trace_ctx.trace
    while trace is not None and not isinstance(trace, (jx.DynamicJaxprTrace, jx.ShardMapTrace)):
        trace = getattr(trace, "parent_trace", None)
    frame = _eager.get() if isinstance(trace, jx.ShardMapTrace) else getattr(trace, "frame", None)
    return frame, trace is jx.trace_ctx.trace
