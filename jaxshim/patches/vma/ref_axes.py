"""A ref varies wherever a value written to it does, and wherever a predicate above that write does.

A ref's type cannot change, so its contents move to a wider ref, which stands in for it from then
on. That can only be done where the ref was made. A write further in is recorded as it is, and the
cond, loop or call that holds it is retyped once it is bound.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from jaxshim._engine.edits import Edit, entry, wrap, wrap_entry
from jaxshim._engine.patch import Patch, Releases
from jaxshim._hooks.calls import from_the_first_call
from jaxshim._jax import vma
from jaxshim._jax.jaxprs import (
    Axes,
    Params,
    Value,
    holds_floats,
    is_ref,
    jaxprs_in_params,
    opened,
    ref_tracer,
    trace,
    union,
)
from jaxshim._jax.lines import current_line
from jaxshim._jax.names import Names, jx
from jaxshim._jax.origins import unwrapped
from jaxshim._jax.releases import is_at_least, jax, lax
from jaxshim._jax.vma import axes_of, varying, widened, with_varying
from jaxshim._probing import data, expect, mapped
from jaxshim._rules.refusals import refusal
from jaxshim._vma.binding import BIND_RULES, RESULT_RULES, WITH_REFS, Bind, bind_by_rule, every_primitive, map_results
from jaxshim._vma.refs import is_write, new_ref, written_in

if TYPE_CHECKING:
    from jax._src.core import AbstractValue


names = Names(freeze="core:freeze", discharge_rules="state.discharge:_discharge_rules")

_made_with: dict[int, Params] = {}
_stand_ins: dict[int, Value] = {}
"""Both are keyed by a tracer's identity, for as long as it lives."""


def bind_new_ref(bind: Bind, operands: Sequence[Value], params: Params) -> Value:
    ref = bind(*operands, **params)
    if isinstance(ref, jx.Tracer):
        _remember(_made_with, ref, params if operands else {"memory_space": params["memory_space"]})
    return ref


def bind_with_refs(bind: Bind, operands: Sequence[Value], params: Params) -> Any:
    primitive, operands = unwrapped(bind.__self__), list(map(_current, operands))
    if primitive is jx.get_p:
        return bind(_readable(operands[0], union(map(axes_of, operands))), *operands[1:], **params)
    if not is_write(primitive) and not any(True for _ in jaxprs_in_params(params)):
        return bind(*operands, **params)
    while True:
        written = _written_by_binding(bind, operands, params)
        narrow = {n: axes for n, axes in written.items() if axes - axes_of(operands[n]) and _is_made_here(operands[n])}
        if not narrow:
            break
        for position, axes in narrow.items():
            _widen(_current(operands[position]), axes)
        operands = list(map(_current, operands))
    if is_write(primitive):
        return bind(operands[0], vma.pvary(operands[1], axes_of(operands[0])), *operands[2:], **params)
    if primitive is jx.cond_p:  # A pvary of what a branch reads would be a psum inside that branch.
        index = axes_of(operands[0])
        operands = [_readable(x, index) if n not in written and _holds_floats(x) else x for n, x in enumerate(operands)]
    return bind_by_rule(bind, operands, params)


def _written_by_binding(bind: Bind, operands: Sequence[Value], params: Params) -> dict[int, Axes]:
    if is_write(bind.__self__):
        return {0: union(map(axes_of, operands[1:]))}

    def run(*args: Value) -> list[Value]:
        bind_by_rule(bind, args, params)
        return []

    return written_in(opened(trace(run, map(jx.typeof, operands))))


def _widen(ref: Value, axes: Axes) -> None:
    held = names.freeze(ref) if is_at_least("0.8") else ref[...]  # Before that, vmap has no rule for freeze.
    contents, params = vma.pvary(held, axes), _made_with[id(ref)]
    was_empty = jx.empty_ref_p and params.keys() == {"memory_space"}
    wider = new_ref(contents, **params) if was_empty else jx.new_ref_p.bind(contents, **params)
    _remember(_stand_ins, ref, ref_tracer(wider))


def _readable(ref: Value, axes: Axes) -> Value:
    return new_ref(vma.pvary(ref[...], axes)) if axes - axes_of(ref) else ref


def _holds_floats(operand: Value) -> bool:
    return is_ref(aval := jx.typeof(operand)) and holds_floats(aval)


def _is_made_here(ref: Value) -> bool:
    return id(ref) in _made_with and ref._trace is jx.trace_ctx.trace


def _current(operand: Value) -> Value:
    while id(operand) in _stand_ins:
        operand = _stand_ins[id(operand)]
    return operand


def _remember(table: dict[int, Any], tracer: Value, value: object) -> None:
    table[id(tracer)] = value
    weakref.finalize(tracer, table.pop, id(tracer), None)


def end_trace(wrapped: Any, *args: Any, **kwargs: Any) -> None:
    """A stand-in holds the ref that it was made from, so that one would never be freed."""
    for key in [key for key, ref in list(_stand_ins.items()) if ref._trace is wrapped.__self__]:
        _stand_ins.pop(key, None)
    wrapped(*args, **kwargs)


def write_results(own: Callable[..., Any], avals: Sequence[AbstractValue], params: Params) -> Any:
    results, effects = own(*[with_varying(aval, varying(avals[0])) for aval in avals], **params)
    return map_results(lambda aval: widened(aval, union(map(varying, avals))), results), effects


def discharge_shard_map(wrapped: Callable[..., Any], *args: Any, **params: Any) -> Any:
    try:
        return wrapped(*args, **params)
    except jx.RepError:
        raise refusal(
            "ref-axes",
            f"A ref that the shard_map at {current_line()} takes from outside has a spec which would require "
            "replication, but what is written to it varies, or is written under a predicate that does. Name those "
            "axes in its spec.",
        ) from None


def edits() -> list[Edit]:
    traces = ("core:Trace", "interpreters.partial_eval:DynamicJaxprTrace")
    return [
        names,
        every_primitive,
        wrap_entry(names.discharge_rules, jx.shard_map_p, discharge_shard_map),
        *(entry(BIND_RULES, primitive, bind_new_ref) for primitive in (jx.new_ref_p, jx.empty_ref_p) if primitive),
        from_the_first_call(lambda: [wrap(f"jax._src.{trace}.invalidate", end_trace) for trace in traces]),
        entry(BIND_RULES, WITH_REFS, bind_with_refs),
        *(entry(RESULT_RULES, primitive, write_results) for primitive in (jx.swap_p, jx.addupdate_p)),
    ]


def probe() -> None:
    def body(x: Value) -> Value:
        ref = new_ref(1.0)
        lax.cond(x[0] > 0, lambda: ref.__setitem__(..., 3.0), lambda: None)
        expect(len(axes_of(ref[...])), 1)
        return ref[...][None]

    expect(jax.jit(mapped(body))(data()), [3, 1, 3, 1])


PATCH = Patch(
    name="ref-axes",
    summary="refs that are given a varying value, or are written under a varying predicate",
    symptom="a silently wrong gradient, or \"requires the value's varying manual axes to match the Ref's\"",
    requires={"jax": Releases("0.7.1")},
    needs=("cond-axes", "loop-axes"),
    edits=edits,
    probe=probe,
    fails_with="got 0, not 1",
)
