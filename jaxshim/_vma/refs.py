"""Along which axes the writes to a jaxpr's refs can differ."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from jaxshim._jax import vma
from jaxshim._jax.holders import Kind, holder_of
from jaxshim._jax.jaxprs import NO_AXES, Axes, Value, cached_per_jaxpr, is_ref, jaxprs_in_params, opened, union
from jaxshim._jax.origins import name_of
from jaxshim._jax.releases import is_at_least, jax
from jaxshim._rules.primitives import REF_WRITES, named_axes, written_refs

if TYPE_CHECKING:
    from jax._src.core import Atom, Jaxpr, JaxprEqn, Primitive


def new_ref(contents: Value, **options: Any) -> Value:
    return (jax.new_ref if is_at_least("0.7.2") else jax.array_ref)(contents, **options)


def is_write(primitive: Primitive) -> bool:
    return name_of(primitive) in REF_WRITES


@cached_per_jaxpr
def written_in(jaxpr: Jaxpr) -> dict[int, Axes]:
    """For the position of each input that is written to, the axes along which that can differ."""
    positions = {id(variable): position for position, variable in enumerate(jaxpr.invars)}
    written: dict[int, Axes] = {}
    for eqn in jaxpr.eqns:
        for variable, axes in _writes(eqn) if any(is_ref(v.aval) for v in eqn.invars) else ():
            if (position := positions.get(id(variable))) is not None:
                written[position] = written.get(position, NO_AXES) | axes
    return written


def _writes(eqn: JaxprEqn) -> list[tuple[Atom, Axes]]:
    common = union(vma.varying(variable.aval) for variable in eqn.invars[is_write(eqn.primitive) :])
    if is_write(eqn.primitive):
        return [(eqn.invars[0], common)]
    holder = holder_of(eqn)
    if holder is None or holder.kind is Kind.SCOPED:
        if not any(True for _ in jaxprs_in_params(eqn.params)):
            return []
        # A kernel may copy anything to any ref that it writes to.
        axes = common | named_axes(eqn.primitive, eqn.params, vma.manual_axes())
        return [(eqn.invars[n], axes) for n in written_refs(eqn)]
    predicate = NO_AXES
    if holder.kind is Kind.COND:
        predicate = vma.varying(eqn.invars[0].aval)
    elif holder.kind is Kind.WHILE:
        predicate = union(vma.result_axes(holder.held[1].jaxpr))
    writes = [(held.operands[n], axes) for held in holder.held for n, axes in written_in(opened(held.jaxpr)).items()]
    return [(eqn.invars[n], axes | predicate) for n, axes in writes if is_ref(eqn.invars[n].aval)]
