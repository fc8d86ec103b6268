"""Refuse a gradient inside a body if the body is valid under two meanings of it, which give different numbers."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from jaxshim._api import PORTABLE
from jaxshim._engine.edits import Edit, entry, wrap
from jaxshim._engine.patch import Patch
from jaxshim._jax.jaxprs import Value, at_any_depth, equations, primitive_of, within
from jaxshim._jax.marks import marks_on
from jaxshim._jax.names import jx
from jaxshim._jax.recording import BEFORE_RUNNING
from jaxshim._jax.releases import EVERY, has_vma, jax, lax
from jaxshim._probing import data, mapped
from jaxshim._rep import rewriting
from jaxshim._rules import ambiguity, gradients
from jaxshim._rules.bodies import CURRENT, REVIEWS, Body, reviewing
from jaxshim._rules.graph import Graph
from jaxshim._rules.variance import Variance

if TYPE_CHECKING:
    from jax._src.core import Jaxpr, JaxprEqn
    from jax.sharding import Mesh


def review(body: Body) -> None:
    if not gradients.TAKEN or not body.is_checked or body.is_hidden() or not needs_analysis(body):
        return
    if has_vma():
        findings = ambiguity.ambiguous(body)
    elif getattr(body.function, PORTABLE, False):
        findings = ambiguity.overcounted(body, {**types_before_rewriting(body), **ambiguity.types_in(body.variance)})
    else:
        return
    for finding in findings:
        raise finding.refusal()


def needs_analysis(body: Body) -> bool:
    """One pass over the equations costs a fraction of building their graph."""
    found: set[object] = set()
    for eqn in at_any_depth(body.recording.equations()):
        found.add(primitive_of(eqn))
        found.update(map(type, eqn.source_info.name_stack.stack))
    if jx.hijax_p in found:  # Its expansion may take a gradient.
        return True
    is_suspect = not has_vma() or not found.isdisjoint((gradients.Sum, jx.cond_p, jx.while_p))
    return is_suspect and gradients.Gradient in found


def before_running(eqn: JaxprEqn) -> None:
    """An eager body is reviewed only once it has run, and this one would hang first."""
    body = CURRENT.get()
    if (
        gradients.TAKEN
        and body
        and body.is_checked
        and any(marks_on(each, gradients.Sum) for each in within(eqn) if each is not eqn)
    ):
        for finding in ambiguity.trapped(body.variance_so_far()):
            raise finding.refusal()


def note_rewrite(wrapped: Callable[..., Any], mesh: Mesh, jaxpr: Jaxpr, in_rep: Any, *args: Any, **kwargs: Any) -> Any:
    if gradients.TAKEN and (body := CURRENT.get()) and getattr(body.function, PORTABLE, False):
        body.rewritten.append((jaxpr, rewriting.varying(mesh, in_rep)))
    return wrapped(mesh, jaxpr, in_rep, *args, **kwargs)


def types_before_rewriting(body: Body) -> dict[gradients.Gradient, ambiguity.Types]:
    """Rewriting a jaxpr breaks the links of the gradients in it. The last rewrite has the final types."""
    found = {}
    for jaxpr, axes in dict(body.rewritten).items():
        if any(marks_on(eqn, gradients.Gradient) for eqn in equations(jaxpr)):
            graph = Graph.of(jaxpr)
            found.update(
                ambiguity.types_in(Variance(graph, dict(zip(graph.top.inputs, axes)), body.sizes, typed=False))
            )
    return found


def edits() -> list[Edit]:
    rewrites = [] if has_vma() else [wrap(rewriting.rep.home(name), note_rewrite) for name in ("rewrite", "rewrite_to")]
    guards = [entry(BEFORE_RUNNING, "ambiguous-gradients", before_running)] if has_vma() else []
    return [reviewing, gradients.gradient_marks, entry(REVIEWS, 3, review), *guards, *rewrites]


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
