"""`jax.ensure_compile_time_eval` in a body, while there is a context mesh.

The constants are computed on one device, as they are without a context mesh.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jaxshim._engine.edits import wrap_inside
from jaxshim._engine.patch import Patch, Releases
from jaxshim._jax.jaxprs import Value
from jaxshim._jax.names import Names
from jaxshim._jax.releases import is_at_least, jax, jnp
from jaxshim._probing import data, expect, mapped, mesh_of

names = Names(
    context_mesh="config:device_context -0.11.2, mesh:device_context",
    no_mesh="mesh:empty_concrete_mesh 0.7.1-",
    get_abstract_mesh="mesh:get_abstract_mesh",
)


def evaluating(wrapped: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not names.get_abstract_mesh()._any_axis_manual:
        return (yield from wrapped(*args, **kwargs))
    before = names.context_mesh.swap_local(names.no_mesh)
    try:
        return (yield from wrapped(*args, **kwargs))
    finally:
        names.context_mesh.set_local(before)


def probe() -> None:
    three = jnp.array(3)

    def body(x: Value) -> Value:
        with jax.ensure_compile_time_eval():
            is_three = (three == 3) | (three == 0)
        return x * int(is_three)

    with (jax.set_mesh if is_at_least("0.7.1") else jax.sharding.use_mesh)(mesh_of(i=4)):
        expect(jax.jit(mapped(body))(data()), data())


PATCH = Patch(
    name="compile-time-eval",
    summary="ensure_compile_time_eval in a body under jax.set_mesh, as in every diffrax solve (with the check off too)",
    symptom='AssertionError, or "Received incompatible devices"',
    requires={"jax": Releases("0.5.1")},
    edits=lambda: [names, wrap_inside("jax._src.core:ensure_compile_time_eval", evaluating)],
    probe=probe,
    fails_with="AssertionError|ValueError|mesh",
)
