"""Cast a loop's differentiated constants before it, so that their gradients are summed once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jaxshim._edits import Edit, entry, uses
from jaxshim._lazy import lazy
from jaxshim._patch import Patch
from jaxshim.patches import _hoisting
from jaxshim.patches._jaxprs import NO_AXES, Axes, Params
from jaxshim.patches._probing import weight_in_loop
from jaxshim.patches.vma import _tracker
from jaxshim.patches.vma.loops import HOISTS

AD = "jax._src.interpreters.ad"
ad = lazy(AD)


def hoist(operands: Sequence[Any], params: Params) -> Sequence[Axes]:
    # A loop that was traced before differentiating is bound again, with these tracers.
    differentiated = [isinstance(operand, (ad.JVPTracer, ad.LinearizeTracer)) for operand in operands]
    if not any(differentiated):
        return ()
    return [axes if wanted else NO_AXES for axes, wanted in zip(_hoisting.before_scan(params), differentiated)]


def edits() -> list[Edit]:
    return [uses(f"{AD}:JVPTracer", f"{AD}:LinearizeTracer"), entry(HOISTS, "scan", hoist)]


PATCH = Patch(
    name="hoist-pvary",
    summary="one all-reduce after a loop's gradient, in place of one in every step",
    symptom="the gradient of a scan over replicated weights is slower with the check on",
    requires={"jax": _tracker.RELEASES},
    needs=("loop-axes",),
    edits=edits,
    probe=weight_in_loop,
)
