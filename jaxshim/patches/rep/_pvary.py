"""A cast to varying for the old tracker, which learns what varies only after the body is traced.

JAX's pbroadcast would not do: it sums the gradient even of a value that varied already.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import Any

from jaxshim._lazy import lazy
from jaxshim.patches._jaxprs import describe_unknown_axes
from jaxshim.patches.rep import _tracker
from jaxshim.patches.rep._tracker import Rep, core, replicated, shard_map, varying

ad = lazy("jax.interpreters.ad")
batching = lazy("jax.interpreters.batching")
mlir = lazy("jax.interpreters.mlir")


def pvary(value: Any, axes: tuple[Hashable, ...]) -> Any:
    if hasattr(core, "get_axis_env"):  # from JAX 0.4.36
        bound = set(core.get_axis_env().axis_sizes)
    else:
        bound = {frame.name for frame in core.thread_local_state.trace_state.axis_env}
    if not bound - {core.no_axis_name}:
        return value
    return _primitive().bind(value, axes=axes, unbound=tuple(axis for axis in axes if axis not in bound))


@functools.cache
def _primitive() -> Any:
    primitive = core.Primitive("pvary_later")
    primitive.def_impl(lambda value, **_: value)
    primitive.def_abstract_eval(lambda aval, **_: aval)
    ad.deflinear2(primitive, lambda cotangent, _value, **_: [cotangent])
    batching.defvectorized(primitive)
    mlir.register_lowering(primitive, lambda _context, value, **_: [value])
    shard_map.register_check(primitive)(_check)
    shard_map.register_rewrite(primitive)(_rewrite)
    return primitive


def _check(mesh: Any, rep: Rep, *, axes: Sequence[Hashable], **_: Any) -> set[Hashable]:
    return replicated(mesh, [varying(mesh, [rep])[0].union(axes)])[0]


def _rewrite(mesh: Any, reps: Sequence[Rep], value: Any, *, axes: Sequence[Hashable], unbound: Any) -> Any:
    if unbound:
        raise ValueError(describe_unknown_axes(unbound, mesh.axis_names))
    cast = _tracker.cast(mesh, value, varying(mesh, reps)[0], frozenset(axes).intersection(mesh.axis_names))
    return [cast], [_check(mesh, *reps, axes=axes)]
