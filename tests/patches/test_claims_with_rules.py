"""Between an all_gather and a proven claim, a backward rule sees the whole cotangent, as without shard_map."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxshim
from support import AXES, MESH, MODES, W, X, Y, assert_close, mapped, rule, twice, unary_rule

bound = lambda g: jnp.clip(g, -0.3, 0.3)
clip = unary_rule(lambda v: v, lambda _, g: bound(g))
times = rule(jnp.multiply, lambda saved, g: (g * saved[1], g * saved[0]))
clipped_times = rule(jnp.multiply, lambda saved, g: (bound(g * saved[1]), bound(g * saved[0])))
normed_times = rule(jnp.multiply, lambda saved, g: tuple(g / jnp.linalg.norm(g) * each for each in saved[::-1]))
clip_both = rule(lambda a, b: (a, b), lambda _, g: (bound(g[0]), bound(g[1])))
scale_both = rule(lambda a, b: (a, b), lambda _, g: (2 * g[0], 3 * g[1]))
pair = rule(lambda a, b: (a * b, 2 * b), lambda s, g: (bound(g[0] * s[1]), bound(g[0] * s[0]) + 2 * g[1]))
recomputing = rule(jnp.multiply, lambda saved, g: jax.vjp(jnp.multiply, *saved)[1](bound(g)))


# `a` is gathered along both axes, `b` along one, and `w` is replicated.
BODIES = {
    "a replicated weight": lambda a, b, w: clipped_times(a, w) + clipped_times(b, w) + clipped_times(a, b),
    "not a number at zero": lambda a, b, w: normed_times(a, w),
    "a rule that differentiates": lambda a, b, w: recomputing(a, w) + recomputing(a, b),
    "a tree": lambda a, b, w: jnp.multiply(*clip_both(a, w)) + jnp.multiply(*clip_both(a, b)),
    "an unused result": lambda a, b, w: clip_both(a, w)[0],
    "a replicated result": lambda a, b, w: jnp.multiply(*pair(a, w)),
    "a rule on the weight": lambda a, b, w: times(a, clip(w)) + times(a, clip(b)),
    "rules before a linear one": lambda a, b, w: jnp.multiply(*scale_both(clip(a), clip(w))),
    "a loop": lambda a, b, w: twice(lambda c: clipped_times(c, w), a),
    "a tree as the carry": lambda a, b, w: jnp.multiply(*twice(lambda c: clip_both(c[0] * c[1], c[1]), (a, w))),
    "a branch": lambda a, b, w: lax.cond(a[0] < 9, lambda: clipped_times(a, w), lambda: a),
}


@pytest.mark.parametrize("name", BODIES)
def test_gradient_is_that_without_shard_map(name):
    body = BODIES[name]
    gathered = lambda x, y, w: body(lax.all_gather(x, AXES).prod(0), lax.all_gather(y, "i").prod(0), w)
    want = MODES["grad"](lambda x, y, w: body(x.prod(0), y.prod(0), w))(X, Y, W)
    assert_close(MODES["grad"](mapped(gathered, varies=()))(X, Y, W), want)


def beside_a_sharded_result(body):
    """Its gradient in `w` alone, so that nothing linear tells that the devices differ."""
    blocks = lambda x, w: body(lax.all_gather(x * w, AXES, tiled=True).prod(0), x, w)
    sharded = jaxshim.shard_map(blocks, mesh=MESH, in_specs=(P(AXES), P()), out_specs=(P(), P(AXES)))
    return slope(lambda w: sharded(X, w))


def slope(function):
    return jax.jit(jax.grad(lambda w: sum(jnp.sin(each).sum() for each in function(w))))(W)


@pytest.mark.parametrize("both", [clip_both, scale_both])
def test_a_sharded_result_keeps_each_devices_cotangent(both):
    body = lambda a, x, w: both(clip(a), clip(x * w))
    assert_close(beside_a_sharded_result(body), slope(lambda w: body((X * w).prod(0), X, w)))


def test_a_rule_that_mixes_the_two_is_refused():
    fork = jax.custom_vjp(lambda a, x: (a, a * x))
    fork.defvjp(lambda a, x: ((a, a * x), x), lambda x, g: (bound(g[0] + (g[1] * x).sum(0)), None))
    with pytest.raises(ValueError, match="may expect the whole cotangent"):
        beside_a_sharded_result(lambda a, x, w: fork(a, x))


@pytest.mark.parametrize("of_gathered", [True, False])
def test_a_rule_for_a_function_that_also_sums_is_refused(of_gathered):
    """Each device's part of the cotangent of that psum counts, though the devices agree."""
    both = rule(
        lambda a, w: (lax.psum(a * w, AXES), a * w),
        lambda saved, g: tuple((g[0] + bound(g[1])) * each for each in saved[::-1]),
    )
    claimed = mapped(lambda x, y, w: jnp.add(*both(lax.all_gather(x, AXES).prod(0), w)), varies=())
    with pytest.raises(ValueError, match="may expect the whole cotangent"):
        jax.jit(jax.grad(lambda *args: claimed(*args).sum(), 0 if of_gathered else 2))(X, Y, W)
