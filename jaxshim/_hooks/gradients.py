"""The hooks that mark and note a gradient inside a body, and let patches rewrite what is about to be transposed."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from jaxshim._engine.edits import Edit, entry, find, shared, wrap, wrap_entry
from jaxshim._hooks.calls import every_call, from_the_first_call
from jaxshim._jax import vma
from jaxshim._jax.jaxprs import NO_AXES, Axes, Environment, Value, is_differentiable, is_variable, union
from jaxshim._jax.marks import Mark, current_marks, marking
from jaxshim._jax.modes import BODY
from jaxshim._jax.names import jx
from jaxshim._jax.notes import note
from jaxshim._jax.recording import Recording
from jaxshim._jax.releases import has_vma, is_at_least, jax
from jaxshim._rules.contents import contents
from jaxshim._rules.gradients import Gradient, Point, Replay, Sum, Transposed, Written, is_absent, is_linear_input

if TYPE_CHECKING:
    from jax._src.core import Jaxpr

    from jaxshim._rules.variance import Variance

BEFORE_TRANSPOSING: dict[int, Callable[[Jaxpr, Sequence[Value], Sequence[Value]], Jaxpr]] = {}
"""With `check_vma`, each may rewrite a jaxpr, given its constants and inputs and the cotangents. Lowest key first."""
RULE_REVIEWS: dict[str, Callable[[Variance, Sequence[Axes]], None]] = {}
"""Each is shown what a backward rule did, and the axes along which each cotangent that it gives must be whole."""

_points: weakref.WeakKeyDictionary[Jaxpr, Point] = weakref.WeakKeyDictionary()


def _is_in_a_body() -> bool:
    return vma.is_checking() if has_vma() else BODY.get() is not None


def _linearize(wrapped: Callable[..., Any], traceable: Any, *args: Any, **kwargs: Any) -> Any:
    results = wrapped(traceable, *args, **kwargs)
    if _is_in_a_body():
        outputs, constant, jaxpr = results[:3]
        primals = args[0] if args and hasattr(args[0], "unflatten") else args  # a tree from JAX 0.10
        is_constant = [flag.is_known() if hasattr(flag, "is_known") else flag for flag in constant]
        _points[jaxpr] = Point(list(primals), [x for x, flag in zip(outputs, is_constant) if not flag])
    return results


def _linear_transpose(wrapped: Callable[..., Any], fun: Any, *primals: Any, **kwargs: Any) -> Any:
    transposed = wrapped(fun, *primals, **kwargs)
    if not _is_in_a_body() or _marked_point():
        return transposed
    # Anything with a shape and a dtype may stand for an argument, but a note takes values.
    as_value = lambda x: x if isinstance(x, jx.Tracer) else jx.zeros_like_aval(jx.shaped_abstractify(x))
    examples = list(map(as_value, jax.tree_util.tree_leaves(primals)))
    at_point = functools.partial(_marked_with(Point(examples, None)), transposed.func)
    return jax.tree_util.Partial(at_point, *transposed.args)


def _marked_point() -> Point | None:
    """The point that a caller has set for the next backward pass, since no linearization came before it."""
    point = None
    for mark in current_marks(Point, Gradient):
        point = (point or mark) if isinstance(mark, Point) else None
    return point


def _backward_pass(
    wrapped: Callable[..., Any],
    jaxpr: Jaxpr,
    transform_stack: bool,
    consts: Sequence[Value],
    primals_in: Sequence[Value],
    cotangents_in: Sequence[Value],
    *args: Any,
    **kwargs: Any,
) -> Any:
    rewritten, constants = jaxpr, consts
    if vma.is_checking():
        for _, rewrite in sorted(BEFORE_TRANSPOSING.items()):
            rewritten = rewrite(rewritten, [*consts, *primals_in], cotangents_in)
        if rewritten.effects and not is_at_least("0.8.2"):
            rewritten, constants = _with_residuals_varied(rewritten, consts, primals_in)
    if not transform_stack or not _is_in_a_body():  # JAX's own transposes of inner jaxprs pass False.
        return wrapped(rewritten, transform_stack, constants, primals_in, cotangents_in, *args, **kwargs)
    gradient = _gradient(jaxpr, primals_in, cotangents_in)
    with marking(gradient):
        results = wrapped(rewritten, transform_stack, constants, primals_in, cotangents_in, *args, **kwargs)
    if has_vma():
        _note_replay(gradient, jaxpr, consts, primals_in, cotangents_in, results)
    return results


def _with_residuals_varied(
    jaxpr: Jaxpr, consts: Sequence[Value], primals: Sequence[Value]
) -> tuple[Jaxpr, list[Value]]:
    """In a jaxpr with effects, an older backward pass takes every result for linear, even the pvary of a residual."""
    given = zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *primals])
    values, eqns, made = Environment(jaxpr, ()), [], []
    values.update((variable, x) for variable, x in given if not is_linear_input(x))
    for eqn in jaxpr.eqns:
        if eqn.primitive is jx.pvary_p and all(atom in values for atom in filter(is_variable, eqn.invars)):
            values.run(eqn)
            made += eqn.outvars
        else:
            eqns.append(eqn)
    return jaxpr.replace(constvars=[*jaxpr.constvars, *made], eqns=eqns), [*consts, *values.read(made)]


def _gradient(jaxpr: Jaxpr, primals: Sequence[Value], cotangents: Sequence[Value]) -> Gradient:
    loss = union(axes for x, axes in zip(cotangents, vma.result_axes(jaxpr)) if not is_absent(x))
    # An inner gradient that is summed looks replicated, though each device has a loss of its own.
    loss |= union(inner.loss & inner.replicated for inner in contents(jaxpr).marked(Gradient))
    manual = vma.manual_axes() if has_vma() else NO_AXES
    arguments = [x.aval for x in primals if is_linear_input(x)]
    replicated = union(manual - vma.varying(aval) for aval in arguments if is_differentiable(aval))
    return Gradient(jx.current_source(), _marked_point() or _points.get(jaxpr), loss, replicated)


def _note_replay(
    gradient: Gradient, jaxpr: Jaxpr, consts: Sequence[Value], primals: Sequence[Value], cotangents: Any, results: Any
) -> None:
    body, recording = BODY.get(), Recording()
    may_widen = not recording.is_eager and not (body and body.recording.is_current())
    has_logs = results and not isinstance(results, list)
    if not may_widen or has_logs or any(not isinstance(effect, jx.NamedAxisEffect) for effect in jaxpr.effects):
        return
    totals = results if isinstance(results, list) else [getattr(x, "val", None) for x in primals]
    totals = [total for total, x in zip(totals, primals) if is_linear_input(x) and is_differentiable(x.aval)]
    note(
        Replay(gradient, jaxpr, list(map(is_linear_input, primals)), [not is_absent(x) for x in cotangents]),
        consts,
        [x for x in primals if not is_linear_input(x)],
        [x for x in cotangents if not is_absent(x)],
        [None if is_absent(x) else x for x in totals],
    )


def _marked_with(mark: Mark) -> Callable[..., Any]:
    def call(wrapped: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with marking(mark):
            return wrapped(*args, **kwargs)

    return call


def _pvary_by_hand() -> list[Edit]:
    """JAX's own calls of pvary go by other ways than these."""
    written = _marked_with(Written())
    if "pvary" in vars(jax.lax):
        return [wrap("jax.lax:pvary", written)]
    casts, deprecated = find("jax._src.lax.parallel:_pcast_funcs"), getattr(jax.lax, "_deprecations", {})
    edits = [wrap_entry(casts, ("invarying", "varying"), written)]
    if (pair := deprecated.get("pvary")) and pair[1]:
        edits.append(entry(deprecated, "pvary", (pair[0], functools.partial(written, pair[1]))))
    return edits


def backward_passes() -> list[str]:
    """The functions that transpose a jaxpr. From JAX 0.8.2, the older one calls the newer."""
    names = ["backward_pass3"] * is_at_least("0.7.1") + ["backward_pass"] * (not is_at_least("0.8.2"))
    return [f"jax._src.interpreters.ad:{name}" for name in names]


@shared
def gradient_marks() -> list[Edit]:
    marks = {jx.pvary_p: Sum(), jx.psum_p: Transposed(), jx.psum_invariant_p: Transposed()}
    return [
        every_call,
        from_the_first_call(lambda: [wrap("jax._src.interpreters.ad:linearize", _linearize)]),
        wrap("jax:linear_transpose", _linear_transpose),
        from_the_first_call(lambda: [wrap(name, _backward_pass) for name in backward_passes()]),
        *(wrap_entry(jx.transposes, primitive, _marked_with(mark)) for primitive, mark in marks.items()),
        *(_pvary_by_hand() if has_vma() else []),
    ]
