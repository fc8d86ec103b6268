"""`uneven.shard_map`: pad the arguments, trace the body for each variant of tile shapes, and unpad."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import TYPE_CHECKING, Any

from jaxshim import _api
from jaxshim._api import Specs
from jaxshim._catalogue import ENGINE
from jaxshim._jax.jaxprs import Value, as_axes, type_of
from jaxshim._jax.keywords import with_keywords
from jaxshim._jax.marks import marking
from jaxshim._jax.names import jx
from jaxshim._jax.releases import jax, jnp, lax
from jaxshim.uneven._comparing import Describer
from jaxshim.uneven._cuts import weights_of, without_empty_means
from jaxshim.uneven._derivatives import Rules
from jaxshim.uneven._layout import Layout
from jaxshim.uneven._padding import join_tiles, pad_to_divide, padded_shape, placed_as_specified
from jaxshim.uneven._running import Runner
from jaxshim.uneven._steps import Bodies, Input, Merged
from jaxshim.uneven._tracing import Variants
from jaxshim.uneven._watching import Offset

if TYPE_CHECKING:
    from jax.sharding import AbstractMesh, Mesh, PartitionSpec

_MOST_COMPILED = 32
Compiled = collections.OrderedDict[Hashable, Callable[..., Any]]


def shard_map(
    f: Callable[..., Any] | None = None,
    *,
    in_specs: Specs,
    out_specs: Specs,
    mesh: Mesh | AbstractMesh | None = None,
    axis_names: Collection[Hashable] = frozenset(),
    balanced: bool = False,
) -> Callable[..., Any]:
    """As `jaxshim.shard_map`, for sizes that the mesh need not divide. Without `f`, a decorator.

    Each device's body sees its true tile, with no padding. A sharded result is the concatenation of
    what the devices return. With `balanced`, tiles differ in length by at most one.
    """
    options: dict[str, Any] = {"mesh": mesh, "axis_names": axis_names, "out_specs": out_specs, "balanced": balanced}
    if f is None:
        return functools.partial(shard_map, in_specs=in_specs, **options)
    compiled: Compiled = collections.OrderedDict()
    return with_keywords(lambda body, specs: map_tiles(body, specs, compiled=compiled, **options), f, in_specs)


def map_tiles(
    f: Callable[..., Any],
    in_specs: Specs,
    *,
    balanced: bool = False,
    required: Sequence[str] = ("cond-rule", "cond-axes", "constant-sums"),
    compiled: Compiled | None = None,
    **options: Any,
) -> Callable[..., Any]:
    """`options` go to the plain shard_map."""
    plain, mesh = _api.shard_map(f, in_specs=in_specs, **options), options["mesh"]

    @functools.wraps(f)
    def mapped(*args: Any) -> Any:
        where = mesh or jx.get_abstract_mesh()
        if not where.axis_names:
            return plain(*args)  # JAX says that there is no mesh.
        leaves, structure = jax.tree_util.tree_flatten(args)
        specs = _spec_of_each_leaf("in_specs", tuple(in_specs) if isinstance(in_specs, list) else in_specs, args)
        positions = [n for n, spec in enumerate(specs) if spec is not None]
        arrays, specs = [leaves[n] for n in positions], [specs[n] for n in positions]
        shapes = list(map(jnp.shape, arrays))

        def with_arrays(function: Callable[..., Any], *arrays: Value) -> Any:
            given = dict(zip(positions, arrays))
            return function(*structure.unflatten([given.get(n, leaf) for n, leaf in enumerate(leaves)]))

        if list(map(functools.partial(padded_shape, where), specs, shapes)) == shapes:
            return with_arrays(plain, *map(functools.partial(placed_as_specified, where), specs, arrays))
        if required:
            ENGINE.require(*required)
        manual = as_axes(options.get("axis_names", ())) or set(where.axis_names) - set(
            getattr(where, "manual_axes", ())
        )
        layout = Layout(
            where, {name: size for name, size in where.shape.items() if name in manual}, specs, shapes, balanced
        )
        # The body is traced on every call, since it may read state that has changed. Compiling is what is saved.
        call = _Call(functools.partial(with_arrays, f), layout, arrays, options)
        if compiled is None or (key := call.key()) is None:
            return jax.jit(call.run)(*arrays)
        compiled[key] = run = compiled.pop(key, None) or jax.jit(call.run)
        if len(compiled) > _MOST_COMPILED:
            compiled.popitem(last=False)
        return run(*arrays)

    return mapped


def offset(tile: Value, axis_name: Hashable | tuple[Hashable, ...], dimension: int = 0) -> Value:
    """Where a tile starts in the whole array, along a dimension that is split over these axes."""
    length = jnp.shape(tile)[dimension]
    with marking(Offset(axis_name if isinstance(axis_name, tuple) else (axis_name,), length)):
        lengths = lax.all_gather(jnp.full((), length, "int32"), axis_name)
        return jnp.where(jnp.arange(len(lengths)) < lax.axis_index(axis_name), lengths, 0).sum()


class _Call:
    def __init__(
        self, body: Callable[..., Any], layout: Layout, arrays: Sequence[Value], options: dict[str, Any]
    ) -> None:
        self._layout, self._options = layout, {**options, "in_specs": tuple(layout.specs)}

        def trace_variants(*blocks: Value) -> None:
            variants = Variants(body, layout, list(map(type_of, blocks)))
            weights = weights_of(variants, layout)
            self._traced = [
                each._replace(jaxpr=without_empty_means(layout, each.jaxpr, own))
                if own and layout.is_empty(n)
                else each
                for n, (each, own) in enumerate(zip(variants.traced, weights))
            ]
            rules = Rules([each.jaxpr for each in self._traced])
            self._bodies = Bodies(rules, Describer(rules), weights[0])

        inside = _api.shard_map(trace_variants, **dict[str, Any](self._options, out_specs=None))
        jax.make_jaxpr(lambda *arrays: inside(*self._padded(arrays)))(*arrays)
        traced = self._traced
        kinds = [each.tree.unflatten([f"{x.dtype} of rank {x.ndim}" for x in each.jaxpr.out_avals]) for each in traced]
        for variant, kind in enumerate(kinds):
            if kind != kinds[0]:
                raise ValueError(
                    f"The body returns {kinds[0]} for the first tile, but {kind} for {layout.name(variant)}."
                )
        specs = _spec_of_each_leaf("out_specs", options["out_specs"], kinds[0])
        columns = zip(*([x.shape for x in each.jaxpr.out_avals] for each in traced))
        self._result_sizes = [(spec, layout.sizes_of_result(spec, shapes)) for spec, shapes in zip(specs, columns)]

    def key(self) -> Hashable:
        """Equal for calls that compute alike. None if that cannot be told."""
        bodies = tuple((each.tree, self._bodies.describe.jaxpr(each.jaxpr)) for each in self._traced)
        layout, weights = self._layout, tuple(each.tobytes() for each in self._bodies.weights.values())
        return (
            None
            if self._bodies.describe.has_unknowns
            else (bodies, weights, layout.mesh, layout.variant_at.tobytes(), tuple(layout.specs), layout.balanced)
        )

    def run(self, *arrays: Value) -> Any:
        results, structure = jax.tree_util.tree_flatten(
            _api.shard_map(self._on_device, **self._options)(*self._padded(arrays))
        )
        return structure.unflatten(
            [join_tiles(self._layout.mesh, *each, x) for each, x in zip(self._result_sizes, results)]
        )

    def _padded(self, arrays: Sequence[Value]) -> list[Value]:
        return [
            pad_to_divide(self._layout.mesh, spec, array, self._layout.balanced)
            for spec, array in zip(self._layout.specs, arrays)
        ]

    def _on_device(self, *blocks: Value) -> Any:
        jaxprs, inputs = [each.jaxpr for each in self._traced], list(map(Input, range(len(blocks)), blocks))
        merged = Merged(self._layout, self._bodies, jaxprs, [inputs] * len(jaxprs))
        return self._traced[0].tree.unflatten(Runner(merged).run())


def _spec_of_each_leaf(name: str, specs: Specs, tree: Any) -> list[PartitionSpec | None]:
    leaves, prefix = jax.tree_util.tree_flatten(specs, is_leaf=lambda spec: spec is None)
    try:
        subtrees = prefix.flatten_up_to(tree)
    except ValueError as error:
        raise ValueError(f"{name} must be a tree prefix of the values that it describes: {error}") from None
    return [spec for spec, subtree in zip(leaves, subtrees) for _ in jax.tree_util.tree_leaves(subtree)]
