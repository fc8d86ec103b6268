"""custom_vjp with a mix of replicated and varying arguments.

The call itself is left alone, so a rule that suits stock JAX sees what it saw. `_vma.transposing` runs the
backward rule, and sums the shares that it gives.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from jaxshim._engine.edits import Edit, entry, wrap, wrap_entry
from jaxshim._engine.patch import Patch
from jaxshim._hooks.gradients import gradient_marks
from jaxshim._jax import vma
from jaxshim._jax.jaxprs import transformed
from jaxshim._jax.names import jx
from jaxshim._jax.releases import VMA, is_at_least, jax
from jaxshim._probing import data, expect, gradient
from jaxshim._vma import transposing
from jaxshim._vma.binding import BIND_RULES, every_primitive, leave_axes_to_patch
from jaxshim._vma.promises import promised_axes, promises

if TYPE_CHECKING:
    from jax._src.linear_util import WrappedFun


MODULE = "jax._src.custom_derivatives"


def flatten_fwd(wrapped: Callable[..., Any], rule: WrappedFun, /, *args: Any, **kwargs: Any) -> Any:
    """Code after the call counts on the function's types, so the forward rule's results get them too."""

    def forward(rule: Callable[..., Any], *given: Any) -> Any:
        pair = rule(*given)
        if not isinstance(pair, (list, tuple)) or len(pair) != 2:
            return pair  # JAX says what is wrong with it.
        results, structure = jax.tree_util.tree_flatten(pair[0])
        return structure.unflatten(list(map(vma.pvary, results, promised_axes(args[-1], len(results))))), pair[1]

    return wrapped(transformed(rule, forward) if vma.is_checking() else rule, *args, **kwargs)


def edits() -> list[Edit]:
    traces = ("JVPTrace", "LinearizeTrace")
    return [
        every_primitive,
        promises,
        gradient_marks,
        leave_axes_to_patch(MODULE),
        wrap(f"{MODULE}:_flatten_fwd", flatten_fwd, ends_with=["maybe_out_type"]),
        *(
            wrap(f"jax._src.interpreters.ad:{name}.process_custom_vjp_call", transposing.differentiate)
            for name in traces
        ),
        *([] if is_at_least("0.6.1") else [wrap_entry(jx.jvps, jx.custom_vjp_call_p, transposing.differentiate)]),
        entry(BIND_RULES, jx.custom_lin_p, transposing.bind_linear),
        transposing.rule_edit(jx.custom_lin_p),
    ]


def probe() -> None:
    times = jax.custom_vjp(lambda x, w: x * w)
    times.defvjp(lambda x, w: (x * w, (x, w)), lambda saved, g: (g * saved[1], (g * saved[0]).sum()))
    expect(gradient(times)(1.0), data().sum())


PATCH = Patch(
    name="custom-vjp-axes",
    summary="custom_vjp with a mix of replicated and varying arguments",
    symptom='"Custom VJP must produce an output with the same type as the args tuple of the primal function"',
    requires={"jax": VMA},
    needs=("primitive-axes",),
    edits=edits,
    probe=probe,
    fails_with="must produce an output with the same|require replication|_RepError",
)
