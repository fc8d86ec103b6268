"""Transpose a psum or pvary of several values, of which only some are differentiated or have a cotangent."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from jaxshim._engine.edits import Edit, wrap_entry
from jaxshim._engine.patch import Patch, Releases
from jaxshim._jax.jaxprs import Value
from jaxshim._jax.names import jx
from jaxshim._jax.releases import jax, lax
from jaxshim._probing import data, expect, mapped
from jaxshim._rules.gradients import is_linear_input


def transpose(wrapped: Callable[..., Any], cotangents: Sequence[Value], *operands: Any, **params: Any) -> list[Value]:
    used = [n for n, x in enumerate(operands) if is_linear_input(x) and not isinstance(cotangents[n], jx.Zero)]
    found = wrapped([cotangents[n] for n in used], *[operands[n] for n in used], **params) if used else []
    return list(map(dict(zip(used, found)).get, range(len(operands))))


def edits() -> list[Edit]:
    return [wrap_entry(jx.transposes, primitive, transpose) for primitive in (jx.psum_invariant_p, jx.pvary_p)]


def probe() -> None:
    loss_and_metrics = mapped(lambda x: lax.psum(((x * x).sum(), (x, x > 0)), "i"), varies=False)
    expect(jax.grad(loss_and_metrics, has_aux=True)(data())[0], 2 * data())


PATCH = Patch(
    name="unused-sums",
    summary="the gradient of one psum or pmean of a loss and its metrics",
    symptom='"Zero(ShapedArray(...)) is not a valid JAX type", or an AssertionError',
    requires={"jax": Releases("0.4.26", "0.8.2")},
    edits=edits,
    probe=probe,
    fails_with="Zero|AssertionError: $",
)
