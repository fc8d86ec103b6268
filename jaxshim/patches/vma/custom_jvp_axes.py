"""custom_jvp rules whose primal and tangent vary along different axes. Both get a pvary to the join."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from jaxshim._engine.edits import Edit, wrap
from jaxshim._engine.patch import Patch
from jaxshim._jax import vma
from jaxshim._jax.jaxprs import NO_AXES, Axes, transformed, union
from jaxshim._jax.names import jx
from jaxshim._jax.releases import VMA, is_at_least, jax
from jaxshim._jax.vma import axes_of, varying, widened, with_varying
from jaxshim._probing import data, expect, gradient
from jaxshim._vma.binding import every_primitive
from jaxshim._vma.promises import promised_axes, promises

if TYPE_CHECKING:
    from jax._src.linear_util import WrappedFun


MODULE = "jax._src.custom_derivatives"


def pvary_tangent(tangent: Any, axes: Axes) -> Any:
    if isinstance(tangent, (jx.SymbolicZero, jx.Zero)):
        return type(tangent)(widened(tangent.aval, axes))
    if getattr(tangent, "dtype", None) == jax.dtypes.float0 and axes - axes_of(tangent):
        return jx.zeros_like_aval(widened(jx.typeof(tangent), axes))
    return vma.pvary(tangent, axes)


def joined(given: Sequence[Any], results: Sequence[Any], promised: Sequence[Axes]) -> list[Any]:
    """Both sequences hold primals and then tangents. A tangent that came in wider may stay so."""
    own = union(axes_of(t) - axes_of(p) for p, t in zip(given, given[len(given) // 2 :]))
    primals, tangents = results[: len(promised)], results[len(promised) :]
    axes = [at_least | axes_of(p) | axes_of(t) - own for at_least, p, t in zip(promised, primals, tangents)]
    return [*map(vma.pvary, primals, axes), *map(pvary_tangent, tangents, axes)]


def flatten_jvp(wrapped: Callable[..., Any], rule: WrappedFun, /, *args: Any, **kwargs: Any) -> Any:
    if not vma.is_checking():
        return wrapped(rule, *args, **kwargs)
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
        results = [*checked(*given)[: len(tangents)], *tangents]
        tangents.clear()  # The rule outlives its trace.
        return results

    flat_rule, out_type = wrapped(transformed(rule, before_check), *args, **kwargs)
    return transformed(flat_rule, after_check), out_type


def stand_in(primal: Any, tangent: Any) -> Any:
    """What JAX is shown of a wider tangent, so that it checks all but the axes."""
    if axes_of(tangent) <= axes_of(primal):
        return tangent
    return jx.SymbolicZero(with_varying(tangent.aval, axes_of(primal)))


def lift_jvp(wrapped: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A traced rule may be evaluated on wider operands, which its tangents need not all use."""

    def join(rule: Callable[..., Any], *given: Any) -> Any:
        results = rule(*given)
        return joined(given, results, [NO_AXES] * (len(results) // 2))

    rule = wrapped(*args, **kwargs)
    return transformed(rule, join) if vma.is_checking() else rule


def hijax_jvp(wrapped: Any, primals: Any, tangents: Any, *args: Any, **kwargs: Any) -> Any:
    """The same under `jax_custom_jvp3`."""
    results, operation = wrapped(primals, tangents, *args, **kwargs), wrapped.__self__
    if not vma.is_checking():
        return results
    given, flat = (
        [x for tree in pair for x in each.flatten_up_to(tree)]
        for each, pair in ((operation.in_tree, (primals, tangents)), (operation.out_tree, results))
    )
    flat = joined(given, flat, list(map(varying, operation.out_avals_flat)))
    return operation.out_tree.unflatten(flat[: len(flat) // 2]), operation.out_tree.unflatten(flat[len(flat) // 2 :])


def edits() -> list[Edit]:
    return [
        every_primitive,
        promises,
        wrap(f"{MODULE}:_flatten_jvp", flatten_jvp, ends_with=["maybe_out_type"]),
        wrap(f"{MODULE}:lift_jvp", lift_jvp),
        *([wrap("jax._src.hijax:CustomJVPTraced.jvp", hijax_jvp)] if is_at_least("0.11.1") else []),
    ]


def probe() -> None:
    shift = jax.custom_jvp(lambda x, w: x + w)
    shift.defjvp(lambda primals, tangents: (shift(*primals), tangents[1][None]))
    expect(gradient(shift)(1.0), len(data()))


PATCH = Patch(
    name="custom-jvp-axes",
    summary="custom_jvp with a mix of replicated and varying arguments",
    symptom='"Custom JVP rule must produce primal and tangent outputs with corresponding shapes and dtypes"',
    requires={"jax": VMA},
    needs=("primitive-axes", "custom-vjp-axes"),
    edits=edits,
    probe=probe,
    fails_with="Custom JVP rule must produce|require replication|got .*, not",
)
