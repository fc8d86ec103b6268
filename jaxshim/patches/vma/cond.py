"""cond and switch: results are joined and vary with the index, and casts go before the branches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jaxshim._edits import Edit, entry
from jaxshim._patch import Patch
from jaxshim.patches import _hoisting
from jaxshim.patches._control_flow import type_cond
from jaxshim.patches._jaxprs import NO_AXES, Params
from jaxshim.patches._probing import devices_disagree
from jaxshim.patches.vma import _retyping, _tracker
from jaxshim.patches.vma._matching import leave_axes_to_patch
from jaxshim.patches.vma.primitives import BIND_RULES


def bind_cond(bind: Any, operands: Sequence[Any], params: Params) -> Any:
    typing = _retyping.typing_of(type_cond, operands, (NO_AXES, *_retyping.input_axes(params["branches"][0])), params)
    if typing.operands[0] and any(further := _hoisting.before_cond(typing.new_params(_retyping.retype))):
        typing = type_cond(_retyping.infer, [axes | more for axes, more in zip(typing.operands, further)], params)
    return _retyping.bind_typed(bind, operands, typing)


def edits() -> list[Edit]:
    return [leave_axes_to_patch("jax._src.lax.control_flow.conditionals"), entry(BIND_RULES, "cond", bind_cond)]


PATCH = Patch(
    name="cond-axes",
    summary="lax.cond and lax.switch whose predicate varies, or whose branches vary along different axes",
    symptom='a silently wrong gradient, a deadlock, or "cond branches must have equal output types"',
    requires={"jax": _tracker.RELEASES},
    needs=("primitive-axes",),
    edits=edits,
    probe=devices_disagree,
)
