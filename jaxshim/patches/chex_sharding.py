"""chex's asserts tell a sharded leaf by its `sharding`, and name that sharding when they fail."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jaxshim._engine.edits import Edit, wrap, wrap_inside
from jaxshim._engine.patch import Patch, Releases
from jaxshim._jax.names import Names
from jaxshim._jax.releases import EVERY, jax, lazy
from jaxshim._probing import data, mesh_of, spec

MODULE = "chex._src.asserts"
INTERNAL = "chex._src.asserts_internal"
ASSERTS = ("assert_tree_is_on_host", "assert_tree_is_on_device", "assert_tree_is_sharded")

chex = lazy("chex")
internal = Names(format_path=f"{INTERNAL}:format_tree_path", convert_path=f"{INTERNAL}:convert_jax_path_to_dm_path")


def is_sharded(leaf: Any) -> bool:
    if not isinstance(leaf, jax.Array):
        return False
    counts_one_replica = not Releases("0.1.92").include(chex.__version__)
    return len(leaf.sharding.device_set) > 1 or counts_one_replica and is_replica_set(leaf.sharding)


def is_replica_set(sharding: Any) -> bool:
    """Whether device_put_replicated or device_put_sharded made it. They gave a PmapSharding before JAX 0.8.2."""
    axes = getattr(getattr(sharding, "mesh", None), "axis_names", ())
    return type(sharding).__name__ == "PmapSharding" or axes in (("_device_put_replicated",), ("_device_put_sharded",))


def name_shardings(wrapped: Callable[..., None], tree: Any, *args: Any, **options: Any) -> None:
    try:
        wrapped(tree, *args, **options)
    except AssertionError as error:
        lines = str(error).split("\n")
        for path, leaf in jax.tree_util.tree_flatten_with_path(tree)[0]:
            if is_sharded(leaf):
                start = f"Tree leaf '{internal.format_path(internal.convert_path(path))}' "
                lines = [
                    f"{line} Its sharding is {leaf.sharding}." if line.startswith(start) else line for line in lines
                ]
        error.args = ("\n".join(lines),)
        raise


def edits() -> list[Edit]:
    return [
        internal,
        wrap(f"{MODULE}:_check_sharding", lambda _, leaf, /: is_sharded(leaf)),
        *(wrap_inside(f"{MODULE}:{name}", name_shardings) for name in ASSERTS),
    ]


def probe() -> None:
    devices = jax.devices()[:4]
    sharding = jax.sharding.NamedSharding(mesh_of(i=4), spec("i"))
    leaf = jax.device_put(data(), sharding)
    chex.assert_tree_is_sharded(leaf, devices=devices)
    try:
        chex.assert_tree_is_on_device(leaf, platform=devices[0].platform)
    except AssertionError as error:
        if "NamedSharding" in str(error):
            return
    raise AssertionError("the message about a sharded leaf does not name its sharding")


PATCH = Patch(
    name="chex-sharding",
    summary="chex.assert_tree_is_sharded, assert_tree_is_on_device and assert_tree_is_on_host",
    symptom="\"module 'jax.sharding' has no attribute 'PmapSharding'\", or a sharded leaf misjudged or misnamed",
    requires={"jax": EVERY, "chex": Releases("0.1.86")},
    edits=edits,
    probe=probe,
    fails_with="PmapSharding|does not name its sharding|not sharded",
)
