"""Refuse a shard_map that takes one ref twice. Each use would get a copy, and all but one write be lost."""

from __future__ import annotations

from jaxshim._api import shard_map
from jaxshim._engine.edits import Edit, entry
from jaxshim._engine.patch import Patch, Releases
from jaxshim._hooks.calls import CALL_RULES, Run, every_call
from jaxshim._jax.calls import Call
from jaxshim._jax.jaxprs import Value, holds_ref, is_ref, ref_tracer
from jaxshim._jax.lines import current_line
from jaxshim._jax.names import jx
from jaxshim._jax.recording import Recording, lowest
from jaxshim._jax.releases import jax
from jaxshim._probing import data, mesh_of, spec
from jaxshim._rules.refusals import refusal
from jaxshim._vma.refs import new_ref


def run_distinct(run: Run, _call: Call, *operands: Value) -> list[Value]:
    if not any(holds_ref(x) for x in operands):
        return run(*operands)
    recording = Recording()
    results = run(*operands)
    given = [lowest(ref_tracer(x)) for x in operands if holds_ref(x)]
    # Once it is bound, what the body closes over stands among the operands too.
    bound = [eqn.invars for eqn in recording.jaxpr((), ()).eqns if eqn.primitive is jx.shard_map_p]
    for refs in (given, *([atom for atom in atoms if is_ref(atom.aval)] for atoms in bound)):
        if len(set(map(id, refs))) < len(refs):
            message = f"The shard_map at {current_line()} takes the same ref twice, so writes to it would be lost."
            raise refusal("aliased-refs", f"{message} Pass it once, and do not close over it as well.")
    return results


def edits() -> list[Edit]:
    return [every_call, entry(CALL_RULES, 4, run_distinct)]


def probe() -> None:
    def add_to_both(first: Value, second: Value) -> None:
        first[...] += 1
        second[...] += 1

    def program(x: Value) -> Value:
        shard_map(add_to_both, mesh=mesh_of(i=4), in_specs=spec("i"), out_specs=None)(ref := new_ref(x), ref)
        return ref[...]

    try:
        result = jax.jit(program)(data())
    except ValueError:
        return
    raise AssertionError(f"one ref was taken twice, and gave {result}")


PATCH = Patch(
    name="aliased-refs",
    summary="refuses a shard_map that takes one ref twice (with the check off too)",
    symptom="a write to the ref is silently lost",
    requires={"jax": Releases("0.7.1", "0.12")},
    edits=edits,
    probe=probe,
    fails_with="taken twice",
)
