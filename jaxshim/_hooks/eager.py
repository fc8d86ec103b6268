"""Keep the equations of an eager body as they run, so that it can be analysed like a traced one."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from jaxshim._engine.edits import Edit, shared, wrap
from jaxshim._jax.jaxprs import Axes, Params, Value, holds_ref
from jaxshim._jax.modes import EAGER_FRAME, setting
from jaxshim._jax.names import jx, target
from jaxshim._jax.recording import EagerFrame, Equation, Variable
from jaxshim._jax.releases import is_at_least, lax

if TYPE_CHECKING:
    from jax._src.core import JaxprEqn, Primitive
    from jax.sharding import Mesh, PartitionSpec

NESTED_MOVES = ("jax._src.shard_map:_unmatch_spec2", "jax._src.shard_map:_match_spec2")

BEFORE_RUNNING: dict[str, Callable[[JaxprEqn], None]] = {}
"""Each is shown an equation of an eager body once it is kept, and may refuse to let it run."""


def _run_eagerly(wrapped: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with setting(EAGER_FRAME, EagerFrame()):
        return wrapped(*args, **kwargs)


def _keep(
    wrapped: Callable[..., Any], primitive: Primitive, operands: Any, params: Params, /, *args: Any, **kw: Any
) -> Any:
    frame = EAGER_FRAME.get()
    # An operation on a ref is bound again by `eager-refs`, on what the ref holds.
    has_ref = primitive.ref_primitive if is_at_least("0.7") else False
    if frame is None or "abstract_eval" not in vars(primitive) or has_ref or any(holds_ref(x) for x in operands):
        return wrapped(primitive, operands, params, *args, **kw)
    inputs = list(map(frame.atom, operands))
    avals, effects = primitive.abstract_eval(*[each.aval for each in inputs], **params)
    listed = lambda results: results if primitive.multiple_results else [results]
    eqn = Equation(primitive, params, inputs, list(map(Variable, listed(avals))), effects, jx.current_source())
    frame.eqns.append(eqn)
    for guard in BEFORE_RUNNING.values():
        guard(eqn)
    results = wrapped(primitive, operands, params, *args, **kw)
    for result, variable in zip(listed(results), eqn.outvars):
        frame.define(result.val, variable)
    return results


def _keep_move(wrapped: Callable[..., Value], mesh: Mesh, prev_manual: Axes, spec: PartitionSpec, x: Value) -> Value:
    """A value goes into or out of a nested body as a new array, with no primitive bound."""
    moved = wrapped(mesh, prev_manual, spec, x)
    if (frame := EAGER_FRAME.get()) and moved is not x:
        before, after = frame.of_array(x), frame.of_array(moved)
        frame.eqns.append(Equation(lax.copy_p, {}, [before], [after], (), jx.current_source()))
    return moved


@shared
def eager_equations() -> list[Edit]:
    return [
        wrap("jax._src.core:EvalTrace.process_shard_map", _run_eagerly),
        wrap(target("shard_map:ShardMapTrace.process_primitive"), _keep),
        *(wrap(move, _keep_move) for move in NESTED_MOVES if is_at_least("0.7")),
    ]
