"""psum, pmax and pmin: of replicated values, and within groups, where the result still varies."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from jaxshim._edits import Edit, find, uses
from jaxshim._patch import Patch
from jaxshim.patches._jaxprs import as_axes
from jaxshim.patches._probing import reduce_in_groups
from jaxshim.patches.rep import _tracker
from jaxshim.patches.rep._tracker import MODULE, shard_map
from jaxshim.patches.rep.constants import reduction


def rewrite(primitive: Any, mesh: Any, reps: Sequence[Any], *operands: Any, **params: Any) -> tuple[Any, Any]:
    named = as_axes(params["axes"]) & frozenset(mesh.axis_names)
    cast = [_tracker.cast(mesh, x, axes, named) for x, axes in zip(operands, _tracker.varying(mesh, reps))]
    if primitive.name == "psum" and params["axis_index_groups"] is None:
        primitive = shard_map.psum2_p  # whose transpose is a cast
        _tracker.note_sum(named)
    return _tracker.bind(primitive, cast, params), reduction(mesh, *reps, **params)


def edits() -> list[Edit]:
    primitives = [find(f"jax._src.lax.parallel:{name}_p") for name in ("psum", "pmax", "pmin")]
    rules = [edit for p in primitives for edit in _tracker.rules(p, reduction, functools.partial(rewrite, p))]
    return [uses(f"{MODULE}:psum2_p", f"{MODULE}:pbroadcast"), *rules]


PATCH = Patch(
    name="reduction-rules",
    summary="psum, pmax and pmin with axis_index_groups, or of replicated values",
    symptom='NotImplementedError from psum, "No replication rule for pmax", or a grouped pmax taken as replicated',
    requires={"jax": _tracker.RELEASES},
    needs=("none-replication",),
    edits=edits,
    probe=reduce_in_groups,
)
