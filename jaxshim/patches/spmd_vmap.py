"""A shard_map under `vmap(spmd_axis_name=...)`, which splits the batch along a mesh axis.

JAX splits only the operands, so a batched value that the body closes over must become one. Before JAX 0.6,
the residuals of a gradient around the vmap must be split too. And `check_rep` has rewritten the body before
the batch was split, so it must be rewritten once more. The levels of traces rule that out before JAX 0.4.36,
where the gradient that needs it is refused.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from jaxshim._api import shard_map
from jaxshim._engine.edits import Edit, entry, wrap, wrap_entry
from jaxshim._engine.edits import around as around_function
from jaxshim._engine.patch import Patch
from jaxshim._jax import calls
from jaxshim._jax.context import setting
from jaxshim._jax.jaxprs import NO_AXES, Axes, Value, as_axes, closure_converted, in_order, is_differentiable, union
from jaxshim._jax.marks import current_line
from jaxshim._jax.names import Names, jx, target
from jaxshim._jax.recording import is_staging
from jaxshim._jax.releases import EVERY, has_vma, is_at_least, jax, np
from jaxshim._probing import data, expect, mesh_of, spec
from jaxshim._rep import rewriting
from jaxshim._rules.identities import identity

if TYPE_CHECKING:
    from jax._src.core import Primitive
    from jax._src.linear_util import WrappedFun
    from jax.sharding import Mesh


names = Names(
    rewrite="shard_map:_efficient_transpose_rewrite_nomatch -0.6",
    residual_axes="shard_map:_all_mesh_names 0.4.27-0.4.36, shard_map:_all_mesh_names_except_spmd 0.4.36-0.5.1, "
    "shard_map:_all_newly_manual_mesh_names 0.5.1-0.6",
)
INTERPRETERS = "jax._src.interpreters"

_split_already: contextvars.ContextVar[Axes] = contextvars.ContextVar("split_already", default=NO_AXES)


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


def batch(
    wrapped: Any, prim: Primitive, fun: WrappedFun, in_tracers: Sequence[Value], *args: Any, **params: Any
) -> Any:
    vmap, mesh = wrapped.__self__, params["mesh"]
    if not is_at_least("0.4.36"):
        guard = lambda x: jx.BatchTracer(vmap, unbatched_p().bind(x.val), None) if is_shared(x) else x
        in_tracers = list(map(guard, in_tracers)) if vmap.spmd_axis_name and params["rewrite"] else in_tracers
    elif (split := vmap.axis_data.spmd_name) and params["rewrite"]:
        batched = [NO_AXES if vmap.to_batch_info(x)[1] is None else as_axes(split) for x in in_tracers]
        axes = [(calls.mentioned(names) or NO_AXES) | more for names, more in zip(params["in_names"], batched)]
        fun, _ = names.rewrite(fun, mesh, rewriting.replicated(mesh, axes))
    return wrapped(prim, fun, in_tracers, *args, **params)


def is_shared(operand: Value) -> bool:
    return operand.batch_dim is None and isinstance(operand.val, jx.Tracer) and is_differentiable(operand.aval)


@functools.cache
def unbatched_p() -> Primitive:
    def refuse(*_: Any) -> NoReturn:
        raise ValueError(
            f"Before JAX 0.4.36, the shard_map at {current_line()} has no gradient in an operand that "
            "vmap(spmd_axis_name=...) does not batch. Broadcast that operand along the batch first."
        )

    return identity("unbatched", lambda aval: aval, refuse)


def rewrite_pbroadcast(
    mesh: Mesh, reps: Sequence[rewriting.Rep], *operands: Value, axes: Any, **_: Any
) -> tuple[Any, Any]:
    """In a second rewrite, its operand may vary already."""
    have = rewriting.varying(mesh, reps)
    results = [rewriting.pvary(mesh, x, each, as_axes(axes)) for x, each in zip(operands, have)]
    return results, rewriting.replicated(mesh, [each | as_axes(axes) for each in have])


def save_residuals(wrapped: Callable[..., Any], *args: Any, **params: Any) -> Any:
    """Only a vmap that has been applied can have put its axis among the operands' specs."""
    specs = (params or args[-1].params)["in_names"]
    with setting(_split_already, union(calls.mentioned(each) or NO_AXES for each in specs)):
        return wrapped(*args, **params)


def residual_axes(wrapped: Callable[..., Any], mesh: Mesh, *args: Any, **kwargs: Any) -> Any:
    axes = wrapped(mesh, *args, **kwargs)
    return type(axes)(in_order(_split_already.get().union(axes), mesh.axis_names))


def edits() -> list[Edit]:
    found: list[Edit] = [jx, names, wrap(target("shard_map:_shard_map"), make_map)]
    if names.residual_axes:
        traces = ["partial_eval:JaxprTrace", *["ad:LinearizeTrace"] * is_at_least("0.5")]
        found += [wrap(f"{INTERPRETERS}.{trace}.process_shard_map", save_residuals) for trace in traces]
        found.append(wrap_entry(jx.checkpoint_rules, jx.shard_map_p, save_residuals))
        found.append(wrap(names.home("residual_axes"), residual_axes))
    if not has_vma():
        found.append(wrap(f"{INTERPRETERS}.batching:BatchTrace.process_shard_map", batch))
        found.append(entry(jx.rewrite_rules, jx.pvary_p, rewrite_pbroadcast))
    return found


def probe() -> None:
    over_j = functools.partial(shard_map, mesh=mesh_of(i=2, j=2), in_specs=spec("j"), out_specs=spec("j"))
    scaled = jax.vmap(lambda gain: over_j(lambda x: gain * x)(data()), spmd_axis_name="i")
    expect(jax.jit(scaled)(data()[:2]), np.outer(data()[:2], data()))


PATCH = Patch(
    name="spmd-vmap",
    summary="vmap with spmd_axis_name, where the body closes over a batched value (with the check off too) or "
    "takes an unbatched one",
    symptom="a result with too many rows, or a gradient that is refused or silently wrong",
    requires={"jax": EVERY},
    needs=("primitive-axes", "none-replication"),
    edits=edits,
    probe=probe,
    fails_with="got .*, not|ManualAxisType|frozenset|verifier errors",
)
