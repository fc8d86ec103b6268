"""Symbolic zeros in an eager shard_map. It only runs the function, so the rules' flag does not matter."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jaxshim._edits import Edit, wrap
from jaxshim._patch import Patch, Releases
from jaxshim.patches._homes import shard_map_module
from jaxshim.patches._probing import data, expect, jax, mapped


def run_function(wrapped: Callable[..., Any], *args: Any, symbolic_zeros: bool, **params: Any) -> Any:
    return wrapped(*args, symbolic_zeros=False, **params)


def edits() -> list[Edit]:
    methods = ("process_custom_jvp_call", "process_custom_vjp_call")
    return [wrap(f"{shard_map_module()}:ShardMapTrace.{method}", run_function) for method in methods]


def probe() -> None:
    double = jax.custom_vjp(lambda x: 2 * x)
    double.defvjp(lambda x: (2 * x.value, None), lambda _, g: (2 * g,), symbolic_zeros=True)
    expect(mapped(double, check=False)(data()), 2 * data())


PATCH = Patch(
    name="eager-symbolic-zeros",
    summary="custom_jvp and custom_vjp with symbolic_zeros=True, outside jit (with the check off too)",
    symptom='"custom_vjp symbolic_zeros support with shard_map is not implemented"',
    requires={"jax": Releases("0.4.26")},
    edits=edits,
    probe=probe,
)
