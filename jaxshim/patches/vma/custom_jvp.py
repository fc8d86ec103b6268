"""custom_jvp rules whose primal and tangent vary along different axes. Both are cast to the join."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from jaxshim._edits import Edit, wrap
from jaxshim._lazy import lazy
from jaxshim._patch import Patch
from jaxshim.patches._jaxprs import NO_AXES, Axes, union
from jaxshim.patches._probing import data, expect, gradient, jax
from jaxshim.patches.vma import _tracker
from jaxshim.patches.vma._tracker import around, axes_of, cast, widened
from jaxshim.patches.vma.custom_vjp import MODULE, promised_axes

ad_util = lazy("jax._src.ad_util")


def cast_tangent(tangent: Any, axes: Axes) -> Any:
    if isinstance(tangent, (ad_util.SymbolicZero, ad_util.Zero)):
        return type(tangent)(widened(tangent.aval, axes))
    if getattr(tangent, "dtype", None) == jax.dtypes.float0 and axes - axes_of(tangent):
        return ad_util.zeros_like_aval(widened(_tracker.core.typeof(tangent), axes))
    return cast(tangent, axes)


def joined(given: Sequence[Any], results: Sequence[Any], promised: Sequence[Axes]) -> list[Any]:
    """Both sequences hold primals and then tangents. A tangent that came in wider may stay so."""
    own = union(axes_of(t) - axes_of(p) for p, t in zip(given, given[len(given) // 2 :]))
    primals, tangents = results[: len(promised)], results[len(promised) :]
    axes = [at_least | axes_of(p) | axes_of(t) - own for at_least, p, t in zip(promised, primals, tangents)]
    return [*map(cast, primals, axes), *map(cast_tangent, tangents, axes)]


def flatten_jvp(wrapped: Callable[..., Any], rule: Any, *args: Any) -> Any:
    if not _tracker.check_flag().value:
        return wrapped(rule, *args)
    tangents: list[Any] = []

    def before_check(rule: Callable[..., Any], *given: Any) -> Any:
        pair = rule(*given)
        results, structure = jax.tree_util.tree_flatten(pair)
        if not isinstance(pair, (list, tuple)) or len(pair) != 2 or len({*structure.children()}) != 1:
            return pair  # JAX says what is wrong with it.
        count = len(results) // 2
        results = joined(jax.tree_util.tree_leaves(given), results, promised_axes(args[-1], count))
        tangents[:] = results[count:]
        return structure.unflatten([*results[:count], *map(stand_in, results[:count], tangents)])

    def after_check(checked: Callable[..., Any], *given: Any) -> Any:
        return [*checked(*given)[: len(tangents)], *tangents]

    flat_rule, out_type = wrapped(around(rule, before_check), *args)
    return around(flat_rule, after_check), out_type


def stand_in(primal: Any, tangent: Any) -> Any:
    """What JAX is shown of a wider tangent, so that it checks all but the axes."""
    if axes_of(tangent) <= axes_of(primal):
        return tangent
    return ad_util.SymbolicZero(_tracker.with_varying(tangent.aval, axes_of(primal)))


def lift_jvp(wrapped: Callable[..., Any], constants: int, *args: Any) -> Any:
    """A traced rule may be evaluated on wider operands, which its tangents need not all use."""

    def join(rule: Callable[..., Any], *given: Any) -> Any:
        results = rule(*given)
        return joined(given, results, [NO_AXES] * (len(results) // 2))

    rule = wrapped(constants, *args)
    return around(rule, join) if _tracker.check_flag().value else rule


def edits() -> list[Edit]:
    return [wrap(f"{MODULE}:_flatten_jvp", flatten_jvp), wrap(f"{MODULE}:lift_jvp", lift_jvp, takes=("num_consts",))]


def probe() -> None:
    shift = jax.custom_jvp(lambda x, w: x + w)
    shift.defjvp(lambda primals, tangents: (shift(*primals), tangents[1][None]))
    expect(gradient(shift)(1.0), len(data()))


PATCH = Patch(
    name="custom-jvp-axes",
    summary="custom_jvp with a mix of replicated and varying arguments",
    symptom='"Custom JVP rule must produce primal and tangent outputs with corresponding shapes and dtypes"',
    requires={"jax": _tracker.RELEASES},
    needs=("primitive-axes", "custom-vjp-axes"),
    edits=edits,
    probe=probe,
)
