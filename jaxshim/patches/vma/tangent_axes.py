"""Tangents and cotangents that vary along other axes than their primals.

JAX refuses them. Once accepted, they are carried through the linear jaxpr like any wider operand,
and each device gets its own result.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from jaxshim._engine.edits import Edit, wrap
from jaxshim._engine.patch import Patch
from jaxshim._hooks.calls import from_the_first_call
from jaxshim._hooks.gradients import backward_passes
from jaxshim._jax import vma
from jaxshim._jax.jaxprs import Value, union
from jaxshim._jax.modes import OWN_AXES, setting
from jaxshim._jax.names import jx
from jaxshim._jax.releases import VMA, is_at_least, jax, jnp, np
from jaxshim._jax.vma import axes_of, widened
from jaxshim._probing import data, expect, mapped
from jaxshim._rules import gradients
from jaxshim._vma.binding import every_primitive, leave_axes_to_patch

if TYPE_CHECKING:
    from jax._src.core import Jaxpr


AD = "jax._src.interpreters.ad"


def backward_pass(
    wrapped: Callable[..., Any],
    jaxpr: Jaxpr,
    transform_stack: bool,
    consts: Any,
    primals_in: Any,
    cotangents_in: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    run = functools.partial(wrapped, jaxpr, transform_stack, consts, primals_in)
    if not vma.is_checking():
        return run(cotangents_in, *args, **kwargs)
    pairs = list(zip(cotangents_in, vma.result_axes(jaxpr)))
    with setting(OWN_AXES, OWN_AXES.get() | union(axes_of(cotangent) - axes for cotangent, axes in pairs)):
        return run([x if gradients.is_absent(x) else vma.pvary(x, axes) for x, axes in pairs], *args, **kwargs)


def check_cotangent(wrapped: Callable[..., None], total: Any, cotangent: Value, /, *args: Any, **kwargs: Any) -> None:
    """Along any other axis, a cotangent that is too wide still tells of a missing sum."""
    if axes := OWN_AXES.get():
        aval = cotangent.aval if isinstance(cotangent, jx.Zero) else jx.typeof(cotangent)
        total, cotangent = types.SimpleNamespace(aval=widened(total.aval, axes)), jx.Zero(widened(aval, axes))
    wrapped(total, cotangent, *args, **kwargs)


def transposing_edits() -> list[Edit]:
    checks = [wrap(f"{AD}:ct_check", check_cotangent)] if is_at_least("0.8.2") else []
    return [*checks, *(wrap(name, backward_pass) for name in backward_passes())]


def edits() -> list[Edit]:
    return [every_primitive, leave_axes_to_patch("jax._src.api"), from_the_first_call(transposing_edits)]


def probe() -> None:
    expect(mapped(lambda x, w: jax.linearize(jnp.sin, w)[1](x), shared=1)(data(), np.zeros(1, "float32")), data())
    expect(mapped(lambda x, w: jax.vjp(jnp.sin, w)[1](x)[0], shared=1)(data(), np.zeros(1, "float32")), data())


PATCH = Patch(
    name="tangent-axes",
    summary="linearize, vjp and linear_transpose given a tangent that varies along other axes than the primal",
    symptom='"linearized function called on tangent values inconsistent with the original primal values"',
    requires={"jax": VMA},
    needs=("primitive-axes",),
    edits=edits,
    probe=probe,
    fails_with="linearized function called on tangent|varying|got .*, not",
)
