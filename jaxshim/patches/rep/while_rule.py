"""while_loop, whose carry varies wherever its body or its trip count does."""

from __future__ import annotations

from jaxshim._engine.patch import Patch
from jaxshim._jax.names import jx
from jaxshim._jax.releases import REP, lax
from jaxshim._probing import data, expect, mapped
from jaxshim._rep import rewriting
from jaxshim._rules.control_flow import type_while


def probe() -> None:
    grow = mapped(lambda x: lax.while_loop(lambda v: abs(v[0]) < 5, lambda v: v + v, x))
    expect(grow(data()), [8, -8, 6, -8])


PATCH = Patch(
    name="while-rule",
    summary="lax.while_loop, and lax.fori_loop with traced bounds",
    symptom='"No replication rule for while"',
    requires={"jax": REP},
    needs=("none-replication",),
    edits=lambda: rewriting.control_flow_rules(jx.while_p, type_while),
    probe=probe,
    fails_with="No replication rule for while",
)
