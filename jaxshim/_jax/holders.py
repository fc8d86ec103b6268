"""Binding a call, cond or loop again, with functions in place of the jaxprs that it holds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from jaxshim._jax.jaxprs import Params, Value, at, operation_in, scan_counts
from jaxshim._jax.names import jx
from jaxshim._jax.releases import jax, lax

if TYPE_CHECKING:
    from jax._src.core import JaxprEqn

Body = Callable[..., Sequence[Value]]


def checkpoint_params(eqn: JaxprEqn) -> Params | None:
    """The parameters of a `jax.checkpoint`, in either of its forms."""
    operation = operation_in(eqn.params) if eqn.primitive is jx.hijax_p else None
    if operation is not None and type(operation) is jx.RematTraced:
        return operation.params
    return eqn.params if eqn.primitive is jx.remat_p else None


def is_plain_call(eqn: JaxprEqn) -> bool:
    return eqn.primitive in (jx.jit_p, jx.closed_call_p, jx.eval_jaxpr_p)


def can_take_bodies(eqn: JaxprEqn) -> bool:
    is_branching = eqn.primitive is jx.cond_p and not eqn.params.get("branches_platforms")
    return is_plain_call(eqn) or is_branching or eqn.primitive is jx.scan_p or checkpoint_params(eqn) is not None


def with_bodies(eqn: JaxprEqn, bodies: Sequence[Body], operands: Sequence[Value]) -> Sequence[Value]:
    """The bodies may close over values and change shapes. A while_loop has its step first, and then its test."""
    with at(eqn):
        if eqn.primitive is jx.cond_p:
            return lax.switch(
                operands[0], [lambda *args, body=body: list(body(*args)) for body in bodies], *operands[1:]
            )
        if eqn.primitive is jx.scan_p:
            return _scan(eqn.params, bodies[0], operands)
        if eqn.primitive is jx.while_p:
            return _while(eqn.params, bodies[0], bodies[1], operands)
        if (params := checkpoint_params(eqn)) is not None:
            options = {"policy": params["policy"], "prevent_cse": params.get("prevent_cse", True) is not False}
            return jax.checkpoint(bodies[0], **options)(*operands)
        return bodies[0](*operands)


def _scan(params: Params, body: Body, operands: Sequence[Value]) -> Sequence[Value]:
    start, count = scan_counts(params)

    def step(carry: list[Value], sliced: list[Value]) -> tuple[list[Value], list[Value]]:
        results = list(body(*operands[:start], *carry, *sliced))
        return results[:count], results[count:]

    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    carry, stacked = lax.scan(step, list(operands[start : start + count]), list(operands[start + count :]), **options)
    return [*carry, *stacked]


def _while(params: Params, step: Body, test: Body, operands: Sequence[Value]) -> Sequence[Value]:
    split, start = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    return lax.while_loop(
        lambda carry: test(*operands[:split], *carry)[0],
        lambda carry: list(step(*operands[split:start], *carry)),
        list(operands[start:]),
    )
