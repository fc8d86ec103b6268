"""A shard_map under `vmap(spmd_axis_name=...)`, which splits the batch along a mesh axis.

JAX splits only the operands. A batched value that the body closes over becomes one where the body is traced, and
is split as it is read where the body runs op by op. A collective along that axis would mix the examples, and is
refused.

Before JAX 0.6, the residuals of a gradient around the vmap must be split too. And `check_rep` has rewritten the
body before the batch was split, so it must be rewritten once more. The levels of traces rule that out before
JAX 0.4.36, where the gradient that needs it is refused.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from jaxshim import _rules
from jaxshim._api import shard_map
from jaxshim._engine.edits import Edit, entry, wrap, wrap_entry
from jaxshim._engine.patch import Patch
from jaxshim._hooks.calls import CALL_RULES, Run, every_call
from jaxshim._jax import calls
from jaxshim._jax.calls import Call
from jaxshim._jax.identities import identity
from jaxshim._jax.jaxprs import (
    NO_AXES,
    Axes,
    Params,
    Value,
    as_axes,
    closure_converted,
    in_order,
    is_differentiable,
    transformed,
    union,
)
from jaxshim._jax.lines import current_line, line_of
from jaxshim._jax.marks import marks_on
from jaxshim._jax.modes import SAVING_RESIDUALS, setting
from jaxshim._jax.names import Names, jx
from jaxshim._jax.recording import Recording, is_staging
from jaxshim._jax.releases import EVERY, has_vma, is_at_least, jax, lax, np
from jaxshim._probing import data, expect, mesh_of, spec
from jaxshim._rep import rewriting
from jaxshim._rules import primitives
from jaxshim._rules.contents import contents_of
from jaxshim._rules.gradients import Sum
from jaxshim._rules.refusals import refusal

if TYPE_CHECKING:
    from jax._src.core import Primitive, Trace
    from jax.sharding import Mesh


names = Names(
    rewrite="shard_map:_efficient_transpose_rewrite_nomatch -0.6",
    residual_axes="shard_map:_all_mesh_names 0.4.27-0.4.36, shard_map:_all_mesh_names_except_spmd 0.4.36-0.5.1, "
    "shard_map:_all_newly_manual_mesh_names 0.5.1-0.6",
)
INTERPRETERS = "jax._src.interpreters"


def is_batch_split() -> bool:
    if jx.get_axis_env:
        return bool(jx.get_axis_env().spmd_axis_names)
    return any(main.payload.get("spmd_axis_name") for main in jx.thread_local_state.trace_state.trace_stack.stack)


def run_split(run: Run, _call: Call, *operands: Value) -> list[Value]:
    return closure_converted(lambda: run(*operands)) if is_batch_split() and is_staging() else run(*operands)


def batch(wrapped: Any, prim: Primitive, fun: Any, in_tracers: Sequence[Value], *args: Any, **params: Any) -> Any:
    vmap = wrapped.__self__
    split = vmap.axis_data.spmd_name if is_at_least("0.4.36") else vmap.spmd_axis_name
    if not split:
        return wrapped(prim, fun, in_tracers, *args, **params)
    dimensions = [vmap.to_batch_info(x)[1] if is_at_least("0.4.36") else x.batch_dim for x in in_tracers]
    batched = [NO_AXES if dimension is None else as_axes(split) for dimension in dimensions]
    body = functools.partial(run_batched, tuple(split), batched, params)
    fun = functools.partial(body, fun) if is_at_least("0.9.2") else transformed(fun, body)
    if calls.is_rewritten(params) and not is_at_least("0.4.36"):
        guard = lambda x: jx.BatchTracer(vmap, unbatched_p().bind(x.val), None) if is_shared(x) else x
        in_tracers = list(map(guard, in_tracers))
    elif calls.is_rewritten(params):
        axes = [own | more for own, more in zip(calls.input_axes(params), batched)]
        fun, _ = names.rewrite(fun, params["mesh"], rewriting.replicated(params["mesh"], axes))
    return wrapped(prim, fun, in_tracers, *args, **params)


def run_batched(split: tuple[Hashable, ...], batched: Sequence[Axes], params: Params, run: Any, *args: Value) -> Any:
    recording = Recording()
    with splitting_closures(split, params, args) if recording.is_eager else contextlib.nullcontext():
        results = run(*args)
    is_users_choice = jax.config.values.get("jax_disable_vmap_shmap_error")
    if (
        calls.is_checked(params)
        and not is_users_choice
        and not primitives.are_silent(contents_of(recording.outline()).names)
    ):
        variance = _rules.variance.Variance(
            recording.jaxpr(args, ()), batched, calls.manual_sizes(params), is_typed=False
        )
        for frame, eqn in variance.top.leaves():
            for axis in primitives.exchange_axes(eqn, variance.split.intersection(split)):
                if not marks_on(eqn, Sum) and any(axis in variance.axes(frame, atom) for atom in eqn.invars):
                    raise refusal(
                        "spmd-vmap",
                        f"The {eqn.primitive} at {line_of(eqn.source_info)} acts along the axis {axis!r}, which a vmap "
                        "has split its batch over. It would mix the examples. Leave that axis out of it.",
                    )
    return results


@contextlib.contextmanager
def splitting_closures(split: tuple[Hashable, ...], params: Params, args: Sequence[Value]) -> Iterator[None]:
    """While it lasts, the vmap takes each device's rows of any value that still has the whole batch."""

    def own_rows(value: Value, dimension: int | None, size: int) -> Value:
        if dimension is None or value.shape[dimension] == size:
            return value
        value = jx.pbroadcast(value, split) if calls.is_rewritten(params) else value
        return lax.dynamic_slice_in_dim(value, lax.axis_index(split) * size, size, dimension)

    if is_at_least("0.4.36"):
        vmap = jx.trace_ctx.trace
        while not isinstance(vmap, jx.BatchTrace):
            vmap = vmap.parent_trace

        def to_batch_info(self: Trace, tracer: Value) -> tuple[Value, int | None]:
            value, dimension = jx.BatchTrace.to_batch_info(self, tracer)
            with jx.set_current_trace(self.parent_trace):
                return own_rows(value, dimension, self.axis_data.size), dimension

        vmap.__class__ = type("BatchTrace", (jx.BatchTrace,), {"__slots__": (), "to_batch_info": to_batch_info})
        yield
        return
    first = next(x for x in args if isinstance(x, jx.BatchTracer) and x.batch_dim is not None)
    main, size = first._trace.main, first.val.shape[first.batch_dim]
    sublift = lambda self, x: jx.BatchTracer(self, own_rows(x.val, x.batch_dim, size), x.batch_dim)
    main.trace_type = type("BatchTrace", (jx.BatchTrace,), {"__slots__": (), "sublift": sublift})
    try:
        yield
    finally:
        main.trace_type = jx.BatchTrace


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
    with setting(SAVING_RESIDUALS, (None, union(calls.mentioned(each) or NO_AXES for each in specs))):
        return wrapped(*args, **params)


def residual_axes(wrapped: Callable[..., Any], mesh: Mesh, *args: Any, **kwargs: Any) -> Any:
    axes = wrapped(mesh, *args, **kwargs)
    return type(axes)(in_order(SAVING_RESIDUALS.get()[1].union(axes), mesh.axis_names))


def edits() -> list[Edit]:
    found: list[Edit] = [names, every_call, entry(CALL_RULES, 2, run_split)]
    if names.residual_axes:
        traces = ["partial_eval:JaxprTrace", *["ad:LinearizeTrace"] * is_at_least("0.5")]
        found += [wrap(f"{INTERPRETERS}.{trace}.process_shard_map", save_residuals) for trace in traces]
        found.append(wrap_entry(jx.checkpoint_rules, jx.shard_map_p, save_residuals))
        found.append(wrap(names.home("residual_axes"), residual_axes))
    found.append(wrap(f"{INTERPRETERS}.batching:BatchTrace.process_shard_map", batch))
    if not has_vma():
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
