"""custom_vjp with a mix of replicated and varying arguments.

The call itself is left alone, so a rule that suits stock JAX sees what it saw. Where the backward
rule gives each device's share of a replicated argument's cotangent, the shares are summed.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jaxshim._edits import Edit, wrap, wrap_entry
from jaxshim._lazy import lazy
from jaxshim._patch import Patch
from jaxshim.patches._context import setting
from jaxshim.patches._jaxprs import NO_AXES, Axes, equations, is_differentiable, union
from jaxshim.patches._probing import data, expect, gradient, jax, lax
from jaxshim.patches._sums import axes_summed_by, summed_into_results, sums_a_gradient
from jaxshim.patches.vma import _retyping, _tracker
from jaxshim.patches.vma._matching import leave_axes_to_patch
from jaxshim.patches.vma._tracker import around, axes_of, cast, core, varying

MODULE = "jax._src.custom_derivatives"
ad = lazy("jax._src.interpreters.ad")


class _Transposition(NamedTuple):
    operands: Sequence[Axes | None]
    """None where no cotangent is wanted. They may have been widened since the call was traced."""
    own: Axes
    """Along these the cotangents vary though the results do not, so each device keeps its own."""


_transposition: contextvars.ContextVar[_Transposition] = contextvars.ContextVar("transposition")


def promised_axes(out_type: Callable[[], Any], count: int) -> Sequence[Axes]:
    """The axes of the function's results, if JAX has traced it. Code after the call counts on them."""
    with contextlib.suppress(_tracker.lu.StoreException):
        if (recorded := out_type()) and len(recorded[1]) == count:
            return [varying(aval) for aval in recorded[1]]
    return [NO_AXES] * count


def flatten_fwd(wrapped: Callable[..., Any], rule: Any, *args: Any) -> Any:
    if not _tracker.check_flag().value:
        return wrapped(rule, *args)

    def forward(rule: Callable[..., Any], *given: Any) -> Any:
        pair = rule(*given)
        if not isinstance(pair, (list, tuple)) or len(pair) != 2:
            return pair  # JAX says what is wrong with it.
        results, structure = jax.tree_util.tree_flatten(pair[0])
        results = list(map(cast, results, promised_axes(args[-1], len(results))))
        axes = union(map(axes_of, [*results, *jax.tree_util.tree_leaves(pair[1])]))
        out_trees.repeated = [axes - axes_of(x) if _is_float(x) else NO_AXES for x in results]
        if any(out_trees.repeated):
            summed = summed_into_results(_tracker.trace(lambda: jax.tree_util.tree_leaves(rule(*given)[0])))
            out_trees.repeated = [repeated - sums for repeated, sums in zip(out_trees.repeated, summed)]
        return structure.unflatten(results), pair[1]

    # `out_trees` is the one object that JAX hands to the backward rule too. Its `repeated` holds,
    # for each result, the axes along which every device computes that result by itself.
    flat_rule, out_trees = wrapped(around(rule, forward), *args)
    return flat_rule, out_trees


def transpose(wrapped: Callable[..., Any], cotangents: Sequence[Any], *operands: Any, **params: Any) -> Any:
    if not _tracker.check_flag().value:
        return wrapped(cotangents, *operands, **params)
    linear = [varying(x.aval) if hasattr(x, "aval") else None for x in operands[params["num_res"] :]]
    remaining = iter(linear)
    axes = [None if zero else next(remaining) for zero in params.get("in_zeros", [False] * len(linear))]
    own = union(axes_of(cotangent) - varying(aval) for cotangent, aval in zip(cotangents, params["out_avals"]))
    with setting(_transposition, _Transposition(axes, own)):
        return wrapped(cotangents, *operands, **params)


def flatten_bwd(wrapped: Callable[..., Any], rule: Any, tree: Any, avals: Any, out_trees: Any, *args: Any) -> Any:
    flat_rule = wrapped(rule, tree, avals, out_trees, *args)
    if not _tracker.check_flag().value:
        return flat_rule
    return around(flat_rule, functools.partial(_backward, [varying(aval) for aval in avals], out_trees))


def _backward(recorded: Sequence[Axes], out_trees: Any, rule: Callable[..., Any], *args: Any) -> Any:
    operands, own = _transposition.get(_Transposition(recorded, NO_AXES))
    operands = operands[len(operands) - len(recorded) :]  # Closed-over values come first.
    axes = union(map(axes_of, args)) - own
    if any(operand is not None and axes - operand for operand in operands):
        results = _run_mixed(rule, args, operands, axes, out_trees.repeated)
    else:
        results = rule(*args)
    fitted = list(map(functools.partial(_fitted, own), _cotangents(results), operands, recorded))
    return (fitted, results[1]) if isinstance(results, tuple) else fitted


def _cotangents(results: Any) -> Any:
    return results[0] if isinstance(results, tuple) else results  # From JAX 0.11.1, logs come with them.


def _run_mixed(
    rule: Callable[..., Any], args: Sequence[Any], operands: Sequence[Axes | None], axes: Axes, repeated: Sequence[Axes]
) -> Any:
    """Run the rule as it is, unless part of a cotangent would be summed twice, or by only some devices."""
    traced: list[Any] = []

    def flat_rule() -> list[Any]:
        results = rule(*args)
        shares = [axes & axes_of(x) - want for x, want in zip(_cotangents(results), operands) if want is not None]
        leaves, structure = jax.tree_util.tree_flatten(results)
        traced[:] = structure, any(shares)
        return leaves

    jaxpr = _tracker.trace(flat_rule)
    structure, has_shares = traced
    sums = sums_a_gradient(jaxpr)
    if not (has_shares and (sums or any(repeated)) or sums and _sums_where_devices_part(jaxpr)):
        return structure.unflatten(core.eval_jaxpr(jaxpr.jaxpr, jaxpr.consts))
    # Give each device a problem of its own, and an equal share of any cotangent that is summed already.
    start = len(args) - len(repeated)
    residuals = [cast(x, axes) if _is_float(x) else x for x in args[:start]]
    cotangents = [_share(x, each & axes - axes_of(x)) if _is_float(x) else x for x, each in zip(args[start:], repeated)]
    return rule(*residuals, *cotangents)


def _sums_where_devices_part(jaxpr: Any) -> bool:
    def predicate(eqn: Any) -> Axes:
        if eqn.primitive.name == "while":
            return union(_retyping.result_axes(eqn.params["cond_jaxpr"]))
        return varying(eqn.invars[0].aval) if eqn.primitive.name == "cond" else NO_AXES

    return any(predicate(eqn) & axes_summed_by(eqn) for eqn in equations(jaxpr))


def _fitted(own: Axes, cotangent: Any, operand: Axes | None, recorded: Axes) -> Any:
    if operand is None or isinstance(cotangent, ad.Zero):
        return cotangent if operand is None else ad.Zero(_tracker.widened(cotangent.aval, operand))
    if shares := axes_of(cotangent) - operand - own:
        cotangent = lax.psum(cotangent, _tracker.in_order(shares))
    # A rule that was written for a replicated operand may sum by hand, and the operand's cast sums again.
    return cast(_share(cotangent, operand - recorded - axes_of(cotangent)), operand)


def _share(total: Any, axes: Axes) -> Any:
    sizes = _tracker.mesh.get_abstract_mesh().shape
    return cast(total / math.prod(sizes[axis] for axis in axes), axes) if axes else total


def _is_float(value: Any) -> bool:
    return isinstance(value, jax.Array) and is_differentiable(core.typeof(value))


def edits() -> list[Edit]:
    table = ad.primitive_transposes if ad.custom_lin_p in ad.primitive_transposes else ad.fancy_transposes
    return [
        leave_axes_to_patch(MODULE),
        wrap(f"{MODULE}:_flatten_fwd", flatten_fwd),
        wrap(f"{MODULE}:_flatten_bwd", flatten_bwd),
        wrap_entry(table, ad.custom_lin_p, transpose),
    ]


def probe() -> None:
    times = jax.custom_vjp(lambda x, w: x * w)
    times.defvjp(lambda x, w: (x * w, (x, w)), lambda saved, g: (g * saved[1], (g * saved[0]).sum()))
    expect(gradient(times)(1.0), data().sum())


PATCH = Patch(
    name="custom-vjp-axes",
    summary="custom_vjp with a mix of replicated and varying arguments",
    symptom='"Custom VJP bwd rule must produce an output with the same type as the args tuple of the primal function"',
    requires={"jax": _tracker.RELEASES},
    needs=("primitive-axes",),
    edits=edits,
    probe=probe,
)
