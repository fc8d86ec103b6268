"""Refuse a gradient inside a body if the body is valid under two meanings of it, which give different numbers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from jaxshim import _rules
from jaxshim._api import PORTABLE
from jaxshim._engine.edits import Edit, entry, wrap
from jaxshim._engine.patch import Patch
from jaxshim._hooks.calls import REVIEWS, every_call
from jaxshim._hooks.eager import BEFORE_RUNNING
from jaxshim._hooks.gradients import RULE_REVIEWS, gradient_marks
from jaxshim._jax import vma
from jaxshim._jax.holders import decoder
from jaxshim._jax.jaxprs import Axes, Value, transformed
from jaxshim._jax.modes import BODY
from jaxshim._jax.names import jx
from jaxshim._jax.recording import Recording
from jaxshim._jax.releases import EVERY, has_vma, is_at_least, jax, lax
from jaxshim._probing import data, mapped
from jaxshim._rules.bodies import Body
from jaxshim._rules.contents import Contents, contents_of
from jaxshim._rules.gradients import Gradient, Sum, Transposed

if TYPE_CHECKING:
    from jax._src.core import JaxprEqn
    from jax._src.linear_util import WrappedFun


def review(body: Body) -> None:
    is_judged = body.is_checked and (has_vma() or getattr(body.function, PORTABLE, False))
    if is_judged and may_be_ambiguous(contents_of(body.recording.outline())):
        refuse(
            _rules.ambiguity.ambiguous(body.variance, body.claims)
            if has_vma()
            else _rules.ambiguity.overcounted(body.variance)
        )


def may_be_ambiguous(held: Contents) -> bool:
    gradients = held.marked(Gradient)
    if not has_vma():
        return bool(gradients) and Transposed() in held.marks
    has_implicit_sum = Sum() in held.marks and any(each.loss & each.replicated for each in gradients)
    return has_implicit_sum or bool(gradients) and not held.names.isdisjoint(("cond", "while"))


def refuse(found: Iterable[_rules.ambiguity.Ambiguity]) -> None:
    for each in found:
        raise each.refusal()


def before_running(eqn: JaxprEqn) -> None:
    """An eager body is reviewed only once it has run, and this one would hang first."""
    body = BODY.get()
    if body and body.is_checked and decoder(eqn.primitive) and Sum() in contents_of([eqn]).marks:
        refuse(_rules.ambiguity.trapped(body.variance_so_far()))


def review_backward_rule(variance: _rules.variance.Variance, claims: Sequence[Axes]) -> None:
    if may_be_ambiguous(contents_of(variance.top.eqns)):
        refuse(_rules.ambiguity.ambiguous(variance, claims))


def review_jvp_rule(rule: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """What only its tangents use is no part of the body. A tangent must be replicated where its primal is."""
    if not vma.is_checking():
        return rule(*args, **kwargs)
    recording = Recording()
    pair = rule(*args, **kwargs)
    if may_be_ambiguous(contents_of(recording.outline())):
        results = jax.tree_util.tree_leaves(pair, is_leaf=lambda x: isinstance(x, (jx.Zero, jx.SymbolicZero)))
        pairs = [each for each in zip(results, results[len(results) // 2 :]) if isinstance(each[1], jx.Tracer)]
        variance = _rules.variance.Variance(
            recording.jaxpr((), [tangent for _, tangent in pairs]), (), vma.manual_sizes(), True
        )
        refuse(_rules.ambiguity.ambiguous(variance, [variance.mesh_axes - vma.axes_of(x) for x, _ in pairs]))
    return pair


def flatten_jvp(wrapped: Callable[..., Any], rule: WrappedFun, /, *args: Any, **kwargs: Any) -> Any:
    return wrapped(transformed(rule, review_jvp_rule) if vma.is_checking() else rule, *args, **kwargs)


def edits() -> list[Edit]:
    shared = [every_call, gradient_marks, entry(REVIEWS, 3, review)]
    if not has_vma():
        return shared
    return [
        *shared,
        entry(BEFORE_RUNNING, "ambiguous-gradients", before_running),
        entry(RULE_REVIEWS, "ambiguous-gradients", review_backward_rule),
        wrap("jax._src.custom_derivatives:_flatten_jvp", flatten_jvp),
        *([wrap("jax._src.hijax:CustomJVPTraced.jvp", review_jvp_rule)] if is_at_least("0.11.1") else []),
    ]


def probe() -> None:
    def slope(x: Value, w: Value) -> Value:
        if has_vma():
            return jax.vjp(lambda w: w * x, w)[1](x)[0]
        return jax.grad(lambda w: lax.psum((w * x).sum(), "i"))(w * x)

    try:
        result = mapped(lambda x, w: slope(x, w).reshape(1), shared=1)(data(), 1.0)
    except ValueError as error:
        if "jaxshim.pvary" in str(error):
            return
        raise
    raise AssertionError(f"an ambiguous gradient was accepted, and gave {result}")


PATCH = Patch(
    name="ambiguous-gradients",
    summary="refuses a gradient inside the body that the check would silently change; "
    "before 0.6, under jaxshim.shard_map only",
    symptom="pmean(grad(loss)(w)) is silently multiplied by the device count",
    requires={"jax": EVERY},
    edits=edits,
    probe=probe,
    fails_with="ambiguous gradient was accepted",
)
