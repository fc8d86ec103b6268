"""A call made again, with the check off or on, and only traced."""

from __future__ import annotations

import contextlib
import functools
import inspect
import io
import random
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxshim._api import PORTABLE
from jaxshim._jax import calls
from jaxshim._jax.calls import Call
from jaxshim._jax.jaxprs import Value, as_axes, in_order, is_differentiable, opened, trace, type_of
from jaxshim._jax.modes import IN_REPLICA, setting
from jaxshim._jax.names import jx
from jaxshim._jax.origins import name_of
from jaxshim._jax.recording import beneath
from jaxshim._jax.releases import has_vma, is_at_least, jax, np
from jaxshim._rules.variance import Variance

if TYPE_CHECKING:
    from jax._src.core import Jaxpr, JaxprEqn
    from jax.tree_util import PyTreeDef


class Traced(NamedTuple):
    """It takes the call's operands. Its constants may be tracers of the program's."""

    jaxpr: Jaxpr

    @property
    def call(self) -> JaxprEqn:
        return self.calls()[-1]

    def calls(self) -> list[JaxprEqn]:
        return [eqn for eqn in opened(self.jaxpr).eqns if name_of(eqn.primitive) == "shard_map"]


def variance_of(call: JaxprEqn, smallest: int = 1) -> Variance:
    """Each axis counts as having at least the `smallest` size."""
    sizes = {axis: max(size, smallest) for axis, size in calls.manual_sizes(call.params).items()}
    is_typed = has_vma() and calls.is_checked(call.params)
    return Variance(call.params["jaxpr"], calls.input_axes(call.params), sizes, is_typed)


def is_differentiated(value: Value) -> bool:
    while not isinstance(value, (jx.JVPTracer, jx.LinearizeTracer or ())):
        if (lower := beneath(value)) is value:
            return False
        value = lower
    return True


@contextlib.contextmanager
def unnoticed() -> Iterator[None]:
    """Let the program's Python run again, without its output and without using up its random numbers."""
    states = random.getstate(), np.random.get_state()
    try:
        with (
            contextlib.redirect_stdout(muted := io.StringIO()),
            contextlib.redirect_stderr(muted),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


class Replica:
    def __init__(self, call: Call, operands: Sequence[Value]) -> None:
        self._call, self.operands = call, operands
        self.is_checked, self.sizes = calls.is_checked(call.params), calls.manual_sizes(call.params)
        self.mesh = call.params["mesh"]
        self._left_behind: Any = None
        self.result_paths: list[str] = []
        self.out_specs: list[Any] = []
        """These two are known once the body has run."""

    def traced(self, check: bool) -> Traced:
        # The calls within the body are audited only as the program makes them.
        with setting(IN_REPLICA, check != self.is_checked):
            return self._traced(check, lambda results: (results, self.out_specs))

    def traced_per_device(self) -> Traced:
        """With the check off. Each result gains a first dimension, with one row for each device."""
        spec = jax.sharding.PartitionSpec(tuple(self.sizes))
        rows = lambda results: ([jax.numpy.expand_dims(x, 0) for x in results], [spec] * len(results))
        with setting(IN_REPLICA, True):
            return self._traced(False, rows)

    def _traced(self, check: bool, finish: Callable[[list[Value]], tuple[list[Value], list[Any]]]) -> Traced:
        out_specs: list[Any] = []  # JAX reads them only once the body has run.

        def body(*blocks: Value) -> list[Value]:
            results, out_specs[:] = finish(self._run(blocks))
            return results

        setattr(body, PORTABLE, getattr(self._call.function, PORTABLE, False))
        in_specs = tuple(map(calls.as_partition_spec, calls.specs(self._call.params, "in")))
        mapped = calls.shard_map(body, self.mesh, in_specs, out_specs, frozenset(self.sizes), check)
        return Traced(trace(mapped, map(type_of, self.operands)))

    def _run(self, blocks: Sequence[Value]) -> list[Value]:
        function = self._call.flat_function
        if is_at_least("0.9.2"):
            results, specs = function(*blocks).unpack_aux()
            self._note_results(results.tree, specs)
            self._left_behind = results.map(lambda _: None)
            return list(results)
        with _emptied(stores := [store for store in function.stores if hasattr(store, "reset")]):
            results = function.call_wrapped(*blocks)
            tree = [store.val for store in stores if isinstance(store.val, jax.tree_util.PyTreeDef)][0]
            self._note_results(tree, calls.specs(self._call.params, "out"))
            self._left_behind = [(store, store.val) for store in stores]
        return list(results)

    def instead_of_running(self, results: list[Value]) -> list[Value]:
        """Leave what JAX expects of a body that has run, so that the call can give these results."""
        if is_at_least("0.9.2"):
            self._call.results_like = self._left_behind
        else:
            for store, value in self._left_behind:
                store.store(value)
        return results

    def _note_results(self, tree: PyTreeDef, specs: Sequence[calls.Spec]) -> None:
        self.result_paths = [jax.tree_util.keystr(path) for path in _paths(tree)]
        self.out_specs = list(map(calls.as_partition_spec, specs))

    def claims(self) -> list[tuple[Any, ...]]:
        """For each result, the axes along which it is said to be replicated."""
        axes = frozenset(self.sizes)
        mentioned = [calls.mentioned(spec) for spec in self.out_specs]
        return [() if each is None else in_order(axes - as_axes(each), self.sizes) for each in mentioned]

    @functools.cached_property
    def arguments(self) -> list[tuple[str, str]]:
        """For each operand, the name of the body's parameter and the path within that."""
        try:
            parameters = inspect.signature(self._call.function).parameters.values()
        except (TypeError, ValueError):  # Not every callable has one.
            parameters = ()  # type: ignore[assignment]
        names = dict(enumerate(each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD))
        paths = _paths(self._call.in_tree)
        kept = [paths[n] for n in self._call.mapped_leaves]
        return [(names.get(path[0].idx, f"args[{path[0].idx}]"), jax.tree_util.keystr(path[1:])) for path in kept]


def _paths(tree: PyTreeDef) -> list[tuple[Any, ...]]:
    return [path for path, _ in jax.tree_util.tree_flatten_with_path(tree.unflatten([0] * tree.num_leaves))[0]]


@contextlib.contextmanager
def _emptied(stores: Sequence[Any]) -> Iterator[None]:
    """A WrappedFun fills its stores once, and the real call reads them."""
    before = [[store.val] if store else [] for store in stores]
    for store in stores:
        store.reset()
    try:
        yield
    finally:
        for store, values in zip(stores, before):
            store.reset()
            for value in values:
                store.store(value)


def with_gradient(traced: Traced, operands: Sequence[Value], chosen: Sequence[Value]) -> Traced:
    """From the operands and a cotangent for each float result, to the results and the gradients of `chosen`.

    Those are among the operands and the constants.
    """
    jaxpr, constants = opened(traced.jaxpr), traced.jaxpr.consts
    inputs = [*constants, *operands]
    is_float = [is_differentiable(aval) for aval in traced.jaxpr.out_avals]

    def both(*args: Value) -> list[Value]:
        values, cotangents = [*constants, *args[: len(operands)]], list(args[len(operands) :])

        def floats(*changes: Value) -> tuple[list[Value], list[Value]]:
            changed = [value if n not in positions else changes[positions[n]] for n, value in enumerate(values)]
            results = jx.eval_jaxpr(jaxpr, changed[: len(constants)], *changed[len(constants) :])
            return [x for x, flag in zip(results, is_float) if flag], results

        # One value that is passed twice gets one gradient.
        positions = {n: k for n, x in enumerate(inputs) for k, each in enumerate(chosen) if each is x}
        first = {k: n for n, k in positions.items()}
        point = [values[first[k]] if k in first else each for k, each in enumerate(chosen)]
        _, pull_back, results = jax.vjp(floats, *point, has_aux=True)
        return [*results, *pull_back(cotangents)]

    return Traced(trace(both, [*map(type_of, operands), *cotangent_types(traced)]))


def cotangent_types(traced: Traced) -> list[Any]:
    avals = filter(is_differentiable, traced.jaxpr.out_avals)
    return [
        next(getattr(a, name)() for name in ("to_ct_aval", "to_cotangent_aval", "strip_weak_type") if hasattr(a, name))
        for a in avals
    ]
