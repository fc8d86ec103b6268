"""Sum each gradient across devices where that takes the fewest bytes."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from jaxshim import _rules
from jaxshim._engine.edits import wrap_entry
from jaxshim._engine.patch import Patch
from jaxshim._jax import calls
from jaxshim._jax.names import jx
from jaxshim._jax.releases import REP
from jaxshim._probing import weight_in_loop
from jaxshim._rules import gradients

if TYPE_CHECKING:
    from jax._src.core import Jaxpr


def transpose(wrapped: Callable[..., Any], cotangents: Any, *operands: Any, jaxpr: Jaxpr, **params: Any) -> Any:
    if params["rewrite"]:
        sizes, is_linear = calls.manual_sizes(params), list(map(gradients.is_linear_input, operands))
        with jx.extend_axis_env(sizes.items()):
            jaxpr = _rules.rule_sums.exposed(jaxpr, is_linear, tuple(sizes))
        # XLA has no axis_index on a partly manual mesh.
        options = _rules.placement.Options(tuple(sizes), has_axis_index=not params["auto"])
        jaxpr = _rules.placement.place(jaxpr, is_linear, options)
    return wrapped(cotangents, *operands, jaxpr=jaxpr, **params)


PATCH = Patch(
    name="hoist-pbroadcast",
    summary="a gradient all-reduces the fewest bytes that it can",
    symptom="with the check on, a gradient all-reduces in every step of a loop, or more than its weights hold",
    requires={"jax": REP},
    needs=("scan-rule",),
    edits=lambda: [wrap_entry(jx.transposes, jx.shard_map_p, transpose)],
    probe=weight_in_loop,
    fails_with="psum inside the scan",
)
