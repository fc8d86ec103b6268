"""A shard_map under `vmap(spmd_axis_name=...)`, which splits the batch along a mesh axis.

JAX splits only the operands, so a batched value that the body closes over must become one. And `check_rep`
has rewritten the body before the batch was split, so it must be rewritten once more.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from jaxshim._api import shard_map
from jaxshim._engine.edits import Edit, entry, wrap
from jaxshim._engine.edits import around as around_function
from jaxshim._engine.patch import Patch
from jaxshim._jax import calls
from jaxshim._jax.jaxprs import (
    NO_AXES,
    Value,
    as_axes,
    closure_converted,
)
from jaxshim._jax.names import Names, jx, target
from jaxshim._jax.recording import is_staging
from jaxshim._jax.releases import EVERY, has_vma, is_at_least, jax, np
from jaxshim._probing import (
    data,
    expect,
    mesh_of,
    spec,
)
from jaxshim._rep import rewriting

if TYPE_CHECKING:
    from jax._src.core import Primitive
    from jax._src.linear_util import WrappedFun
    from jax.sharding import Mesh


names = Names(rewrite="shard_map:_efficient_transpose_rewrite_nomatch -0.6")


def is_batch_split() -> bool:
    if jx.get_axis_env:
        return bool(jx.get_axis_env().spmd_axis_names)
    return any(main.payload.get("spmd_axis_name") for main in jx.thread_local_state.trace_state.trace_stack.stack)


def run(mapped: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if is_batch_split():
        # An eager body may need the value of an argument, which tracing would hide.
        with contextlib.suppress(*([] if is_staging() else [jax.errors.ConcretizationTypeError])):
            return closure_converted(lambda: mapped(*args, **kwargs))
    return mapped(*args, **kwargs)


def make_map(wrapped: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return around_function(wrapped(*args, **kwargs), run)


def batch(wrapped: Any, prim: Primitive, fun: WrappedFun, in_tracers: Sequence[Value], *args: Any, **params: Any) -> Any:
    vmap, mesh = wrapped.__self__, params["mesh"]
    split = vmap.axis_data.spmd_name if is_at_least("0.4.36") else vmap.spmd_axis_name
    if split and params["rewrite"]:
        dimensions = [vmap.to_batch_info(x)[1] if is_at_least("0.4.36") else x.batch_dim for x in in_tracers]
        batched = [NO_AXES if dimension is None else as_axes(split) for dimension in dimensions]
        axes = [calls.mentioned(names) | more for names, more in zip(params["in_names"], batched)]
        fun, _ = names.rewrite(fun, mesh, rewriting.replicated(mesh, axes))
    return wrapped(prim, fun, in_tracers, *args, **params)


def rewrite_pbroadcast(mesh: Mesh, reps: Sequence[rewriting.Rep], *operands: Value, axes: Any, **_: Any) -> tuple[Any, Any]:
    """In a second rewrite, its operand may vary already."""
    have = rewriting.varying(mesh, reps)
    results = [rewriting.pvary(mesh, x, each, as_axes(axes)) for x, each in zip(operands, have)]
    return results, rewriting.replicated(mesh, [each | as_axes(axes) for each in have])


def edits() -> list[Edit]:
    common = [jx, names, wrap(target("shard_map:_shard_map"), make_map)]
    if has_vma():
        return common
    batching = wrap("jax._src.interpreters.batching:BatchTrace.process_shard_map", batch)
    return [*common, batching, entry(jx.rewrite_rules, jx.pvary_p, rewrite_pbroadcast)]


def probe() -> None:
    over_j = functools.partial(shard_map, mesh=mesh_of(i=2, j=2), in_specs=spec("j"), out_specs=spec("j"))
    scaled = jax.vmap(lambda gain: over_j(lambda x: gain * x)(data()), spmd_axis_name="i")
    expect(jax.jit(scaled)(data()[:2]), np.outer(data()[:2], data()))


PATCH = Patch(
    name="spmd-vmap",
    summary='vmap with spmd_axis_name, where the body closes over a batched value (with the check off too) or takes an unbatched one',
    symptom='a result with too many rows, or a gradient that is refused or silently wrong',
    requires={"jax": EVERY},
    needs=('primitive-axes', 'none-replication'),
    edits=edits,
    probe=probe,
    fails_with='got .*, not|shape|size',
)
