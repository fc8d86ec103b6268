"""The private names of the new tracker that move between releases."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from jaxshim._lazy import lazy
from jaxshim._patch import Releases
from jaxshim.patches._jaxprs import NO_AXES, Axes, closed, describe_unknown_axes

RELEASES = Releases("0.6")

api_util = lazy("jax._src.api_util")
config = lazy("jax._src.config")
core = lazy("jax._src.core")
jax = lazy("jax")
lu = lazy("jax._src.linear_util")
mesh = lazy("jax._src.mesh")
pe = lazy("jax._src.interpreters.partial_eval")
state = lazy("jax._src.state.types")


@functools.cache
def check_flag() -> Any:
    """Its `value` is true inside a shard_map whose check is on."""
    return config._check_vma if hasattr(config, "_check_vma") else config._check_rep  # as on JAX 0.6.0


def manual_axes() -> Axes:
    return frozenset(mesh.get_abstract_mesh().manual_axes)


def casts_automatically() -> bool:
    """False where the user has asked JAX to refuse an operation on floats that lacks a cast."""
    return not hasattr(config, "auto_pcast") or config.auto_pcast.value


def folds_constants() -> bool:
    """True under `jax.ensure_compile_time_eval`."""
    return config.eager_constant_folding.value


def is_ref(aval: Any) -> bool:
    return isinstance(aval, state.AbstractRef)


def ref_primitive() -> Any:
    return core.ref_p if hasattr(core, "ref_p") else core.array_ref_p  # as on JAX 0.7.1


def new_ref(contents: Any) -> Any:
    return (jax.new_ref if hasattr(jax, "new_ref") else jax.array_ref)(contents)


def varying(aval: Any) -> Axes:
    if (axes := getattr(aval, "mat", None)) is not None:  # from JAX 0.10
        return axes.varying
    return getattr(getattr(aval, "inner_aval", aval), "vma", NO_AXES)


def axes_of(value: Any) -> Axes:
    return varying(value.aval) if isinstance(value, core.Tracer) else NO_AXES


def reduced_and_unreduced(aval: Any) -> tuple[Axes, Axes]:
    holder = getattr(aval, "mat", None) or aval.sharding.spec
    return frozenset(getattr(holder, "reduced", None) or ()), frozenset(getattr(holder, "unreduced", None) or ())


def with_varying(aval: Any, axes: Axes) -> Any:
    """The type that varies along just `axes`. An unreduced axis stays so: devices differ along it already."""
    if is_ref(aval):
        return aval.update(inner_aval=with_varying(aval.inner_aval, axes))
    if not isinstance(aval, core.ShapedArray) or varying(aval) == axes:
        return aval
    reduced, unreduced = reduced_and_unreduced(aval)
    axes -= unreduced
    sharding = aval.sharding
    if not axes <= set(sharding.mesh.manual_axes):  # A constant has no mesh yet.
        sharding = jax.sharding.NamedSharding(mesh.get_abstract_mesh(), sharding.spec)
    if hasattr(aval, "mat"):
        return aval.update(sharding=sharding, manual_axis_type=aval.mat.update(varying=axes, reduced=reduced - axes))
    if reduced & axes:
        sharding = sharding.update(spec=sharding.spec.update(reduced=reduced - axes))
    return aval.update(sharding=sharding, vma=axes)


def widened(aval: Any, axes: Axes) -> Any:
    return with_varying(aval, varying(aval) | axes) if axes else aval


def in_order(axes: Axes) -> tuple[Hashable, ...]:
    return tuple(name for name in mesh.get_abstract_mesh().axis_names if name in axes)


def cast(value: Any, axes: Axes) -> Any:
    """Make an array vary along `axes` too. Anything else comes back as it is."""
    missing = axes - axes_of(value)
    if not missing or not isinstance(aval := core.typeof(value), core.ShapedArray):
        return value
    reduced, unreduced = reduced_and_unreduced(aval)
    if missing & reduced:
        value = core.reduced_vary_cast(value, in_order(missing & reduced))
    return core.pvary(value, in_order(missing - reduced - unreduced))


def trace(function: Callable[..., Sequence[Any]], avals: Iterable[Any] = (), debug_info: Any = None) -> Any:
    """The ClosedJaxpr of a function that takes and returns flat sequences."""
    avals = list(avals)
    debug_info = debug_info or api_util.debug_info("shard_map", function, avals, {})
    jaxpr, _, constants = pe.trace_to_jaxpr_dynamic(lu.wrap_init(function, debug_info=debug_info), avals)[:3]
    return closed(jaxpr, constants)


def around(function: Any, wrapper: Callable[..., Any]) -> Any:
    """Wrap a WrappedFun. `wrapper` gets it as a plain function, and then its arguments."""
    return lu.transformation2(wrapper)(function)


def pvary(value: Any, axes: tuple[Hashable, ...]) -> Any:
    manual = manual_axes()
    if not manual:
        return value
    if unknown := [axis for axis in axes if axis not in manual and not core.get_axis_env().axis_exists(axis)]:
        raise ValueError(describe_unknown_axes(unknown, in_order(manual)))
    return cast(value, manual.intersection(axes)) if check_flag().value else value
