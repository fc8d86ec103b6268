"""The varying axes in types, from JAX 0.6. Before that, every type reads as replicated."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING

from jaxshim._jax.jaxprs import NO_AXES, Axes, Value, in_order, is_array, is_ref, opened
from jaxshim._jax.names import jx
from jaxshim._jax.releases import jax

if TYPE_CHECKING:
    from jax._src.core import AbstractValue, Jaxpr


def is_checking() -> bool:
    """True inside a shard_map whose check is on."""
    return jx.check_flag is not None and jx.check_flag.value


def manual_axes() -> Axes:
    return frozenset(jx.get_abstract_mesh().manual_axes)


def manual_sizes() -> dict[Hashable, int]:
    mesh = jx.get_abstract_mesh()
    return {name: size for name, size in mesh.shape.items() if name in mesh.manual_axes}


def ordered(axes: Axes) -> tuple[Hashable, ...]:
    return in_order(axes, jx.get_abstract_mesh().axis_names)


def inserts_pvary() -> bool:
    """False where the user has asked JAX to refuse an operation on floats that lacks a pvary."""
    return jx.auto_pcast is None or jx.auto_pcast.value


def varying(aval: AbstractValue | None) -> Axes:
    if (axes := getattr(aval, "mat", None)) is not None:  # from JAX 0.10
        return axes.varying
    return getattr(getattr(aval, "inner_aval", aval), "vma", NO_AXES)


def axes_of(value: Value) -> Axes:
    return varying(value.aval) if isinstance(value, jx.Tracer) else NO_AXES


def input_axes(jaxpr: Jaxpr) -> tuple[Axes, ...]:
    return tuple(varying(variable.aval) for variable in opened(jaxpr).invars)


def result_axes(jaxpr: Jaxpr) -> tuple[Axes, ...]:
    return tuple(varying(variable.aval) for variable in opened(jaxpr).outvars)


def reduced_and_unreduced(aval: AbstractValue) -> tuple[Axes, Axes]:
    holder = getattr(aval, "mat", None) or getattr(getattr(aval, "sharding", None), "spec", None)
    return frozenset(getattr(holder, "reduced", None) or ()), frozenset(getattr(holder, "unreduced", None) or ())


def with_varying(aval: AbstractValue, axes: Axes) -> AbstractValue:
    """The type that varies along just `axes`. An unreduced axis stays so: devices differ along it already."""
    if is_ref(aval):
        return aval.update(inner_aval=with_varying(aval.inner_aval, axes))
    if not is_array(aval) or varying(aval) == axes or jx.check_flag is None:
        return aval
    reduced, unreduced = reduced_and_unreduced(aval)
    axes -= unreduced
    sharding = aval.sharding
    if not axes <= set(sharding.mesh.manual_axes):  # A constant has no mesh yet.
        sharding = jax.sharding.NamedSharding(jx.get_abstract_mesh(), sharding.spec)
    if hasattr(aval, "mat"):
        return aval.update(sharding=sharding, manual_axis_type=aval.mat.update(varying=axes, reduced=reduced - axes))
    if reduced & axes:
        sharding = sharding.update(spec=sharding.spec.update(reduced=reduced - axes))
    return aval.update(sharding=sharding, vma=axes)


def without_unreduced(aval: AbstractValue, axes: Axes) -> AbstractValue:
    left = reduced_and_unreduced(aval)[1] - axes
    if hasattr(aval, "mat"):
        kind = {"unreduced_kind": None} if not left and hasattr(aval.mat, "unreduced_kind") else {}
        return aval.update(manual_axis_type=aval.mat.update(unreduced=left, **kind))
    return aval.update(sharding=aval.sharding.update(spec=aval.sharding.spec.update(unreduced=left)))


def widened(aval: AbstractValue, axes: Axes) -> AbstractValue:
    return with_varying(aval, varying(aval) | axes) if axes else aval


def pvary(value: Value, axes: Axes) -> Value:
    """Make an array vary along `axes` too. Anything else comes back as it is."""
    missing = axes - axes_of(value)
    if not missing or not is_array(aval := jx.typeof(value)) or aval.dtype == jax.dtypes.float0:
        return value
    reduced, unreduced = reduced_and_unreduced(aval)
    if missing & reduced:
        value = jx.reduced_vary_cast(value, ordered(missing & reduced))
    return jx.pvary(value, ordered(missing - reduced - unreduced))
