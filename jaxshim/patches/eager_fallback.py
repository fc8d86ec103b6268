"""An eager call that JAX cannot run op by op runs under jit. Its specs and arguments tell that beforehand."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from jaxshim._api import shard_map
from jaxshim._engine.edits import Edit, entry, wrap
from jaxshim._engine.patch import Patch, Releases
from jaxshim._hooks.calls import CALL_RULES, Run, every_call
from jaxshim._jax import calls, vma
from jaxshim._jax.calls import Call
from jaxshim._jax.jaxprs import Params, Value, holds_ref
from jaxshim._jax.names import target
from jaxshim._jax.recording import is_staging
from jaxshim._jax.releases import is_at_least, jax
from jaxshim._probing import data, expect, mapped, mesh_of, spec
from jaxshim._vma.refs import new_ref

UNREDUCED = "jaxshim_unreduced"
"""The attribute that tells a body whose specs are reduced or unreduced along some axis."""


def run_eagerly(run: Run, call: Call, *operands: Value) -> list[Value]:
    if is_staging() or jax.config.jax_disable_jit:
        return run(*operands)
    if not (any(map(holds_ref, operands)) or is_partly_manual(call.params) or hasattr(call.function, UNREDUCED)):
        return run(*operands)
    return jax.jit(lambda *operands: run(*operands))(*operands)


def is_partly_manual(params: Params) -> bool:
    if is_at_least("0.7") and vma.manual_axes():  # Nested, it runs op by op only with both checks on.
        return not (calls.is_checked(params) and vma.is_checking())
    if is_at_least("0.7" if calls.is_checked(params) else "0.12"):  # It runs op by op.
        return False
    return len(calls.manual_sizes(params)) < len(params["mesh"].shape)


def build(wrapped: Callable[..., Any], f: Any, *args: Any, in_specs: Any, out_specs: Any, **options: Any) -> Any:
    """Once a call is bound, its out_specs are out of sight until the body has run."""
    specs = jax.tree_util.tree_leaves((in_specs, out_specs))
    if callable(f) and any(getattr(spec, "unreduced", None) or getattr(spec, "reduced", None) for spec in specs):
        setattr(f := functools.wraps(f)(functools.partial(f)), UNREDUCED, True)
    return wrapped(f, *args, in_specs=in_specs, out_specs=out_specs, **options)


def edits() -> list[Edit]:
    needs_specs = is_at_least("0.7") and not is_at_least("0.10")
    return [
        every_call,
        entry(CALL_RULES, 1, run_eagerly),
        *([wrap(target("shard_map:_shard_map"), build)] * needs_specs),
    ]


def probe() -> None:
    if is_at_least("0.7.1"):
        ref = new_ref(jax.device_put(data(), jax.NamedSharding(mesh_of(i=4), spec("i"))))
        expect(mapped(lambda ref: 2 * ref[...])(ref), 2 * data())
        return
    partly = shard_map(
        abs, mesh=mesh_of(i=2, j=2), in_specs=spec("i"), out_specs=spec("i"), axis_names={"i"}, check_vma=False
    )
    expect(partly(data()), abs(data()))


PATCH = Patch(
    name="eager-fallback",
    summary="an eager call on a partly manual mesh, or that takes refs or unreduced values, runs under jit "
    "(with the check off too)",
    symptom="NotImplementedError or AssertionError without jit, for a call that runs under jit",
    requires={"jax": Releases("0.4.29")},
    edits=edits,
    probe=probe,
    fails_with="NotImplementedError|AssertionError|ValueError|TypeError",
)
