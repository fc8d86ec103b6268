"""Constants are replicated everywhere, though JAX's check rules write them as None.

JAX's rules also insist that operands match, and excuse only None. A gradient adds zeros that
nothing has cast, so once constants are plain sets a result takes its operands' common axes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any

from jaxshim._edits import Edit, shadow, uses, wrap
from jaxshim._patch import Patch
from jaxshim.patches._jaxprs import as_axes
from jaxshim.patches._probing import data, expect, jax, jnp, lax, mapped
from jaxshim.patches.rep._tracker import MODULE, RELEASES, Rep


def as_set(mesh: Any, rep: Rep) -> set[Hashable]:
    return set(mesh.axis_names) if rep is None else rep


def find_rule(get: Callable[..., Any], primitive: Any, default: Any = None) -> Callable[..., Any]:
    rule = get(primitive, default)
    family = getattr(rule, "func", rule).__name__ if getattr(rule, "func", rule).__module__ == MODULE else ""
    return functools.partial(check, FAMILIES.get(family, rule))


def check(rule: Callable[..., Any], mesh: Any, /, *reps: Rep, **params: Any) -> Any:
    results = rule(mesh, *[as_set(mesh, rep) for rep in reps], **params)
    return [as_set(mesh, rep) for rep in results] if isinstance(results, (list, tuple)) else as_set(mesh, results)


def check_jaxpr(wrapped: Callable[..., Any], mesh: Any, jaxpr: Any, in_rep: Any) -> list[set[Hashable]]:
    return [as_set(mesh, rep) for rep in wrapped(mesh, jaxpr, in_rep)]


def common(mesh: Any, /, *reps: set[Hashable], **_: Any) -> set[Hashable]:
    return set(mesh.axis_names).intersection(*reps)


def exchange(mesh: Any, /, *reps: set[Hashable], axis_name: Any, **_: Any) -> set[Hashable]:
    return common(mesh, *reps) - as_axes(axis_name)


def reduction(mesh: Any, /, *reps: set[Hashable], axes: Any, axis_index_groups: Any) -> list[set[Hashable]]:
    named = as_axes(axes) & set(mesh.axis_names)
    return [rep | named if axis_index_groups is None else rep - named for rep in reps]


def cast(mesh: Any, /, *reps: set[Hashable], axes: Any, **_: Any) -> list[set[Hashable]]:
    return [rep - as_axes(axes) for rep in reps]


FAMILIES: dict[str, Callable[..., Any]] = {
    "_standard_check": common,
    "_linear_solve_check": common,
    "_standard_collective_check": exchange,
    "_reduction_collective_check": reduction,
    "_psum_check": reduction,
    "_psum2_check": reduction,
    "_pbroadcast_check": cast,
}


def edits() -> list[Edit]:
    return [
        uses(f"{MODULE}:_standard_check"),
        shadow(f"{MODULE}:_check_rules", get=find_rule),
        wrap(f"{MODULE}:_check_rep", check_jaxpr, takes=("mesh", "jaxpr", "in_rep")),
    ]


def probe() -> None:
    expect(mapped(lambda x: jnp.insert(x, 0, 0)[None])(data()), [[0, 1], [0, -2], [0, 3], [0, -4]])
    count = mapped(lambda x, w: x + lax.scan(lambda c, _: (c + w, None), 0.0, None, length=2)[0], shared=1)
    expect(jax.jit(count)(data(), 1.0), data() + 2)


PATCH = Patch(
    name="none-replication",
    summary="constants in calls, in primitives with several results and in scan carries",
    symptom='"\'NoneType\' object is not iterable", or "Scan carry input and output got mismatched replication"',
    requires={"jax": RELEASES},
    edits=edits,
    probe=probe,
)
