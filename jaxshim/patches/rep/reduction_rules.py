"""psum, pmax and pmin: of replicated values, and within groups, where the result still varies."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

from jaxshim._engine.edits import Edit
from jaxshim._engine.patch import Patch
from jaxshim._jax.jaxprs import Value, as_axes, bind
from jaxshim._jax.marks import marking
from jaxshim._jax.names import jx
from jaxshim._jax.releases import REP
from jaxshim._probing import reduce_in_groups
from jaxshim._rep import rewriting
from jaxshim._rep.rewriting import varying

if TYPE_CHECKING:
    from jax._src.core import Primitive
    from jax.sharding import Mesh


def rewrite(
    primitive: Primitive, mesh: Mesh, reps: Sequence[set[Hashable]], *operands: Value, **params: Any
) -> tuple[Any, Any]:
    named = as_axes(params["axes"]) & frozenset(mesh.axis_names)
    widened = [rewriting.pvary(mesh, x, axes, named) for x, axes in zip(operands, varying(mesh, reps))]
    if primitive is jx.psum_p and params["axis_index_groups"] is None:
        if others := tuple(axis for axis in params["axes"] if axis not in named):  # those of a vmap
            widened = bind(primitive, widened, {**params, "axes": others})
            params = {**params, "axes": tuple(axis for axis in params["axes"] if axis in named)}
        if not named:
            return widened, list(reps)
        primitive = jx.psum_invariant_p  # whose transpose is a pbroadcast
    with marking(rewriting.Rewritten()):
        return bind(primitive, widened, params), rewriting.check_reduction(mesh, *reps, **params)


def edits() -> list[Edit]:
    rules = lambda p: rewriting.rules(p, rewriting.check_reduction, functools.partial(rewrite, p))
    return [*rules(jx.psum_p), *rules(jx.pmax_p), *rules(jx.pmin_p)]


PATCH = Patch(
    name="reduction-rules",
    summary="psum, pmax and pmin with axis_index_groups, or of replicated values",
    symptom='NotImplementedError from psum, "No replication rule for pmax", or a grouped pmax taken as replicated',
    requires={"jax": REP},
    needs=("none-replication",),
    edits=edits,
    probe=reduce_in_groups,
    fails_with="NotImplementedError",
)
