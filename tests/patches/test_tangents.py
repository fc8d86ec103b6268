import jax
import jax.numpy as jnp
import pytest
from jax import lax

from support import assert_refused, assert_right

FUNCTIONS = {
    "plain": jnp.sin,
    "jit": jax.jit(lambda v: v * v),
    "custom_jvp": jax.nn.relu,
    "scan": lambda v: lax.scan(lambda c, _: (jnp.sin(c) * v, None), v, None, length=2)[0],
    "cond": lambda v: lax.cond(v[0] > 0, jnp.sin, jnp.cos, v),
    "checkpoint": jax.checkpoint(jnp.tanh),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_varying_tangent_at_a_shared_point(name):
    f = FUNCTIONS[name]
    derivatives = lambda x, y, w: (jax.jvp(f, (w,), (x,))[1], jax.linearize(f, w)[1](x), jax.vjp(f, w)[1](x)[0])
    assert_right(derivatives)
    assert_right(lambda x, y, w: jax.jvp(f, (w,), (x,))[0], "jit", varies=())
    assert_refused(lambda x, y, w: jax.jvp(f, (w,), (x,))[1])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_shared_tangent_at_a_varying_point(name):
    f = FUNCTIONS[name]
    assert_right(lambda x, y, w: (jax.jvp(f, (x,), (w,))[1], jax.linearize(f, x)[1](w), jax.vjp(f, x)[1](w)[0]))


def test_linear_transpose_from_a_struct():
    struct = jax.ShapeDtypeStruct((3,), "float32")
    assert_right(lambda x, y, w: jax.linear_transpose(lambda v: w * jnp.cumsum(v), struct)(x)[0], "eager jit grad")


def test_jacobians():
    f = lambda v: jnp.sin(v) * v.sum()
    assert_right(lambda x, y, w: (jax.jacrev(f)(x), jax.jacfwd(f)(y), jax.hessian(lambda v: f(v).sum())(x) @ w))
