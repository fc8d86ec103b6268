"""A short batch gives what a full one would."""

import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxshim import uneven
from support import LINE, MESH, assert_close, since


def rows_of(count):
    return np.cos(np.arange(4 * count, dtype="float32") ** 2).reshape(count, 4)


class Collectives:
    """Those of one axis. On one device, each changes nothing."""

    def __init__(self, is_real):
        same = lambda x: x
        self.sum = (lambda x: lax.psum(x, "i")) if is_real else same
        self.mean = (lambda x: lax.pmean(x, "i")) if is_real else same
        self.gather = (lambda x: lax.all_gather(x, "i", tiled=True)) if is_real else same
        self.offset = (lambda x: uneven.offset(x, "i")) if is_real else (lambda x: 0)
        self.centred = jax.jit(lambda h: h - self.sum(h.sum(0)) / self.sum(len(h)))


ONE, FOUR = Collectives(False), Collectives(True)  # The jitted helper is traced once, and reused by every test.
clip = jax.custom_vjp(lambda w: w)
clip.defvjp(lambda w: (w, None), lambda _, g: (jnp.clip(g, -0.5, 0.5),))
softplus = jax.custom_jvp(lambda h: jnp.log1p(jnp.exp(h)))
softplus.defjvp(lambda p, t: (softplus(*p), t[0] / (1 + jnp.exp(-p[0]))))

LAYERS = {
    "gathered weights": lambda c, h, w, b: jnp.tanh(h @ c.gather(w)),
    "helper": lambda c, h, w, b: c.centred(h),
    "batch mean": lambda c, h, w, b: h * c.mean((h * h).mean(0)),
    "clipped": lambda c, h, w, b: h * clip(b),
    "jvp rule": lambda c, h, w, b: softplus(h + b),
    "offset": lambda c, h, w, b: h + jnp.sin(c.offset(h) + jnp.arange(len(h)))[:, None],
}
AROUND = [
    lambda f, h: f(h),
    lambda f, h: jax.checkpoint(f)(h),
    lambda f, h: lax.scan(lambda h, _: (f(h), None), h, None, length=2)[0],
]


@pytest.mark.parametrize("seed", range(int(os.environ.get("PROPERTY_SEEDS", 12))))
def test_random_model_matches_one_device(seed):
    draw = random.Random(seed)
    layers = [(LAYERS[name], draw.choice(AROUND)) for name in draw.sample(sorted(LAYERS), 2)]

    def model(c, h, w, b):
        for layer, around in layers:
            h = around(lambda h, layer=layer: layer(c, h, w, b), h)
        return h

    options = {"mesh": LINE, "in_specs": (P("i"), P("i"), P()), "out_specs": P("i")}
    both = lambda f: jax.jit(jax.value_and_grad(lambda *args: jnp.sin(f(*args)).sum(), (0, 1, 2)))
    for count in (8, draw.choice([1, 3, 5, 7])):
        args = rows_of(count), rows_of(4).T, rows_of(1)[0]
        got = both(uneven.shard_map(lambda *args: model(FOUR, *args), **options))(*args)
        assert_close(got, both(lambda *args: model(ONE, *args))(*args), 1e-3)


def test_gather_of_uneven_rows():
    f = uneven.shard_map(lambda x: FOUR.gather(x)[::-1], mesh=LINE, in_specs=P("i"), out_specs=P())
    assert_close(f(rows_of(5)), rows_of(5)[::-1])
    assert_close(jax.grad(lambda x: (f(x) ** 2).sum())(rows_of(5)), 2 * rows_of(5))


def test_ring_along_an_even_axis():
    f = uneven.shard_map(
        lambda x: lax.ppermute(x, "j", [(0, 1), (1, 0)]), mesh=MESH, in_specs=P("i", "j"), out_specs=P("i", "j")
    )
    assert_close(f(rows_of(3)), np.roll(rows_of(3), 2, 1))


def test_pmean_that_depends_on_the_tiles_is_refused():
    f = uneven.shard_map(lambda x: lax.pmean(x.mean() ** 2, "i"), mesh=LINE, in_specs=P("i"), out_specs=P())
    with pytest.raises(ValueError, match=r"pmean at .*test_models.py:\d+"):
        f(rows_of(7))


def test_repeated_eager_call_reads_changed_state():
    scale = [2.0]
    f = uneven.shard_map(lambda x: x * scale[0], mesh=LINE, in_specs=P("i"), out_specs=P("i"))
    for scale[0] in (2.0, 2.0, 3.0):
        assert_close(f(rows_of(5)), scale[0] * rows_of(5))


@since("0.7.1")
def test_context_mesh_and_axis_names():
    f = uneven.shard_map(lambda x: FOUR.mean(x.mean(0)), in_specs=P("i"), out_specs=P(), axis_names={"i"})
    with jax.set_mesh(jax.make_mesh((2, 2), ("i", "j"))):
        for count in (4, 3):
            assert_close(f(rows_of(count)), rows_of(count).mean(0))


def test_flax_batch_norm_with_fsdp_for_one_epoch():
    nn = pytest.importorskip("flax.linen")

    class Model(nn.Module):
        axis: str = None

        @nn.compact
        def __call__(self, x):
            return nn.Dense(4)(nn.relu(nn.BatchNorm(False, momentum=0.5, axis_name=self.axis)(nn.Dense(8)(x))))

    def loss(c, params, stats, x):
        variables = {"params": jax.tree_util.tree_map(c.gather, params), "batch_stats": stats}
        y, changed = Model("i" if c is FOUR else None).apply(variables, x, mutable=["batch_stats"])
        return c.sum(((y - x) ** 2).sum()) / c.sum(len(x)), changed["batch_stats"]

    def epoch(loss):
        variables, data = Model().init(jax.random.key(0), rows_of(2)), rows_of(21)
        params, stats, slope = variables["params"], variables["batch_stats"], jax.jit(jax.grad(loss, has_aux=True))
        for start in range(0, len(data), 8):
            gradient, stats = slope(params, stats, data[start : start + 8])
            params = jax.tree_util.tree_map(lambda p, g: p - 0.1 * g, params, gradient)
        return params, stats

    sharded = uneven.shard_map(
        lambda *args: loss(FOUR, *args), mesh=LINE, in_specs=(P("i"), P(), P("i")), out_specs=P()
    )
    assert_close(epoch(sharded), epoch(lambda *args: loss(ONE, *args)), 1e-3)


@pytest.mark.parametrize("over_rows", [False, True])
def test_backward_rule_on_a_tile_and_a_replicated_weight(over_rows):
    times = jax.custom_vjp(lambda x, w: x * w)
    times.defvjp(lambda x, w: (x * w, (x, w)), lambda saved, g: (g * saved[1], (g * saved[0]).sum()))
    body = (lambda x, w: lax.map(lambda row: times(row, w), x)) if over_rows else times
    f = uneven.shard_map(body, mesh=LINE, in_specs=(P("i"), P()), out_specs=P("i"))
    assert_close(jax.grad(lambda w: f(rows_of(5), w).sum())(1.0), rows_of(5).sum())
