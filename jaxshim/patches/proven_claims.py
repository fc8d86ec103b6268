"""Accept a claim of replication that the body proves, though its types do not."""

from __future__ import annotations

from jaxshim._engine.edits import entry
from jaxshim._engine.patch import Patch
from jaxshim._jax.releases import EVERY, jax, lax
from jaxshim._probing import data, expect, mapped
from jaxshim._rules.bodies import REVIEWS, Body, reviewing
from jaxshim._rules.identities import pinvariant


def review(body: Body) -> None:
    if body.is_checked and any(mistyped := body.mistyped()) and not body.is_hidden():
        proven = [axes - body.variance.axes(node) for axes, node in zip(mistyped, body.nodes)]
        body.results = list(map(pinvariant, body.results, proven))


def probe() -> None:
    whole = mapped(lambda x: lax.all_gather(x, "i", tiled=True), varies=False)
    expect(jax.jit(jax.grad(lambda x: whole(x) @ x))(data()), 2 * data())


PATCH = Patch(
    name="proven-claims",
    summary="a result that all_gather made the same everywhere, or along an axis of size 1, "
    "may be claimed as replicated",
    symptom='"out_specs which require replication which can\'t be statically inferred", for a true claim',
    requires={"jax": EVERY},
    needs=("primitive-axes", "none-replication"),
    edits=lambda: [reviewing, entry(REVIEWS, 1, review)],
    probe=probe,
    fails_with="require replication|Too few leaves",
)
