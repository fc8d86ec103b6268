"""checkify around shard_map. Each device keeps its own error, and the earliest of them is reported."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from jaxshim._api import shard_map
from jaxshim._engine.edits import Edit, WhenImported, entry
from jaxshim._engine.patch import Patch
from jaxshim._jax import calls
from jaxshim._jax.jaxprs import Params, Value
from jaxshim._jax.names import Names, jx
from jaxshim._jax.releases import EVERY, jax, jnp, lazy
from jaxshim._probing import data, expect, mapped, spec

if TYPE_CHECKING:
    from jax._src.core import Jaxpr


MODULE = "jax._src.checkify"
names = Names(rules="checkify:error_checks", run="checkify:checkify_jaxpr_flat", update="checkify:Error._update")


def rule(*args: Any, jaxpr: Jaxpr, **params: Any) -> tuple[Any, Any]:
    start = len(args) - len(jaxpr.invars)
    *context, error, enabled = args[:start]  # From JAX 0.11.2, a context comes first.
    in_specs, out_specs = (tuple(map(calls.as_partition_spec, calls.specs(params, side))) for side in ("in", "out"))
    manual = tuple(calls.manual_sizes(params))

    def body(error: Any, *blocks: Value) -> tuple[Any, Any]:
        leaves, structure = jax.tree_util.tree_flatten(error)
        error, results = names.run(*context, jaxpr, (), enabled, structure, *leaves, *blocks)
        return jax.tree_util.tree_map(lambda leaf: jnp.expand_dims(leaf, 0), error), tuple(results)

    options = {"mesh": params["mesh"], "axis_names": manual, "check_vma": calls.is_checked(params)}
    specs: Params = {"in_specs": (spec(), *in_specs), "out_specs": (spec(manual), out_specs)}
    errors, results = jax.jit(shard_map(body, **options, **specs))(error, *args[start:])
    return earliest(errors), list(results)


def earliest(errors: Any) -> Any:
    error = errors
    for kind, failed in errors._pred.items():
        codes = errors._code[kind]
        chosen = jnp.arange(len(failed)) == jnp.argmin(jnp.where(failed, codes, jnp.iinfo(codes.dtype).max))
        payload = jax.tree_util.tree_map(functools.partial(pick, chosen), errors._payload[kind])
        error = names.update(error, kind, failed.any(), pick(chosen, codes), {}, payload)
    return error


def pick(chosen: Value, leaf: Value) -> Value:
    """By masking, since an explicit mesh refuses to index along a sharded axis."""
    if jx.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(pick(chosen, jax.random.key_data(leaf)), impl=jax.random.key_impl(leaf))
    return (
        jnp.where(jnp.expand_dims(chosen, range(1, leaf.ndim)), leaf, jnp.zeros((), leaf.dtype))
        .sum(0)
        .astype(leaf.dtype)
    )


def edits() -> list[Edit | WhenImported]:
    return [WhenImported(MODULE, lambda: [names, entry(names.rules, jx.shard_map_p, rule)])]


def probe() -> None:
    public = lazy("jax.experimental.checkify")

    def body(x: Value) -> Value:
        public.check(x[0] != 3, "found {}", x[0])
        return x

    def program(x: Value) -> None:
        public.check((mapped(body)(x) < 9).all(), "too large")

    error, _ = jax.jit(public.checkify(program))(data())
    expect("found 3" in error.get(), True)


PATCH = Patch(
    name="checkify",
    summary="checkify around shard_map reports one error, from any device (with the check off too)",
    symptom='"select cases must have the same shapes", or "unexpected keyword argument \'out_names\'"',
    requires={"jax": EVERY},
    needs=("default-rule", "none-replication"),
    edits=edits,
    probe=probe,
    fails_with="select|out_names|shape|No replication rule|got .*, not|unexpected keyword|truth value of an array",
)
