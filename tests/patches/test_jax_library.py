"""JAX's own functions, whose loops and branches the caller cannot edit."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax, random
from jax.experimental.ode import odeint
from jax.scipy.optimize import minimize
from jax.scipy.sparse import linalg

from support import assert_right


def matrix(v):
    return 4 * jnp.eye(3) + jnp.outer(v, v)


def lopsided(v):
    return 4 * jnp.eye(3) + jnp.outer(v, jnp.arange(3.0)) / 3


def square_root(x, w):
    newton = lambda f, v: lax.fori_loop(0, 12, lambda _, v: v - f(v) / (2 * v), v)
    solve = lambda g, b: jnp.linalg.solve(jax.jacobian(g)(b), b)
    return lax.custom_root(lambda v: v * v - 1 - (x * w) ** 2, jnp.ones(3), newton, solve)


DIFFERENTIABLE = {
    "solve": lambda x, w: jnp.linalg.solve(lopsided(x), w),
    "cg": lambda x, w: linalg.cg(matrix(x), w)[0] + linalg.cg(matrix(w), x)[0],
    "bicgstab": lambda x, w: linalg.bicgstab(lopsided(x), w)[0],
    "custom_root": square_root,
    "odeint": lambda x, w: odeint(lambda v, t, k: -k * jnp.sin(v), x, jnp.arange(2.0), w, rtol=1e-5, atol=1e-5)[1],
    "piecewise": lambda x, w: w * jnp.piecewise(x, [x < 0, x > 1], [jnp.abs, 1.0, jnp.sin]),
    "gamma": lambda x, w: random.gamma(random.key(0), abs(x * w) + 1),
}
FORWARD = {
    "bfgs": lambda x, w: minimize(lambda v: ((v - x) ** 2).sum(), w + 0 * x, method="BFGS").x,
    "gmres": lambda x, w: linalg.gmres(lopsided(x), w)[0],
    "binomial": lambda x, w: random.binomial(random.key(0), 9, jax.nn.sigmoid(x)),
    "permutation": lambda x, w: random.permutation(random.key(0), x),
}


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradient(name):
    assert_right(lambda x, y, w: DIFFERENTIABLE[name](x, w), "grad", tolerance=2e-3)


@pytest.mark.parametrize("name", FORWARD)
def test_value(name):
    assert_right(lambda x, y, w: FORWARD[name](x, w), "jit", tolerance=2e-3)
