"""checkify around shard_map. Each device keeps its own error, and the earliest of them is reported."""

from __future__ import annotations

from typing import Any

from jaxshim._compat import shard_map
from jaxshim._edits import Edit, entry, find, uses, when_imported
from jaxshim._lazy import lazy
from jaxshim._patch import Patch, Releases
from jaxshim.patches._homes import shard_map_module
from jaxshim.patches._jaxprs import Params
from jaxshim.patches._probing import data, expect, jax, jnp, mapped

MODULE = "jax._src.checkify"
checkify = lazy(MODULE)


def rule(*args: Any, jaxpr: Any, mesh: Any, **params: Any) -> tuple[Any, Any]:
    start = len(args) - len(jaxpr.invars)
    *context, error, enabled = args[:start]  # From JAX 0.11.2, a context comes first.
    in_specs, out_specs, manual, check = arguments_of(mesh, params)

    def body(error: Any, *blocks: Any) -> tuple[Any, Any]:
        leaves, structure = jax.tree_util.tree_flatten(error)
        error, results = checkify.checkify_jaxpr_flat(*context, jaxpr, (), enabled, structure, *leaves, *blocks)
        return jax.tree_util.tree_map(lambda leaf: jnp.expand_dims(leaf, 0), error), tuple(results)

    spec = jax.sharding.PartitionSpec
    specs = {"in_specs": (spec(), *in_specs), "out_specs": (spec(manual), tuple(out_specs))}
    errors, results = jax.jit(shard_map(body, mesh=mesh, axis_names=manual, check_vma=check, **specs))(
        error, *args[start:]
    )
    return earliest(errors), list(results)


def arguments_of(mesh: Any, params: Params) -> tuple[Any, Any, tuple[Any, ...], bool]:
    """The in_specs, out_specs, manual axes and check of a traced shard_map."""
    if "in_specs" in params:
        axes = params["newly_manual_axes" if "newly_manual_axes" in params else "manual_axes"]
        return params["in_specs"], params["out_specs"], in_order(mesh, axes), params["check_vma"]
    in_specs, out_specs = (
        map(find(f"{shard_map_module()}:_names_to_pspec"), params[key]) for key in ("in_names", "out_names")
    )
    axes = params["manual_axes"] if "manual_axes" in params else set(mesh.axis_names) - params["auto"]
    return in_specs, out_specs, in_order(mesh, axes), params["check_vma" if "check_vma" in params else "check_rep"]


def in_order(mesh: Any, axes: Any) -> tuple[Any, ...]:
    return tuple(name for name in mesh.axis_names if name in axes)


def earliest(errors: Any) -> Any:
    """Pick by masking, since an explicit mesh refuses to index along a sharded axis."""
    error = errors
    for kind, failed in errors._pred.items():
        codes = errors._code[kind]
        chosen = jnp.arange(len(failed)) == jnp.argmin(jnp.where(failed, codes, jnp.iinfo(codes.dtype).max))

        def pick(leaf: Any, chosen: Any = chosen) -> Any:
            return jnp.where(jnp.expand_dims(chosen, range(1, leaf.ndim)), leaf, 0).sum(0).astype(leaf.dtype)

        payload = jax.tree_util.tree_map(pick, errors._payload[kind])
        error = error._update(kind, failed.any(), pick(codes), {}, payload)
    return error


def edits() -> list[Edit]:
    def register() -> Any:
        uses(f"{MODULE}:checkify_jaxpr_flat", f"{MODULE}:Error._update")()
        return entry(find(f"{MODULE}:error_checks"), find(f"{shard_map_module()}:shard_map_p"), rule)()

    return [when_imported(MODULE, register)]


def probe() -> None:
    public = lazy("jax.experimental.checkify")

    def body(x: Any) -> Any:
        public.check(x[0] != 3, "found {}", x[0])
        return x

    def program(x: Any) -> Any:
        public.check((mapped(body)(x) < 9).all(), "too large")

    error, _ = jax.jit(public.checkify(program))(data())
    expect("found 3" in error.get(), True)


PATCH = Patch(
    name="checkify",
    summary="checkify around shard_map reports one error, from any device (with the check off too)",
    symptom='"select cases must have the same shapes", or "unexpected keyword argument \'out_names\'"',
    requires={"jax": Releases("0.4.26")},
    needs=("default-rule", "none-replication"),
    edits=edits,
    probe=probe,
)
