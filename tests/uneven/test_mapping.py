import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jaxshim
from jaxshim import uneven
from jaxshim._jax.jaxprs import equations
from support import LINE, MESH, assert_close, since, sums_inside

V = np.array([1.5, 0.2, 3.0, 0.7, 2.1], "float32")
TILES = [V[:2], V[2:4], V[4:], V[:0]]


def over_line(f, out_specs=P("i"), in_specs=P("i")):  # noqa: B008
    return uneven.shard_map(f, mesh=LINE, in_specs=in_specs, out_specs=out_specs)


LAYOUTS = [
    (LINE, P("i", None)),
    (LINE, P(None, "i")),
    (MESH, P("i", "j")),
    (MESH, P("j", "i")),
    (MESH, P(("j", "i"), None)),
    (MESH, P(None, "j")),
]
BODIES = [
    lambda xp, v, w: xp.log(v)[::-1, ::-1] * w,
    lambda xp, v, w: xp.sort(v, axis=0) + xp.cumsum(v, axis=1) * w,
    lambda xp, v, w: xp.sum(v * v * w).reshape(1, 1),
    lambda xp, v, w: xp.concatenate([v, w / v])[1:, ::2],
    lambda xp, v, w: v * v.size + xp.arange(v.shape[1]) * w,
]


@pytest.mark.parametrize("seed", range(int(os.environ.get("PROPERTY_SEEDS", 18))))
def test_matches_numpy_tile_by_tile(seed):
    draw = random.Random(seed)
    (mesh, spec), body = LAYOUTS[seed % len(LAYOUTS)], BODIES[seed % len(BODIES)]
    x = np.random.default_rng(seed).uniform(0.5, 2, [draw.choice([1, 2, 3, 5, 7, 10]) for _ in range(2)])
    tiles = [int(np.prod([mesh.shape[axis] for axis in axes or ()])) for axes in spec]

    def by_tile(xp, x, w):
        cuts = [
            [slice(k * -(-size // n), (k + 1) * -(-size // n)) for k in range(n)] for size, n in zip(x.shape, tiles)
        ]
        apply = lambda tile: body(xp, tile, w) if tile.size else body(np, np.ones(tile.shape), 1.0)
        return xp.block([[apply(x[rows, columns]) for columns in cuts[1]] for rows in cuts[0]])

    f = uneven.shard_map(lambda v, w: body(jnp, v, w), mesh=mesh, in_specs=(spec, P()), out_specs=spec)
    assert_close(f(x, 1.5), by_tile(np, x, 1.5))
    loss = lambda f: lambda x, w: (lambda y: y.ravel() @ jnp.cos(jnp.arange(y.size)))(f(x, w))
    gradient = lambda f: jax.jit(jax.grad(loss(f), (0, 1)))(x, 1.5)
    assert_close(gradient(f), gradient(lambda x, w: by_tile(jnp, x, w)))


def test_mean_loss_and_its_gradient():
    def body(params, batch):
        losses = jnp.log(batch["x"] * params[0]) * params[1]
        return {"mean": lax.psum(losses.sum(), "i") / lax.psum(len(losses), "i"), "each": losses, "same": 2 * params[0]}

    f = over_line(body, {"mean": P(), "each": P("i"), "same": P()}, (P(), P("i")))
    plain = lambda p, batch: {
        "mean": jnp.log(V * p[0]).mean() * p[1],
        "each": jnp.log(V * p[0]) * p[1],
        "same": 2 * p[0],
    }
    args = (2.0, 3.0), {"x": V}
    assert_close(f(*args), plain(*args))
    gradient = lambda f: jax.grad(lambda *args: f(*args)["mean"])(*args)
    assert_close(gradient(f), gradient(plain))


def test_values_are_kept_across_several_collectives():
    def softmax(v):
        top = lax.pmax(lax.stop_gradient(v).max(initial=-jnp.inf), "i")
        weights = jnp.exp(v - top)
        return weights / lax.psum(weights.sum(), "i"), lax.pmin(lax.stop_gradient(v).min(initial=jnp.inf), "i")

    for body in (softmax, jax.jit(softmax)):
        f = over_line(body, (P("i"), P()))
        assert_close(f(V), (jax.nn.softmax(V), V.min()))
        assert_close(jax.jacrev(lambda v, f=f: f(v)[0])(V), jax.jacrev(jax.nn.softmax)(V))
        assert [eqn.primitive.name for eqn in equations(jax.make_jaxpr(f)(V))].count("exp") == 2  # for 2 rows and for 1


def test_sum_along_one_axis_of_two():
    x = np.arange(15, dtype="float32").reshape(3, 5)
    f = uneven.shard_map(lambda v: jnp.sqrt(lax.psum(v.sum(1), "j")), mesh=MESH, in_specs=P("i", "j"), out_specs=P("i"))
    assert_close(f(x), np.sqrt(x.sum(1)))
    assert_close(jax.grad(lambda x: f(x).sum())(x), jax.grad(lambda x: jnp.sqrt(x.sum(1)).sum())(x))


def test_replicated_work_after_a_sum_stays_replicated():
    def body(v):
        total = jax.nn.relu(lax.psum(v.sum(), "i"))
        return lax.cond(total > 0, lambda: lax.fori_loop(0, 2, lambda _, t: 2 * t, total), lambda: total)

    assert_close(over_line(body, P())(V), 4 * V.sum())


def test_custom_rule_that_knows_the_tiles_length():
    def body(v, w):
        scaled = jax.custom_jvp(lambda a: a)
        scaled.defjvp(lambda primals, tangents: (primals[0], tangents[0] * len(v)))
        return v * scaled(w)

    got = jax.grad(lambda w: over_line(body, in_specs=(P("i"), P()))(V, w).sum())(1.0)
    assert_close(got, sum(len(tile) * tile.sum() for tile in TILES))


def sums_its_cotangent(a):
    same = jax.custom_vjp(lambda a: a)
    same.defvjp(lambda a: (a, None), lambda _, g: (jaxshim.pvary(lax.psum(g, "i"), "i"),))
    return same(jaxshim.pvary(a, "i"))


def test_collective_in_a_backward_rule_stays_outside_the_switch():
    f = over_line(lambda v, w: jaxshim.pvary(v, "i") * sums_its_cotangent(w), in_specs=(P("i"), P()))
    slope = jax.grad(lambda w: f(V, w).sum())
    assert not sums_inside("cond", jax.make_jaxpr(slope)(1.0))
    assert_close(slope(1.0), 4 * V.sum())  # The rule sums, and then the cast before it does.


def test_keys_integers_and_arguments_of_different_lengths():
    keys = jax.random.split(jax.random.key(0), 5)
    f = over_line(lambda k, n: (jax.vmap(jax.random.uniform)(k) + n.sum(), n > 0), (P("i"), P("i")))
    assert_close(
        f(keys, np.arange(3)), (jax.vmap(jax.random.uniform)(keys) + np.array([0, 0, 1, 1, 2]), np.arange(3) > 0)
    )


def test_under_vmap_and_as_a_decorator():
    @uneven.shard_map(mesh=LINE, in_specs=P("i"), out_specs=P("i"))
    def f(v):
        return v[::-1] + lax.psum(v.sum(), "i")

    want = np.concatenate([tile[::-1] for tile in TILES]) + V.sum()
    assert_close(jax.vmap(f)(np.stack([V, 2 * V])), np.stack([want, 2 * want]))


def test_effects_happen_once_on_each_device():
    seen = []
    over_line(lambda v: (jax.debug.callback(lambda n: seen.append(int(n)), len(v)), v * lax.psum(v.sum(), "i"))[1])(V)
    jax.effects_barrier()
    assert sorted(seen) == [0, 1, 2, 2]


@since("0.7.2")
def test_explicit_mesh():
    mesh = jax.make_mesh((4,), ("i",), axis_types=(jax.sharding.AxisType.Explicit,))
    f = uneven.shard_map(lambda v: v[::-1], mesh=mesh, in_specs=P("i"), out_specs=P("i"))
    want = np.concatenate([tile[::-1] for tile in TILES])
    assert_close(f(V), want)
    with jax.set_mesh(mesh):
        assert_close(jax.jit(f)(V), want)
        assert_close(jax.grad(lambda v: (f(v) ** 2).sum())(jnp.asarray(V)), 2 * V)


@pytest.mark.parametrize(
    "body, out_specs, message",
    [
        (lambda v: lax.psum(v, "i"), P("i"), "depend on how the rows are cut"),
        (lambda v: lax.all_gather(v, "i").sum(0), P("i"), "cannot place the all_gather"),
        (
            lambda v: lax.scan(lambda c, a: (c, lax.psum(a, "i")), 0, v)[1],
            P("i"),
            "depend on how the rows are cut|inside the scan",
        ),
        (sums_its_cotangent, P("i"), "collective inside the custom_vjp"),
        (lambda v: v * (lax.psum(v.sum(), "i") if len(v) else 1), P("i"), "same collectives"),
        (lambda v: v.max()[None], P("i"), r"empty tile of device \{'i': 3\}.*\(0,\)"),
        (lambda v: v.sum(), P(), "require replication"),
        (lambda v: jnp.float32(len(v)), P(), "require replication"),
        (lambda v: v, P(), "cannot be put together"),
        (lambda v: v if len(v) else v.astype(int), P("i"), "int32 of rank 1 for the empty tile"),
    ],
)
def test_refusals(body, out_specs, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(over_line(body, out_specs), V)


def test_plain_shard_map_goes_on_refusing():
    with pytest.raises(ValueError, match="divisible"):
        jaxshim.shard_map(jnp.sin, mesh=LINE, in_specs=P("i"), out_specs=P("i"))(V)


def test_refuses_to_run_without_the_patches_that_make_it_right():
    with jaxshim.disabled(), pytest.raises(jaxshim.PatchError, match="is off"):
        over_line(jnp.sin)(V)


@pytest.mark.parametrize("mesh, x", [(LINE, np.ones(8)), (Mesh(np.array(jax.devices()[:1]), ("i",)), V)])
def test_even_sizes_lower_as_plain_shard_map_does(mesh, x):
    body = lambda v: v * lax.psum(v.sum(), "i")
    lower = lambda shard_map: jax.jit(shard_map(body, mesh=mesh, in_specs=P("i"), out_specs=P("i"))).lower(x).as_text()
    assert lower(uneven.shard_map) == lower(jaxshim.shard_map)


def test_body_is_traced_once_for_each_tile_shape():
    shapes = []
    over_line(lambda v: shapes.append(v.shape) or v)(np.ones(11))
    assert shapes == [(3,), (2,)]
