"""custom_jvp with symbolic zeros, or with a rule whose primal and tangent vary along different axes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jaxshim._edits import Edit, uses, wrap
from jaxshim._patch import Patch
from jaxshim.patches._probing import data, expect, gradient, jax
from jaxshim.patches.rep._custom_rules import around, axes_of, binding, recording, typed_as
from jaxshim.patches.rep._tracker import MODULE, RELEASES, in_order


def process(wrapped: Any, primitive: Any, function: Any, rule: Any, tracers: Any, *, symbolic_zeros: bool) -> Any:
    mesh = wrapped.__self__.mesh
    function, promised = recording(mesh, function)

    def match(args: Sequence[Any], results: Sequence[Any], _summed: Any) -> Sequence[Any]:
        found, count = axes_of(mesh, results), len(results) // 2
        axes = promised or [primal | tangent for primal, tangent in zip(found, found[count:])]
        for primal, tangent in zip(axes, found[count:]):
            if wider := in_order(mesh, tangent - primal):
                raise TypeError(
                    f"A custom_jvp rule gives a tangent that varies along {wider}, but the function's result does "
                    f"not. Return jaxshim.pvary(result, {wider}) from the function."
                )
        return [typed_as(args[0]._trace, x, each) for x, each in zip(results, axes * 2)]

    return wrapped(binding(primitive, symbolic_zeros), function, around(rule, match), tracers, symbolic_zeros=False)


def edits() -> list[Edit]:
    return [uses(f"{MODULE}:RewriteTracer"), wrap(f"{MODULE}:RewriteTrace.process_custom_jvp_call", process)]


def probe() -> None:
    times = jax.custom_jvp(lambda a, b: a * b)
    times.defjvp(lambda primals, tangents: (times(*primals), primals[0] * tangents[1]), symbolic_zeros=True)
    expect(gradient(times)(1.0), data().sum())


PATCH = Patch(
    name="custom-jvp-rule",
    summary="custom_jvp with symbolic_zeros=True, or with a mix of replicated and varying arguments",
    symptom='NotImplementedError: "Please open an issue ... pass the check_rep=False argument to shard_map"',
    requires={"jax": RELEASES},
    edits=edits,
    probe=probe,
)
