"""Watch the collectives that JAX would settle while tracing, as if every tile had this one's shape.

It folds `psum(len(v))` to a multiple of `len(v)`, sizes an `all_gather` likewise, and gives each tile the
same weight in a `pmean`. The hooks are in place only while a body is traced. What they see is left in the
jaxpr, so it survives JAX's caches. What they do is part of those caches' key.
"""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxshim._engine.edits import Edit, Switch, assign, shadow, shared, wrap
from jaxshim._jax.context import setting
from jaxshim._jax.jaxprs import Axes, Value, as_axes
from jaxshim._jax.names import jx, watched
from jaxshim._jax.recording import Recording
from jaxshim._jax.releases import jax, lax, np
from jaxshim._rules import identities, primitives
from jaxshim.uneven._padding import pad, unpad

if TYPE_CHECKING:
    from jax._src.core import Primitive


class Constant(NamedTuple):
    """A call of psum on Python or NumPy numbers."""

    values: tuple[bytes, ...]
    ordinal: int | None
    """At the body's top level, whose Python always runs, which such call it is. Further in, None."""


class Gather(NamedTuple):
    axes: tuple[Hashable, ...]
    size: int


class Plan(NamedTuple):
    """What to do other than JAX does."""

    summed: frozenset[Constant] = frozenset()
    gathered: tuple[tuple[int, int, tuple[int, ...]], ...] = ()
    """The ordinal of an all_gather, the size to pad to, and each tile's true size."""


@dataclasses.dataclass
class Watch:
    plan: Plan
    axes: Axes
    """Those along which tiles differ."""
    top: Recording | None = None
    count: int = 0
    gathers: list[Gather] = dataclasses.field(default_factory=list)

    def is_at_top(self) -> bool:
        return self.top is not None and self.top.is_current()


_watch: contextvars.ContextVar[Watch | None] = contextvars.ContextVar("watch", default=None)
_lock = threading.Lock()


@contextlib.contextmanager
def watching(watch: Watch) -> Iterator[None]:
    with _lock:
        undo = _hooks()
    try:
        # The axis environment is in the key of every cache of traced functions, and this axis is never used.
        with setting(_watch, watch), watched.extend_axis_env([(("uneven", watch.plan.summed, watch.axes), 1)]):
            yield
    finally:
        with _lock:
            undo()


@shared
def _hooks() -> list[Edit]:
    return [
        shadow(watched.home("tree_util"), tree_flatten=_flatten_operands),
        wrap(watched.home("psum"), _psum_inside_jax),
        assign(f"{jx.home('all_gather_p')}.bind", _bind_all_gather),
    ]


def _flatten_operands(wrapped: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    leaves, structure = wrapped(*args, **kwargs)
    watch = _watch.get()
    if (
        watch is None
        or not leaves
        or not all(
            isinstance(x, (int, float, complex, np.ndarray, np.generic, jax.Array)) and not isinstance(x, jx.Tracer)
            for x in leaves
        )
    ):
        return leaves, structure
    is_at_top = watch.is_at_top()
    constant = Constant(tuple(np.asarray(leaf).tobytes() for leaf in leaves), watch.count if is_at_top else None)
    watch.count += is_at_top
    constant_p().bind(constant=constant)
    return [lax.select(True, leaf, leaf) for leaf in leaves] if constant in watch.plan.summed else leaves, structure


def _psum_inside_jax(wrapped: Callable[..., Any], x: Any, axis_name: Any, *args: Any, **kwargs: Any) -> Any:
    """JAX's own module calls psum for an axis's size and for a pmean. Users hold the function itself."""
    watch = _watch.get()
    if watch is None or type(x) is int and x == 1:
        with setting(_watch, None):
            return wrapped(x, axis_name, *args, **kwargs)
    axes, is_grouped = as_axes(axis_name), kwargs.get("axis_index_groups") is not None

    def weigh(leaf: Value) -> Value:
        return (
            weigh_p().bind(leaf, site=Site(axes, is_grouped), is_transposed=False)
            if isinstance(leaf, jx.Tracer)
            else leaf
        )

    return wrapped(jax.tree_util.tree_map(weigh, x) if axes & watch.axes else x, axis_name, *args, **kwargs)


def _bind_all_gather(_: Switch) -> Callable[..., Value]:
    def bind(x: Value, **params: Any) -> Value:
        watch, plain = (
            _watch.get(),
            functools.partial(jx.Primitive.bind if jx.trace_ctx else type(jx.all_gather_p).bind, jx.all_gather_p),
        )
        if watch is None or not params["tiled"] or params["axis_index_groups"] or not watch.is_at_top():
            return plain(x, **params)
        dimension, names = params["all_gather_dimension"], params["axis_name"]
        names = names if isinstance(names, tuple) else (names,)
        plans = [(width, sizes) for ordinal, width, sizes in watch.plan.gathered if ordinal == len(watch.gathers)]
        watch.gathers.append(Gather(names, x.shape[dimension]))
        with setting(_watch, None):  # Transformations bind it again.
            for width, sizes in plans:
                padded = pad(x, (*x.shape[:dimension], width, *x.shape[dimension + 1 :]))
                return unpad(plain(padded, **params), dimension, sizes)
            return plain(x, **params)

    return bind


@functools.cache
def constant_p() -> Primitive:
    """Stands where a psum of numbers was. Its effect keeps JAX from dropping it."""

    class Noted(watched.Effect):  # type: ignore[misc, name-defined]
        pass

    for allowed in (watched.in_control_flow, watched.in_checkpoint, watched.in_custom_derivatives, watched.in_lowering):
        allowed.add_type(Noted)
    primitive, effect = jx.Primitive("constant_sum"), Noted()
    primitive.multiple_results = True
    primitive.def_impl(lambda **_: [])
    primitive.def_effectful_abstract_eval(lambda **_: ([], {effect}))
    jx.register_lowering(primitive, lambda _context, **_: [])
    primitives.OWN.add(primitive)
    primitives.HARMLESS_EFFECTS.add(effect)
    return primitive


@dataclasses.dataclass(eq=False)
class Site:
    """A call of pmean."""

    axes: Axes
    is_grouped: bool


@functools.cache
def weigh_p() -> Primitive:
    """Multiplies the operand of a pmean by its tile's weight, which is settled once all tiles are traced."""

    def transpose(cotangent: Value, _: Any, *, site: Site, is_transposed: bool) -> list[Value]:
        return [
            cotangent if isinstance(cotangent, jx.Zero) else weigh_p().bind(cotangent, site=site, is_transposed=True)
        ]

    return identities.identity("weigh", lambda aval, **_: aval, transpose)
