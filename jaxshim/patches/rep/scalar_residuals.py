"""The transpose of shard_map returns cotangents for its differentiated operands alone.

JAX also returns one for each residual, and pairs them with the wrong operands' specs.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jaxshim._engine.edits import Edit, shadow, wrap_entry
from jaxshim._engine.patch import Patch, Releases
from jaxshim._jax.modes import RESIDUAL_ZEROS, setting
from jaxshim._jax.names import jx, target
from jaxshim._jax.releases import jax, lax, np
from jaxshim._probing import data, expect, mapped
from jaxshim._rules import gradients


def transpose(wrapped: Callable[..., Any], cotangents: Any, *operands: Any, jaxpr: Any, **params: Any) -> Any:
    zeros = [None if gradients.is_linear_input(x) else jx.Zero(v.aval) for x, v in zip(operands, jaxpr.invars)]
    with setting(RESIDUAL_ZEROS, zeros):
        return wrapped(cotangents, *operands, jaxpr=jaxpr, **params)


def backward_pass(wrapped: Callable[..., Any], *args: Any) -> list[Any]:
    zeros, cotangents = RESIDUAL_ZEROS.get(), wrapped(*args)
    wanted = iter(cotangents[len(cotangents) - sum(zero is None for zero in zeros) :])
    return [next(wanted) if zero is None else zero for zero in zeros]


def edits() -> list[Edit]:
    return [
        wrap_entry(jx.transposes, jx.shard_map_p, transpose),
        shadow(target("shard_map:ad"), backward_pass=backward_pass),
    ]


def probe() -> None:
    totals = mapped(lambda x: lax.scan(lambda c, a: (c + a, c * a), 0.0, x)[1], check=False)
    expect(jax.jit(jax.grad(lambda x: totals(x).sum()))(data().repeat(2)), np.repeat(data(), 2))


PATCH = Patch(
    name="scalar-residuals",
    summary="the gradient of a scan whose carry starts as a Python scalar (with the check off too)",
    symptom="_SpecError from the gradient of shard_map",
    requires={"jax": Releases("0.4.26", "0.5.3")},
    edits=edits,
    probe=probe,
    fails_with="_SpecError",
)
