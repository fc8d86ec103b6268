"""custom_vjp with symbolic zeros, with a replicated result beside a varying one, or under a varying predicate.

Each share that the backward rule gives for a replicated argument is summed. `_rules.backward` sees to it that
what has been summed already counts once.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from jaxshim import _rules
from jaxshim._engine.edits import Edit, entry, wrap
from jaxshim._engine.patch import Patch
from jaxshim._hooks.eager import eager_equations
from jaxshim._jax.identities import as_share, pinvariant
from jaxshim._jax.jaxprs import NO_AXES, Axes, Value, call, closed, in_order, is_array, trace, type_of
from jaxshim._jax.marks import marking
from jaxshim._jax.modes import BRANCH_RULES
from jaxshim._jax.names import Names, jx, target
from jaxshim._jax.recording import Recording
from jaxshim._jax.releases import REP, jax, lax
from jaxshim._probing import data, expect, gradient
from jaxshim._rep import custom_rules, rewriting
from jaxshim._rep.custom_rules import after, axes_of, binding, promising, typed_as, untraced
from jaxshim._rep.rewriting import Rep, rep, varying
from jaxshim._rules import primitives
from jaxshim._rules.contents import contents_of
from jaxshim._rules.gradients import InRule, Mixed, Sum, agreed_axes

if TYPE_CHECKING:
    from jax._src.core import Jaxpr, Primitive
    from jax._src.linear_util import WrappedFun
    from jax.sharding import Mesh


names = Names(memoize="interpreters.partial_eval:_memoize", rewrite_bwd="shard_map:_rewrite_bwd")


def process(
    wrapped: Any,
    primitive: Primitive,
    function: WrappedFun,
    fwd: WrappedFun,
    bwd: Any,
    tracers: Any,
    /,
    out_trees: Any,
    symbolic_zeros: bool,
) -> Any:
    mesh = wrapped.__self__.mesh
    function, promised = promising(mesh, function)
    backward = Backward(mesh, bwd, axes_of(mesh, tracers), _rules.backward.Forward(None, axes_of(mesh, tracers)))

    def match(args: Sequence[Value], results: Sequence[Value], recording: Recording) -> Sequence[Value]:
        start = len(results) - out_trees()[0].num_leaves
        primals = list(map(functools.partial(typed_as, args[0]._trace), results[start:], promised)) or results[start:]
        backward.inputs = axes_of(mesh, [*results[:start], *primals])
        backward.forward.read(recording, primals, mesh.shape)
        return [*results[:start], *primals]

    rules = function, after(fwd, match), backward.as_rule()
    with backward.marking_the_call():
        return wrapped(binding(primitive, symbolic_zeros), *rules, tracers, out_trees, False)


def rewrite(mesh: Mesh, reps: Sequence[Rep], *operands: Value, fun_jaxpr: Jaxpr, bwd: Any, **params: Any) -> Any:
    """The same for a call that was traced earlier, as inside jit."""
    function, promised = rewriting.rewritten(mesh, fun_jaxpr, reps)
    reps, saved = reps[params["num_consts"] :], list[Any]()
    actual, own = varying(mesh, reps), BRANCH_RULES.get().get(id(bwd))
    narrowed = lambda axes, own: [a & b for a, b in zip(axes, own)]
    backward = Backward(
        mesh, bwd, actual, _rules.backward.Forward(None, narrowed(actual, own.operands) if own else actual)
    )

    def fwd(*zeros: bool) -> tuple[Jaxpr, Any]:
        jaxpr = closed(*params["fwd_jaxpr_thunk"](*zeros))
        _, found = rewriting.rewritten(mesh, jaxpr, reps)
        start = len(found) - len(promised)
        saved[:] = [*found[:start], *promised]
        backward.inputs = varying(mesh, saved)
        if own:
            residuals = custom_rules.typed_results(mesh, jaxpr, backward.forward.operands)[:start]
            backward.inputs = narrowed(backward.inputs, [*residuals, *own.results])
        backward.forward.read_jaxpr(fun_jaxpr, mesh.shape)
        jaxpr = rewriting.CheckRep(mesh).retype(jaxpr, actual, varying(mesh, [a & b for a, b in zip(found, saved)]))
        return jaxpr.jaxpr, jaxpr.consts

    rules = {
        "fwd_jaxpr_thunk": names.memoize(fwd),
        "bwd": names.rewrite_bwd(backward.as_rule(), mesh, saved.copy, reps),
    }
    with backward.marking_the_call():
        return jx.custom_vjp_call_p.bind(*operands, **{**params, **rules, "fun_jaxpr": function}), promised


class Backward:
    """A backward rule, as it runs on the rewrite's tracers."""

    def __init__(self, mesh: Mesh, bwd: Any, operands: Sequence[Axes], forward: _rules.backward.Forward) -> None:
        self._mesh, self._bwd, self._operands, self.forward = mesh, bwd, operands, forward
        self._rule = getattr(bwd, "call_wrapped", bwd)
        self.inputs: Sequence[Axes] = ()
        """The types of the residuals and then of the cotangents, as the rule was written."""

    def as_rule(self) -> Any:
        """From JAX 0.5.1, it is a WrappedFun."""
        return (
            jx.wrap_init(self.run, debug_info=self._bwd.debug_info)
            if isinstance(self._bwd, jx.WrappedFun)
            else self.run
        )

    def marking_the_call(self) -> contextlib.AbstractContextManager[object]:
        return marking(Mixed()) if len(set(self._operands)) > 1 else contextlib.nullcontext()

    def run(self, *tracers: Value) -> list[Value]:
        count, agreed = len(self.inputs) - len(self.forward.exchanged), agreed_axes(self.forward.exchanged)
        with marking(InRule()):
            return self._run([*map(self._as_saved, tracers[:count]), *untraced(tracers[count:])], agreed)

    def _as_saved(self, residual: Value) -> Value:
        """A constant, such as a length, must be no tracer, since the rule may use it in a shape or with NumPy."""
        is_wrapped_constant = isinstance(residual, jx.RewriteTracer) and not isinstance(residual.val, jx.Tracer)
        return residual.val if is_wrapped_constant and not any(axes_of(self._mesh, [residual])) else residual

    def _run(self, args: Sequence[Value], agreed: Axes) -> list[Value]:
        actual = axes_of(self._mesh, args)
        places = [n for n, x in enumerate(args) if isinstance(x, jx.Tracer) and is_value(x)]
        types = {*self.inputs, *(actual[n] for n in places), *self._operands, *self.forward.operands}
        if len(types) == 1:  # The rule sees real values, as on stock JAX.
            recording, results = Recording(), self._rule(*args)
            if not primitives.are_silent(contents_of(recording.outline()).names):
                self._judge(recording.jaxpr([args[n] for n in places], ()), places, (), actual).refuse_second_sums()
            return results
        results, owners = [], list[int]()

        def on_arrays(*arrays: Value) -> list[Value]:
            given = dict(zip(places, arrays))
            found = self._rule(*[given.get(n, x) for n, x in enumerate(args)])
            owners.extend(n for n, x in enumerate(found) if is_value(x))
            results.extend(None if is_value(x) else x for x in found)  # No tracer may outlive this.
            return [found[n] for n in owners]

        jaxpr = trace(on_arrays, [type_of(args[n]) for n in places])
        rule = self._judge(jaxpr, places, owners, actual)
        rule.refuse_second_sums()
        plan = rule.plan(_rules.backward.Forward(), is_strict=False)
        masks = [NO_AXES] * (len(places) - len(plan.masks)) + [axes - agreed for axes in plan.masks]
        cotangents = call(jaxpr, *[as_share(args[n], axes, False) for n, axes in zip(places, masks)])
        for n, cotangent, shares in zip(owners, cotangents, (axes - agreed for axes in plan.shares)):
            cotangent = as_share(cotangent, self._operands[n] - self.forward.operands[n] - shares, False)
            wider = axes_of(self._mesh, [cotangent])[0] - self._operands[n]
            results[n] = self._summed(pinvariant(cotangent, wider - shares), wider & shares)
        return results

    def _summed(self, cotangent: Value, axes: Axes) -> Value:
        """JAX would do this itself, but without the mark."""
        with marking(Sum()):
            return lax.psum(cotangent, in_order(axes, self._mesh.axis_names)) if axes else cotangent

    def _judge(
        self, jaxpr: Jaxpr, places: Sequence[int], owners: Sequence[int], actual: Sequence[Axes]
    ) -> _rules.backward.BackwardRule:
        """The jaxpr takes the rule's arguments at `places`, and gives the cotangents of the operands at `owners`."""
        start = len(self.inputs) - len(self.forward.exchanged)
        variance = _rules.variance.Variance(jaxpr, [self.inputs[n] for n in places], self._mesh.shape, is_typed=False)
        cotangents = [
            _rules.backward.Cotangent(position, self.inputs[n], actual[n], self.forward.exchanged[n - start])
            for position, n in enumerate(places)
            if n >= start
        ]
        return _rules.backward.BackwardRule(
            variance, cotangents, [_rules.backward.Operand(self.forward.operands[n], self._operands[n]) for n in owners]
        )


def is_value(x: Value) -> bool:
    return (
        not isinstance(x, (jx.Zero, jx.SymbolicZero))
        and is_array(aval := jx.typeof(x))
        and aval.dtype != jax.dtypes.float0
    )


def maybe_perturbed(wrapped: Callable[..., bool], x: Value, *args: Any, **kwargs: Any) -> bool:
    """`closure_convert`, as in odeint, cannot see a gradient's tracer inside the rewrite's."""
    return wrapped(x.val if isinstance(x, jx.RewriteTracer) else x, *args, **kwargs)


def edits() -> list[Edit]:
    return [
        rep,
        names,
        custom_rules.names,
        eager_equations,
        wrap(target("shard_map:RewriteTrace.process_custom_vjp_call"), process),
        entry(jx.rewrite_rules, jx.custom_vjp_call_p, rewrite),
        wrap("jax._src.custom_derivatives:_maybe_perturbed", maybe_perturbed),
    ]


def probe() -> None:
    pair = jax.custom_vjp(lambda x, w: (2 * w, x * w))
    pair.defvjp(lambda x, w: (pair(x, w), x), lambda x, g: (None, 2 * g[0] + (g[1] * x).sum()))
    expect(gradient(lambda x, w: sum(pair(x, w)))(1.0), 8 + data().sum())


PATCH = Patch(
    name="custom-vjp-rule",
    summary="custom_vjp with symbolic_zeros=True, or with a replicated result beside a varying one",
    symptom='a silently wrong gradient, or NotImplementedError: "Please open an issue ... pass the check_rep=False"',
    requires={"jax": REP},
    needs=("reduction-rules",),
    edits=edits,
    probe=probe,
    fails_with="got .*, not|Too (many|few)|Zero",
)
