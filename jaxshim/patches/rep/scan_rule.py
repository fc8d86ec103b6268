"""scan, whose carry finds its axes before the body is rewritten, so that this happens once.

JAX rewrites the body for every trial, which multiplies the time with each level of nesting.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jaxshim._engine.edits import wrap
from jaxshim._engine.patch import Patch
from jaxshim._jax.names import jx
from jaxshim._jax.releases import REP, jax, jnp, lax
from jaxshim._probing import data, expect, mapped
from jaxshim._rep import rewriting
from jaxshim._rep.rewriting import rep
from jaxshim._rules.control_flow import type_scan


def probe() -> None:
    def nest(x: Any, depth: int) -> Any:
        step = lambda c, _: (c + (nest(x, depth - 1) if depth else x), None)
        return lax.scan(step, jnp.zeros(1), None, length=1)[0]

    def count(wrapped: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        rewrites.append(wrapped)
        return wrapped(*args, **kwargs)

    rewrites: list[Any] = []
    undo = wrap(rep.home("rewrite"), count)()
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
    requires={"jax": REP},
    needs=("none-replication",),
    edits=lambda: rewriting.control_flow_rules(jx.scan_p, type_scan),
    probe=probe,
    fails_with="trial rewrites|mismatched replication",
)
