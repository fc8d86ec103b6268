"""custom_jvp with symbolic zeros, or with a rule whose primal and tangent vary along different axes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jaxshim._engine.edits import Edit, wrap
from jaxshim._engine.patch import Patch
from jaxshim._jax.jaxprs import in_order
from jaxshim._jax.lines import current_line
from jaxshim._jax.names import target
from jaxshim._jax.recording import Recording
from jaxshim._jax.releases import REP, jax
from jaxshim._probing import data, expect, gradient
from jaxshim._rep import custom_rules
from jaxshim._rep.custom_rules import after, axes_of, binding, promising, typed_as


def process(wrapped: Any, primitive: Any, function: Any, rule: Any, tracers: Any, /, *, symbolic_zeros: bool) -> Any:
    mesh = wrapped.__self__.mesh
    function, promised = promising(mesh, function)

    def match(args: Sequence[Any], results: Sequence[Any], _recording: Recording) -> Sequence[Any]:
        found, count = axes_of(mesh, results), len(results) // 2
        axes = promised or [primal | tangent for primal, tangent in zip(found, found[count:])]
        for primal, tangent in zip(axes, found[count:]):
            if wider := in_order(tangent - primal, mesh.axis_names):
                raise TypeError(
                    f"The custom_jvp rule of the call at {current_line()} gives a tangent that varies along {wider}, "
                    f"but the function's result does not. Return jaxshim.pvary(result, {wider}) from the function."
                )
        return [typed_as(args[0]._trace, x, each) for x, each in zip(results, axes * 2)]

    return wrapped(binding(primitive, symbolic_zeros), function, after(rule, match), tracers, symbolic_zeros=False)


def edits() -> list[Edit]:
    return [custom_rules.names, wrap(target("shard_map:RewriteTrace.process_custom_jvp_call"), process)]


def probe() -> None:
    times = jax.custom_jvp(lambda a, b: a * b)
    times.defjvp(lambda primals, tangents: (times(*primals), primals[0] * tangents[1]), symbolic_zeros=True)
    expect(gradient(times)(1.0), data().sum())


PATCH = Patch(
    name="custom-jvp-rule",
    summary="custom_jvp with symbolic_zeros=True, or with a mix of replicated and varying arguments",
    symptom='NotImplementedError: "Please open an issue ... pass the check_rep=False argument to shard_map"',
    requires={"jax": REP},
    edits=edits,
    probe=probe,
    fails_with="NotImplementedError: Please open an issue",
)
