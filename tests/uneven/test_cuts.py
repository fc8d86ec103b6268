"""A short batch gives what the same maths gives without shard_map, or a refusal."""

import contextlib
import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxshim
from jaxshim import uneven
from support import LINE, assert_close

W = np.array([0.7, -0.4, 1.1], "float32")

ROWWISE = [
    lambda v, w: jnp.tanh(v * w).sum(1),
    lambda v, w: jax.nn.log_softmax(v * w)[jnp.arange(len(v)), (v[:, 0] > 0).astype(int)],
    lambda v, w: jax.vmap(lambda row: jnp.sin(row @ w))(v),
    lambda v, w: jax.checkpoint(lambda w: jnp.exp(v @ w))(w),
]
# On even tiles, each is the mean of all rows.
SURE = [
    lambda u: lax.pmean(u.mean(), "i"),
    lambda u: lax.pmean(u.sum() / len(u), "i"),
    lambda u: lax.pmean(jax.jit(jnp.mean)(2 * u) / 2, "i"),
    lambda u: lax.psum(u.sum(), "i") / lax.psum(len(u), "i"),
    lambda u: lax.psum(u.sum(), "i") / lax.psum(jnp.ones_like(u).sum(), "i"),
]
DOUBTFUL = [
    lambda u: lax.psum(u.mean(), "i") / jaxshim.axis_size("i"),
    lambda u: lax.psum(u.mean() / jaxshim.axis_size("i"), "i"),
    lambda u: lax.pmean(u.sum() / jnp.ones_like(u).sum(), "i"),
    lambda u: lax.pmean(u.sum() * np.float32(1 / max(len(u), 1)), "i"),
    lambda u: lax.pmean(u @ jnp.full(len(u), 1 / max(len(u), 1)), "i"),
    lambda u: lax.pmean(jnp.average(u, weights=np.ones(len(u))), "i"),
    lambda u: lax.pmean(lax.scan(lambda c, x: (c + x, None), 0.0, u)[0] / len(u), "i"),
    lambda u: lax.pmean(jnp.cumsum(u)[-1:].sum() / len(u), "i"),
    lambda u: lax.pmax(lax.all_gather(u.mean(), "i").mean(), "i"),
    lambda u: lax.psum(u.sum(), "i") / (len(u) * jaxshim.axis_size("i")),
]


def rows(count):
    return np.sin(np.arange(3.0 * count, dtype="float32") ** 2).reshape(count, 3)


@pytest.mark.parametrize("seed", range(int(os.environ.get("PROPERTY_SEEDS", 15))))
def test_right_or_refused(seed):
    draw, mean = random.Random(seed), (SURE + DOUBTFUL)[seed % len(SURE + DOUBTFUL)]
    rowwise, x, is_centred = draw.choice(ROWWISE), rows(draw.choice([1, 2, 3, 5, 6, 7, 9, 13])), draw.random() < 0.4

    def loss(w, v, mean):
        u = rowwise(v, w)
        return mean((u - mean(u)) ** 2 + u if is_centred else u)

    options = {"in_specs": (P(), P("i")), "out_specs": P(), "balanced": draw.random() < 0.3}
    mapped = uneven.shard_map(lambda w, v: loss(w, v, mean), mesh=LINE, **options)
    want = jax.jit(jax.value_and_grad(lambda w: loss(w, x, jnp.mean)))(W)
    with contextlib.suppress(*[ValueError] * (mean in DOUBTFUL)):
        assert_close(jax.jit(jax.value_and_grad(mapped))(W, x), want)


def test_the_refusal_names_the_line_and_the_psum_to_write():
    with pytest.raises(ValueError, match=r"(?s)test_cuts.py:\d+.*psum\(v.sum\(\), axis\) / psum\(len\(v\), axis\)"):
        uneven.shard_map(DOUBTFUL[0], mesh=LINE, in_specs=P("i"), out_specs=P())(rows(5)[:, 0])


def test_balanced_tiles_let_a_halo_exchange_reach_every_device():
    def difference(v):
        before = lax.ppermute(v[-1:], "i", [(n, (n + 1) % 4) for n in range(4)])
        return v - jnp.concatenate([before, v[:-1]]), uneven.offset(v, "i")[None]

    assert uneven.Tiling.from_spec((9,), LINE, P("i"), balanced=True).sizes == ((3, 2, 2, 2),)
    got = uneven.shard_map(difference, mesh=LINE, in_specs=P("i"), out_specs=P("i"), balanced=True)(rows(9))
    assert_close(got, (rows(9) - np.roll(rows(9), 1, 0), np.array([0, 3, 5, 7])))


def test_keywords():
    body = lambda v, w, *, power: lax.psum((v @ w).sum(), "i") ** power
    f = uneven.shard_map(body, mesh=LINE, in_specs=(P("i"), P()), out_specs=P())
    assert_close(f(w=W, v=rows(5), power=2), (rows(5) @ W).sum() ** 2)
