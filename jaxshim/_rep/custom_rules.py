"""What custom_jvp and custom_vjp share. Their rules run on the rewrite's tracers, which know their axes.

Code after a call is typed from the function alone, so a rule's results must vary as the function's do.
"""

from __future__ import annotations

import types
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from jaxshim import _rules
from jaxshim._jax.jaxprs import Axes, Value
from jaxshim._jax.names import Names, jx
from jaxshim._jax.recording import Recording
from jaxshim._rep.rewriting import pvary, replicated, varying
from jaxshim._rules.contents import contents
from jaxshim._rules.control_flow import Types

if TYPE_CHECKING:
    from jax._src.core import Jaxpr, Primitive, Trace
    from jax._src.linear_util import WrappedFun
    from jax.sharding import Mesh

names = Names(transformation="linear_util:transformation")


def after(
    function: WrappedFun, change: Callable[[Sequence[Value], Sequence[Value], Recording], Sequence[Value]]
) -> WrappedFun:
    """Let a WrappedFun's caller have `change(args, results, what it bound)` for its results."""

    def steps(*args: Value) -> Generator[Any, Any, None]:
        recording = Recording()
        results = yield untraced(args), {}
        yield change(args, results, recording)

    return names.transformation(steps)(function)


def untraced(args: Sequence[Value]) -> list[Value]:
    """Rules must see zeros, and the flags that tell of them, as they are."""
    return [
        x.val if isinstance(x, jx.RewriteTracer) and isinstance(x.val, (jx.SymbolicZero, bool)) else x for x in args
    ]


def axes_of(mesh: Mesh, values: Sequence[Value]) -> Types:
    return varying(mesh, [x.rep if isinstance(x, jx.RewriteTracer) else None for x in values])


def typed_as(trace: Trace, value: Value, axes: Axes) -> Value:
    if not isinstance(value, jx.SymbolicZero):
        value = pvary(trace.mesh, value, axes_of(trace.mesh, [value])[0], axes)
    inner = value.val if isinstance(value, jx.RewriteTracer) else value
    return jx.RewriteTracer(trace, *replicated(trace.mesh, [axes]), inner)


def promising(mesh: Mesh, function: WrappedFun) -> tuple[WrappedFun, list[Axes]]:
    """The list gets the axes of the function's results, if JAX runs the function and not just its rule."""
    promised: list[Axes] = []

    def note(_args: Sequence[Value], results: Sequence[Value], _recording: Recording) -> Sequence[Value]:
        promised[:] = axes_of(mesh, results)
        return results

    return after(function, note), promised


def typed_results(mesh: Mesh, jaxpr: Jaxpr, inputs: Sequence[Axes]) -> list[Axes]:
    return _rules.variance.Variance(jaxpr, inputs, mesh.shape, is_typed=False).output_axes(_rules.variance.Sense.TYPED)


def types_in(mesh: Mesh, jaxpr: Jaxpr, inputs: Sequence[Axes]) -> Iterator[tuple[int, _rules.backward.Forward]]:
    """The entries of BRANCH_RULES for a branch."""
    if "custom_vjp_call_jaxpr" in contents(jaxpr).names:
        variance = _rules.variance.Variance(jaxpr, inputs, mesh.shape, is_typed=False)
        for frame in variance.top.frames():
            for eqn in (eqn for eqn in frame.eqns if eqn.primitive is jx.custom_vjp_call_p):
                atoms = eqn.invars[eqn.params["num_consts"] :], eqn.outvars
                types = [[variance.axes(frame, atom, _rules.variance.Sense.TYPED) for atom in each] for each in atoms]
                yield id(eqn.params["bwd"]), _rules.backward.Forward(None, types[0], types[1])


def binding(primitive: Primitive, symbolic_zeros: bool) -> Any:
    """JAX's methods refuse the flag, so it goes round them."""
    return types.SimpleNamespace(bind=lambda *a, **p: primitive.bind(*a, **{**p, "symbolic_zeros": symbolic_zeros}))
