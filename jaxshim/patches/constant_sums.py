"""What uneven.shard_map needs of JAX. Its hooks, in `uneven/_watching.py`, are in place only while it traces.

A derivative rule that cannot be traced beforehand may bring a collective into one of its switches. That
would hang, so it is refused when it is lowered.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from jaxshim._engine.edits import Edit, entry, wrap_entry
from jaxshim._engine.patch import Patch
from jaxshim._jax.jaxprs import equations
from jaxshim._jax.marks import current_marks, line_of
from jaxshim._jax.names import Names, jx, watched
from jaxshim._jax.releases import EVERY, jnp, lax, lazy
from jaxshim._probing import data, expect, mesh_of, spec
from jaxshim._rules import primitives
from jaxshim._rules.branches import Apart

if TYPE_CHECKING:
    from jax._src.core import Jaxpr


names = Names(lowerings="interpreters.mlir:_lowerings")


def lower(wrapped: Callable[..., Any], *args: Any, branches: Sequence[Jaxpr], **params: Any) -> Any:
    for mark in current_marks(Apart):
        for eqn in (eqn for branch in branches for eqn in equations(branch)):
            if primitives.exchange_axes(eqn.primitive, eqn.params, mark.axes):
                raise ValueError(
                    f"uneven.shard_map cannot place the {eqn.primitive} at {line_of(eqn.source_info)} safely: a custom "
                    "derivative applies it where the tiles differ. Call it outside that rule."
                )
    return wrapped(*args, branches=branches, **params)


def guard(rule: Any) -> Any:
    """From JAX 0.7, the table holds each rule in a record."""
    return dataclasses.replace(rule, rule=functools.partial(lower, rule.rule))


def edits() -> list[Edit]:
    is_record = dataclasses.is_dataclass(rule := names.lowerings[jx.cond_p])
    table = names.lowerings
    return [jx, watched, entry(table, jx.cond_p, guard(rule)) if is_record else wrap_entry(table, jx.cond_p, lower)]


def probe() -> None:
    options = {"mesh": mesh_of(i=4), "in_specs": spec("i"), "out_specs": spec()}
    count = lazy("jaxshim.uneven").shard_map(lambda v: jnp.asarray(lax.psum(len(v), "i")), **options)
    expect(count(data()[:3]), 3)


PATCH = Patch(
    name="constant-sums",
    summary="psum of a tile's length, pmean and all_gather inside uneven.shard_map; nothing else changes",
    symptom="uneven.shard_map refuses to run, since JAX would take psum(len(v)) for len(v) times the device count",
    requires={"jax": EVERY},
    needs=("cond-rule", "cond-axes"),
    edits=edits,
    probe=probe,
    fails_with="PatchError",
)
