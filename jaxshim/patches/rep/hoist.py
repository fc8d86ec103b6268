"""Cast a loop's constants before it, so that their gradients are summed once."""

from __future__ import annotations

from jaxshim._edits import entry
from jaxshim._patch import Patch
from jaxshim.patches import _hoisting
from jaxshim.patches._probing import weight_in_loop
from jaxshim.patches.rep import _tracker

PATCH = Patch(
    name="hoist-pbroadcast",
    summary="one all-reduce after a loop's gradient, in place of one in every step",
    symptom="the gradient of a scan over replicated weights is slower with the check on",
    requires={"jax": _tracker.RELEASES},
    needs=("scan-rule",),
    edits=lambda: [entry(_tracker.HOISTS, "scan", lambda _, params: _hoisting.before_scan(params))],
    probe=weight_in_loop,
)
