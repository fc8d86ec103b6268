"""What custom_jvp and custom_vjp share. Their rules run on the rewrite's tracers, which know their axes.

Code after a call is typed from the function alone, so a rule's results must vary as the function's do.
"""

from __future__ import annotations

import types
from collections.abc import Callable, Generator, Sequence
from typing import Any

from jaxshim._lazy import lazy
from jaxshim.patches._jaxprs import Axes
from jaxshim.patches.rep import _tracker
from jaxshim.patches.rep._tracker import replicated, shard_map, varying

ad_util = lazy("jax._src.ad_util")
lu = lazy("jax._src.linear_util")


def around(function: Any, after: Callable[[Sequence[Any], Sequence[Any], Axes], Sequence[Any]]) -> Any:
    """Let a WrappedFun's caller have `after(args, results, the axes that it summed along)` for its results."""

    def steps(*args: Any) -> Generator[Any, Any, None]:
        with _tracker.watching_sums() as summed:
            results = yield untraced(args), {}
        yield after(args, results, frozenset(summed))

    return lu.transformation(steps)(function)


def untraced(args: Sequence[Any]) -> list[Any]:
    """Rules must see zeros, and the flags that tell of them, as they are."""
    plain = (ad_util.SymbolicZero, bool)
    return [x.val if isinstance(x, shard_map.RewriteTracer) and isinstance(x.val, plain) else x for x in args]


def axes_of(mesh: Any, values: Sequence[Any]) -> tuple[Axes, ...]:
    return varying(mesh, [x.rep if isinstance(x, shard_map.RewriteTracer) else None for x in values])


def typed_as(trace: Any, value: Any, axes: Axes) -> Any:
    if not isinstance(value, ad_util.SymbolicZero):
        value = _tracker.cast(trace.mesh, value, axes_of(trace.mesh, [value])[0], axes)
    inner = value.val if isinstance(value, shard_map.RewriteTracer) else value
    return shard_map.RewriteTracer(trace, *replicated(trace.mesh, [axes]), inner)


def recording(mesh: Any, function: Any) -> tuple[Any, list[Axes]]:
    """The list gets the axes of the function's results, if JAX runs the function and not just its rule."""
    recorded: list[Axes] = []

    def record(_args: Any, results: Sequence[Any], _summed: Axes) -> Sequence[Any]:
        recorded[:] = axes_of(mesh, results)
        return results

    return around(function, record), recorded


def binding(primitive: Any, symbolic_zeros: bool) -> Any:
    """JAX's methods refuse the flag, so it goes round them."""
    return types.SimpleNamespace(bind=lambda *a, **p: primitive.bind(*a, **{**p, "symbolic_zeros": symbolic_zeros}))
