"""Refs in an eager body, which JAX cannot run op by op.

A ref is a cell that holds a value. Each operation on it runs under jit, on a new ref with that value.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from jaxshim._engine.edits import Edit, wrap
from jaxshim._engine.patch import Patch, Releases
from jaxshim._hooks.eager import eager_equations
from jaxshim._jax import vma
from jaxshim._jax.jaxprs import Params, Value, bind, holds_ref, opened, ref_tracer, trace
from jaxshim._jax.lines import current_line
from jaxshim._jax.modes import EAGER_FRAME
from jaxshim._jax.names import Names, jx, target
from jaxshim._jax.origins import name_of
from jaxshim._jax.recording import Equation, Variable
from jaxshim._jax.releases import jax, lax
from jaxshim._probing import data, expect, mapped
from jaxshim._vma.refs import new_ref, written_in

if TYPE_CHECKING:
    from jax._src.core import Primitive, Trace

names = Names(eval_context="core:eval_context", use_abstract_mesh="mesh:use_abstract_mesh")


@functools.cache
def cell_class() -> type[Any]:
    class Cell(jx.Tracer):  # type: ignore[misc, name-defined]
        aval = None

        def __init__(self, trace: Trace, value: Value) -> None:
            self._trace, self.value, self.aval = trace, value, jx.AbstractRef(jx.typeof(value))

    return Cell


def process_primitive(wrapped: Any, primitive: Primitive, operands: Sequence[Value], params: Params, /) -> Any:
    eager, name = wrapped.__self__, name_of(primitive)
    places = [n for n, x in enumerate(operands) if holds_ref(x)]
    if not places and name not in ("new_ref", "empty_ref"):
        return wrapped(primitive, operands, params)
    with jx.set_current_trace(eager), jax.disable_jit(False):
        if not places:
            return cell_class()(eager, lax.copy_p.bind(operands[0] if operands else jx.zeros_like_aval(params["ty"])))
        values = [read(x) if n in places else x for n, x in enumerate(operands)]
        written: list[int] = []

        def run(*values: Value) -> tuple[list[Value], list[Value]]:
            args = [ref_tracer(new_ref(x)) if n in places else x for n, x in enumerate(values)]
            written.extend(written_in(opened(trace(lambda *args: bind(primitive, args, params), map(jx.typeof, args)))))
            return bind(primitive, args, params), [args[n][...] for n in written]

        results, contents = jax.jit(run)(*values)
        for position, value in zip(written, contents):
            write(operands[position], value, eager)
    return results if primitive.multiple_results else results[0]


def read(ref: Value) -> Value:
    if isinstance(ref, cell_class()):
        return ref.value
    with names.eval_context(), names.use_abstract_mesh(ref.aval.sharding.mesh):
        return jx.get_p.bind(ref, tree=jax.tree_util.tree_structure(()))


def write(ref: Value, value: Value, eager: Trace) -> None:
    if isinstance(ref, cell_class()):
        ref.value = value
        return
    if vma.axes_of(value):
        raise ValueError(
            f"The body at {current_line()} closes over a ref, which would require replication, but what is written "
            "to it varies. Pass it as an argument, and name those axes in its spec."
        )
    if frame := EAGER_FRAME.get():  # Analyses must see that the value leaves the body.
        frame.eqns.append(
            Equation(jx.swap_p, {}, [Variable(ref.aval), frame.atom(value)], [], [None], jx.current_source())
        )
    with names.eval_context(), names.use_abstract_mesh(ref.aval.sharding.mesh):
        rows = jax.device_get(value.val)
        jx.swap_p.bind(ref, rows[0], tree=jax.tree_util.tree_structure(()))


def edits() -> list[Edit]:
    return [names, eager_equations, wrap(target("shard_map:ShardMapTrace.process_primitive"), process_primitive)]


def probe() -> None:
    def doubled(x: Value) -> Value:
        runs.append(total := new_ref(x))
        total[...] += x
        return total[...]

    runs: list[Value] = []
    expect(mapped(doubled)(data()), 2 * data())
    expect(len(runs), 1)


PATCH = Patch(
    name="eager-refs",
    summary="a body that makes or closes over a ref, outside jit (with the check off too)",
    symptom='"Eager shard_map cannot return a `jax.Ref`", or NotImplementedError, for a call that runs under jit',
    requires={"jax": Releases("0.7.1")},
    needs=("ref-axes",),
    edits=edits,
    probe=probe,
    fails_with="NotImplementedError|AssertionError|ValueError|TypeError",
)
