"""An operand with no elements, on which XLA's compiler crashes. The body makes it for itself instead."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from jaxshim._engine.patch import Patch, Releases
from jaxshim._hooks.lowering import wrap_lowering
from jaxshim._jax.jaxprs import is_array, trace
from jaxshim._jax.names import jx
from jaxshim._jax.releases import jax, lax, np
from jaxshim._probing import data, expect, mapped

if TYPE_CHECKING:
    from jax._src.core import Jaxpr, JaxprEqn, Var


def making(empty: Var) -> list[JaxprEqn]:
    *first, last = trace(lambda: [lax.full(empty.aval.shape, 0, empty.aval.dtype)]).eqns
    return [*first, last.replace(outvars=[empty])]


def lower(wrapped: Callable[..., Any], context: Any, *operands: Any, jaxpr: Jaxpr, in_specs: Any, **params: Any) -> Any:
    if empty := [each for each in jaxpr.invars if is_array(each.aval) and 0 in each.aval.shape]:
        kept = lambda items, invars=jaxpr.invars: tuple(x for x, each in zip(items, invars) if each not in empty)
        context, operands, in_specs = context.replace(avals_in=kept(context.avals_in)), kept(operands), kept(in_specs)
        eqns = [*(eqn for each in empty for eqn in making(each)), *jaxpr.eqns]
        jaxpr = jaxpr.replace(invars=kept(jaxpr.invars), eqns=eqns, debug_info=jaxpr.debug_info.with_unknown_names())
    return wrapped(context, *operands, jaxpr=jaxpr, in_specs=in_specs, **params)


def probe() -> None:
    total = jax.jit(mapped(lambda x, none: x + none.sum(), shared=1))
    lowered = total.lower(data(), np.zeros(0, "float32")).as_text()
    operands = lowered.partition("sdy.manual_computation")[2].partition("\n")[0]
    if PATCH.requires["jax"].include(jax.__version__) and "tensor<0xf32>" in operands:  # Compiling it would crash.
        raise AssertionError("an empty operand would reach the compiler")
    expect(total(data(), np.zeros(0, "float32")), data())


PATCH = Patch(
    name="empty-operands",
    summary="an argument or residual with no elements (with the check off too)",
    symptom="a segmentation fault while compiling",
    requires={"jax": Releases("0.11.2", "0.12")},
    edits=lambda: [wrap_lowering(jx.shard_map_p, lower)],
    probe=probe,
    fails_with="would reach the compiler",
)
