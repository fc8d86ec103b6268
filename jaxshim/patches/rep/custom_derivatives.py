"""custom_jvp and custom_vjp: symbolic zeros, and rules whose results need casts.

Code after the call is typed from the function alone, so a rule's results must vary as its do.
"""

from __future__ import annotations

import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jaxshim._edits import Edit, entry, find, uses, wrap
from jaxshim._lazy import lazy
from jaxshim._patch import Patch
from jaxshim.patches._jaxprs import Axes, describe_wider_tangent
from jaxshim.patches._probing import data, expect, gradient, jax
from jaxshim.patches.rep import _tracker
from jaxshim.patches.rep._tracker import MODULE, core, replicated, shard_map, varying

ad_util = lazy("jax._src.ad_util")
lu = lazy("jax._src.linear_util")

VJP_CALL = "jax._src.custom_derivatives:custom_vjp_call_jaxpr_p"


def around(function: Any, before: Callable[..., Any], after: Callable[..., Any]) -> Any:
    """Give a WrappedFun `before(args)`, and its caller `after(args, results)`."""

    def steps(*args: Any) -> Iterator[Any]:
        yield after(args, (yield before(args), {}))

    return lu.transformation(steps)(function)


def axes_of(mesh: Any, values: Sequence[Any]) -> tuple[Axes, ...]:
    return varying(mesh, [x.rep if isinstance(x, shard_map.RewriteTracer) else None for x in values])


def typed_as(trace: Any, value: Any, axes: Axes) -> Any:
    if not isinstance(value, ad_util.SymbolicZero):
        value = _tracker.cast(trace.mesh, value, *axes_of(trace.mesh, [value]), axes)
    inner = value.val if isinstance(value, shard_map.RewriteTracer) else value
    return shard_map.RewriteTracer(trace, *replicated(trace.mesh, [axes]), inner)


def recording(mesh: Any, function: Any) -> tuple[Any, list[Axes]]:
    """The list gets the axes of the function's results, if JAX runs the function and not just its rule."""
    recorded: list[Axes] = []

    def record(_: Any, results: Sequence[Any]) -> Sequence[Any]:
        recorded[:] = axes_of(mesh, results)
        return results

    return around(function, tuple, record), recorded


def binding(primitive: Any, symbolic_zeros: bool) -> Any:
    """JAX's methods refuse the flag, so it goes round them."""
    return types.SimpleNamespace(bind=lambda *a, **p: primitive.bind(*a, **{**p, "symbolic_zeros": symbolic_zeros}))


def jvp_call(wrapped: Any, primitive: Any, function: Any, rule: Any, tracers: Any, *, symbolic_zeros: bool) -> Any:
    mesh = wrapped.__self__.mesh
    function, promised = recording(mesh, function)

    def match(args: Sequence[Any], results: Sequence[Any]) -> Sequence[Any]:
        found, count = axes_of(mesh, results), len(results) // 2
        axes = promised or [primal | tangent for primal, tangent in zip(found, found[count:])]
        for primal, tangent in zip(axes, found[count:]):
            if tangent - primal:
                raise TypeError(describe_wider_tangent(tangent - primal))
        return [typed_as(args[0]._trace, x, each) for x, each in zip(results, axes * 2)]

    rule = around(rule, untraced, match)
    return wrapped(binding(primitive, symbolic_zeros), function, rule, tracers, symbolic_zeros=False)


def vjp_call(
    wrapped: Any, primitive: Any, function: Any, fwd: Any, bwd: Any, tracers: Any, out_trees: Any, symbolic_zeros: bool
) -> Any:
    function, promised = recording(wrapped.__self__.mesh, function)

    def match(args: Sequence[Any], results: Sequence[Any]) -> Sequence[Any]:
        start = len(results) - len(promised)
        return [*results[:start], *(typed_as(args[0]._trace, x, axes) for x, axes in zip(results[start:], promised))]

    fwd = around(fwd, untraced, match)
    return wrapped(binding(primitive, symbolic_zeros), function, fwd, bwd, tracers, out_trees, False)


def rewrite_vjp_call(mesh: Any, reps: Any, *operands: Any, fun_jaxpr: Any, bwd: Any, **params: Any) -> Any:
    function, promised = shard_map._replication_rewrite_nomatch(mesh, fun_jaxpr, reps)
    reps, saved = reps[params["num_consts"] :], []

    @lazy("jax._src.interpreters.partial_eval")._memoize
    def fwd(*zeros: bool) -> tuple[Any, Any]:
        jaxpr = core.ClosedJaxpr(*params["fwd_jaxpr_thunk"](*zeros))
        _, found = shard_map._replication_rewrite_nomatch(mesh, jaxpr, reps)
        saved[:] = [*found[: len(found) - len(promised)], *promised]
        jaxpr = shard_map._replication_rewrite_match(mesh, jaxpr, reps, [a & b for a, b in zip(found, saved)])
        return jaxpr.jaxpr, jaxpr.consts

    rules = {"fun_jaxpr": function, "fwd_jaxpr_thunk": fwd, "bwd": shard_map._rewrite_bwd(bwd, mesh, saved.copy, reps)}
    return find(VJP_CALL).bind(*operands, **{**params, **rules}), promised


def untraced(args: Sequence[Any]) -> list[Any]:
    """Rules must see zeros, and the flags that tell of them, as they are."""
    plain = (ad_util.SymbolicZero, bool)
    return [x.val if isinstance(x, shard_map.RewriteTracer) and isinstance(x.val, plain) else x for x in args]


def rewrite_bwd(wrapped: Any, bwd: Any, *args: Any) -> Any:
    if isinstance(bwd, lu.WrappedFun):  # from JAX 0.5.1
        return wrapped(around(bwd, untraced, lambda _, results: results), *args)
    return wrapped(lambda *values: bwd(*untraced(values)), *args)


def run_function(wrapped: Any, *args: Any, symbolic_zeros: bool, **params: Any) -> Any:
    """Run eagerly, the rules are not used at all."""
    return wrapped(*args, symbolic_zeros=False, **params)


def edits() -> list[Edit]:
    names = ("RewriteTracer", "_replication_rewrite_nomatch", "_replication_rewrite_match")
    return [
        uses(*(f"{MODULE}:{name}" for name in names)),
        wrap(f"{MODULE}:RewriteTrace.process_custom_jvp_call", jvp_call),
        wrap(f"{MODULE}:RewriteTrace.process_custom_vjp_call", vjp_call),
        wrap(f"{MODULE}:ShardMapTrace.process_custom_jvp_call", run_function),
        wrap(f"{MODULE}:ShardMapTrace.process_custom_vjp_call", run_function),
        wrap(f"{MODULE}:_rewrite_bwd", rewrite_bwd, takes=("bwd",)),
        entry(shard_map._rewrite_rules, find(VJP_CALL), rewrite_vjp_call),
    ]


def probe() -> None:
    times = jax.custom_jvp(lambda a, b: a * b)
    times.defjvp(lambda primals, tangents: (times(*primals), primals[0] * tangents[1]), symbolic_zeros=True)
    expect(gradient(times)(1.0), data().sum())


PATCH = Patch(
    name="symbolic-zeros",
    summary="custom_jvp and custom_vjp with symbolic_zeros=True (with the check off too), or with rules that need casts",
    symptom='NotImplementedError: "Please open an issue ... pass the check_rep=False argument to shard_map"',
    requires={"jax": _tracker.RELEASES},
    edits=edits,
    probe=probe,
)
