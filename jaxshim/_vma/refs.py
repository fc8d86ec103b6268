"""Along which axes the writes to a jaxpr's refs can differ."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from jaxshim._jax import vma
from jaxshim._jax.jaxprs import (
    NO_AXES,
    Axes,
    Value,
    cached_per_jaxpr,
    called,
    is_ref,
    jaxprs_in_params,
    opened,
    operation_in,
    primitive_of,
    union,
)
from jaxshim._jax.names import jx
from jaxshim._jax.releases import is_at_least, jax
from jaxshim._rules.primitives import named_axes

if TYPE_CHECKING:
    from jax._src.core import Atom, Jaxpr, JaxprEqn, Primitive


def new_ref(contents: Value, **options: Any) -> Value:
    return (jax.new_ref if is_at_least("0.7.2") else jax.array_ref)(contents, **options)


def is_write(primitive: Primitive) -> bool:
    return primitive is jx.swap_p or primitive is jx.addupdate_p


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
    primitive, operands, params = primitive_of(eqn), eqn.invars, eqn.params
    common = union(vma.varying(variable.aval) for variable in operands[is_write(primitive) :])
    if is_write(primitive):
        return [(operands[0], common)]
    predicate = NO_AXES
    bodies = [(jaxpr, operands[len(operands) - len(jaxpr.invars) :]) for jaxpr in jaxprs_in_params(params)]
    if primitive is jx.cond_p:
        predicate = vma.varying(operands[0].aval)
    elif primitive is jx.while_p:
        test, split = opened(params["cond_jaxpr"]), params["cond_nconsts"]
        predicate = union(vma.result_axes(test))
        bodies = [(opened(params["body_jaxpr"]), operands[split:]), (test, operands[:split])]
    elif (
        bodies
        and operation_in(params) is None
        and ("grid_mapping" in params or not called(primitive, len(operands), params))
    ):
        # A kernel may copy anything to any ref that it takes.
        axes = common | named_axes(primitive, params, vma.manual_axes())
        return [(variable, axes) for variable in operands if is_ref(variable.aval)]
    return [(inputs[n], axes | predicate) for jaxpr, inputs in bodies for n, axes in written_in(jaxpr).items()]
