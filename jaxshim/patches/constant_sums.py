"""psum of a Python number, such as a tile's length, inside uneven.shard_map.

JAX takes such a number to be the same on every device, and just multiplies it by their count.
A call whose number turns out to differ from tile to tile is traced again, as a real sum.
"""

from __future__ import annotations

import collections
import contextvars
import traceback
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

from jaxshim._edits import shadow
from jaxshim._lazy import lazy
from jaxshim._patch import Patch, Releases
from jaxshim.patches._context import setting
from jaxshim.patches._jaxprs import core
from jaxshim.patches._probing import data, expect, jax, jnp, lax, np

Result = TypeVar("Result")


class _Watch(NamedTuple):
    staged: Collection[Hashable]
    """The calls whose operands are made tracers. A call is known by its Python stack."""
    seen: dict[Hashable, list[Any]]


_watch: contextvars.ContextVar[_Watch | None] = contextvars.ContextVar("watch", default=None)


def trace_each(traces: Sequence[Callable[[], Result]]) -> list[Result]:
    staged: set[Hashable] = set()
    while True:
        results, watches = [], [_Watch(staged, collections.defaultdict(list)) for _ in traces]
        for trace, watch in zip(traces, watches):
            with setting(_watch, watch):
                results.append(trace())
        calls = {call for watch in watches for call in watch.seen}
        if staged - calls:
            raise ValueError("A psum of a number that depends on the tile cannot be inside jit. Pass it an array.")
        differing = {call for call in calls if len({tuple(w.seen[call]) for w in watches if call in w.seen}) > 1}
        if differing <= staged:
            return results
        staged |= differing


def flatten_operands(wrapped: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    leaves, structure = wrapped(*args, **kwargs)
    watch = _watch.get()
    if watch is None or any(isinstance(leaf, core.Tracer) for leaf in leaves):
        return leaves, structure
    call = tuple((frame.f_code, frame.f_lasti) for frame, _ in traceback.walk_stack(None) if _is_users(frame))
    watch.seen[call].append(tuple(np.asarray(leaf).tobytes() for leaf in leaves))
    return [lax.select(True, leaf, leaf) for leaf in leaves] if call in watch.staged else leaves, structure


def _is_users(frame: Any) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] not in ("jax", "jaxshim")


def probe() -> None:
    mesh, spec = jax.sharding.Mesh(np.array(jax.devices()[:4]), ("i",)), jax.sharding.PartitionSpec
    options = {"mesh": mesh, "in_specs": spec("i"), "out_specs": spec()}
    count = lazy("jaxshim.uneven").shard_map(lambda v: jnp.asarray(lax.psum(len(v), "i")), **options)
    expect(count(data()[:3]), 3)


PATCH = Patch(
    name="constant-sums",
    summary="psum of a tile's length inside uneven.shard_map; nothing else changes",
    symptom="uneven.shard_map refuses to run, since JAX would take psum(len(v)) for len(v) times the device count",
    requires={"jax": Releases("0.4.26")},
    needs=("cond-rule", "cond-axes"),
    edits=lambda: [shadow("jax._src.lax.parallel:tree_util", tree_flatten=flatten_operands)],
    probe=probe,
)
