"""Say why a result varies when its claim of replication is refused. JAX only offers to drop the check."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from jaxshim._engine.edits import Edit, entry, wrap
from jaxshim._engine.patch import Patch
from jaxshim._jax.marks import current_line
from jaxshim._jax.names import jx, target
from jaxshim._jax.releases import EVERY, is_at_least, jax
from jaxshim._probing import data, mapped
from jaxshim._rules.bodies import REVIEWS, Body, reviewing
from jaxshim._rules.explaining import FalseClaim, false_claims

if TYPE_CHECKING:
    from jax.sharding import Mesh


def review(body: Body) -> None:
    if body.is_checked and any(mistyped := body.mistyped()) and not body.is_hidden():
        failures = false_claims(body, mistyped)
        fails = [failures.get(position, jx.no_fail) for position in range(len(body.results))]
        if failures:  # JAX catches this, and knows the tree that names each result.
            raise jx.RepError(fails, *([body.tree] if is_at_least("0.9.2") else []))


def explain(
    wrapped: Callable[..., str], f: Any, mesh: Mesh, tree: Any, specs: Any, fails: Any, *args: Any, **kwargs: Any
) -> str:
    if not any(isinstance(each, FalseClaim) for each in fails):
        return wrapped(f, mesh, tree, specs, fails, *args, **kwargs)
    paths = [path for path, _ in jax.tree_util.tree_flatten_with_path(tree.unflatten(fails))[0]]
    names = [f"The result{jax.tree_util.keystr(path)}" for path in paths]
    reasons = [each.about(name) for each, name in zip(fails, names) if isinstance(each, FalseClaim)]
    return (
        f"The shard_map of '{getattr(f, '__name__', f)}' at {current_line()} has out_specs which require replication "
        "that can't be statically inferred.\n\n" + "\n\n".join(reasons)
    )


def edits() -> list[Edit]:
    message = target(f"shard_map:_inout_{'vma' if is_at_least('0.6.1') else 'rep'}_error")
    return [reviewing, entry(REVIEWS, 2, review), wrap(message, explain)]


def probe() -> None:
    try:
        mapped(lambda x: x, varies=False)(data())
    except ValueError as error:
        if "lax.pmean" in str(error):
            return
    raise AssertionError("the refusal does not say how to fix the claim")


PATCH = Patch(
    name="refusal-advice",
    summary="the error for a false claim of replication names the lines that make the result vary, and a fix",
    symptom='"out_specs which require replication which can\'t be statically inferred", with no cause, '
    "and no fix but turning the check off",
    requires={"jax": EVERY},
    edits=edits,
    probe=probe,
    fails_with="does not say how",
)
