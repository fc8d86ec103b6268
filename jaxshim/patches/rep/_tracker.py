"""The private names of the old tracker, and its sets of replicated axes read as varying ones."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, Optional

from jaxshim._edits import Edit, entry, uses
from jaxshim._lazy import lazy
from jaxshim._patch import Releases
from jaxshim.patches import _primitives
from jaxshim.patches._context import setting
from jaxshim.patches._control_flow import Rule, Typing
from jaxshim.patches._jaxprs import NO_AXES, Axes, Params, cached_per_jaxpr, equations, union

MODULE = "jax.experimental.shard_map"
RELEASES = Releases("0.4.26", "0.6")

core = lazy("jax._src.core")
shard_map = lazy(MODULE)

Rep = Optional[set[Hashable]]
"""The axes along which a value is replicated. JAX writes None for a constant."""
Hoist = Callable[[Sequence[Axes], Params], Sequence[Axes]]
"""Gives further axes for each operand, from the operands' axes and the rewritten parameters."""

HOISTS: dict[str, Hoist] = {}
CAST_BEFORE_BRANCH: contextvars.ContextVar[Axes] = contextvars.ContextVar("cast_before_branch", default=NO_AXES)
"""While branches are rewritten, the axes along which their operands were cast beforehand."""


_summed: contextvars.ContextVar[tuple[set[Hashable], ...]] = contextvars.ContextVar("summed", default=())


@contextlib.contextmanager
def watching_sums() -> Iterator[set[Hashable]]:
    """The set gets the axes of each psum that is rewritten within the block."""
    axes: set[Hashable] = set()
    with setting(_summed, (*_summed.get(), axes)):
        yield axes


def note_sum(axes: Axes) -> None:
    for watched in _summed.get():
        watched |= axes


def varying(mesh: Any, reps: Iterable[Rep]) -> tuple[Axes, ...]:
    return tuple(NO_AXES if rep is None else frozenset(mesh.axis_names) - rep for rep in reps)


def replicated(mesh: Any, axes: Iterable[Axes]) -> list[set[Hashable]]:
    return [set(mesh.axis_names) - each for each in axes]


def in_order(mesh: Any, axes: Axes) -> tuple[Hashable, ...]:
    return tuple(name for name in mesh.axis_names if name in axes)


def cast(mesh: Any, value: Any, have: Axes, want: Axes) -> Any:
    if want <= have or not isinstance(core.get_aval(value), core.ShapedArray):
        return value
    return shard_map.pbroadcast(value, in_order(mesh, want - have))


def bind(primitive: Any, operands: Iterable[Any], params: Params) -> list[Any]:
    results = primitive.bind(*operands, **params)
    return list(results) if primitive.multiple_results else [results]


def rules(primitive: Any, check: Callable[..., Any], rewrite: Callable[..., Any]) -> list[Edit]:
    return [entry(shard_map._check_rules, primitive, check), entry(shard_map._rewrite_rules, primitive, rewrite)]


def control_flow_rules(primitive: Any, rule: Rule) -> list[Edit]:
    def check(mesh: Any, *reps: Rep, **params: Any) -> list[set[Hashable]]:
        return replicated(mesh, rule(functools.partial(_checked, mesh), varying(mesh, reps), params).results)

    def rewrite(mesh: Any, reps: Sequence[Rep], *operands: Any, **params: Any) -> tuple[list[Any], list[Any]]:
        have = varying(mesh, reps)

        def typed(operand_axes: Sequence[Axes]) -> tuple[Typing, Params]:
            typing = rule(functools.partial(_inferred, mesh), operand_axes, params)
            added = union(want - axes for want, axes in zip(typing.operands, have) if primitive.name == "cond")
            with setting(CAST_BEFORE_BRANCH, CAST_BEFORE_BRANCH.get() | added):
                return typing, typing.new_params(functools.partial(_retyped, mesh))

        typing, new_params = typed(have)
        if (hoist := HOISTS.get(primitive.name)) and any(further := hoist(have, new_params)):
            typing, new_params = typed([axes | more for axes, more in zip(typing.operands, further)])
        cast_operands = map(functools.partial(cast, mesh), operands, have, typing.operands)
        return bind(primitive, cast_operands, new_params), replicated(mesh, typing.results)

    names = ("_check_rep", "_replication_rewrite_match", "_replication_rewrite_nomatch", "pbroadcast")
    return [uses(*(f"{MODULE}:{name}" for name in names)), *rules(primitive, check, rewrite)]


def _retyped(mesh: Any, jaxpr: Any, inputs: Sequence[Axes], results: Sequence[Axes]) -> Any:
    return shard_map._replication_rewrite_match(mesh, jaxpr, replicated(mesh, inputs), replicated(mesh, results))


def _checked(mesh: Any, jaxpr: Any, inputs: tuple[Axes, ...]) -> Sequence[Axes]:
    return _results(jaxpr, mesh, inputs, False)


def _inferred(mesh: Any, jaxpr: Any, inputs: tuple[Axes, ...]) -> Sequence[Axes]:
    """As `_checked`, for a jaxpr that has no casts yet."""
    return _results(jaxpr, mesh, inputs, _needs_rewrite(jaxpr))


@cached_per_jaxpr
def _results(jaxpr: Any, mesh: Any, inputs: tuple[Axes, ...], rewrite: bool) -> Sequence[Axes]:
    if rewrite:
        return varying(mesh, shard_map._replication_rewrite_nomatch(mesh, jaxpr, replicated(mesh, inputs))[1])
    return varying(mesh, shard_map._check_rep(mesh, jaxpr.jaxpr, replicated(mesh, inputs)))


@cached_per_jaxpr
def _needs_rewrite(jaxpr: Any) -> bool:
    """Check rules cannot see effects, and those that a library registered may insist on casts."""
    return any(
        not _primitives.is_from_jax(eqn.primitive) if eqn.primitive in shard_map._check_rules else eqn.effects
        for eqn in equations(jaxpr)
    )
