"""`jaxshim.collectives`: what a function communicates, read from its jaxpr."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxshim._engine.edits import apply_all
from jaxshim._hooks.gradients import gradient_marks
from jaxshim._jax import calls
from jaxshim._jax.holders import Kind, holder_of
from jaxshim._jax.jaxprs import byte_count, in_order, is_array, jaxprs_in_params, opened, with_abstract_leaves
from jaxshim._jax.lines import lines_of
from jaxshim._jax.names import jx
from jaxshim._jax.origins import name_of
from jaxshim._rules import primitives
from jaxshim._rules.gradients import is_added_sum

if TYPE_CHECKING:
    from jax._src.core import Jaxpr


class Collective(NamedTuple):
    primitive: str
    axes: tuple[Hashable, ...]
    bytes: int
    """What one device puts in, each time."""
    times: int | None
    """None inside a while loop. In a branch, it counts as if the branch were always taken."""
    line: str
    implicit: bool
    """Whether it is a sum that the check added."""


class Collectives(list[Collective]):
    def __repr__(self) -> str:
        cells = [Collective._fields]
        for row in self:
            times = "?" if row.times is None else str(row.times)
            axes = ",".join(map(str, row.axes))
            cells.append((row.primitive, axes, f"{row.bytes:,}", times, row.line, "yes" if row.implicit else "no"))
        widths = [max(map(len, column)) for column in zip(*cells)]
        pad = lambda line: (f"{cell:{side}{width}}" for cell, side, width in zip(line, "<<>><<", widths))
        return "\n".join("  ".join(pad(line)).rstrip() for line in cells)


def collectives(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Collectives:
    """List the collectives inside the shard_maps of `function`, which is only traced. It prints as a table."""
    undo = apply_all([gradient_marks])
    try:
        jaxpr = opened(with_abstract_leaves(function, args, kwargs))
    finally:
        undo()
    return Collectives(_rows(jx.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0], (), 1))


def _rows(jaxpr: Jaxpr, mesh_axes: Sequence[Hashable], times: int | None) -> Iterator[Collective]:
    for eqn in opened(jaxpr).eqns:
        name, holder = name_of(eqn.primitive), holder_of(eqn)
        if name != "xla_pmap" and (axes := primitives.exchange_axes(eqn, frozenset(mesh_axes))) and not holder:
            size = sum(byte_count(atom.aval) for atom in eqn.invars if is_array(atom.aval))
            line = "{}:{}".format(*lines_of(eqn.source_info)[0])
            shown = "psum" if name in primitives.SUMS else eqn.primitive.name
            yield Collective(shown, in_order(axes, mesh_axes), size, times, line, is_added_sum(eqn))
        inner_axes = {"shard_map": lambda p: calls.manual_sizes(p), "xla_pmap": lambda p: [p["axis_name"]]}
        added = inner_axes[name](eqn.params) if name in inner_axes else ()
        is_endless = times is None or holder and holder.kind is Kind.WHILE
        repeats = eqn.params["length"] if holder and holder.kind is Kind.SCAN else 1
        for inner in [held.jaxpr for held in holder.held] if holder else jaxprs_in_params(eqn.params):
            yield from _rows(inner, [*mesh_axes, *added], None if is_endless else (times or 0) * repeats)
