"""custom_linear_solve: the unknown varies wherever its operator does, and nowhere else.

JAX's rule overlooks the jaxprs, so one problem that the devices share through a psum counts once for each.
"""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

from jaxshim._engine.edits import Edit, wrap_entry
from jaxshim._engine.patch import Patch
from jaxshim._jax.jaxprs import Value
from jaxshim._jax.marks import marking
from jaxshim._jax.names import jx
from jaxshim._jax.releases import REP, jax, lax
from jaxshim._probing import data, expect, gradient
from jaxshim._rep import rewriting
from jaxshim._rep.rewriting import Rep, replicated, varying
from jaxshim._rules import solves

if TYPE_CHECKING:
    from jax.sharding import Mesh


def check(mesh: Mesh, *reps: Rep, **params: Any) -> list[set[Hashable]]:
    return replicated(mesh, solves.type_solve(rewriting.CheckRep(mesh, True), varying(mesh, reps), params).results)


def rewrite(mesh: Mesh, reps: Sequence[Rep], *operands: Value, **params: Any) -> Any:
    _, is_transposable = solves.unknown_axes(rewriting.CheckRep(mesh), varying(mesh, reps), params)
    with contextlib.nullcontext() if is_transposable else marking(solves.Untransposable()):
        return rewriting.rewrite_by(solves.type_solve, jx.linear_solve_p, mesh, reps, *operands, **params)


def edits() -> list[Edit]:
    return [
        *rewriting.rules(jx.linear_solve_p, check, rewrite),
        wrap_entry(jx.transposes, jx.linear_solve_p, solves.transpose),
    ]


def probe() -> None:
    def body(x: Value, w: Value) -> Value:
        return x * jax.scipy.sparse.linalg.cg(lambda v: lax.psum(x * x * v, "i"), w[None])[0]

    expect(gradient(body)(1.0), data().sum() / (data() ** 2).sum())


PATCH = Patch(
    name="solver-rule",
    summary="lax.custom_linear_solve, and so cg and its kin, with a psum in their operator",
    symptom='a silently wrong gradient, or "No replication rule for custom_linear_solve"',
    requires={"jax": REP},
    needs=("default-rule", "reduction-rules", "while-rule", "cond-rule", "while-sharding"),
    edits=edits,
    probe=probe,
    fails_with="got .*, not|No replication rule|Inconsistent while sharding",
)
