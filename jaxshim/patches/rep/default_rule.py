"""One rule for every primitive that has none, whoever defines it and whenever.

Operands get a pbroadcast to their common axes, and results vary along them. They also vary along any
axis that the primitive names, and along all of them if it has effects.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

from jaxshim._engine.edits import Edit, entry, shadow
from jaxshim._engine.patch import Patch
from jaxshim._jax.jaxprs import NO_AXES, Axes, Params, Value, bind, is_ref, type_of, union
from jaxshim._jax.names import jx, target
from jaxshim._jax.releases import REP, lazy
from jaxshim._probing import data, expect, gradient
from jaxshim._rep import rewriting
from jaxshim._rep.rewriting import Rep, replicated, varying
from jaxshim._rules import primitives

if TYPE_CHECKING:
    from jax._src.core import Jaxpr, Primitive
    from jax.sharding import Mesh


def axes_for(primitive: Primitive, mesh: Mesh, common: Axes, params: Params) -> tuple[Axes, Axes]:
    """The axes of the operands after their pbroadcast, and those of the results."""
    mesh_axes = frozenset(mesh.axis_names)
    if primitive in primitives.DECLARED:
        return primitives.DECLARED[primitive].type(common, params, mesh_axes)
    axes = (
        common | primitives.named_axes(primitive, params, mesh_axes) | primitives.state_axes(primitive, (), mesh_axes)
    )
    return axes, axes


def check(primitive: Primitive, mesh: Mesh, /, *reps: Rep, **params: Any) -> set[Hashable]:
    _, results = axes_for(primitive, mesh, union(varying(mesh, reps)), params)
    return replicated(mesh, [results])[0]


def rewrite(
    primitive: Primitive, mesh: Mesh, reps: Sequence[Rep], /, *operands: Value, **params: Any
) -> tuple[Any, Any]:
    have = varying(mesh, reps)
    common = union(have)
    if primitive not in primitives.DECLARED:
        result_avals, effects = primitive.abstract_eval(*map(type_of, operands), **params)
        if not primitive.multiple_results or result_avals:
            common |= primitives.state_axes(primitive, effects, frozenset(mesh.axis_names))
            common |= frozenset(mesh.axis_names) if any(is_ref(type_of(x)) for x in operands) else NO_AXES
    want, axes = axes_for(primitive, mesh, common, params)
    results = bind(primitive, [rewriting.pvary(mesh, x, each, want) for x, each in zip(operands, have)], params)
    if not operands:  # The check rule learns of effects only from a pbroadcast.
        results = [rewriting.pvary(mesh, result, NO_AXES, common) for result in results]
    return results, replicated(mesh, [axes] * len(results))


def default(rule: Callable[..., Any]) -> Callable[..., Any]:
    def find_rule(get: Callable[..., Any], primitive: Primitive, _: Any = None) -> Any:
        fallback = functools.partial(rule, primitive)
        return fallback if primitive in primitives.DECLARED else get(primitive, fallback)

    return find_rule


def rewrite_closed_call(mesh: Mesh, reps: Sequence[Rep], *operands: Value, call_jaxpr: Jaxpr, **params: Any) -> Any:
    jaxpr, result_reps = rewriting.rewritten(mesh, call_jaxpr, reps)
    functions, params = jx.closed_call_p.get_bind_params({**params, "call_jaxpr": jaxpr})
    return jx.closed_call_p.bind(*functions, *operands, **params), result_reps


def edits() -> list[Edit]:
    # JAX's own rules type a callback as varying everywhere, and random draws as replicated.
    overruled = lambda p: rewriting.rules(p, functools.partial(check, p), functools.partial(rewrite, p))
    return [
        *overruled(jx.pure_callback_p),
        *overruled(jx.rng_uniform_p),
        shadow(target("shard_map:_check_rules"), get=default(check)),
        shadow(target("shard_map:_rewrite_rules"), get=default(rewrite)),
        entry(jx.rewrite_rules, jx.closed_call_p, rewrite_closed_call),
    ]


def probe() -> None:
    name = lazy("jax.ad_checkpoint").checkpoint_name
    expect(gradient(lambda x, w: name(w, "weight") * x)(1.0), data().sum())


PATCH = Patch(
    name="default-rule",
    summary="every primitive that has no replication rule, in JAX or in a library",
    symptom='"No replication rule for name", and likewise for about a third of all primitives',
    requires={"jax": REP},
    edits=edits,
    probe=probe,
    fails_with="No replication rule for name",
)
