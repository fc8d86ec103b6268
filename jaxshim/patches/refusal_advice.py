"""Say why a result varies when its claim of replication is refused. JAX only offers to drop the check."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from jaxshim import _rules
from jaxshim._engine.edits import Edit, entry, wrap
from jaxshim._engine.patch import Patch
from jaxshim._hooks.calls import REVIEWS, every_call
from jaxshim._jax.jaxprs import in_order
from jaxshim._jax.lines import current_line
from jaxshim._jax.names import jx, target
from jaxshim._jax.releases import EVERY, is_at_least, jax
from jaxshim._probing import data, mapped
from jaxshim._rules.bodies import Body

if TYPE_CHECKING:
    from jax.sharding import Mesh


class FalseClaim:
    """No tuple, since it stands as a leaf in the tree of results."""

    def __init__(self, causes: Sequence[_rules.explaining.Cause]) -> None:
        self.reasons = [cause.as_false_claim() for cause in causes]
        self.signature = max(cause.signature() for cause in causes)


def review(body: Body) -> None:
    if not body.is_checked or not any(mistyped := body.mistyped()):
        return
    variance, fails = body.variance, []
    for atom, axes in zip(variance.top.outputs, mistyped):
        false = in_order(axes & variance.axes(variance.top, atom), body.sizes)
        fails.append(
            FalseClaim(
                [_rules.explaining.Cause(variance, _rules.explaining.Spot(variance.top, atom), a) for a in false]
            )
            if false
            else jx.no_fail
        )
    if any(each is not jx.no_fail for each in fails):  # JAX catches this, and knows the tree that names each result.
        raise jx.RepError(fails, *([body.tree] if is_at_least("0.9.2") else []))


def explain(
    wrapped: Callable[..., str], f: Any, mesh: Mesh, tree: Any, specs: Any, fails: Any, *args: Any, **kwargs: Any
) -> str:
    if not any(isinstance(each, FalseClaim) for each in fails):
        return wrapped(f, mesh, tree, specs, fails, *args, **kwargs)
    paths = [path for path, _ in jax.tree_util.tree_flatten_with_path(tree.unflatten(fails))[0]]
    claims = [(jax.tree_util.keystr(path), each) for path, each in zip(paths, fails) if isinstance(each, FalseClaim)]
    results: dict[str, list[str]] = {}
    for path, claim in claims:
        for reason in claim.reasons:
            results.setdefault(reason, []).append(path)
    reasons = "\n\n".join(f"{_rules.explaining.name_results(paths)} {reason}" for reason, paths in results.items())
    return (
        f"The shard_map of '{getattr(f, '__name__', f)}' at {current_line()} has out_specs which require replication "
        f"that can't be statically inferred.\n\n{reasons}{max(claim.signature for _, claim in claims)}"
    )


def edits() -> list[Edit]:
    message = target(f"shard_map:_inout_{'vma' if is_at_least('0.6.1') else 'rep'}_error")
    return [every_call, entry(REVIEWS, 2, review), wrap(message, explain)]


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
