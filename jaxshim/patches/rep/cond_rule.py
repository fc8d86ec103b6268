"""cond, switch and platform_dependent.

The rule that JAX ships from 0.4.36 is replaced too: it leaves each pbroadcast inside the branches, so its
gradient deadlocks when devices disagree.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from jaxshim import _rules
from jaxshim._engine.edits import Edit
from jaxshim._engine.patch import Patch
from jaxshim._hooks.calls import every_call
from jaxshim._jax.jaxprs import Params, Value, call, is_differentiable, trace, type_of
from jaxshim._jax.marks import marking
from jaxshim._jax.modes import BODY, BRANCH_RULES, setting
from jaxshim._jax.names import jx
from jaxshim._jax.releases import REP, is_at_least
from jaxshim._probing import devices_disagree
from jaxshim._rep import custom_rules, rewriting
from jaxshim._rep.rewriting import Rep, varying
from jaxshim._rules.control_flow import Check, Types, Typing, type_cond

if TYPE_CHECKING:
    from jax.sharding import Mesh


def type_widened(check: Check, operands: Types, params: Params) -> Typing:
    """A pbroadcast inside a branch would become a psum that only some devices reach."""
    index, pairs = operands[0], zip(operands[1:], params["branches"][0].in_avals)
    return type_cond(
        check, (index, *(axes | index if is_differentiable(aval) else axes for axes, aval in pairs)), params
    )


def may_save_bytes() -> bool:
    """On a partly manual mesh, the oldest XLA aborts on a replicated operand that was computed just before a cond."""
    body = BODY.get()
    return is_at_least("0.4.32") or body is None or not body.is_partly_manual


def rewrite(mesh: Mesh, reps: Sequence[Rep], *operands: Value, **params: Any) -> tuple[list[Value], list[Any]]:
    (index, *inputs), jaxprs = varying(mesh, reps), params["branches"]
    live = [is_differentiable(v.aval) and not index <= axes for v, axes in zip(jaxprs[0].jaxpr.invars, inputs)]
    own_types: dict[int, _rules.backward.Forward] = {}
    if any(live):
        branches = [
            _rules.branches.Branch(jaxpr, inputs, live, index, mesh.shape, may_save_bytes()) for jaxpr in jaxprs
        ]
        if any(branch.has_moved_work for branch in branches):
            jaxpr = trace(functools.partial(_rules.branches.cond_after, branches), map(type_of, operands))
            jaxpr, results = rewriting.rewritten(mesh, jaxpr, reps)
            return call(jaxpr, *operands), results
        own_types = {key: types for jaxpr in jaxprs for key, types in custom_rules.types_in(mesh, jaxpr, inputs)}
    mark = marking(_rules.linear_jaxprs.Varying()) if index else contextlib.nullcontext()
    with setting(BRANCH_RULES, {**own_types, **BRANCH_RULES.get()}), mark:
        return rewriting.rewrite_by(type_widened, jx.cond_p, mesh, reps, *operands, **params)


def edits() -> list[Edit]:
    return [every_call, *rewriting.rules(jx.cond_p, functools.partial(rewriting.check_by, type_cond), rewrite)]


PATCH = Patch(
    name="cond-rule",
    summary="lax.cond, lax.switch and lax.platform_dependent",
    symptom='"No replication rule for cond", or a gradient that hangs when devices take different branches',
    requires={"jax": REP},
    needs=("none-replication", "default-rule"),
    edits=edits,
    probe=devices_disagree,
    fails_with="No replication rule for cond|psum inside the cond|got .*, not|branches",
)
