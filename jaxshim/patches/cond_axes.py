"""cond and switch: results are joined and vary with the index, and no psum of a gradient stays in a branch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from jaxshim._engine.edits import Edit, entry
from jaxshim._engine.patch import Patch
from jaxshim._jax import vma
from jaxshim._jax.jaxprs import NO_AXES, Params, Value
from jaxshim._jax.names import jx
from jaxshim._jax.releases import VMA
from jaxshim._jax.vma import axes_of
from jaxshim._probing import devices_disagree
from jaxshim._rules import gradients, placement
from jaxshim._rules.branches import Branch, cond_after
from jaxshim._rules.control_flow import type_cond
from jaxshim._vma import retyping
from jaxshim._vma.binding import BIND_RULES, Bind, every_primitive, leave_axes_to_patch

if TYPE_CHECKING:
    from jax._src.core import Jaxpr


def bind_cond(bind: Bind, operands: Sequence[Value], params: Params) -> Any:
    index, recorded = axes_of(operands[0]), vma.input_axes(params["branches"][0])
    # A cond that was traced before differentiating is bound again, with these tracers.
    live = [isinstance(x, (jx.JVPTracer, jx.LinearizeTracer)) and not index <= axes_of(x) for x in operands[1:]]
    if any(live) and bind.__self__ is jx.cond_p:
        inputs = list(map(axes_of, operands[1:]))
        branches = [Branch(jaxpr, inputs, live, index, vma.manual_sizes()) for jaxpr in params["branches"]]
        if any(branch.moved for branch in branches):
            return cond_after(branches, *operands)
    return retyping.bind_typed(type_cond, (NO_AXES, *recorded), bind, operands, params)


def place(jaxpr: Jaxpr, linear: Sequence[bool]) -> Jaxpr:
    return placement.place(jaxpr, linear, placement.Options(tuple(vma.manual_sizes()), saves_bytes=False))


def edits() -> list[Edit]:
    return [
        every_primitive,
        gradients.gradient_marks,
        leave_axes_to_patch("jax._src.lax.control_flow.conditionals"),
        entry(BIND_RULES, jx.cond_p, bind_cond),
        entry(gradients.PLACEMENT, "safe", place),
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
