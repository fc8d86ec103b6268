"""Accept a claim of replication that the body proves, though its types do not."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from jaxshim import _rules
from jaxshim._engine.edits import Edit, entry, wrap_entry
from jaxshim._engine.patch import Patch
from jaxshim._hooks.calls import REVIEWS, every_call
from jaxshim._hooks.gradients import BEFORE_TRANSPOSING, gradient_marks
from jaxshim._jax import calls, vma
from jaxshim._jax.identities import pinvariant
from jaxshim._jax.jaxprs import Value
from jaxshim._jax.marks import marking
from jaxshim._jax.names import jx
from jaxshim._jax.releases import EVERY, has_vma, jax, lax
from jaxshim._probing import data, expect, mapped
from jaxshim._rules.bodies import Body
from jaxshim._rules.gradients import is_linear_input

if TYPE_CHECKING:
    from jax._src.core import Jaxpr


def review(body: Body) -> None:
    if body.is_checked and any(mistyped := body.mistyped()):
        proven = [axes - differing for axes, differing in zip(mistyped, body.variance.output_axes())]
        with marking(_rules.claims.Claimed()):
            body.results = list(map(pinvariant, body.results, proven))


def before_transposing(jaxpr: Jaxpr, inputs: Sequence[Value], _cotangents: Sequence[Value]) -> Jaxpr:
    return _rules.claims.safe_to_transpose(jaxpr, list(map(is_linear_input, inputs)), vma.manual_sizes())


def transpose(wrapped: Callable[..., Any], cotangents: Any, *operands: Any, jaxpr: Jaxpr, **params: Any) -> Any:
    """The same with `check_rep`."""
    sizes = calls.manual_sizes(params)
    with jx.extend_axis_env(sizes.items()):
        is_linear = list(map(is_linear_input, operands))
        jaxpr = _rules.claims.safe_to_transpose(jaxpr, is_linear, sizes, calls.input_axes(params))
    return wrapped(cotangents, *operands, jaxpr=jaxpr, **params)


def edits() -> list[Edit]:
    shared = [every_call, entry(REVIEWS, 1, review)]
    if has_vma():
        return [*shared, gradient_marks, entry(BEFORE_TRANSPOSING, 1, before_transposing)]
    return [*shared, wrap_entry(jx.transposes, jx.shard_map_p, transpose)]


def probe() -> None:
    whole = mapped(lambda x: lax.all_gather(x, "i", tiled=True), varies=False)
    expect(jax.jit(jax.grad(lambda x: whole(x) @ x))(data()), 2 * data())


PATCH = Patch(
    name="proven-claims",
    summary="a result that all_gather made the same everywhere, or along an axis of size 1, "
    "may be claimed as replicated",
    symptom='"out_specs which require replication which can\'t be statically inferred", for a true claim',
    requires={"jax": EVERY},
    needs=("primitive-axes", "none-replication", "default-rule"),
    edits=edits,
    probe=probe,
    fails_with="require replication|Too few leaves",
)
