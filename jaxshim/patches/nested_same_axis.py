"""Refuse a shard_map inside another along the same axis. The inner one has no devices left to split over."""

from __future__ import annotations

from jaxshim._api import shard_map
from jaxshim._engine.edits import entry
from jaxshim._engine.patch import Patch, Releases
from jaxshim._hooks.calls import CALL_RULES, Run, every_call
from jaxshim._jax import calls
from jaxshim._jax.calls import Call
from jaxshim._jax.jaxprs import NO_AXES, Axes, Value, union
from jaxshim._jax.lines import current_line
from jaxshim._jax.modes import BODY
from jaxshim._jax.releases import is_at_least, jax
from jaxshim._probing import data, mapped, mesh_of, spec
from jaxshim._rules.refusals import refusal


def run_nested(run: Run, call: Call, *operands: Value) -> list[Value]:
    outer = BODY.get()
    if outer is None:
        return run(*operands)
    refuse(outer.axes & union(calls.input_axes(call.params)))
    if outer.axes >= set(call.params["mesh"].axis_names) - call.params.get("auto", NO_AXES):
        refuse(outer.axes)
    results = run(*operands)
    refuse(outer.axes & union(calls.mentioned(spec) or NO_AXES for spec in calls.specs(call.params, "out")))
    return results


def refuse(axes: Axes) -> None:
    if axes:
        raise refusal(
            "nested-same-axis",
            f"The shard_map at {current_line()} maps along {', '.join(sorted(map(repr, axes)))}, as the one around it "
            "does already. Call its function directly there, or leave that axis to one of the two.",
        )


def probe() -> None:
    """It does not compile, which would end the process."""

    def inner(x: Value) -> Value:
        mesh = jax.sharding.get_abstract_mesh() if is_at_least("0.6") else mesh_of(i=4)
        return shard_map(abs, mesh=mesh, in_specs=spec("i"), out_specs=spec("i"), check_vma=False)(x)

    outer = mapped(inner, check=False)
    try:
        (jax.jit(outer).lower if is_at_least("0.9.2") else jax.make_jaxpr(outer))(data().repeat(4))
    except ValueError:
        return
    raise AssertionError("a map along the same axis was accepted")


PATCH = Patch(
    name="nested-same-axis",
    summary="refuses a shard_map inside another along the same axis (with the check off too)",
    symptom="the process dies of SIGFPE, or the result is silently wrong",
    requires={"jax": Releases("0.4.26", "0.9.2")},
    edits=lambda: [every_call, entry(CALL_RULES, 0, run_nested)],
    probe=probe,
    fails_with="was accepted",
)
