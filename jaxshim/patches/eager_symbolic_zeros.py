"""Symbolic zeros in an eager shard_map. It only runs the function, so the rules' flag does not matter."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jaxshim._engine.edits import Edit, wrap
from jaxshim._engine.patch import Patch
from jaxshim._jax.names import target
from jaxshim._jax.releases import EVERY, jax
from jaxshim._probing import data, expect, mapped


def run_function(wrapped: Callable[..., Any], *args: Any, symbolic_zeros: bool, **params: Any) -> Any:
    return wrapped(*args, symbolic_zeros=False, **params)


def edits() -> list[Edit]:
    methods = ("process_custom_jvp_call", "process_custom_vjp_call")
    return [wrap(target(f"shard_map:ShardMapTrace.{method}"), run_function) for method in methods]


def probe() -> None:
    double = jax.custom_vjp(lambda x: 2 * x)
    double.defvjp(lambda x: (2 * x.value, None), lambda _, g: (2 * g,), symbolic_zeros=True)
    expect(mapped(double, check=False)(data()), 2 * data())


PATCH = Patch(
    name="eager-symbolic-zeros",
    summary="custom_jvp and custom_vjp with symbolic_zeros=True, outside jit (with the check off too)",
    symptom='"custom_vjp symbolic_zeros support with shard_map is not implemented"',
    requires={"jax": EVERY},
    edits=edits,
    probe=probe,
    fails_with="symbolic_zeros support",
)
