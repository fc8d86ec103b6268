"""scan, while_loop and fori_loop: the carry is widened to its fixed point, trip count included.

The body's Python runs as often as on stock JAX. Its jaxpr is what gets the wider types.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from jaxshim._engine.edits import Edit, entry
from jaxshim._engine.patch import Patch
from jaxshim._jax import vma
from jaxshim._jax.context import setting
from jaxshim._jax.jaxprs import Params, Value, scan_counts
from jaxshim._jax.names import jx
from jaxshim._jax.releases import VMA, lax
from jaxshim._probing import data, expect, gradient, mapped
from jaxshim._rules import gradients
from jaxshim._rules.control_flow import type_scan, type_while
from jaxshim._vma import retyping
from jaxshim._vma.binding import BEFORE_SCAN, BIND_RULES, Bind, every_primitive, leave_axes_to_patch
from jaxshim._vma.modes import AS_WRITTEN, RETYPING

if TYPE_CHECKING:
    from jax._src.core import Jaxpr


def bind_scan(bind: Bind, operands: Sequence[Value], params: Params) -> Any:
    for widen in BEFORE_SCAN.values():
        operands = widen(operands, params)
    with as_written(params["jaxpr"], *scan_counts(params)):
        return retyping.bind_typed(type_scan, vma.input_axes(params["jaxpr"]), bind, operands, params)


def bind_while(bind: Bind, operands: Sequence[Value], params: Params) -> Any:
    test, body = params["cond_jaxpr"], params["body_jaxpr"]
    recorded = vma.input_axes(test)[: params["cond_nconsts"]] + vma.input_axes(body)
    with as_written(body, params["body_nconsts"], len(body.out_avals)):
        return retyping.bind_typed(type_while, recorded, bind, operands, params)


def as_written(body: Jaxpr, start: int, count: int) -> contextlib.AbstractContextManager[None]:
    """A carry that the body widens lacks a pvary, for which stock JAX would have refused the loop."""
    lacks_pvary = any(
        after - before for before, after in zip(vma.input_axes(body)[start:][:count], vma.result_axes(body))
    )
    return setting(AS_WRITTEN, AS_WRITTEN.get() or lacks_pvary and not RETYPING.get())


def edits() -> list[Edit]:
    return [
        every_primitive,
        gradients.gradient_marks,
        leave_axes_to_patch("jax._src.lax.control_flow.loops"),
        entry(BIND_RULES, jx.scan_p, bind_scan),
        entry(BIND_RULES, jx.while_p, bind_while),
    ]


def probe() -> None:
    expect(mapped(lambda x: lax.scan(lambda c, a: (c + a, None), 0.0, x)[0][None])(data()), data())
    steps = gradient(lambda x, w: w * lax.while_loop(lambda n: n < x[0], lambda n: n + 1, 0)[None])
    expect(steps(1.0), 4)


PATCH = Patch(
    name="loop-axes",
    summary="lax.scan, lax.while_loop and lax.fori_loop whose carry needs a pvary, or whose trip count varies",
    symptom='"carry input and carry output must have equal types", or a silently wrong gradient after a while_loop',
    requires={"jax": VMA},
    needs=("primitive-axes",),
    edits=edits,
    probe=probe,
    fails_with="carry input and (carry )?output",
)
