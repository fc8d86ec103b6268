"""A body that closes over an array whose type names the mesh outside, as if it had been passed with `P()`.

Nothing can replace a value in a closure, so it gets its type inside wherever it is used: as an operand, as an
argument of an inner jaxpr, and as the source of a sharding.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

from jaxshim._engine.edits import Edit, entry, wrap
from jaxshim._engine.patch import Patch, Releases
from jaxshim._hooks.calls import every_call, from_the_first_call
from jaxshim._jax import calls
from jaxshim._jax.jaxprs import Value, is_array
from jaxshim._jax.names import Names
from jaxshim._jax.releases import has_vma, jax, jnp, np
from jaxshim._probing import data, expect, mapped, mesh_of, spec
from jaxshim._vma.binding import OPERAND_RULES, every_primitive

if TYPE_CHECKING:
    from jax._src.core import AbstractValue, Primitive
    from jax.sharding import AbstractMesh, NamedSharding


names = Names(
    get_abstract_mesh="mesh:get_abstract_mesh",
    reshard_p="pjit:mesh_cast_p -0.7.2, pjit:reshard_p",
    reshard="pjit:mesh_cast -0.7.2, pjit:reshard",
)


def inside(sharding: Any) -> NamedSharding | None:
    """The sharding to use in place of one from outside the body. None for any other."""
    mesh = names.get_abstract_mesh()
    if not mesh._any_axis_manual or not isinstance(sharding, jax.sharding.NamedSharding) or sharding.mesh is mesh:
        return None
    outer = sharding.mesh.abstract_mesh
    is_outside = outer.shape_tuple == mesh.shape_tuple and manual_in(outer) < manual_in(mesh)
    is_whole = is_outside and manual_in(mesh).isdisjoint(calls.mentioned(sharding.spec) or ())
    return jax.sharding.NamedSharding(mesh, sharding.spec) if is_whole else None


def manual_in(mesh: AbstractMesh) -> set[Hashable]:
    return {name for name, kind in mesh._name_to_type.items() if kind.name == "Manual"}


def canonicalize(wrapped: Callable[..., Any], sharding: Any, *args: Any, **kwargs: Any) -> Any:
    return wrapped(inside(sharding) or sharding, *args, **kwargs)


def new_arg(wrapped: Callable[..., Any], aval: AbstractValue, *args: Any, **kwargs: Any) -> Value:
    sharding = is_array(aval) and inside(aval.sharding)
    return wrapped(aval.update(sharding=sharding) if sharding else aval, *args, **kwargs)


def enter(primitive: Primitive, operands: Sequence[Value]) -> Sequence[Value]:
    """This runs for every operation, and nearly always finds nothing."""
    mesh = names.get_abstract_mesh()
    for x in operands:
        try:
            if x.aval.sharding.mesh is mesh:
                continue
        except AttributeError:  # a Python or NumPy value, or a token
            continue
        return operands if primitive is names.reshard_p else list(map(entered, operands))
    return operands


def entered(value: Value) -> Value:
    sharding = is_array(getattr(value, "aval", None)) and inside(value.aval.sharding)
    return names.reshard(value, sharding) if sharding else value


def typing_edits() -> list[Edit]:
    holders = [
        name
        for name, module in list(sys.modules.items())
        if name.startswith("jax._src.") and "canonicalize_sharding" in vars(module)
    ]
    arguments = wrap("jax._src.interpreters.partial_eval:DynamicJaxprTrace.new_arg", new_arg)
    return [*(wrap(f"{module}:canonicalize_sharding", canonicalize) for module in holders), *[arguments] * has_vma()]


def edits() -> list[Edit]:
    operands = [every_primitive, entry(OPERAND_RULES, "closures", enter)] if has_vma() else []
    return [names, every_call, *operands, from_the_first_call(typing_edits)]


def probe() -> None:
    mask = jax.device_put(np.array([True, False]), jax.sharding.NamedSharding(mesh_of(i=4), spec()))
    masked = mapped(jax.vmap(lambda x: jnp.sum(x * jnp.ones(2) < 0, where=mask)))
    expect(jax.jit(masked)(data()), data() < 0)


PATCH = Patch(
    name="closures",
    summary="a body that closes over an array placed on the mesh, or over a replicated one on an explicit mesh "
    "(with the check off too)",
    symptom='"Context mesh ... should match the mesh of sharding", or '
    '"Closing over inputs to shard_map ... is not implemented"',
    requires={"jax": Releases("0.5.1")},
    edits=edits,
    probe=probe,
    fails_with="should match",
)
