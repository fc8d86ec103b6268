"""Say why a result varies when its claim of replication is refused. JAX only offers to drop the check."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jaxshim._compat import is_at_least
from jaxshim._edits import Edit, wrap
from jaxshim._patch import Patch, Releases
from jaxshim.patches._homes import shard_map_module
from jaxshim.patches._probing import data, mapped

ADVICE = (
    "A result varies wherever one of its operands does, and wherever the predicate, index or trip count of a "
    "cond, switch or loop that led to it does. If the devices do agree, apply jax.lax.pmax or jax.lax.pmean "
    "along those axes to that predicate or to the result: this mends the claim with the check left on."
)


def explain(wrapped: Callable[..., str], *args: Any) -> str:
    return f"{wrapped(*args)}\n\n{ADVICE}"


def edits() -> list[Edit]:
    return [wrap(f"{shard_map_module()}:_inout_{'vma' if is_at_least('0.6.1') else 'rep'}_error", explain)]


def probe() -> None:
    try:
        mapped(lambda x: x, varies=False)(data())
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
