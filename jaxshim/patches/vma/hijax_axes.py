"""Operations written with hijax, such as jnp.searchsorted. Each instance records its own types.

Its operands are left alone, since its rules were written for their types.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

from jaxshim._engine.edits import Edit, entry, wrap_entry
from jaxshim._engine.patch import Patch, Releases
from jaxshim._hooks.gradients import gradient_marks
from jaxshim._jax import vma
from jaxshim._jax.jaxprs import Axes, Params, Value, is_jaxpr, jaxprs_in_params, opened, operation_in, union
from jaxshim._jax.names import Names, jx
from jaxshim._jax.operations import Operation, expansion
from jaxshim._jax.releases import jax, jnp
from jaxshim._jax.vma import axes_of, varying, widened
from jaxshim._probing import data, expect, mapped
from jaxshim._vma import retyping, transposing
from jaxshim._vma.binding import BIND_RULES, Bind, every_primitive, leave_axes_to_patch

MODULE = "jax._src.hijax"
names = Names(
    linearizations="interpreters.ad:primitive_linearizations", base="hijax:HiPrim 0.11.2-, hijax:VJPHiPrimitive"
)


def bind_operation(bind: Bind, operands: Sequence[Value], params: Params) -> Any:
    operation = operation_in(params)
    recorded = list(map(varying, operation.in_avals_flat))
    inputs = [axes_of(operand) | axes for operand, axes in zip(operands, recorded)]
    operands = list(map(vma.pvary, operands, inputs))
    if inputs == recorded and not may_be_mistyped(operation):
        return bind(*operands, **params)
    with transposing.keeping_types(jx.hijax_p, operation.in_avals_flat, operation.out_avals_flat):
        typed = retyped(operation, inputs)
        return bind(*operands, **{key: typed if value is operation else value for key, value in params.items()})


def may_be_mistyped(operation: Operation) -> bool:
    """One of JAX's that holds a body has been typed by it."""
    common = union(map(varying, operation.in_avals_flat))
    is_call = type(operation).__module__.startswith("jax.") and any(True for _ in jaxprs_in_params({"prim": operation}))
    return not is_call and not all(common <= varying(aval) for aval in operation.out_avals_flat)


def retyped(operation: Operation, inputs: Sequence[Axes]) -> Operation:
    """A copy that is typed as its expansion is, unless that changes nothing."""
    typed = copy.copy(operation)
    if inputs != list(map(varying, operation.in_avals_flat)):
        typed.in_avals_flat = list(map(widened, operation.in_avals_flat, inputs))
        typed.in_avals = operation.in_tree.unflatten(typed.in_avals_flat)
        for key, value in operation.params.items():
            if is_jaxpr(value) and len(opened(value).invars) == len(inputs):
                typed.params = {**typed.params, key: retyping.VMA.retype(value, tuple(inputs))}
        vars(typed).update(typed.params)
    jaxpr = expansion(operation if typed.in_avals_flat is operation.in_avals_flat else typed)
    results = vma.result_axes(jaxpr) if jaxpr else [union(inputs)] * len(operation.out_avals_flat)
    typed.out_avals_flat = list(map(widened, operation.out_avals_flat, results))
    typed.out_aval = operation.out_tree.unflatten(typed.out_avals_flat)
    is_same = (typed.in_avals_flat, typed.out_avals_flat) == (operation.in_avals_flat, operation.out_avals_flat)
    return operation if is_same else typed


def edits() -> list[Edit]:
    return [
        names,
        every_primitive,
        gradient_marks,
        leave_axes_to_patch(MODULE),
        entry(BIND_RULES, jx.hijax_p, bind_operation),
        entry(BIND_RULES, jx.hijax_linearized_p, transposing.bind_linear),
        *(wrap_entry(table, jx.hijax_p, transposing.differentiate) for table in (jx.jvps, names.linearizations)),
        transposing.rule_edit(jx.hijax_linearized_p),
        *([transposing.rule_edit(jx.hijax_p)] if jx.hijax_p in {**jx.transposes, **jx.fancy_transposes} else []),
    ]


def probe() -> None:
    class Magnitude(names.base):  # type: ignore[misc, name-defined]
        def __init__(self, x: Value) -> None:
            self.in_avals, self.out_aval = (jax.typeof(x),), jx.ShapedArray(x.shape, x.dtype)
            self.params: Params = {}
            super().__init__()

        def expand(self, x: Value) -> Value:
            return jnp.abs(x)

    def body(x: Value) -> Value:
        result = Magnitude(x)(x)
        expect(len(axes_of(result)), 1)
        return result

    jax.make_jaxpr(mapped(body))(data())


PATCH = Patch(
    name="hijax-axes",
    summary="operations written with hijax, in JAX or in a library",
    symptom='"requires varying manual axes to match" or a silently wrong gradient, after such an operation',
    requires={"jax": Releases("0.8.1")},
    needs=("primitive-axes",),
    edits=edits,
    probe=probe,
    fails_with="got 0, not 1",
)
