"""cond, switch and platform_dependent.

The rule that JAX ships from 0.4.36 is replaced too: it casts inside the branches, so its
gradient deadlocks when devices disagree.
"""

from __future__ import annotations

from collections.abc import Sequence

from jaxshim._edits import Edit, entry, find
from jaxshim._patch import Patch
from jaxshim.patches import _hoisting
from jaxshim.patches._control_flow import type_cond
from jaxshim.patches._jaxprs import Axes, Params
from jaxshim.patches._probing import devices_disagree
from jaxshim.patches.rep import _tracker


def hoist(operands: Sequence[Axes], params: Params) -> Sequence[Axes]:
    return _hoisting.before_cond(params) if operands[0] else ()


def edits() -> list[Edit]:
    cond = find("jax._src.lax.control_flow.conditionals:cond_p")
    return [*_tracker.control_flow_rules(cond, type_cond), entry(_tracker.HOISTS, "cond", hoist)]


PATCH = Patch(
    name="cond-rule",
    summary="lax.cond, lax.switch and lax.platform_dependent",
    symptom='"No replication rule for cond", or a gradient that hangs when devices take different branches',
    requires={"jax": _tracker.RELEASES},
    needs=("none-replication", "default-rule"),
    edits=edits,
    probe=devices_disagree,
)
