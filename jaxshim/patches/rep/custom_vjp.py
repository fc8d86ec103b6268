"""custom_vjp with symbolic zeros, or with a replicated result beside a varying one.

JAX sums what the backward rule gives for a replicated argument. The cotangent of a replicated
result is a sum already, so it would count once for every device.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from jaxshim._edits import Edit, entry, find, uses, wrap
from jaxshim._lazy import lazy
from jaxshim._patch import Patch
from jaxshim.patches._jaxprs import NO_AXES, Axes, is_differentiable, union
from jaxshim.patches._probing import data, expect, gradient, jax
from jaxshim.patches._sums import summed_into_results
from jaxshim.patches.rep import _tracker
from jaxshim.patches.rep._custom_rules import around, axes_of, binding, lu, recording, typed_as, untraced
from jaxshim.patches.rep._tracker import MODULE, core, shard_map, varying

CALL = "jax._src.custom_derivatives:custom_vjp_call_jaxpr_p"
pe = lazy("jax._src.interpreters.partial_eval")


def process(
    wrapped: Any, primitive: Any, function: Any, fwd: Any, bwd: Any, tracers: Any, out_trees: Any, symbolic_zeros: bool
) -> Any:
    mesh, repeated = wrapped.__self__.mesh, list[Axes]()
    function, promised = recording(mesh, function)

    def match(args: Sequence[Any], results: Sequence[Any], summed: Axes) -> Sequence[Any]:
        start = len(results) - out_trees()[0].num_leaves
        primals = list(map(functools.partial(typed_as, args[0]._trace), results[start:], promised)) or results[start:]
        repeated[:] = _repeated(axes_of(mesh, results[:start]), axes_of(mesh, primals), [summed] * len(primals))
        return [*results[:start], *primals]

    backward = _backward(mesh, bwd, axes_of(mesh, tracers), repeated)
    return wrapped(
        binding(primitive, symbolic_zeros), function, around(fwd, match), backward, tracers, out_trees, False
    )


def rewrite(mesh: Any, reps: Any, *operands: Any, fun_jaxpr: Any, bwd: Any, **params: Any) -> Any:
    """The same for a call that was traced earlier, as inside jit."""
    function, promised = shard_map._replication_rewrite_nomatch(mesh, fun_jaxpr, reps)
    reps, saved, repeated = reps[params["num_consts"] :], list[Any](), list[Axes]()

    def fwd(*zeros: bool) -> tuple[Any, Any]:
        jaxpr = core.ClosedJaxpr(*params["fwd_jaxpr_thunk"](*zeros))
        _, found = shard_map._replication_rewrite_nomatch(mesh, jaxpr, reps)
        residuals = found[: len(found) - len(promised)]
        saved[:] = [*residuals, *promised]
        repeated[:] = _repeated(varying(mesh, residuals), varying(mesh, promised), summed_into_results(fun_jaxpr))
        jaxpr = shard_map._replication_rewrite_match(mesh, jaxpr, reps, [a & b for a, b in zip(found, saved)])
        return jaxpr.jaxpr, jaxpr.consts

    bwd = shard_map._rewrite_bwd(_backward(mesh, bwd, varying(mesh, reps), repeated), mesh, saved.copy, reps)
    rules = {"fun_jaxpr": function, "fwd_jaxpr_thunk": pe._memoize(fwd), "bwd": bwd}
    return find(CALL).bind(*operands, **{**params, **rules}), promised


def _repeated(residuals: Sequence[Axes], results: Sequence[Axes], summed: Sequence[Axes]) -> list[Axes]:
    """For each result, the axes along which every device computes it by itself, though other values vary."""
    common = union([*residuals, *results])
    return [common - axes - sums for axes, sums in zip(results, summed)]


def _backward(mesh: Any, bwd: Any, operands: Sequence[Axes], repeated: Sequence[Axes]) -> Any:
    rule, cast_before = getattr(bwd, "call_wrapped", bwd), _tracker.CAST_BEFORE_BRANCH.get()

    def backward(*args: Any) -> Any:
        with _tracker.watching_sums() as summed:
            results = rule(*untraced(args))
        start, found = len(args) - len(repeated), axes_of(mesh, results)
        if shares := union(axes - operand for axes, operand in zip(found, operands)) & union(repeated):
            cotangents = [_share(mesh, x, axes & shares) for x, axes in zip(untraced(args[start:]), repeated)]
            results = rule(*untraced(args[:start]), *cotangents)
        if suspect := cast_before & summed & union(operand - axes for axes, operand in zip(found, operands)):
            raise TypeError(
                f"A custom_vjp's backward rule sums along {_tracker.in_order(mesh, suspect)}, inside a branch whose "
                "predicate varies there. Remove that psum: the sum is made after the branch, by every device."
            )
        return results

    # From JAX 0.5.1, the rule is a WrappedFun.
    return lu.wrap_init(backward, debug_info=bwd.debug_info) if isinstance(bwd, lu.WrappedFun) else backward


def _share(mesh: Any, total: Any, axes: Axes) -> Any:
    if not axes or not isinstance(total, core.Tracer) or not is_differentiable(total.aval):
        return total
    return _tracker.cast(mesh, total / math.prod(mesh.shape[axis] for axis in axes), NO_AXES, axes)


def edits() -> list[Edit]:
    names = ("RewriteTracer", "_replication_rewrite_nomatch", "_replication_rewrite_match", "_rewrite_bwd")
    return [
        uses(*(f"{MODULE}:{name}" for name in names)),
        wrap(f"{MODULE}:RewriteTrace.process_custom_vjp_call", process),
        entry(shard_map._rewrite_rules, find(CALL), rewrite),
    ]


def probe() -> None:
    pair = jax.custom_vjp(lambda x, w: (2 * w, x * w))
    pair.defvjp(lambda x, w: (pair(x, w), x), lambda x, g: (None, 2 * g[0] + (g[1] * x).sum()))
    expect(gradient(lambda x, w: sum(pair(x, w)))(1.0), 8 + data().sum())


PATCH = Patch(
    name="custom-vjp-rule",
    summary="custom_vjp with symbolic_zeros=True, or with a replicated result beside a varying one",
    symptom='a silently wrong gradient, or NotImplementedError: "Please open an issue ... pass the check_rep=False"',
    requires={"jax": _tracker.RELEASES},
    needs=("reduction-rules",),
    edits=edits,
    probe=probe,
)
