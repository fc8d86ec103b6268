"""Transposing by a rule of the user's or of a library's, whichever way it was defined.

JAX's own transpose runs at the types that the call had when it was differentiated, and `_rules.backward`
says what to make of the cotangents that it gives.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from jaxshim import _rules
from jaxshim._engine.edits import Edit, wrap_entry
from jaxshim._hooks.gradients import RULE_REVIEWS
from jaxshim._jax import vma
from jaxshim._jax.identities import as_share, from_unreduced, pinvariant
from jaxshim._jax.jaxprs import NO_AXES, Axes, Params, Value, is_array, trace, union
from jaxshim._jax.marks import current_marks, marking
from jaxshim._jax.modes import AS_WRITTEN, FORWARD, IN_RULE, OWN_AXES, setting
from jaxshim._jax.names import jx
from jaxshim._jax.recording import Recording
from jaxshim._jax.releases import jax, lax
from jaxshim._jax.vma import axes_of, varying
from jaxshim._rules import primitives
from jaxshim._rules.contents import contents_of
from jaxshim._rules.gradients import InRule, Sum, agreed_axes, is_absent, is_linear_input
from jaxshim._vma.binding import Bind
from jaxshim._vma.unsumming import call_unsummed, without_unused_sums

if TYPE_CHECKING:
    from jax._src.core import AbstractValue, Jaxpr, Primitive


def differentiate(wrapped: Callable[..., Any], *args: Any, **params: Any) -> Any:
    """Watch a call's forward rule, and leave what is learnt on the equation that its backward rule transposes."""
    if not vma.is_checking():
        return wrapped(*args, **params)
    forward, recording = _rules.backward.Forward(), Recording(getattr(wrapped, "__self__", None))
    with setting(FORWARD, forward):
        results = wrapped(*args, **params)
    primals = results[0] if isinstance(results, tuple) else results
    forward.results = list(map(axes_of, primals))
    forward.read(recording, primals, vma.manual_sizes())
    if not isinstance(results, tuple) or not callable(results[-1]):
        return results

    def linearized(*args: Any) -> Any:
        with setting(FORWARD, forward):
            return results[-1](*args)

    return (*results[:-1], linearized)


def bind_linear(bind: Bind, operands: Sequence[Value], params: Params) -> Any:
    """Bind what stands for a backward rule. The first time, its types are noted."""
    forward = own_mark(bind.__self__)
    if forward is None and (forward := FORWARD.get()):
        forward.primitive, forward.operands = bind.__self__, list(map(axes_of, operands))
    elif forward and AS_WRITTEN.get() and "out_avals" in params:
        forward = _widened(forward, list(map(axes_of, operands)))
        params = {**params, "out_avals": list(map(vma.widened, params["out_avals"], forward.results))}
    else:
        return bind(*operands, **params)
    with marking(forward):
        return bind(*operands, **params)


def _widened(forward: _rules.backward.Forward, operands: Sequence[Axes]) -> _rules.backward.Forward:
    """As if the call had been made on these types."""
    further = union(new - old for new, old in zip(operands, forward.operands))
    exchanged = forward.exchanged or [NO_AXES] * len(forward.results)
    results = [axes | further - each for axes, each in zip(forward.results, exchanged)]
    return dataclasses.replace(forward, operands=operands, results=results)


@contextlib.contextmanager
def keeping_types(
    primitive: Primitive, operands: Sequence[AbstractValue], results: Sequence[AbstractValue]
) -> Iterator[None]:
    """Note the types of a call that is about to be bound on wider ones, unless that has been done."""
    with (
        contextlib.nullcontext()
        if own_mark(primitive)
        else marking(_rules.backward.Forward.of_types(primitive, operands, results))
    ):
        yield


def own_mark(primitive: Primitive) -> _rules.backward.Forward | None:
    """That of the equation which JAX is evaluating or transposing."""
    marks = current_marks(_rules.backward.Forward, InRule)
    return (
        marks[-1]
        if marks and isinstance(marks[-1], _rules.backward.Forward) and marks[-1].primitive is primitive
        else None
    )


def transpose(primitive: Primitive, rule: Callable[..., Any], cotangents: Any, *args: Any, **params: Any) -> Any:
    if not vma.is_checking():
        return rule(cotangents, *args, **params)
    return _Transposition(own_mark(primitive), rule, cotangents, args, params).run()


class _Transposition:
    def __init__(
        self,
        forward: _rules.backward.Forward | None,
        rule: Callable[..., Any],
        cotangents: Any,
        args: Sequence[Any],
        params: Params,
    ) -> None:
        self._rule, self._args, self._params = rule, args, params
        self._is_list = isinstance(cotangents, (list, tuple))
        self._cotangents = list(cotangents) if self._is_list else [cotangents]
        actual = [varying(x.aval) if hasattr(x, "aval") else NO_AXES for x in (*args, *self._cotangents)]
        forward = forward or _rules.backward.Forward(None, actual[: len(args)], actual[len(args) :])
        kept = params.get("nz_out_flat") if len(forward.results) != len(self._cotangents) else None
        of_results = lambda each: [x for x, flag in zip(each, kept) if flag] if kept else list(each)
        self._forward = forward
        self._exchanged = of_results(forward.exchanged) or [NO_AXES] * len(self._cotangents)
        # Along the pass's own axes each device has a problem of its own, as if everything varied.
        own = OWN_AXES.get()
        self._own = [axes | own for axes in (*forward.operands, *of_results(forward.results))]
        self._actual = [axes | own for axes in actual]
        self._values = [n for n, x in enumerate((*args, *self._cotangents)) if _is_value(x)]
        self._agreed = agreed_axes(forward.exchanged) if forward.exchanged else NO_AXES
        self._owners: list[int] = []
        self._rest: Any = None

    def run(self) -> Any:
        everything = [*self._args, *self._cotangents]
        values = [everything[n] for n in self._values]
        positions = [n for n, x in enumerate(everything) if n in self._values or is_linear_input(x)]
        with setting(FORWARD, None), setting(IN_RULE, True), marking(InRule()):
            if len({axes for n in positions for axes in (self._own[n], self._actual[n])}) > 1:
                results = self._run_traced(values)
            else:
                results = self._run_directly(values)
        totals: list[Value] = [None] * len(self._args)
        for owner, result in zip(self._owners, results):
            totals[owner] = result if totals[owner] is None else jx.ad.add_tangents(totals[owner], result)
        if not any(_is_accumulator(x) for x in self._args) and isinstance(self._rest, list):
            return totals
        for accumulator, total in zip(self._args, totals):
            if total is not None:
                accumulator.accum(total)
        return self._rest

    def _call(self, *values: Value) -> list[Value]:
        """JAX's own transpose, as a function from arrays to each cotangent that it gives."""
        everything, results = [*self._args, *self._cotangents], []
        for n, x in enumerate(everything):
            own = lambda x=x, n=n: vma.with_varying(x.aval, self._own[n])
            if _is_accumulator(x):
                everything[n] = _collector()(own(), lambda value, n=n: results.append((n, value)))
            elif isinstance(x, (jx.UndefinedPrimal, jx.Zero)):
                everything[n] = type(x)(own())
        for n, value in zip(self._values, values):
            everything[n] = value
        args, cotangents = everything[: len(self._args)], everything[len(self._args) :]
        self._rest = self._rule(cotangents if self._is_list else cotangents[0], *args, **self._params)
        if isinstance(self._rest, (list, tuple)):
            results, self._rest = [(n, x) for n, x in enumerate(self._rest) if is_linear_input(args[n])], []
        results = [(n, x) for n, x in results if not is_absent(x)]
        self._owners = [n for n, _ in results]
        return [x for _, x in results]

    def _run_directly(self, values: Sequence[Value]) -> list[Value]:
        """Where all types agree, the rule sees real values as on stock JAX."""
        recording = Recording()
        results = self._call(*values)
        if not primitives.are_silent(contents_of(recording.outline()).names) or self._forward.implicit:
            self._plan(recording.jaxpr(values, results))
        return [self._fitted(x, n, axes_of(x)) for x, n in zip(results, self._owners)]

    def _run_traced(self, values: Sequence[Value]) -> list[Value]:
        logs: list[Any] = []

        def call(*values: Value) -> list[Value]:
            results = self._call(*values)
            leaves, structure = jax.tree_util.tree_flatten(self._rest)
            logs.append(structure)
            return [*results, *leaves]

        for accumulator in self._args:
            if is_linear_input(accumulator) and hasattr(accumulator, "inst"):
                accumulator.inst()
        jaxpr = trace(call, [vma.with_varying(jx.typeof(x), self._own[n]) for n, x in zip(self._values, values)])
        jaxpr = without_unused_sums(jaxpr)
        (plan, masks), count = self._plan(jaxpr), len(self._owners)
        values = [as_share(vma.pvary(x, self._own[n]), masks.get(n, NO_AXES)) for n, x in zip(self._values, values)]
        results = call_unsummed(jaxpr, plan.dropped | self._agreed, values)
        self._rest = logs[0].unflatten(results[count:])
        return list(map(self._fitted, results[:count], self._owners, plan.shares))

    def _plan(self, jaxpr: Jaxpr) -> tuple[_rules.backward.Plan, dict[int, Axes]]:
        """Also the plan's masks, by the position among the arguments and cotangents."""
        start = len(self._args)
        taken = {n: position for position, n in enumerate(self._values) if n >= start}
        cotangents = [
            _rules.backward.Cotangent(at, self._own[n], self._actual[n], self._exchanged[n - start])
            for n, at in taken.items()
        ]
        operands = [_rules.backward.Operand(self._own[n], self._actual[n]) for n in self._owners]
        variance = _rules.variance.Variance(jaxpr, vma.input_axes(jaxpr), vma.manual_sizes(), is_typed=True)
        rule = _rules.backward.BackwardRule(variance, cotangents, operands)
        rule.refuse_second_sums()
        plan = rule.plan(self._forward, is_strict=True)
        for review in RULE_REVIEWS.values():
            review(variance, [plan.dropped | variance.mesh_axes - each.as_written for each in operands])
        return plan, {n: axes - self._agreed for n, axes in zip(taken, plan.masks)}

    def _fitted(self, cotangent: Value, owner: int, shares: Axes) -> Value:
        """Give a cotangent the type of its operand as that is now."""
        own, actual = self._own[owner], self._actual[owner]
        unreduced = vma.reduced_and_unreduced(jx.typeof(cotangent))[1] & actual
        cotangent, shares = from_unreduced(cotangent, unreduced), shares - self._agreed | unreduced
        if summed := shares - actual:
            with marking(Sum()):
                cotangent = lax.psum(vma.pvary(cotangent, summed), vma.ordered(summed))
        cotangent = as_share(cotangent, actual - own - shares)
        return vma.pvary(pinvariant(cotangent, axes_of(cotangent) - actual), actual - OWN_AXES.get())


def _is_value(x: object) -> bool:
    if is_linear_input(x) or x is None or isinstance(x, (jx.Zero, jx.SymbolicZero)):
        return False
    return isinstance(x, jx.Tracer) and is_array(x.aval) and x.dtype != jax.dtypes.float0


def _is_accumulator(x: object) -> bool:
    return jx.ValAccum is not None and isinstance(x, jx.ValAccum)


@functools.cache
def _collector() -> type:
    class Collector(jx.ValAccum):  # type: ignore[misc, name-defined]
        """Keeps each cotangent apart, since one may be whole and the next a share."""

        def __init__(self, aval: AbstractValue, collect: Callable[[Value], None]) -> None:
            self.aval, self.val, self.accum = aval, jx.Zero(aval), collect

    return Collector


def rule_edit(primitive: Primitive) -> Edit:
    return wrap_entry(
        jx.transposes if primitive in jx.transposes else jx.fancy_transposes,
        primitive,
        functools.partial(transpose, primitive),
    )
