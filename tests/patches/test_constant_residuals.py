"""A backward rule gets a Python residual as it saved it. JAX's grouped matmul saves its number of groups so."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from support import AXES, MODES, W, X, Y, assert_close, assert_right, mapped, rule, twice

times = rule(
    jnp.multiply,
    lambda saved, g: (g * saved[1], jnp.ones(saved[2]) * g * saved[0] if saved[3] else None),
    save=lambda a, b: (a, b, len(b), True),
)


BODIES = {
    "mixed types": lambda f, x, w: f(x, w),
    "equal types": lambda f, x, w: f(x, x * w),
    "jit": lambda f, x, w: jax.jit(lambda x, w: f(x, w))(x, w),
    "checkpoint": lambda f, x, w: jax.checkpoint(lambda x, w: f(x, w))(x, w),
    "carry that widens": lambda f, x, w: twice(lambda c: f(c, w) * x, jnp.ones(3)),
    "varying branch": lambda f, x, w: lax.cond(x[0] > 0, lambda: f(x, w) * f(w, w), lambda: x),
    "loop in a varying branch": lambda f, x, w: lax.cond(x[0] > 0, lambda: twice(lambda c: c * f(w, w), x), lambda: x),
}


@pytest.mark.parametrize("name", BODIES)
def test_gradient(name):
    body = BODIES[name]
    assert_right(lambda x, y, w: body(times, x, w), "grad", plain=lambda x, y, w: body(jnp.multiply, x, w))


@pytest.mark.parametrize("name", ["mixed types", "jit", "carry that widens"])
def test_gradient_of_a_proven_claim(name):
    claimed = mapped(lambda x, y, w: BODIES[name](times, lax.all_gather(x, AXES).prod(0), w), varies=())
    plain = lambda x, y, w: BODIES[name](jnp.multiply, x.prod(0), w)
    assert_close(MODES["grad"](claimed)(X, Y, W), MODES["grad"](plain)(X, Y, W))
