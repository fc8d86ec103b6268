"""`shard_map`, `pvary`, `axis_size` and `declare_primitive`, with one meaning on every supported JAX."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, Union, overload

from jaxshim._jax import calls, vma
from jaxshim._jax.identities import pvary_later
from jaxshim._jax.jaxprs import Axes, Params, Value, as_axes
from jaxshim._jax.keywords import with_keywords
from jaxshim._jax.marks import marking
from jaxshim._jax.names import jx
from jaxshim._jax.releases import has_vma, is_at_least, jax
from jaxshim._rules import primitives
from jaxshim._rules.gradients import Written

if TYPE_CHECKING:
    from jax._src.core import Primitive
    from jax.sharding import AbstractMesh, Mesh, PartitionSpec

Function = TypeVar("Function", bound=Callable[..., Any])
Tree = TypeVar("Tree")
Specs = Union["PartitionSpec", Sequence["Specs"], Mapping[Any, "Specs"], None, object]
"""A PartitionSpec, or a pytree of them."""
AxisNames = Union[Hashable, Collection[Hashable]]
AxesOf = Union[AxisNames, Callable[[Params], AxisNames]]

INFER: Specs = object()
PORTABLE = "jaxshim_portable"
"""The attribute that tells a body which must give the same numbers on every release."""


@overload
def shard_map(
    f: Function,
    /,
    *,
    out_specs: Specs,
    in_specs: Specs = ...,
    mesh: Mesh | AbstractMesh | None = ...,
    axis_names: Collection[Hashable] = ...,
    check_vma: bool = ...,
) -> Function: ...


@overload
def shard_map(
    f: None = None,
    /,
    *,
    out_specs: Specs,
    in_specs: Specs = ...,
    mesh: Mesh | AbstractMesh | None = ...,
    axis_names: Collection[Hashable] = ...,
    check_vma: bool = ...,
) -> Callable[[Function], Function]: ...


def shard_map(
    f: Callable[..., Any] | None = None,
    /,
    *,
    out_specs: Specs,
    in_specs: Specs = INFER,
    mesh: Mesh | AbstractMesh | None = None,
    axis_names: Collection[Hashable] = frozenset(),
    check_vma: bool = True,
) -> Callable[..., Any]:
    """`jax.shard_map` with its newest signature. Without `f`, a decorator.

    The mapped function takes keywords. One whose parameter has an entry in `in_specs` gets that spec, and any
    other is passed whole.

    Raises NotImplementedError, which names the release needed, for what this JAX cannot do.
    """
    manual = frozenset([axis_names] if isinstance(axis_names, str) else axis_names)
    options: dict[str, Any] = {"out_specs": out_specs, "mesh": mesh, "axis_names": manual, "check_vma": check_vma}
    if f is None:
        return functools.partial(shard_map, in_specs=in_specs, **options)
    return with_keywords(functools.partial(_build, options), f, in_specs)


def _build(options: Params, f: Callable[..., Any], in_specs: Specs) -> Callable[..., Any]:
    mesh, manual = options["mesh"], options["axis_names"]
    if any(spec is None for spec in jax.tree_util.tree_leaves(in_specs, is_leaf=lambda spec: spec is None)):
        _require("0.4.31", "None in in_specs")
    if in_specs is None and not is_at_least("0.7.1"):  # There it is refused, or asks to infer them.
        return lambda *args: _build(options, f, (None,) * len(args))(*args)
    if is_at_least("0.6.1"):
        return jax.shard_map(f, **options, **({} if in_specs is INFER else {"in_specs": in_specs}))
    if mesh is None or in_specs is INFER:
        raise _too_old("0.6.1", "Leaving out mesh or in_specs")
    if not manual <= set(mesh.axis_names):
        raise ValueError(f"axis_names={set(manual)} must be among the mesh's axes, {mesh.axis_names}")
    if manual and manual != set(mesh.axis_names):
        # JAX 0.4.28 takes `auto`, but its compiler then never returns.
        _require("0.4.29", "Leaving some of the mesh's axes out of axis_names")
    axes = manual or frozenset(mesh.axis_names)
    return calls.shard_map(_portable(f), mesh, in_specs, options["out_specs"], axes, options["check_vma"])


def _portable(f: Callable[..., Any]) -> Callable[..., Any]:
    if not callable(f):
        return f  # JAX says what is wrong with it.
    body = functools.wraps(f)(lambda *args: f(*args))
    setattr(body, PORTABLE, True)
    return body


def _require(release: str, feature: str) -> None:
    if not is_at_least(release):
        raise _too_old(release, feature)


def _too_old(release: str, feature: str) -> NotImplementedError:
    return NotImplementedError(f"{feature} needs JAX {release} or later, and this is JAX {jax.__version__}")


def axis_size(axis_name: Hashable | tuple[Hashable, ...]) -> int:
    """The number of devices along a mapped axis, or along several together."""
    return int(jax.lax.psum(1, axis_name))


def pvary(tree: Tree, axes: AxisNames) -> Tree:
    """Type every leaf as varying along `axes`, which it may do already. Outside shard_map, do nothing."""
    names, (manual, bound) = as_axes(axes), _bound_axes()
    if not manual or not names:
        return tree
    if unknown := sorted(names - bound, key=str):
        raise ValueError(f"pvary got the axes {tuple(unknown)}, but this shard_map's axes are {manual}")
    return jax.tree_util.tree_map(functools.partial(_pvary, axes=names.intersection(manual)), tree)


def _pvary(value: Value, axes: Axes) -> Value:
    if not has_vma():
        return pvary_later(value, axes)
    if not vma.is_checking():
        return value
    with marking(Written()):
        return pvary_later(vma.pvary(value, axes), axes) if axes & vma.axes_of(value) else vma.pvary(value, axes)


def _bound_axes() -> tuple[tuple[Hashable, ...], set[Hashable]]:
    """The manual axes, and all that are bound. `check_rep` cannot tell the two apart."""
    if jx.get_axis_env:
        bound = list(jx.get_axis_env().axis_sizes)
    else:
        bound = [frame.name for frame in jx.thread_local_state.trace_state.axis_env]
    manual = vma.manual_sizes() if has_vma() else [name for name in bound if name is not jx.no_axis_name]
    return tuple(dict.fromkeys(manual)), {*bound, *manual}


def declare_primitive(primitive: Primitive, *, reduces: AxesOf = (), varies: AxesOf = ()) -> None:
    """Say along which mesh axes a library's primitive communicates.

    Results are the same on all devices along `reduces`, as after an all-reduce, and differ along
    `varies`, as after a permutation. Along other axes they vary where an operand does. Give each
    as axis names, or as a function from the primitive's parameters to them.
    """
    if not isinstance(primitive, jx.Primitive):
        raise TypeError(f"declare_primitive needs a JAX Primitive, not {primitive!r}")
    if not callable(reduces) and not callable(varies) and (both := as_axes(reduces) & as_axes(varies)):
        raise ValueError(f"{primitive} cannot both reduce and vary along {sorted(both, key=str)}")
    primitives.DECLARED[primitive] = primitives.Declaration(_reader(reduces), _reader(varies))
    jax.clear_caches()


def _reader(axes: AxesOf) -> Callable[[Params], Axes]:
    return lambda params: as_axes(axes(params) if callable(axes) else axes)
