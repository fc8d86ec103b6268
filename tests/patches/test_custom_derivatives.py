import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.experimental.ode import odeint

from support import AXES, MODES, W, X, Y, assert_close, assert_right, mapped, reference

ALL = "eager jit grad grad-of-jit eager-grad"


def custom_vjp(f, backward):
    g = jax.custom_vjp(f)
    g.defvjp(lambda *args: (f(*args), args), lambda args, cotangent: backward(cotangent, *args))
    return g


def test_jvp_with_symbolic_zeros():
    times, seen = jax.custom_jvp(lambda a, b: a * b), []

    def rule(primals, tangents):
        seen.append(isinstance(tangents[0], SymbolicZero))
        return times(*primals), 2 * primals[0] * tangents[1]

    times.defjvp(rule, symbolic_zeros=True)
    assert_right(lambda x, y, w: times(lax.stop_gradient(x), w), ALL + " jvp")
    assert all(seen)


def test_vjp_with_symbolic_zeros():
    pair, seen = jax.custom_vjp(lambda a, b: (a * b, a + b)), []

    def forward(a, b):
        seen.append(b.perturbed is True and a.perturbed is False)
        return pair(a.value, b.value), a.value

    def backward(a, cotangents):
        seen.append(isinstance(cotangents[1], SymbolicZero))
        return None, 2 * a * cotangents[0]

    pair.defvjp(forward, backward, symbolic_zeros=True)
    body = lambda x, y, w: pair(lax.stop_gradient(x), w)[0]
    assert_right(body, ALL)
    assert_right(jax.jit(body))
    assert all(seen)


def test_tangent_that_ignores_the_varying_argument():
    shift = jax.custom_jvp(jnp.add)
    shift.defjvp(lambda primals, tangents: (shift(*primals), 3 * tangents[1]))
    assert_right(lambda x, y, w: shift(x, w), ALL)
    assert_right(lambda x, y, w: lax.scan(lambda c, _: (shift(c, w) * x, None), w, None, length=2)[0])


def test_rule_gives_each_devices_share():
    times = custom_vjp(jnp.multiply, lambda g, a, b: (g * b, g * a))
    assert_right(lambda x, y, w: times(x, w) + times(y, w) + times(x, y), ALL + " remat vmap")


def test_rule_that_differentiates_and_adds_a_share():
    f = lambda a, b: jnp.sin(a * b) + a * b
    split = custom_vjp(
        f, lambda g, a, b: (g * b * (1 + jnp.cos(a * b)), jax.vjp(lambda b: jnp.sin(a * b), b)[1](g)[0] + g * a)
    )
    assert_right(lambda x, y, w: split(x, w))


def test_replicated_result_beside_a_varying_one():
    pair = custom_vjp(lambda a, b: (2 * b, a * b), lambda g, a, b: (g[1] * b, 2 * g[0] + g[1] * a))
    assert_right(lambda x, y, w: jnp.multiply(*pair(x, w)), "grad grad-of-jit")
    assert_right(jax.jit(lambda x, y, w: jnp.multiply(*pair(x, w))), "grad")


def test_sum_inside_the_function():
    both = custom_vjp(lambda a, b: (lax.psum(a * b, AXES), a + b), lambda g, a, b: (g[0] * b + g[1], g[0] * a + g[1]))
    plain = lambda x, y, w: lax.psum(x * w, AXES) * (x + w)
    got = MODES["grad"](mapped(lambda x, y, w: jnp.multiply(*both(x, w))))(X, Y, W)
    assert_close(got, MODES["grad"](reference(plain, collectives=True))(X, Y, W))


def test_rule_on_a_replicated_value_sees_the_summed_cotangent():
    clip = custom_vjp(lambda a: a, lambda g, a: (jnp.clip(g, -0.3, 0.3),))
    want = np.clip((X * np.sin(1 + np.arange(12)).reshape(4, 3)).sum(0), -0.3, 0.3)
    assert_close(MODES["grad"](mapped(lambda x, y, w: x * clip(w)))(X, Y, W)[2], want)


def test_rule_that_sums_by_hand_is_not_summed_again():
    times = custom_vjp(jnp.multiply, lambda g, a, b: (g * b, lax.psum(g * a, AXES)))
    want = MODES["grad"](reference(lambda x, y, w: x * w))(X, Y, W)
    agree = lambda x, y, w: lax.cond(x[0] < 9, lambda: times(x, w), lambda: x)
    assert_close(MODES["grad"](mapped(lambda x, y, w: times(x, w)))(X, Y, W), want)
    assert_close(MODES["grad"](mapped(agree))(X, Y, W), want)


def test_odeint_that_closes_over_a_weight():
    solve = lambda x, y, w: odeint(lambda z, t: -w * z * x, jnp.ones(3), jnp.array([0, 0.2]), rtol=1e-6, atol=1e-6)[1]
    assert_right(solve, "grad", tolerance=1e-3, plain=lambda x, y, w: jnp.exp(-0.2 * w * x))
