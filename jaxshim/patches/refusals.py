"""Say why a result varies when its claim of replication is refused. JAX only offers to drop the check."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jaxshim._compat import is_at_least, shard_map
from jaxshim._edits import Edit, wrap
from jaxshim._patch import Patch, Releases
from jaxshim.patches._probing import data, jax, np

ADVICE = (
    "A result varies wherever one of its operands does, and wherever the predicate, index or trip count of a "
    "cond, switch or loop that led to it does. If the devices do agree, apply jax.lax.pmax or jax.lax.pmean "
    "along those axes to that predicate or to the result: this mends the claim with the check left on."
)


def explain(wrapped: Callable[..., str], *args: Any) -> str:
    return f"{wrapped(*args)}\n\n{ADVICE}"


def edits() -> list[Edit]:
    if is_at_least("0.6.1"):
        return [wrap("jax._src.shard_map:_inout_vma_error", explain)]
    return [wrap("jax.experimental.shard_map:_inout_rep_error", explain)]


def probe() -> None:
    mesh, spec = jax.sharding.Mesh(np.array(jax.devices()[:4]), ("i",)), jax.sharding.PartitionSpec
    try:
        shard_map(lambda x: x, mesh=mesh, in_specs=spec("i"), out_specs=spec())(data())
    except ValueError as error:
        if "pmean" in str(error):
            return
    raise AssertionError("the refusal does not say how to mend the claim")


PATCH = Patch(
    name="refusal-advice",
    summary="the error for a false claim of replication says how to mend it with the check on",
    symptom='"out_specs which require replication which can\'t be statically inferred", with no mend but check off',
    requires={"jax": Releases("0.4.26")},
    edits=edits,
    probe=probe,
)
