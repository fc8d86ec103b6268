"""Constants are replicated everywhere, though JAX's check rules write them as None.

JAX's rules also insist that operands match, and excuse only None. A gradient adds zeros that have had no
pbroadcast, so once constants are plain sets a result takes its operands' common axes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

from jaxshim._engine.edits import Edit, shadow, wrap
from jaxshim._engine.patch import Patch
from jaxshim._jax.jaxprs import as_axes
from jaxshim._jax.names import Names, jx, target
from jaxshim._jax.releases import REP, jax, jnp, lax
from jaxshim._probing import data, expect, mapped
from jaxshim._rep import rewriting
from jaxshim._rep.rewriting import Rep

if TYPE_CHECKING:
    from jax._src.core import Primitive
    from jax.sharding import Mesh


names = Names(
    standard="shard_map:_standard_check",
    collective="shard_map:_standard_collective_check",
    reduction="shard_map:_reduction_collective_check 0.4.34-",
    psum="shard_map:_psum_check",
    psum2="shard_map:_psum2_check",
    pbroadcast="shard_map:_pbroadcast_check",
)


def as_set(mesh: Mesh, rep: Rep) -> set[Hashable]:
    return set(mesh.axis_names) if rep is None else rep


def find_rule(get: Callable[..., Any], primitive: Primitive, default: Any = None) -> Callable[..., Any]:
    rule = get(primitive, default)
    return functools.partial(check, families().get(getattr(rule, "func", rule), rule))


def check(rule: Callable[..., Any], mesh: Mesh, /, *reps: Rep, **params: Any) -> Any:
    results = rule(mesh, *[as_set(mesh, each) for each in reps], **params)
    return [as_set(mesh, each) for each in results] if isinstance(results, (list, tuple)) else as_set(mesh, results)


def check_jaxpr(wrapped: Callable[..., Any], mesh: Mesh, *args: Any, **kwargs: Any) -> list[set[Hashable]]:
    return [as_set(mesh, each) for each in wrapped(mesh, *args, **kwargs)]


def common(mesh: Mesh, /, *reps: set[Hashable], **_: Any) -> set[Hashable]:
    return set(mesh.axis_names).intersection(*reps)


def exchange(mesh: Mesh, /, *reps: set[Hashable], axis_name: Any, **_: Any) -> set[Hashable]:
    return common(mesh, *reps) - as_axes(axis_name)


def pbroadcast(mesh: Mesh, /, *reps: set[Hashable], axes: Any, **_: Any) -> list[set[Hashable]]:
    return [each - as_axes(axes) for each in reps]


def run_eagerly(wrapped: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """JAX reads the value of what is replicated everywhere, and a float0 has none."""
    result = wrapped(*args, **kwargs)
    if isinstance(result, jx.ShardMapTracer) and result.val.dtype == jax.dtypes.float0:
        result.rep = None
    return result


@functools.cache
def families() -> dict[object, Callable[..., Any]]:
    """What stands in for each of JAX's rules."""
    return {
        names.standard: common,
        **dict.fromkeys((names.reduction, names.psum, names.psum2), rewriting.check_reduction),
        names.collective: exchange,
        names.pbroadcast: pbroadcast,
    }


def edits() -> list[Edit]:
    return [
        names,
        shadow(target("shard_map:_check_rules"), get=find_rule),
        wrap(target("shard_map:_check_rep"), check_jaxpr),
        wrap(target("shard_map:ShardMapTrace.process_primitive"), run_eagerly),
    ]


def probe() -> None:
    expect(mapped(lambda x: jnp.insert(x, 0, 0)[None])(data()), [[0, 1], [0, -2], [0, 3], [0, -4]])
    count = mapped(lambda x, w: x + lax.scan(lambda c, _: (c + w, None), 0.0, None, length=2)[0], shared=1)
    expect(jax.jit(count)(data(), 1.0), data() + 2)


PATCH = Patch(
    name="none-replication",
    summary="constants in calls, in primitives with several results and in scan carries",
    symptom='"\'NoneType\' object is not iterable", or "Scan carry input and output got mismatched replication"',
    requires={"jax": REP},
    edits=edits,
    probe=probe,
    fails_with="NoneType|mismatched replication|replication types",
)
