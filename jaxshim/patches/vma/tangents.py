"""Tangents and cotangents that vary along other axes than their primals.

JAX refuses them. Once accepted, they are carried through the linear jaxpr like any wider operand,
and each device gets its own result.
"""

from __future__ import annotations

import contextvars
import types
from collections.abc import Callable
from typing import Any

from jaxshim._edits import Edit, wrap
from jaxshim._lazy import lazy
from jaxshim._patch import Patch
from jaxshim.patches._context import setting
from jaxshim.patches._jaxprs import NO_AXES, Axes, union
from jaxshim.patches._probing import data, expect, jax, jnp, mapped, np
from jaxshim.patches.vma import _retyping, _tracker
from jaxshim.patches.vma._matching import leave_axes_to_patch
from jaxshim.patches.vma._tracker import axes_of, cast, widened

AD = "jax._src.interpreters.ad"
ad = lazy(AD)

_own_axes: contextvars.ContextVar[Axes] = contextvars.ContextVar("own_axes", default=NO_AXES)
"""Along these, the cotangents of the running backward pass vary though their primals do not."""


def backward_pass(wrapped: Callable[..., Any], jaxpr: Any, *args: Any, **kwargs: Any) -> Any:
    if not _tracker.check_flag().value or len(args) != 4:
        return wrapped(jaxpr, *args, **kwargs)
    pairs = list(zip(args[-1], _retyping.result_axes(jaxpr)))
    with setting(_own_axes, _own_axes.get() | union(axes_of(cotangent) - axes for cotangent, axes in pairs)):
        return wrapped(jaxpr, *args[:-1], [x if is_absent(x) else cast(x, axes) for x, axes in pairs], **kwargs)


def is_absent(cotangent: Any) -> bool:
    return cotangent is None or isinstance(cotangent, ad.Zero) or getattr(cotangent, "dtype", None) == jax.dtypes.float0


def check_cotangent(wrapped: Callable[..., None], total: Any, cotangent: Any) -> None:
    """Along any other axis, a cotangent that is too wide still tells of a missing sum."""
    if axes := _own_axes.get():
        aval = cotangent.aval if isinstance(cotangent, ad.Zero) else _tracker.core.typeof(cotangent)
        total, cotangent = types.SimpleNamespace(aval=widened(total.aval, axes)), ad.Zero(widened(aval, axes))
    wrapped(total, cotangent)


def edits() -> list[Edit]:
    passes = [name for name in ("backward_pass", "backward_pass3") if hasattr(ad, name)] or ["backward_pass"]
    return [
        leave_axes_to_patch("jax._src.api"),
        *([wrap(f"{AD}:ct_check", check_cotangent)] if hasattr(ad, "ct_check") else []),
        *(wrap(f"{AD}:{name}", backward_pass, takes=("jaxpr", "transform_stack", "consts")) for name in passes),
    ]


def probe() -> None:
    expect(mapped(lambda x, w: jax.linearize(jnp.sin, w)[1](x), shared=1)(data(), np.zeros(1, "float32")), data())
    expect(mapped(lambda x, w: jax.vjp(jnp.sin, w)[1](x)[0], shared=1)(data(), np.zeros(1, "float32")), data())


PATCH = Patch(
    name="tangent-axes",
    summary="linearize, vjp and linear_transpose given a tangent that varies along other axes than the primal",
    symptom='"linearized function called on tangent values inconsistent with the original primal values"',
    requires={"jax": _tracker.RELEASES},
    needs=("primitive-axes",),
    edits=edits,
    probe=probe,
)
