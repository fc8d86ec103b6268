"""A token in a while_loop's carry. JAX asks each result of the loop for its sharding, and a token has none."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jaxshim._engine.edits import shadow
from jaxshim._engine.patch import Patch, Releases
from jaxshim._jax.jaxprs import Value
from jaxshim._jax.releases import jax, lax
from jaxshim._probing import data, expect, mapped


def with_sharding(wrapped: Callable[..., Any], context: Any, result: Any, aval: Any, *args: Any, **kwargs: Any) -> Any:
    return wrapped(context, result, aval, *args, **kwargs) if hasattr(aval, "sharding") else result


def probe() -> None:
    def count(x: Value) -> Value:
        step = lambda carry: (carry[0] + 1, lax.after_all(carry[1]))
        return lax.while_loop(lambda carry: carry[0][0] < 2, step, (x, lax.create_token()))[0]

    expect(jax.jit(mapped(count, check=False))(data()), [2, 2, 3, 2])


PATCH = Patch(
    name="loop-tokens",
    summary="a token in the carry of a while_loop (outside shard_map too)",
    symptom="\"'AbstractToken' object has no attribute 'sharding'\"",
    requires={"jax": Releases("0.9.2", "0.12")},
    edits=lambda: [shadow("jax._src.lax.control_flow.loops:mlir", lower_with_sharding_in_types=with_sharding)],
    probe=probe,
    fails_with="no attribute 'sharding'",
)
