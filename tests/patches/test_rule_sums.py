"""The sum for a replicated operand of a custom_vjp moves like any other, and the rule runs no more often."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxshim
from support import AXES, MESH, W, X, Y, assert_close, assert_right, check_vma, flag, gradient, mapped, reference, since


def times_with(backward, save=lambda h, w: (h, w)):
    times = jax.custom_vjp(lambda h, w: h * w)
    times.defvjp(lambda h, w: (h * w, save(h, w)), backward)
    return times


def shares(saved, g):
    return g * saved[1], g * saved[0]


times = times_with(shares)


def in_a_loop(step):
    return lambda h, w: lax.scan(lambda h, _: (jnp.sin(step(h, w)), None), h, None, length=3)[0]


def unrolled(step):
    return lambda h, w: step(jnp.sin(step(jnp.sin(step(h, w)), w)), w)


def summed_bytes(function):
    rows = jaxshim.collectives(jax.grad(lambda w: function(X, Y, w).sum()), W)
    return sum(row.bytes * row.times for row in rows if row.primitive == "psum")


PLACES = {
    "scan": in_a_loop,
    "unrolled": unrolled,
    "jit": lambda step: unrolled(jax.jit(step)),
    "checkpoint": lambda step: in_a_loop(jax.checkpoint(step)),
    "two loops": lambda step: in_a_loop(in_a_loop(step)),
    "shared predicate": lambda step: in_a_loop(lambda h, w: lax.cond(w[0] > 0, step, jnp.multiply, h, w)),
    "varying predicate": lambda step: in_a_loop(lambda h, w: lax.cond(h[0] > 0, step, jnp.multiply, h, w)),
    "vmap": lambda step: in_a_loop(lambda h, w: jax.vmap(step, (0, None))(jnp.stack([h, h * h]), w).sum(0)),
    "after a pvary": lambda step: in_a_loop(lambda h, w: step(h, jaxshim.pvary(w, AXES))),
}


@pytest.mark.parametrize("place", PLACES)
def test_the_weight_is_summed_once(place):
    body = lambda x, y, w: PLACES[place](times)(x, w)
    assert summed_bytes(mapped(body)) == W.nbytes
    plain = (lambda x, y, w: in_a_loop(times)(x, w)) if place == "after a pvary" else body
    with flag("jax_enable_checks"):
        assert_right(body, "grad", plain=plain)


RULES = {
    "takes a gradient": times_with(lambda saved, g: jax.vjp(jnp.multiply, *saved)[1](g)),
    "clips each share": times_with(lambda saved, g: (g * saved[1], (g * saved[0]).clip(-0.2, 0.2))),
    "one cotangent twice": times_with(lambda saved, g: (g, g)),
    "a Python residual": times_with(lambda saved, g: shares(saved, g * saved[2]), lambda h, w: (h, w, 2.0)),
    "inside another": times_with(shares, lambda h, w: (times(h, w), w)),
}


@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
def test_rules_keep_their_meaning(rule):
    body = lambda x, y, w: in_a_loop(rule)(x, w)
    assert summed_bytes(mapped(body)) == W.nbytes
    assert_right(lambda x, y, w: body(x, y, w) + unrolled(rule)(x, y), "grad")


def test_each_axis_is_summed_where_the_operand_needs_it():
    assert_right(lambda x, y, w: in_a_loop(times)(x, y) + in_a_loop(times)(y, w) + unrolled(times)(w, y), "grad")


def test_a_rule_that_needs_no_sum_gets_none():
    by_hand = times_with(lambda saved, g: (g * saved[1], lax.psum(g * saved[0], AXES)))
    frozen = times_with(lambda saved, g: (g * saved[1], None))
    assert summed_bytes(mapped(lambda x, y, w: in_a_loop(by_hand)(x, w))) == 3 * W.nbytes
    assert summed_bytes(mapped(lambda x, y, w: in_a_loop(frozen)(x, w))) == 0
    assert_right(lambda x, y, w: in_a_loop(by_hand)(x, w), "grad", plain=lambda x, y, w: in_a_loop(times)(x, w))


@pytest.mark.parametrize("place", ["scan", "unrolled", "jit", "checkpoint"])
def test_the_rule_runs_no_more_often_for_it(place):
    def runs():
        seen = []
        step = times_with(lambda saved, g: seen.append(1) or shares(saved, g))
        jax.make_jaxpr(gradient(mapped(lambda x, y, w: PLACES[place](step)(x, w))))(X, Y, W)
        return len(seen)

    with jaxshim.disabled("hoist-pvary", "hoist-pbroadcast"):
        unmoved = runs()
    assert 0 < runs() <= unmoved


def test_a_second_derivative():
    second = lambda f: jax.jit(jax.grad(lambda w: (gradient(f)(X, Y, w)[2] ** 2).sum()))(W)
    body = lambda x, y, w: in_a_loop(times)(x, w)
    assert_close(second(mapped(body)), second(reference(body)))


def test_an_error_in_the_rule_reaches_the_user():
    with pytest.raises(ZeroDivisionError):
        summed_bytes(mapped(lambda x, y, w: in_a_loop(times_with(lambda *_: 1 / 0))(x, w)))


@check_vma
def test_inside_the_body_the_sum_is_still_implicit():
    for step in (in_a_loop(times), in_a_loop(RULES["takes a gradient"])):
        slope = lambda x, y, w, step=step: jax.grad(lambda w: step(x, w).sum())(w)
        assert_close(jax.jit(mapped(slope, ()))(X, Y, W)[0], sum(slope(x, None, W) for x in X))
        with pytest.raises(ValueError, match="ambiguous"):
            jax.jit(mapped(slope))(X, Y, W)


@check_vma
def test_a_residual_that_was_no_tracer_is_none_now():
    seen = []
    step = times_with(lambda saved, g: seen.append(type(saved[2])) or shares(saved, g), lambda h, w: (h, w, np.ones(3)))
    trace = lambda: jax.make_jaxpr(mapped(lambda x, y, w: jax.grad(lambda w: step(x, 2 * w).sum())(w), ()))(X, Y, W)
    trace()
    with jaxshim.disabled("hoist-pvary"):
        trace()
    assert seen == [seen[0]] * 2


@since("0.11.1")
def test_a_rule_keeps_its_logs():
    logged = jax.custom_vjp(jnp.multiply)
    logged.defvjp_with_logs(lambda h, w: (h * w, (h, w)), lambda saved, g: (shares(saved, g), {"seen": g}))

    def body(x, w):
        _, pull_back = jax.vjp(lambda w: logged(x[0], 2 * w), w)
        (slope,), logs = pull_back.with_logs(x[0])
        return slope, logs["seen"]

    slope, seen = jax.jit(jaxshim.shard_map(body, mesh=MESH, in_specs=(P(AXES), P()), out_specs=(P(), P(AXES))))(X, W)
    assert_close((slope, seen), (2 * (X * X).sum(0), X.ravel()))
