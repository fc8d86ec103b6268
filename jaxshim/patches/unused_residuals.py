"""A checkpoint that saves a value which is also an unused result of the shard_map.

JAX reads the saved value from that result, though an unused result has no variable to read.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jaxshim._engine.edits import Edit, wrap_entry
from jaxshim._engine.patch import Patch, Releases
from jaxshim._jax.names import jx
from jaxshim._jax.releases import jax, jnp, np
from jaxshim._probing import data, expect, mapped


def split(wrapped: Callable[..., Any], *args: Any) -> Any:
    *others, eqn = args
    results = [jx.gensym()(each.aval) if isinstance(each, jx.DropVar) else each for each in eqn.outvars]
    return wrapped(*others, eqn.replace(outvars=results))


def edits() -> list[Edit]:
    return [wrap_entry(jx.checkpoint_rules, jx.shard_map_p, split)]


def probe() -> None:
    pair = mapped(lambda x: (jnp.exp(x), jnp.tanh(x)))
    loss = jax.checkpoint(lambda x: pair(x)[1].sum(), policy=jax.checkpoint_policies.everything_saveable)
    expect(jax.grad(loss)(data() / 4), 1 - np.tanh(data() / 4) ** 2)


PATCH = Patch(
    name="unused-residuals",
    summary="a checkpoint policy around a shard_map with an unused result (with the check off too)",
    symptom="KeyError or AssertionError in the gradient",
    requires={"jax": Releases("0.4.26", "0.10")},
    edits=edits,
    probe=probe,
    fails_with="KeyError|AssertionError: ($|[^g])|DropVar",
)
