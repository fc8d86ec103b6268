"""scan, whose carry finds its axes before the body is rewritten, so that this happens once.

JAX rewrites the body for every trial, which multiplies the time with each level of nesting.
"""

from __future__ import annotations

from jaxshim._edits import find
from jaxshim._patch import Patch
from jaxshim.patches._control_flow import type_scan
from jaxshim.patches._probing import data, expect, jax, lax, mapped
from jaxshim.patches.rep import _tracker


def probe() -> None:
    # The tangent's carry starts as zeros that nothing has cast.
    powers = mapped(lambda x, w: lax.scan(lambda c, _: (c * w, None), x, None, length=2)[0], shared=1)
    expect(jax.jit(jax.jacfwd(lambda w: powers(data(), w)))(3.0), 6 * data())


PATCH = Patch(
    name="scan-rule",
    summary="lax.scan with carries that start as constants, at any depth of nesting",
    symptom='"Scan carry input and output got mismatched replication types", or very slow tracing of nested scans',
    requires={"jax": _tracker.RELEASES},
    needs=("none-replication",),
    edits=lambda: _tracker.control_flow_rules(find("jax._src.lax.control_flow.loops:scan_p"), type_scan),
    probe=probe,
)
