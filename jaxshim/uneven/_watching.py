"""What to do with the collectives that JAX would settle while tracing, as if every tile had this one's shape.

It folds `psum(len(v))` to a multiple of `len(v)`, sizes an `all_gather` likewise, and gives each tile the
same weight in a `pmean`. The patch `constant-sums` shows each of them to the current watch. What the watch sees
is left in the jaxpr, so it survives JAX's caches. What it does is part of those caches' key.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxshim._jax.identities import identity
from jaxshim._jax.jaxprs import Axes, Params, Value, as_axes
from jaxshim._jax.marks import Flag, Mark, marking
from jaxshim._jax.modes import WATCH, setting
from jaxshim._jax.names import jx
from jaxshim._jax.recording import Recording
from jaxshim._jax.releases import jax, lax, np
from jaxshim.uneven._padding import pad, unpad

if TYPE_CHECKING:
    from jax._src.core import Primitive


class AllRows(Flag):
    """On the all_gather of uneven rows, and on the padding around it."""


class Offset(Mark):
    """On what `uneven.offset` computes."""

    def __init__(self, axes: tuple[Hashable, ...], length: int) -> None:
        self.axes, self.length = axes, length


class Constant(NamedTuple):
    """A call of psum on Python or NumPy numbers."""

    values: tuple[bytes, ...]
    ordinal: int | None
    """At the body's top level, whose Python always runs, which such call it is. Further in, None."""


class Gather(NamedTuple):
    axes: tuple[Hashable, ...]
    size: int


class Corrections(NamedTuple):
    """What to do other than JAX does."""

    summed: frozenset[Constant] = frozenset()
    gathered: tuple[tuple[int, int, tuple[int, ...]], ...] = ()
    """The ordinal of an all_gather, the size to pad to, and each tile's true size."""


@dataclasses.dataclass(eq=False)
class Site:
    """A call of pmean."""

    axes: Axes
    is_grouped: bool


class Watch:
    def __init__(self, corrections: Corrections, axes: Axes) -> None:
        """Tiles differ along `axes`."""
        self._corrections, self._axes, self._count = corrections, axes, 0
        self.top: Recording | None = None
        self.gathers: list[Gather] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        # The axis environment is in the key of every cache of traced functions, and this axis is never used.
        with setting(WATCH, self), jx.extend_axis_env([(("uneven", self._corrections.summed, self._axes), 1)]):
            yield

    def _is_at_top(self) -> bool:
        return self.top is not None and self.top.is_current()

    def sum_numbers(self, marker: Primitive, numbers: Sequence[Value]) -> Sequence[Value]:
        """What a psum should take in their place. The marker is left where it stood."""
        ordinal = self._count if self._is_at_top() else None
        constant = Constant(tuple(np.asarray(each).tobytes() for each in numbers), ordinal)
        self._count += ordinal is not None
        marker.bind(constant=constant)
        return [lax.select(True, each, each) for each in numbers] if constant in self._corrections.summed else numbers

    def average(self, tree: Any, axis_name: object, is_grouped: bool) -> Any:
        """What a pmean should take in its place."""
        axes = as_axes(axis_name)
        weigh = lambda x: weigh_p().bind(x, site=Site(axes, is_grouped), is_transposed=False)
        is_weighed = lambda x: isinstance(x, jx.Tracer) and axes & self._axes
        return jax.tree_util.tree_map(lambda x: weigh(x) if is_weighed(x) else x, tree)

    def gather(self, bind: Callable[..., Value], x: Value, params: Params) -> Value:
        if not params["tiled"] or params["axis_index_groups"] or not self._is_at_top():
            return bind(x, **params)
        dimension, names = params["all_gather_dimension"], params["axis_name"]
        width, sizes = {n: (width, sizes) for n, width, sizes in self._corrections.gathered}.get(
            len(self.gathers), (0, None)
        )
        self.gathers.append(Gather(names if isinstance(names, tuple) else (names,), x.shape[dimension]))
        with setting(WATCH, None):  # Transformations bind it again.
            if sizes is None:
                return bind(x, **params)
            with marking(AllRows()):
                padded = pad(x, (*x.shape[:dimension], max(x.shape[dimension], width), *x.shape[dimension + 1 :]))
                return unpad(bind(padded, **params), dimension, sizes)


@functools.cache
def weigh_p() -> Primitive:
    """Multiplies the operand of a pmean by its tile's weight, which is settled once all tiles are traced."""

    def transpose(cotangent: Value, _: Any, *, site: Site, is_transposed: bool) -> list[Value]:
        if isinstance(cotangent, jx.Zero):
            return [cotangent]
        return [weigh_p().bind(cotangent, site=site, is_transposed=True)]

    return identity("weigh", lambda aval, **_: aval, transpose)
