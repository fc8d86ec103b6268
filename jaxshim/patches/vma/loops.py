"""scan, while_loop and fori_loop: the carry is widened to its fixed point, trip count included.

Most bodies are retyped as jaxprs, since running the Python again at every level would double the
time for each. A body whose meaning can depend on the carry's type, as with `jax.grad` inside it,
is traced again with the wider carry.
"""

from __future__ import annotations

import contextvars
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from jaxshim._edits import Edit, entry, wrap, wrap_inside
from jaxshim._patch import Patch
from jaxshim.patches._context import setting
from jaxshim.patches._control_flow import type_scan, type_while
from jaxshim.patches._jaxprs import NO_AXES, Axes, Params, cached_per_jaxpr, equations, held_jaxprs, opened
from jaxshim.patches._probing import data, expect, gradient, jax, lax, mapped
from jaxshim.patches._sums import sums_a_gradient
from jaxshim.patches.vma import _retyping, _tracker
from jaxshim.patches.vma._matching import leave_axes_to_patch
from jaxshim.patches.vma._retyping import input_axes
from jaxshim.patches.vma._tracker import axes_of, cast, varying
from jaxshim.patches.vma.primitives import BIND_RULES

MODULE = "jax._src.lax.control_flow.loops"
HOISTS: dict[str, Callable[[Sequence[Any], Params], Sequence[Axes]]] = {}
"""Gives further axes for each operand, from the operands and the retyped parameters."""

_LAZY_RULES = ("custom_jvp_call", "custom_vjp_call", "custom_vjp_call_jaxpr", "call_hi_primitive")
_DEEPEST_RETRACED = 2


@dataclasses.dataclass
class _Call:
    """A call of scan or while_loop from Python."""

    carry: Sequence[Axes]
    after_step: Sequence[Axes] | None = None
    """Set between the tracing of the body and the binding of the loop."""


class _Retrace(Exception):
    def __init__(self, carry: Sequence[Axes]) -> None:
        self.carry = carry


_call: contextvars.ContextVar[_Call | None] = contextvars.ContextVar("call", default=None)


def scan(wrapped: Callable[..., Any], f: Any, init: Any, *args: Any, **kwargs: Any) -> Any:
    return _run(lambda carry: wrapped(f, carry, *args, **kwargs), init)


def while_loop(wrapped: Callable[..., Any], cond_fun: Any, body_fun: Any, init_val: Any) -> Any:
    return _run(lambda carry: wrapped(cond_fun, body_fun, carry), init_val)


def _run(loop: Callable[[Any], Any], carry: Any) -> Any:
    if not _tracker.check_flag().value:
        return loop(carry)
    given, structure = jax.tree_util.tree_flatten(carry)
    leaves = given
    while True:
        try:
            with setting(_call, _Call([axes_of(leaf) for leaf in leaves])):
                results = loop(carry)
            break
        except _Retrace as retrace:
            leaves = list(map(cast, given, retrace.carry))
            carry = structure.unflatten(leaves)
    if leaves is given:
        return results
    # A carry that the body only passes on comes back as it went in, and needed no cast.
    uncast = {id(leaf): original for leaf, original in zip(leaves, given) if hasattr(original, "aval")}
    return jax.tree_util.tree_map(lambda result: uncast.get(id(result), result), results)


def check_carry_type(wrapped: Callable[..., Any], *args: Any) -> None:
    wrapped(*args)
    if call := _call.get():
        call.after_step = [varying(aval) for aval in args[-1]]


def bind_scan(bind: Any, operands: Sequence[Any], params: Params) -> Any:
    _retrace_if_needed(params["jaxpr"], NO_AXES)
    typing = _retyping.typing_of(type_scan, operands, input_axes(params["jaxpr"]), params)
    if (hoist := HOISTS.get("scan")) and any(further := hoist(operands, typing.new_params(_retyping.retype))):
        typing = type_scan(_retyping.infer, [axes | more for axes, more in zip(typing.operands, further)], params)
    return _retyping.bind_typed(bind, operands, typing)


def bind_while(bind: Any, operands: Sequence[Any], params: Params) -> Any:
    test, body = params["cond_jaxpr"], params["body_jaxpr"]
    _retrace_if_needed(body, *_retyping.result_axes(test), test)
    recorded = input_axes(test)[: params["cond_nconsts"]] + input_axes(body)
    return _retyping.bind_typed(bind, operands, _retyping.typing_of(type_while, operands, recorded, params))


def _retrace_if_needed(body: Any, trip_count: Axes, *others: Any) -> None:
    call = _call.get()
    if call is None or call.after_step is None:
        return
    wider = [before | after | trip_count for before, after in zip(call.carry, call.after_step)]
    call.after_step = None
    if wider != call.carry and (_is_cheap_to_retrace(body) or any(map(sums_a_gradient, (body, *others)))):
        raise _Retrace(wider)


def _is_cheap_to_retrace(body: Any) -> bool:
    """Rules of custom derivatives are traced later, with the types of now, so allow more for them."""
    depth = _loop_depth(opened(body))
    return depth == 0 or depth <= _DEEPEST_RETRACED and any(e.primitive.name in _LAZY_RULES for e in equations(body))


@cached_per_jaxpr
def _loop_depth(jaxpr: Any) -> int:
    inner = [(eqn.primitive.name in ("scan", "while"), held) for eqn in jaxpr.eqns for held in held_jaxprs(eqn.params)]
    return max((is_loop + _loop_depth(held) for is_loop, held in inner), default=0)


def edits() -> list[Edit]:
    return [
        leave_axes_to_patch(MODULE),
        wrap(f"{MODULE}:_check_carry_type", check_carry_type, takes=("name", "body_fun", "in_carry")),
        wrap_inside(f"{MODULE}:scan", scan, takes=("f", "init")),
        wrap_inside(f"{MODULE}:while_loop", while_loop, takes=("cond_fun", "body_fun", "init_val")),
        entry(BIND_RULES, "scan", bind_scan),
        entry(BIND_RULES, "while", bind_while),
    ]


def probe() -> None:
    expect(mapped(lambda x: lax.scan(lambda c, a: (c + a, None), 0.0, x)[0][None])(data()), data())
    steps = gradient(lambda x, w: w * lax.while_loop(lambda n: n < x[0], lambda n: n + 1, 0)[None])
    expect(steps(1.0), 4)


PATCH = Patch(
    name="loop-axes",
    summary="lax.scan, lax.while_loop and lax.fori_loop whose carry needs a cast, or whose trip count varies",
    symptom='"carry input and carry output must have equal types", or a silently wrong gradient after a while_loop',
    requires={"jax": _tracker.RELEASES},
    needs=("primitive-axes",),
    edits=edits,
    probe=probe,
)
