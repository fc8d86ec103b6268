"""A replicated integer as a Python index, in an eager body. JAX raises the integer where it means to return it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jaxshim._engine.edits import Switch, assign
from jaxshim._engine.patch import Patch, Releases
from jaxshim._jax.jaxprs import Value
from jaxshim._jax.names import jx
from jaxshim._probing import data, expect, mapped


def as_index(switch: Switch) -> Callable[[Value], Any]:
    stock = jx.Tracer.__index__

    def index(tracer: Value) -> Any:
        is_known = switch and hasattr(tracer.aval, "val")  # a ConcreteArray
        return tracer.aval.val.__index__() if is_known else stock(tracer)

    return index


def probe() -> None:
    expect(mapped(lambda x, n: x * [2.0, 3.0][n], shared=1)(data(), 1), 3 * data())


PATCH = Patch(
    name="eager-index",
    summary="a replicated integer indexes a Python list in an eager body (with the check off too)",
    symptom='TypeError: "exceptions must derive from BaseException"',
    requires={"jax": Releases("0.4.26", "0.4.36")},
    edits=lambda: [assign("jax._src.core:Tracer.__index__", as_index)],
    probe=probe,
    fails_with="must derive from BaseException",
)
