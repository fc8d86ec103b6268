"""Collectives over the axis of a named vmap, alone or together with the mesh's axes.

JAX takes every named axis for one of the mesh. But a vmap's axis lies within one device, and no type varies along it.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

from jaxshim._engine.edits import Edit, entry, wrap
from jaxshim._engine.patch import Patch
from jaxshim._jax import vma
from jaxshim._jax.jaxprs import Params, as_axes
from jaxshim._jax.names import Names, jx
from jaxshim._jax.releases import VMA, jax, lax
from jaxshim._probing import data, expect, mapped
from jaxshim._vma.binding import RESULT_RULES, every_primitive

if TYPE_CHECKING:
    from jax._src.core import AbstractValue

MODULE = "jax._src.lax.parallel"
names = Names(axis_index_p="lax.parallel:axis_index_p")


def of_vmaps(axes: object) -> tuple[Hashable, ...]:
    """Those of these axes that are positions, or are bound but no axes of the mesh."""
    listed = axes if isinstance(axes, (tuple, list)) else (axes,)
    mesh, bound = jx.get_abstract_mesh().axis_names, jx.get_axis_env().axis_sizes
    return tuple(axis for axis in listed if axis not in mesh and (axis in bound or isinstance(axis, int)))


def pvary(wrapped: Callable[..., Any], x: Any, axis_name: Any) -> Any:
    if axis_name and vma.is_checking() and (others := of_vmaps(axis_name)):
        axis_name = tuple(as_axes(axis_name).difference(others))
    return wrapped(x, axis_name)


def psum(
    wrapped: Callable[..., Any], operand: Any, /, *args: Any, axes: Any, axis_index_groups: Any, **params: Any
) -> Any:
    """The unchecked psum sums along the vmaps' axes first."""
    if (others := of_vmaps(axes)) and axis_index_groups is None:
        operands = operand if jx.psum_p.multiple_results else [operand]
        operand = jx.psum_p.bind(*operands, axes=others, axis_index_groups=None)
        if not (axes := tuple(axis for axis in axes if axis not in others)):
            return operand
    return wrapped(operand, *args, axes=axes, axis_index_groups=axis_index_groups, **params)


def collective_axes(
    wrapped: Callable[..., Any], prim_name: str, axis_name: Any, x_aval: AbstractValue, *args: Any, **kwargs: Any
) -> Any:
    if vma.is_checking() and (others := of_vmaps(axis_name)):
        axis_name = tuple(as_axes(axis_name).difference(others))
        if not axis_name:
            return vma.varying(x_aval)
    return wrapped(prim_name, axis_name, x_aval, *args, **kwargs)


def index_type(own: Callable[..., Any], avals: Sequence[AbstractValue], params: Params) -> Any:
    if not of_vmaps(params["axis_name"]):
        return own(*avals, **params)
    with jx.check_flag(False):
        aval, effects = own(*avals, **params)
    return vma.with_varying(aval, as_axes(params["axis_name"]) & vma.manual_axes()), effects


def edits() -> list[Edit]:
    return [
        names,
        every_primitive,
        wrap(f"{MODULE}:pvary", pvary),
        wrap(f"{MODULE}:bind_psum_invariant", psum),
        wrap(f"{MODULE}:collective_vma_rule", collective_axes),
        entry(RESULT_RULES, names.axis_index_p, index_type),
    ]


def probe() -> None:
    centred = mapped(jax.vmap(lambda x: x - lax.pmean(lax.pmean(x, "batch"), ("batch", "i")), axis_name="batch"))
    rows = data().repeat(2) * ([1, 2] * 4)
    expect(jax.jit(centred)(rows), rows - rows.mean())


PATCH = Patch(
    name="named-vmap",
    summary="psum, pmean and other collectives over the axis of a named vmap",
    symptom="a bare AssertionError from pmean(x, 'batch'), as in Equinox's BatchNorm",
    requires={"jax": VMA},
    needs=("grouped-reductions", "partly-varying", "batched-psum"),
    edits=edits,
    probe=probe,
    fails_with="AssertionError|ValueError|NotImplementedError|NameError|KeyError|TypeError",
)
