"""A ref varies wherever a value written to it does, and wherever a predicate above that write does.

A ref's type cannot change, so its contents move to a wider ref, which stands in for it from then
on. That can only be done where the ref was made. A write further in is recorded as it is, and the
cond, loop or call that holds it is retyped once it is bound.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from jaxshim._edits import Edit, entry, find, uses, wrap_entry
from jaxshim._patch import Patch, Releases
from jaxshim.patches._jaxprs import NO_AXES, Axes, Params, cached_per_jaxpr, held_jaxprs, is_differentiable, union
from jaxshim.patches._probing import data, expect, jax, lax, mapped
from jaxshim.patches.vma import _retyping, _tracker
from jaxshim.patches.vma._tracker import axes_of, cast, core, is_ref, varying, widened, with_varying
from jaxshim.patches.vma.primitives import BIND_RULES, RESULT_RULES, WITH_REFS, bind_by_rule, map_results

_WRITES = ("swap", "addupdate")

_made_with: dict[int, Params] = {}
_stand_ins: dict[int, Any] = {}
"""Both are keyed by a tracer's identity, for as long as it lives."""


def bind_new_ref(bind: Any, operands: Sequence[Any], params: Params) -> Any:
    ref = bind(*operands, **params)
    if isinstance(ref, core.Tracer):
        _remember(_made_with, ref, params)
    return ref


def bind_with_refs(bind: Any, operands: Sequence[Any], params: Params) -> Any:
    name, operands = bind.__self__.name, list(map(_current, operands))
    if name == "get":
        return bind(_readable(operands[0], union(map(axes_of, operands))), *operands[1:], **params)
    if name not in _WRITES and not any(True for _ in held_jaxprs(params)):
        return bind(*operands, **params)
    while True:
        written = _written_by_binding(bind, operands, params)
        narrow = {n: axes for n, axes in written.items() if axes - axes_of(operands[n]) and _is_made_here(operands[n])}
        if not narrow:
            break
        for position, axes in narrow.items():
            _widen(_current(operands[position]), axes)
        operands = list(map(_current, operands))
    if name in _WRITES:
        return bind(operands[0], cast(operands[1], axes_of(operands[0])), *operands[2:], **params)
    if name == "cond":  # A cast of what a branch reads would be a sum inside that branch.
        index = axes_of(operands[0])
        operands = [_readable(x, index) if n not in written and _holds_floats(x) else x for n, x in enumerate(operands)]
    return bind_by_rule(bind, operands, params)


def _written_by_binding(bind: Any, operands: Sequence[Any], params: Params) -> dict[int, Axes]:
    if bind.__self__.name in _WRITES:
        return {0: union(map(axes_of, operands[1:]))}

    def call(*args: Any) -> list[Any]:
        bind_by_rule(bind, args, params)
        return []

    return _written_in(_tracker.trace(call, map(core.typeof, operands)).jaxpr)


@cached_per_jaxpr
def _written_in(jaxpr: Any) -> dict[int, Axes]:
    """For the position of each input that is written to, the axes along which that can differ."""
    positions = {id(variable): position for position, variable in enumerate(jaxpr.invars)}
    written: dict[int, Axes] = {}
    for eqn in jaxpr.eqns:
        for variable, axes in _writes(eqn) if eqn.effects else ():
            if (position := positions.get(id(variable))) is not None:
                written[position] = written.get(position, NO_AXES) | axes
    return written


def _writes(eqn: Any) -> list[tuple[Any, Axes]]:
    name, operands, params = eqn.primitive.name, eqn.invars, eqn.params
    if name in _WRITES:
        return [(operands[0], union(varying(variable.aval) for variable in operands[1:]))]
    predicate = NO_AXES
    bodies = [(jaxpr, operands[len(operands) - len(jaxpr.invars) :]) for jaxpr in held_jaxprs(params)]
    if name == "cond":
        predicate = varying(operands[0].aval)
    elif name == "while":
        test, split = params["cond_jaxpr"].jaxpr, params["cond_nconsts"]
        predicate = union(_retyping.result_axes(test))
        bodies = [(params["body_jaxpr"].jaxpr, operands[split:]), (test, operands[:split])]
    elif name in ("pallas_call", "run_state", "shard_map"):  # Their inputs are not the operands.
        return []
    return [(inputs[n], axes | predicate) for jaxpr, inputs in bodies for n, axes in _written_in(jaxpr).items()]


def _widen(ref: Any, axes: Axes) -> None:
    contents = cast(core.freeze(ref), axes)
    _remember(_stand_ins, ref, _tracker.ref_primitive().bind(contents, **_made_with[id(ref)]))


def _readable(ref: Any, axes: Axes) -> Any:
    return _tracker.new_ref(cast(ref[...], axes)) if axes - axes_of(ref) else ref


def _holds_floats(operand: Any) -> bool:
    return is_ref(aval := core.typeof(operand)) and is_differentiable(aval.inner_aval)


def _is_made_here(ref: Any) -> bool:
    return id(ref) in _made_with and ref._trace is core.trace_ctx.trace


def _current(operand: Any) -> Any:
    while id(operand) in _stand_ins:
        operand = _stand_ins[id(operand)]
    return operand


def _remember(table: dict[int, Any], tracer: Any, value: Any) -> None:
    table[id(tracer)] = value
    weakref.finalize(tracer, table.pop, id(tracer), None)


def write_results(wrapped: Callable[..., Any], avals: Sequence[Any], params: Params) -> Any:
    results, effects = wrapped(*[with_varying(aval, varying(avals[0])) for aval in avals], **params)
    return map_results(lambda aval: widened(aval, union(map(varying, avals))), results), effects


def discharge_shard_map(wrapped: Callable[..., Any], *args: Any, **params: Any) -> Any:
    try:
        return wrapped(*args, **params)
    except find("jax._src.shard_map:_RepError"):
        raise ValueError(
            "A ref that shard_map takes from outside has a spec which would require replication, but what is "
            "written to it varies, or is written under a predicate that does. Name those axes in its spec."
        ) from None


def edits() -> list[Edit]:
    discharge_rules = find("jax._src.state.discharge:_discharge_rules")
    return [
        wrap_entry(discharge_rules, find("jax._src.shard_map:shard_map_p"), discharge_shard_map),
        uses("jax._src.core:freeze", "jax._src.core:trace_ctx.trace"),
        entry(BIND_RULES, _tracker.ref_primitive().name, bind_new_ref),
        entry(BIND_RULES, WITH_REFS, bind_with_refs),
        *(entry(RESULT_RULES, name, write_results) for name in _WRITES),
    ]


def probe() -> None:
    def body(x: Any) -> Any:
        ref = _tracker.new_ref(1.0)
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
)
