"""Every primitive varies wherever its operands do. The rule itself is in `_vma.binding`, for the others to build on.

See https://github.com/jax-ml/jax/issues/28334.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from jaxshim._engine.edits import Edit, entry, wrap
from jaxshim._engine.patch import Patch
from jaxshim._hooks.calls import from_the_first_call
from jaxshim._hooks.gradients import gradient_marks
from jaxshim._jax import vma
from jaxshim._jax.holders import decoded
from jaxshim._jax.jaxprs import NO_AXES, Params, Value, opened
from jaxshim._jax.names import jx
from jaxshim._jax.origins import name_of
from jaxshim._jax.releases import VMA, jax, np
from jaxshim._jax.vma import axes_of
from jaxshim._probing import data, expect, gradient
from jaxshim._vma import retyping, transposing
from jaxshim._vma.binding import BIND_RULES, RESULT_RULES, Bind, bind_call, bind_common, every_primitive
from jaxshim._vma.refs import written_in

if TYPE_CHECKING:
    from jax._src.core import Primitive


def bind_linear_call(bind: Bind, operands: Sequence[Value], params: Params) -> Any:
    callee = params["callee"]
    with transposing.keeping_types(jx.linear_call_p, callee.in_avals, callee.out_avals):
        return bind_call(decoded("linear_call", params), bind, operands, params)


def bind_run_state(bind: Bind, operands: Sequence[Value], params: Params) -> Any:
    """Each operand becomes a ref, and what is left in that is its result."""
    if not all(params.get("is_initialized", ())):
        return bind_common(bind, operands, params)
    axes = tuple(axes_of(x) | recorded for x, recorded in zip(operands, vma.input_axes(params["jaxpr"])))
    while True:
        jaxpr = retyping.VMA.retype(params["jaxpr"], axes)
        written = written_in(opened(jaxpr))
        if (wider := tuple(each | written.get(n, NO_AXES) for n, each in enumerate(axes))) == axes:
            return bind(*map(vma.pvary, operands, axes), **{**params, "jaxpr": jaxpr})
        axes = wider


def find_transpose(wrapped: Callable[..., Any], primitive: Primitive, /, *args: Any, **kwargs: Any) -> Any:
    rule = wrapped(primitive, *args, **kwargs)
    is_foreign = vma.is_checking() and not name_of(primitive) and not primitive.call_primitive
    return functools.partial(transposing.transpose, primitive, rule) if is_foreign else rule


def edits() -> list[Edit]:
    return [
        every_primitive,
        gradient_marks,
        entry(BIND_RULES, jx.linear_call_p, bind_linear_call),
        entry(BIND_RULES, jx.run_state_p, bind_run_state),
        entry(RESULT_RULES, jx.run_state_p, lambda own, avals, params: own(*avals, **params)),
        transposing.rule_edit(jx.linear_call_p),
        from_the_first_call(lambda: [wrap("jax._src.interpreters.ad:get_primitive_transpose", find_transpose)]),
    ]


def probe() -> None:
    def body(x: Value, w: Value) -> Value:
        return w * jax.pure_callback(np.abs, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    expect(gradient(body)(1.0), abs(data()).sum())


PATCH = Patch(
    name="primitive-axes",
    summary="every primitive, in JAX or in a library, varies wherever its operands do",
    symptom='a silently wrong gradient through a callback, or "Primitive ... requires varying manual axes to match"',
    requires={"jax": VMA},
    edits=edits,
    probe=probe,
    fails_with="got 4.0, not 10",
)
