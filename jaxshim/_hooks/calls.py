"""The hook on each call of a shard_map: patches may change how it is bound, and review its body.

It lies where the call is bound, so it also reaches a shard_map that was built before jaxshim was imported.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from jaxshim._engine.edits import Dormant, Edit, Switch, assign, shared, wrap
from jaxshim._hooks.eager import eager_equations
from jaxshim._jax import calls
from jaxshim._jax.calls import Call
from jaxshim._jax.jaxprs import NO_AXES, Params, Value, transformed
from jaxshim._jax.modes import BODY, CALLED, setting
from jaxshim._jax.names import jx, target
from jaxshim._jax.recording import Recording
from jaxshim._jax.releases import has_vma, is_at_least
from jaxshim._rules.bodies import Body

if TYPE_CHECKING:
    from jax._src.core import Primitive
    from jax._src.linear_util import WrappedFun

Run = Callable[..., list[Value]]
"""Binds the call on the operands that it is given."""

CALL_RULES: dict[int, Callable[..., list[Value]]] = {}
"""Each gets the next `Run`, the `Call` and its operands. The one with the lowest key is outermost."""
from_the_first_call = Dormant()
"""For edits that run for each operation, which a program without shard_map should not pay for."""
REVIEWS: dict[int, Callable[[Body], None]] = {}
"""Each gets a body whose Python has run, in the order of their keys."""


def _check_arguments(
    wrapped: Callable[..., None], f: Callable[..., Any], mesh: Any, in_tree: Any, *args: Any, **kwargs: Any
) -> None:
    wrapped(f, mesh, in_tree, *args, **kwargs)
    mapped_leaves = args[1] if is_at_least("0.4.31") else range(in_tree.num_leaves)
    # An eager shard_map runs each primitive in another one.
    is_internal = getattr(f, "__module__", None) == target("shard_map:").rstrip(":")
    CALLED.set(None if is_internal else Call(f, in_tree, mapped_leaves))


def _reviewed(call: Call, run: Any, *args: Value) -> Any:
    body, params = Body(call.function, call.params, Recording(), args), call.params
    with setting(BODY, body):
        results = run(*args)
    tree, specs = results.unpack_aux() if is_at_least("0.9.2") else (results, calls.specs(params, "out"))
    body.results, body.tree = list(tree), getattr(tree, "tree", None)
    body.claims = [NO_AXES if axes is None else body.axes - axes for axes in map(calls.mentioned, specs)]
    for _, review in sorted(REVIEWS.items()):
        review(body)
    return tree.update(body.results).with_aux(specs) if is_at_least("0.9.2") else body.results


def _bind_call(bind: Callable[..., Any], call: Call, args: Any, params: Params) -> Any:
    call.params, review = params, functools.partial(_reviewed, call)
    if "subfuns" in params:  # from JAX 0.9.2
        first, operands, (call.flat_function,) = [], args, params["subfuns"]
        params = {**params, "subfuns": (functools.partial(review, *params["subfuns"]),)}
    else:
        first, operands = [args[0] if calls.is_rewritten(params) else transformed(args[0], review)], args[1:]
        call.flat_function = call.flat_function or args[0]

    def plainly(*operands: Value) -> list[Value]:
        results = bind(*first, *operands, **params)
        if is_at_least("0.9.2"):
            call.results_like = results.map(lambda _: None)
        return list(results)

    run: Run = plainly
    for _, rule in sorted(CALL_RULES.items(), reverse=True):
        run = functools.partial(rule, run, call)
    results = run(*operands)
    return results if call.results_like is None else call.results_like.update(results)


def _with_room(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """From Python 3.11, frames lie in chunks of 16 KiB, and each call across the end of one maps a new chunk.

    jaxshim's wrappers make tracing deeper, and so made that happen up to ten times as often. This frame asks for
    just over 128 KiB, gets a chunk of twice that, and leaves the rest to all that it calls.
    """
    return function(*args, **kwargs)


_with_room.__code__ = _with_room.__code__.replace(co_stacksize=2**14)


def _bind(switch: Switch) -> Callable[..., Any]:
    kind = type(jx.shard_map_p)
    own = vars(kind).get("bind")

    def bind(primitive: Primitive, /, *args: Any, **params: Any) -> Any:
        original = functools.partial(own, primitive) if own else super(kind, primitive).bind
        if not switch:
            return original(*args, **params)
        from_the_first_call.wake()
        if (call := CALLED.get()) is None:
            return _with_room(original, *args, **params)
        CALLED.set(None)
        return _with_room(_bind_call, original, call, args, params)

    return bind


def _before_rewrite(wrapped: Callable[..., WrappedFun], fun: WrappedFun, *args: Any, **kwargs: Any) -> WrappedFun:
    """`check_rep` wraps the body before it is bound, and the review must lie inside that."""
    if (call := CALLED.get()) is not None:
        call.flat_function, fun = fun, transformed(fun, functools.partial(_reviewed, call))
    return wrapped(fun, *args, **kwargs)


@shared
def every_call() -> list[Edit]:
    return [
        eager_equations,
        wrap(target("shard_map:_check_specs_vs_args"), _check_arguments),
        assign(target("shard_map:ShardMapPrimitive.bind"), _bind),
        *([] if has_vma() else [wrap(target("shard_map:_efficient_transpose_rewrite"), _before_rewrite)]),
    ]
