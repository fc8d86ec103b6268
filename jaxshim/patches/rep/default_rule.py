"""One rule for every primitive that has none, whoever defines it and whenever.

Operands are cast to their common axes and results vary along them. They also vary along any
axis that the primitive names, and along all of them if it has effects.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from jaxshim._edits import Edit, entry, find, shadow, uses
from jaxshim._lazy import lazy
from jaxshim._patch import Patch
from jaxshim.patches._jaxprs import Axes, Params, union
from jaxshim.patches._primitives import DECLARED, effect_axes, named_axes
from jaxshim.patches._probing import data, expect, gradient
from jaxshim.patches.rep import _tracker
from jaxshim.patches.rep._tracker import MODULE, Rep, core, replicated, shard_map, varying


def type_of(primitive: Any, mesh: Any, common: Axes, params: Params) -> tuple[Axes, Axes]:
    """The axes of the operands once they are cast, and those of the results."""
    mesh_axes = frozenset(mesh.axis_names)
    if primitive in DECLARED:
        return DECLARED[primitive].type(common, params, mesh_axes)
    axes = common | named_axes(primitive, params, mesh_axes)
    return axes, axes


def check(primitive: Any, mesh: Any, /, *reps: Rep, **params: Any) -> set[Hashable]:
    _, results = type_of(primitive, mesh, union(varying(mesh, reps)), params)
    return replicated(mesh, [results])[0]


def rewrite(primitive: Any, mesh: Any, reps: Sequence[Rep], /, *operands: Any, **params: Any) -> tuple[Any, Any]:
    have = varying(mesh, reps)
    common = union(have)
    if primitive not in DECLARED:
        avals = [core.raise_to_shaped(core.get_aval(operand)) for operand in operands]
        result_avals, effects = primitive.abstract_eval(*avals, **params)
        if not primitive.multiple_results or result_avals:
            common |= effect_axes(effects, frozenset(mesh.axis_names))
    want, axes = type_of(primitive, mesh, common, params)
    results = _tracker.bind(primitive, [_tracker.cast(mesh, x, h, want) for x, h in zip(operands, have)], params)
    if not operands:  # The check rule learns of effects only from the casts.
        results = [_tracker.cast(mesh, result, frozenset(), common) for result in results]
    return results, replicated(mesh, [axes] * len(results))


def default(rule: Callable[..., Any]) -> Callable[..., Any]:
    def find_rule(get: Callable[..., Any], primitive: Any, _: Any = None) -> Any:
        fallback = functools.partial(rule, primitive)
        return fallback if primitive in DECLARED else get(primitive, fallback)

    return find_rule


def rewrite_closed_call(mesh: Any, reps: Sequence[Rep], *operands: Any, call_jaxpr: Any, **params: Any) -> Any:
    jaxpr, result_reps = shard_map._replication_rewrite_nomatch(mesh, call_jaxpr, reps)
    functions, params = core.closed_call_p.get_bind_params({**params, "call_jaxpr": jaxpr})
    return core.closed_call_p.bind(*functions, *operands, **params), result_reps


def edits() -> list[Edit]:
    # JAX's own rules type these as varying everywhere, or overlook the jaxprs that they hold.
    overruled = [find("jax._src.callback:pure_callback_p"), find("jax._src.lax.control_flow.solves:linear_solve_p")]
    return [
        uses(f"{MODULE}:pbroadcast", f"{MODULE}:_replication_rewrite_nomatch"),
        shadow(f"{MODULE}:_check_rules", get=default(check)),
        shadow(f"{MODULE}:_rewrite_rules", get=default(rewrite)),
        entry(shard_map._rewrite_rules, core.closed_call_p, rewrite_closed_call),
        *(
            edit
            for primitive in overruled
            for edit in _tracker.rules(
                primitive, functools.partial(check, primitive), functools.partial(rewrite, primitive)
            )
        ),
    ]


def probe() -> None:
    name = lazy("jax.ad_checkpoint").checkpoint_name
    expect(gradient(lambda x, w: name(w, "weight") * x)(1.0), data().sum())


PATCH = Patch(
    name="default-rule",
    summary="every primitive that has no replication rule, in JAX or in a library",
    symptom='"No replication rule for name", and likewise for about a third of all primitives',
    requires={"jax": _tracker.RELEASES},
    edits=edits,
    probe=probe,
)
