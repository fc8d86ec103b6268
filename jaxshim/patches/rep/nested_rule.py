"""A checked shard_map inside another. To the outer check it is one operation, on operands that vary alike."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

from jaxshim._api import shard_map
from jaxshim._engine.edits import Edit, assign, entry
from jaxshim._engine.patch import Patch, Releases
from jaxshim._hooks.calls import CALL_RULES, Run, every_call
from jaxshim._jax.calls import Call
from jaxshim._jax.jaxprs import Value, closure_converted, union
from jaxshim._jax.modes import BODY
from jaxshim._jax.names import Names, jx, target
from jaxshim._jax.releases import is_at_least, jax, lax
from jaxshim._probing import data, expect, mesh_of, spec
from jaxshim._rep import rewriting
from jaxshim._rep.custom_rules import axes_of
from jaxshim._rep.rewriting import Rep, replicated, varying

if TYPE_CHECKING:
    from jax._src.core import Jaxpr, Primitive
    from jax._src.linear_util import WrappedFun
    from jax.sharding import Mesh


names = Names(new_dynamic="core:new_dynamic -0.4.36")


def run_nested(run: Run, _call: Call, *operands: Value) -> list[Value]:
    """What the inner body closes over must be among those operands."""
    body = BODY.get()
    return closure_converted(lambda: run(*operands)) if body and body.is_checked else run(*operands)


def process(trace: Any, primitive: Primitive, fun: WrappedFun, tracers: Sequence[Value], **params: Any) -> list[Value]:
    if not params["rewrite"]:
        raise NotImplementedError("Before JAX 0.6, a shard_map inside a checked one must have its own check on too.")
    have = axes_of(trace.mesh, tracers)
    values = [x.val if isinstance(x, jx.RewriteTracer) else x for x in tracers]
    with names.new_dynamic(trace.dyna) if names.new_dynamic else jx.set_current_trace(trace.parent_trace):
        operands = [rewriting.pvary(trace.mesh, x, axes, union(have)) for x, axes in zip(values, have)]
        results = primitive.bind(fun, *operands, **params)
    return [jx.RewriteTracer(trace, *replicated(trace.mesh, [union(have)]), x) for x in results]


def check(mesh: Mesh, /, *reps: Rep, jaxpr: Jaxpr, **_: Any) -> list[set[Hashable]]:
    return replicated(mesh, [union(varying(mesh, reps))] * len(jaxpr.outvars))


def edits() -> list[Edit]:
    return [
        every_call,
        names,
        entry(CALL_RULES, 3, run_nested),
        assign(target("shard_map:RewriteTrace.process_shard_map"), lambda _: process),
        entry(jx.check_rules, jx.shard_map_p, check),
    ]


def probe() -> None:
    mesh = mesh_of(i=2, j=2)
    inner = shard_map(
        lambda x: lax.psum(x * x, "j"),
        mesh=None if is_at_least("0.6.1") else mesh,
        in_specs=spec("j"),
        out_specs=spec(),
    )
    outer = shard_map(inner, mesh=mesh, in_specs=spec("i"), out_specs=spec("i"), axis_names={"i"})
    expect(jax.jit(outer)(data()), [5, 25])


PATCH = Patch(
    name="nested-rule",
    summary="a checked shard_map inside another",
    symptom="\"'RewriteTrace' object has no attribute 'process_shard_map'\"",
    requires={"jax": Releases("0.4.29", "0.6")},
    needs=("none-replication",),
    edits=edits,
    probe=probe,
    fails_with="process_shard_map",
)
