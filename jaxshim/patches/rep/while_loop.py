"""while_loop, whose carry varies wherever its body or its trip count does."""

from __future__ import annotations

from jaxshim._edits import find
from jaxshim._patch import Patch
from jaxshim.patches._control_flow import type_while
from jaxshim.patches._probing import data, expect, lax, mapped
from jaxshim.patches.rep import _tracker


def probe() -> None:
    grow = mapped(lambda x: lax.while_loop(lambda v: abs(v[0]) < 5, lambda v: v + v, x))
    expect(grow(data()), [8, -8, 6, -8])


PATCH = Patch(
    name="while-rule",
    summary="lax.while_loop, and lax.fori_loop with traced bounds",
    symptom='"No replication rule for while"',
    requires={"jax": _tracker.RELEASES},
    needs=("none-replication",),
    edits=lambda: _tracker.control_flow_rules(find("jax._src.lax.control_flow.loops:while_p"), type_while),
    probe=probe,
)
