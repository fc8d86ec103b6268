"""cond and switch: results are joined and vary with the index, and no psum of a gradient stays in a branch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from jaxshim import _rules
from jaxshim._engine.edits import Edit, entry, wrap_entry
from jaxshim._engine.patch import Patch
from jaxshim._hooks.gradients import BEFORE_TRANSPOSING, gradient_marks
from jaxshim._jax import vma
from jaxshim._jax.jaxprs import NO_AXES, Params, Value, is_array, is_variable
from jaxshim._jax.names import jx
from jaxshim._jax.releases import VMA
from jaxshim._jax.vma import axes_of
from jaxshim._probing import devices_disagree
from jaxshim._rules.control_flow import type_cond
from jaxshim._rules.gradients import is_linear_input
from jaxshim._vma import retyping
from jaxshim._vma.binding import BIND_RULES, Bind, every_primitive, leave_axes_to_patch

if TYPE_CHECKING:
    from jax._src.core import Jaxpr, JaxprEqn


def bind_cond(bind: Bind, operands: Sequence[Value], params: Params) -> Any:
    index, recorded = axes_of(operands[0]), vma.input_axes(params["branches"][0])
    # A cond that was traced before differentiating is bound again, with these tracers.
    live = [isinstance(x, (jx.JVPTracer, jx.LinearizeTracer)) and not index <= axes_of(x) for x in operands[1:]]
    if any(live) and bind.__self__ is jx.cond_p:
        inputs = list(map(axes_of, operands[1:]))
        branches = [
            _rules.branches.Branch(jaxpr, inputs, live, index, vma.manual_sizes()) for jaxpr in params["branches"]
        ]
        if any(branch.has_moved_work for branch in branches):
            return _rules.branches.cond_after(branches, *operands)
    return retyping.bind_typed(type_cond, (NO_AXES, *recorded), bind, operands, params)


def split_for_checkpoint(wrapped: Callable[..., Any], *args: Any) -> Any:
    """JAX builds these two equations without binding them. A residual varies with the index, like any result."""
    known, staged, *flags, saved = wrapped(*args)
    index = vma.varying(known.invars[0].aval) if known and vma.is_checking() else NO_AXES
    narrow = [v for v in saved if index - vma.varying(v.aval) and is_array(v.aval) and v in known.outvars]
    wider = {v: jx.gensym()(vma.widened(v.aval, index)) for v in narrow}
    replaced = lambda atoms: [wider.get(v, v) if is_variable(v) else v for v in atoms]

    def retyped(eqn: JaxprEqn) -> JaxprEqn:
        operands = replaced(eqn.invars)
        typing = type_cond(retyping.VMA, tuple(vma.varying(v.aval) for v in operands), eqn.params)
        return eqn.replace(invars=operands, outvars=replaced(eqn.outvars), params=typing.params())

    return (*(map(retyped, (known, staged)) if wider else (known, staged)), *flags, replaced(saved))


def place(jaxpr: Jaxpr, inputs: Sequence[Value], _cotangents: Sequence[Value]) -> Jaxpr:
    options = _rules.placement.Options(tuple(vma.manual_sizes()), saves_bytes=False)
    return _rules.placement.place(jaxpr, list(map(is_linear_input, inputs)), options)


def edits() -> list[Edit]:
    return [
        every_primitive,
        gradient_marks,
        leave_axes_to_patch("jax._src.lax.control_flow.conditionals"),
        entry(BIND_RULES, jx.cond_p, bind_cond),
        wrap_entry(jx.checkpoint_rules, jx.cond_p, split_for_checkpoint),
        entry(BEFORE_TRANSPOSING, 3, place),
    ]


PATCH = Patch(
    name="cond-axes",
    summary="lax.cond and lax.switch whose predicate varies, or whose branches vary along different axes",
    symptom='a silently wrong gradient, a deadlock, or "cond branches must have equal output types"',
    requires={"jax": VMA},
    needs=("primitive-axes",),
    edits=edits,
    probe=devices_disagree,
    fails_with="got .*, not|psum inside the cond",
)
