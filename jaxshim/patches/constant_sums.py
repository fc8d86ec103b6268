"""What uneven.shard_map needs of JAX: to see the collectives that JAX would settle while it traces.

A derivative rule that cannot be traced beforehand may also bring a collective into one of its switches. That
would hang, so it is refused when it is lowered.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from jaxshim._engine.edits import Edit, Switch, assign, shadow, wrap
from jaxshim._engine.patch import Patch
from jaxshim._hooks.lowering import wrap_lowering
from jaxshim._jax.identities import constant_p
from jaxshim._jax.jaxprs import Value, equations
from jaxshim._jax.lines import line_of
from jaxshim._jax.marks import Apart, current_marks
from jaxshim._jax.modes import WATCH, setting
from jaxshim._jax.names import Names, jx
from jaxshim._jax.releases import EVERY, jax, jnp, lax, lazy, np
from jaxshim._probing import data, expect, mesh_of, spec
from jaxshim._rules import primitives

if TYPE_CHECKING:
    from jax._src.core import Jaxpr

MODULE = "jax._src.lax.parallel"
names = Names(all_gather_p="lax.parallel:all_gather_p")


def flatten_operands(wrapped: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    leaves, structure = wrapped(*args, **kwargs)
    if (watch := WATCH.get()) is None:
        return leaves, structure
    is_number = lambda x: isinstance(x, (int, float, complex, np.ndarray, np.generic, jax.Array))
    are_numbers = leaves and all(is_number(x) and not isinstance(x, jx.Tracer) for x in leaves)
    return watch.sum_numbers(constant_p(), leaves) if are_numbers else leaves, structure


def psum_inside_jax(wrapped: Callable[..., Any], x: Any, axis_name: Any, *args: Any, **kwargs: Any) -> Any:
    """JAX's own module calls psum for an axis's size and for a pmean. Users hold the function itself."""
    if (watch := WATCH.get()) is None:
        return wrapped(x, axis_name, *args, **kwargs)
    if type(x) is int and x == 1:
        with setting(WATCH, None):
            return wrapped(x, axis_name, *args, **kwargs)
    return wrapped(watch.average(x, axis_name, kwargs.get("axis_index_groups") is not None), axis_name, *args, **kwargs)


def bind_all_gather(switch: Switch) -> Callable[..., Value]:
    def bind(x: Value, **params: Any) -> Value:
        plain = functools.partial(type(names.all_gather_p).bind, names.all_gather_p)
        return watch.gather(plain, x, params) if switch and (watch := WATCH.get()) else plain(x, **params)

    return bind


def lower(wrapped: Callable[..., Any], *args: Any, branches: Sequence[Jaxpr], **params: Any) -> Any:
    for mark in current_marks(Apart):
        for eqn in (eqn for branch in branches for eqn in equations(branch)):
            if primitives.exchange_axes(eqn, mark.axes):
                raise ValueError(
                    f"uneven.shard_map cannot place the {eqn.primitive} at {line_of(eqn.source_info)} safely: a custom "
                    "derivative applies it where the tiles differ. Call it outside that rule."
                )
    return wrapped(*args, branches=branches, **params)


def edits() -> list[Edit]:
    return [
        names,
        shadow(f"{MODULE}:tree_util", tree_flatten=flatten_operands),
        wrap(f"{MODULE}:psum", psum_inside_jax),
        assign(f"{MODULE}:all_gather_p.bind", bind_all_gather),
        wrap_lowering(jx.cond_p, lower),
    ]


def probe() -> None:
    """It goes past the public function, which would only say that this patch is off."""
    count = lambda v: v * 0 + jnp.asarray(lax.psum(len(v), "i"))
    options = {"mesh": mesh_of(i=4), "in_specs": spec("i"), "out_specs": spec("i")}
    expect(lazy("jaxshim.uneven._mapping").map_tiles(count, required=(), **options)(data()[:3]), [3, 3, 3])


PATCH = Patch(
    name="constant-sums",
    summary="psum of a tile's length, pmean and all_gather inside uneven.shard_map; nothing else changes",
    symptom="uneven.shard_map refuses to run, since JAX would take psum(len(v)) for len(v) times the device count",
    requires={"jax": EVERY},
    needs=("cond-rule", "cond-axes", "while-sharding"),
    edits=edits,
    probe=probe,
    fails_with=r"got \[4\. 4\. 4\.\]|No replication rule for cond|branches must have|varying manual axes",
)
