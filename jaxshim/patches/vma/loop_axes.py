"""scan, while_loop and fori_loop: the carry is widened to its fixed point, trip count included.

The body's Python runs as often as on stock JAX. Its jaxpr is what gets the wider types.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jaxshim._engine.edits import Edit, entry
from jaxshim._engine.patch import Patch
from jaxshim._hooks.gradients import gradient_marks
from jaxshim._jax import vma
from jaxshim._jax.holders import Holder, decoded
from jaxshim._jax.jaxprs import Params, Value
from jaxshim._jax.modes import AS_WRITTEN, RETYPING, setting
from jaxshim._jax.names import jx
from jaxshim._jax.releases import VMA, lax
from jaxshim._probing import data, expect, gradient, mapped
from jaxshim._rules.control_flow import Rule, type_scan, type_while
from jaxshim._vma import retyping
from jaxshim._vma.binding import BEFORE_SCAN, BIND_RULES, Bind, every_primitive, leave_axes_to_patch


def bind_scan(bind: Bind, operands: Sequence[Value], params: Params) -> Any:
    for widen in BEFORE_SCAN.values():
        operands = widen(operands, params)
    return bind_loop(type_scan, decoded("scan", params), bind, operands, params)


def bind_while(bind: Bind, operands: Sequence[Value], params: Params) -> Any:
    return bind_loop(type_while, decoded("while", params), bind, operands, params)


def bind_loop(rule: Rule, holder: Holder, bind: Bind, operands: Sequence[Value], params: Params) -> Any:
    recorded = {n: vma.varying(v.aval) for held in reversed(holder.held) for n, v in zip(held.operands, held.inputs)}
    # A carry that the body widens lacks a pvary, for which stock JAX would have refused the loop.
    lacks_pvary = any(after - recorded[n] for n, after in zip(holder.carry, vma.result_axes(holder.held[0].jaxpr)))
    with setting(AS_WRITTEN, AS_WRITTEN.get() or lacks_pvary and not RETYPING.get()):
        return retyping.bind_typed(rule, tuple(map(recorded.__getitem__, range(len(operands)))), bind, operands, params)


def edits() -> list[Edit]:
    return [
        every_primitive,
        gradient_marks,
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
