import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxshim
from support import AXES, MODES, W, X, Y, assert_right, mapped, sums, sums_inside


def loop(step, start, length=3):
    return lax.scan(lambda h, _: (step(h), None), start, None, length=length)[0]


def gradient_jaxpr(body, mode="grad"):
    return jax.make_jaxpr(MODES[mode](mapped(body)))(X, Y, W)


STEPS = {
    "plain": lambda h, m: jnp.tanh(h @ m),
    "transposed": lambda h, m: jnp.tanh(h @ m.T),
    "jit": jax.jit(lambda h, m: jnp.tanh(h @ m)),
    "checkpoint": jax.checkpoint(lambda h, m: jnp.tanh(h @ m.T)),
    "scan": lambda h, m: loop(lambda h: jnp.tanh(h @ m), h),
    "twice": lambda h, m: jax.nn.relu(h @ m) @ m.T,
    "cond": lambda h, m: lax.cond(h[0] > 0, lambda: h @ m, lambda: h),
}


@pytest.mark.parametrize("name", STEPS)
def test_one_sum_outside_the_loop(name):
    body = lambda x, y, w: (lambda m: loop(lambda h: STEPS[name](h, m), x))(jnp.outer(w, w + 1))
    for mode in ("grad", "grad-of-jit"):
        jaxpr = gradient_jaxpr(body, mode)
        assert len(sums(jaxpr)) == 1 and not sums_inside("scan", jaxpr)
    assert_right(body, "grad")


def test_large_table_with_a_small_use_is_not_summed_whole():
    body = lambda x, y, w: (lambda table: loop(lambda h: h * table[:3], x))(jnp.tile(w, 100))
    assert [np.prod(total.invars[0].aval.shape) for total in sums(gradient_jaxpr(body))] == [3]
    assert_right(body, "grad")


def test_custom_vjp_on_the_weight_still_sees_the_summed_cotangent():
    clip = jax.custom_vjp(lambda a: a)
    clip.defvjp(lambda a: (a, None), lambda _, g: (jnp.clip(g, -0.3, 0.3),))
    body = lambda x, y, w: loop(lambda h: h * clip(w), x, length=1)
    want = np.clip((X * np.sin(1 + np.arange(12)).reshape(4, 3)).sum(0), -0.3, 0.3)
    np.testing.assert_allclose(MODES["grad"](mapped(body))(X, Y, W)[2], want, rtol=1e-5)


def test_weight_that_also_feeds_a_replicated_carry_stays_replicated():
    def body(x, y, w):
        h, total = loop(lambda c: (c[0] * w, c[1] + w), (x, w))
        return lax.psum(h, AXES) + total

    assert_right(body, varies=(), collectives=True)


def test_lowered_program_is_stock_where_no_cast_is_added_or_moved():
    def body(x, y, w):
        h = loop(lambda h: jnp.tanh(h * x), jnp.sin(x * w) + y)
        return h * lax.psum(h, "j")

    texts = lambda: [MODES[mode](mapped(body)).lower(X, Y, W).as_text() for mode in ("jit", "grad")]
    with jaxshim.disabled("while-sharding"):  # Before JAX 0.4.32, it marks every loop.
        patched = texts()
    with jaxshim.disabled():
        assert texts() == patched
