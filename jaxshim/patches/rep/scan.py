"""scan, whose carry finds its axes before the body is rewritten, so that this happens once.

JAX rewrites the body for every trial, which multiplies the time with each level of nesting.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jaxshim._edits import find, wrap
from jaxshim._patch import Patch
from jaxshim.patches._control_flow import type_scan
from jaxshim.patches._probing import data, expect, jax, jnp, lax, mapped
from jaxshim.patches.rep import _tracker


def probe() -> None:
    def nest(x: Any, depth: int) -> Any:
        step = lambda c, _: (c + (nest(x, depth - 1) if depth else x), None)
        return lax.scan(step, jnp.zeros(1), None, length=1)[0]

    def count(wrapped: Callable[..., Any], *args: Any) -> Any:
        rewrites.append(wrapped)
        return wrapped(*args)

    rewrites: list[Any] = []
    undo = wrap(f"{_tracker.MODULE}:_replication_rewrite_nomatch", count)()
    try:
        expect(jax.jit(mapped(lambda x: nest(x, 4)))(data()), data())
    finally:
        undo()
    if len(rewrites) > 25:
        raise AssertionError(f"five nested scans took {len(rewrites)} trial rewrites")


PATCH = Patch(
    name="scan-rule",
    summary="lax.scan with carries that start as constants, at any depth of nesting",
    symptom='"Scan carry input and output got mismatched replication types", or very slow tracing of nested scans',
    requires={"jax": _tracker.RELEASES},
    needs=("none-replication",),
    edits=lambda: _tracker.control_flow_rules(find("jax._src.lax.control_flow.loops:scan_p"), type_scan),
    probe=probe,
)
