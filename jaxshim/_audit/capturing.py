"""The values of a real call, and running a jaxpr on them later."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from jaxshim._engine.edits import Edit, wrap
from jaxshim._jax.jaxprs import Value, opened, type_of
from jaxshim._jax.names import Names, jx
from jaxshim._jax.origins import OWN
from jaxshim._jax.releases import has_vma, is_at_least, jax, lax, np

if TYPE_CHECKING:
    from jax._src.core import AbstractValue, Jaxpr, Primitive
    from jax.sharding import AbstractMesh, Mesh

names = Names(
    callback_p="debugging:debug_callback_p", debug_effect="debugging:debug_effect", enable_x64="config:enable_x64"
)

_CALLBACK = "jax._src.debugging:debug_callback_p.impl"
_CALLS_TO_CHOOSE_FROM = 8


class Sample:
    """What some values hold when the program runs."""

    def __init__(self, values: Sequence[Value], mesh: Mesh | AbstractMesh) -> None:
        self._originals = list({id(x): x for x in values}.values())
        self._avals = list(map(type_of, self._originals))
        self._key_kinds = [jax.random.key_impl(x) if _is_key(type_of(x)) else None for x in self._originals]
        self.mesh, self._is_abstract = concrete(mesh), not isinstance(mesh, jax.sharding.Mesh)
        self._has_x64 = jax.config.jax_enable_x64
        self._arrays: list[Any] | None = None
        self._calls_seen, self.blanks = 0, math.inf
        """How many of the arrays hold one number throughout."""

    def capture(self) -> None:
        arrays = [jax.random.key_data(x) if kind else x for x, kind in zip(self._originals, self._key_kinds)]
        capture_p().bind(*arrays, sample=self)

    @property
    def is_filled(self) -> bool:
        return self._arrays is not None

    def wants_more(self) -> bool:
        """A first call is often on zeros or ones, only to make the weights. That would hide any difference."""
        return self.blanks > 0 and self._calls_seen < _CALLS_TO_CHOOSE_FROM

    def fill(self, *arrays: Value) -> None:
        if self.wants_more():
            self._calls_seen += 1
            copies = [np.array(x) for x in arrays]
            blanks = sum(x.size > 1 and bool((x == x.flat[0]).all()) for x in copies)
            if blanks < self.blanks:
                self._arrays, self.blanks = copies, blanks

    def array(self, value: Value) -> Any:
        assert self._arrays is not None
        return next(array for x, array in zip(self._originals, self._arrays) if x is value)

    def compiled(self, jaxpr: Jaxpr, operands: Sequence[Value]) -> Callable[..., list[Any]]:
        """It takes the jaxpr's further arguments, and by the keyword `changed` other arrays for some of the values."""
        inputs = [*jaxpr.consts, *operands]
        count = len(jaxpr.consts)
        positions = {id(x): n for n, x in enumerate(self._originals)}
        further = jaxpr.in_avals[len(operands) :]

        def evaluate(arrays: list[Value], more: list[Value]) -> list[Value]:
            arrays = [jax.random.wrap_key_data(x, impl=kind) if kind else x for x, kind in zip(arrays, self._key_kinds)]
            values = [arrays[positions[id(x)]] if id(x) in positions else x for x in inputs]
            results = jx.eval_jaxpr(opened(jaxpr), values[:count], *values[count:], *more)
            return [jax.random.key_data(x) if _is_key(type_of(x)) else x for x in results]

        jitted = jax.jit(evaluate)

        def run(*more: Any, changed: Sequence[tuple[Value, Any]] = ()) -> list[Any]:
            assert self._arrays is not None
            arrays = list(self._arrays)
            for value, array in changed:
                arrays[positions[id(value)]] = array
            with self._as_it_was():
                placed = list(map(self._placed, arrays, self._avals)), list(map(self._placed, more, further))
                return jax.device_get(jax.block_until_ready(jitted(*jax.block_until_ready(placed))))

        return run

    @contextlib.contextmanager
    def _as_it_was(self) -> Iterator[None]:
        with names.enable_x64(self._has_x64), jax.debug_nans(False), jax.transfer_guard("allow"):
            use_mesh = (
                self._is_abstract and has_vma() and (jax.set_mesh if is_at_least("0.7.1") else jax.sharding.use_mesh)
            )
            with use_mesh(self.mesh) if use_mesh else contextlib.nullcontext():
                yield

    def _placed(self, array: Any, aval: AbstractValue) -> Value:
        spec = getattr(getattr(aval, "sharding", None), "spec", jax.sharding.PartitionSpec())
        return jax.device_put(array, jax.sharding.NamedSharding(self.mesh, spec))


def _is_key(aval: AbstractValue) -> bool:
    return jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key)


def concrete(mesh: Mesh | AbstractMesh) -> Mesh | None:
    """None if this process lacks the devices."""
    if jax.process_count() > 1:
        return None
    if isinstance(mesh, jax.sharding.Mesh):
        return mesh if set(mesh.devices.flat) <= set(jax.devices(mesh.devices.flat[0].platform)) else None
    if mesh.size > jax.device_count():
        return None
    options = {"axis_types": mesh.axis_types} if has_vma() else {}
    devices = np.array(jax.devices()[: mesh.size]).reshape(tuple(mesh.shape.values()))
    return jax.sharding.Mesh(devices, mesh.axis_names, **options)


def _call_back(wrapped: Callable[..., Any], *arrays: Any, callback: object, **params: Any) -> Any:
    """JAX's own would first copy the arrays, on threads that may all be waiting in a collective."""
    if not isinstance(callback, Sample):
        return wrapped(*arrays, callback=callback, **params)
    callback.fill(*arrays)
    return ()


def filling_samples() -> list[Edit]:
    return [names, wrap(_CALLBACK, _call_back)]


@contextlib.contextmanager
def debugging_muted() -> Iterator[None]:
    """`jax.debug.print` and `jax.debug.callback` do nothing. All that the program began has ended by then."""
    jax.effects_barrier()
    undo = wrap(_CALLBACK, lambda _, *_args, **_params: ())()
    try:
        yield
    finally:
        jax.effects_barrier()
        undo()


@functools.cache
def capture_p() -> Primitive:
    """Like `jax.debug.callback`, but it takes one row of a vmap, and is left out of what is exported."""
    primitive = jx.Primitive("capture")
    primitive.multiple_results = True

    def call_back(*arrays: Value, sample: Sample) -> list[Value]:
        options = {"partitioned": False} if is_at_least("0.6") else {}
        return names.callback_p.bind(*arrays, callback=sample, effect=names.debug_effect, **options)

    def lower(context: Any, *operands: Any, sample: Sample) -> list[Any]:
        is_exported = getattr(getattr(context.module_context, "lowering_parameters", None), "for_export", False)
        if is_exported or not sample.wants_more():
            return []
        return jx.lower_fun(call_back)(context, *operands, sample=sample)

    def batch(arrays: Sequence[Value], dimensions: Sequence[int | None], *, sample: Sample) -> tuple[Any, Any]:
        if all(d is None or x.shape[d] for x, d in zip(arrays, dimensions)):
            rows = [x if d is None else lax.index_in_dim(x, 0, d, keepdims=False) for x, d in zip(arrays, dimensions)]
            primitive.bind(*rows, sample=sample)
        return [], []

    primitive.def_impl(lambda *arrays, sample: sample.fill(*arrays) or [])
    primitive.def_effectful_abstract_eval(lambda *_, **__: ([], {names.debug_effect}))
    jx.register_lowering(primitive, lower)
    jx.batchers[primitive] = batch
    jx.jvps[primitive] = lambda primals, _, **params: (primitive.bind(*primals, **params), [])
    jx.transposes[primitive] = lambda _, *operands, **__: [None] * len(operands)
    OWN.add(primitive)
    return primitive
