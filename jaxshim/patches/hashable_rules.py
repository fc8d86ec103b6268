"""An eager body hashes the parameters of each primitive, and a custom_vjp's backward rule holds a list."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jaxshim._engine.edits import wrap
from jaxshim._engine.patch import Patch, Releases
from jaxshim._jax.releases import jax
from jaxshim._probing import data, expect, mapped


def flatten_bwd(wrapped: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return wrapped(*[tuple(each) if type(each) is list else each for each in args], **kwargs)


def probe() -> None:
    double = jax.custom_vjp(lambda x: 2 * x)
    double.defvjp(lambda x: (2 * x, None), lambda _, g: (2 * g,))
    expect(mapped(lambda x: jax.closure_convert(double, x)[0](x), check=False)(data()), 2 * data())


PATCH = Patch(
    name="hashable-rules",
    summary="an eager body that evaluates a traced custom_vjp, as in the gradient of a scan around shard_map "
    "(with the check off too)",
    symptom="TypeError: unhashable type: 'list'",
    requires={"jax": Releases("0.5.1", "0.6.1")},
    edits=lambda: [wrap("jax._src.custom_derivatives:_flatten_bwd", flatten_bwd)],
    probe=probe,
    fails_with="unhashable type",
)
