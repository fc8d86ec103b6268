"""`check_rep`'s sets of replicated axes, read as varying ones, and the shared rules in its tables."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Optional

from jaxshim._engine.edits import Edit, entry
from jaxshim._jax.jaxprs import NO_AXES, Axes, Value, as_axes, bind, cached_per_jaxpr, equations, in_order, is_array
from jaxshim._jax.marks import Flag
from jaxshim._jax.names import Names, jx
from jaxshim._jax.origins import name_of
from jaxshim._rules.control_flow import Rule, Types

if TYPE_CHECKING:
    from jax._src.core import Jaxpr, Primitive
    from jax.sharding import Mesh

rep = Names(
    check="shard_map:_check_rep",
    rewrite="shard_map:_replication_rewrite_nomatch",
    rewrite_to="shard_map:_replication_rewrite_match",
    module="shard_map:",
)

Rep = Optional[set[Hashable]]
"""The axes along which a value is replicated. JAX writes None for a constant."""


class Rewritten(Flag):
    """On a reduction in a body that `check_rep` has rewritten, where a replicated value has a whole cotangent."""


def varying(mesh: Mesh, reps: Iterable[Rep]) -> Types:
    return tuple(NO_AXES if each is None else frozenset(mesh.axis_names) - each for each in reps)


def replicated(mesh: Mesh, axes: Iterable[Axes]) -> list[set[Hashable]]:
    return [set(mesh.axis_names) - each for each in axes]


def pvary(mesh: Mesh, value: Value, have: Axes, want: Axes) -> Value:
    if want <= have or not is_array(jx.typeof(value)):
        return value
    return jx.pbroadcast(value, in_order(want - have, mesh.axis_names))


def rewritten(mesh: Mesh, jaxpr: Jaxpr, reps: Sequence[Rep]) -> tuple[Jaxpr, list[set[Hashable]]]:
    return rep.module._replication_rewrite_nomatch(mesh, jaxpr, reps)


@dataclasses.dataclass
class CheckRep:
    """`check_rep`, as the shared rules see it."""

    mesh: Mesh
    is_rewritten: bool = False

    @property
    def sizes(self) -> Mapping[Hashable, int]:
        return self.mesh.shape

    def infer(self, jaxpr: Jaxpr, inputs: Types) -> Types:
        return _results(jaxpr, self.mesh, inputs, not self.is_rewritten and _needs_rewrite(jaxpr))

    def retype(self, jaxpr: Jaxpr, inputs: Types, results: Types) -> Jaxpr:
        reps = replicated(self.mesh, inputs), replicated(self.mesh, results)
        return rep.module._replication_rewrite_match(self.mesh, jaxpr, *reps)


@cached_per_jaxpr
def _results(jaxpr: Jaxpr, mesh: Mesh, inputs: Types, rewrite: bool) -> Types:
    if rewrite:
        return varying(mesh, rewritten(mesh, jaxpr, replicated(mesh, inputs))[1])
    return varying(mesh, rep.module._check_rep(mesh, jaxpr.jaxpr, replicated(mesh, inputs)))


@cached_per_jaxpr
def _needs_rewrite(jaxpr: Jaxpr) -> bool:
    """Check rules cannot see effects, and those that a library registered may insist on each pbroadcast."""
    return any(
        not name_of(eqn.primitive) if eqn.primitive in jx.check_rules else eqn.effects for eqn in equations(jaxpr)
    )


def rules(primitive: Primitive, check: Callable[..., Any], rewrite: Callable[..., Any]) -> list[Edit]:
    return [rep, entry(jx.check_rules, primitive, check), entry(jx.rewrite_rules, primitive, rewrite)]


def check_reduction(mesh: Mesh, /, *reps: set[Hashable], axes: Any, axis_index_groups: Any) -> list[set[Hashable]]:
    named = as_axes(axes) & set(mesh.axis_names)
    return [each | named if axis_index_groups is None else each - named for each in reps]


def check_by(rule: Rule, mesh: Mesh, /, *reps: Rep, **params: Any) -> list[set[Hashable]]:
    return replicated(mesh, rule(CheckRep(mesh, is_rewritten=True), varying(mesh, reps), params).results)


def rewrite_by(
    rule: Rule, primitive: Primitive, mesh: Mesh, reps: Sequence[Rep], /, *operands: Value, **params: Any
) -> Any:
    have = varying(mesh, reps)
    typing = rule(CheckRep(mesh), have, params)
    widened = [pvary(mesh, *each) for each in zip(operands, have, typing.operands)]
    return bind(primitive, widened, typing.params()), replicated(mesh, typing.results)


def control_flow_rules(primitive: Primitive, rule: Rule) -> list[Edit]:
    return rules(primitive, functools.partial(check_by, rule), functools.partial(rewrite_by, rule, primitive))
