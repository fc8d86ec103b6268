"""What stock JAX runs rightly stays right, and the Python of a body runs as often as it did."""

import collections

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxshim
from jaxshim._engine.patch import Releases
from support import (
    AXES,
    W,
    X,
    Y,
    assert_close,
    assert_right,
    check_vma,
    flag,
    gradient,
    lowered,
    mapped,
    since,
    stock_jax_leaks,
)


def nest(depth, calls, x, w):
    def step(carry, _):
        calls[depth] += 1
        inner = nest(depth - 1, calls, x + carry, w) if depth else jax.grad(lambda a: (a * a * x).sum())(carry * x)
        return carry + jnp.sin(inner), None

    return lax.scan(step, jnp.zeros(3), None, length=1)[0]


def test_nested_loops_run_their_python_once():
    calls = collections.Counter()
    jax.make_jaxpr(mapped(lambda x, y, w: nest(11, calls, x, w)))(X, Y, W)
    assert set(calls.values()) == {1}


def test_carries_that_widen_one_by_one():
    calls = []

    def body(x, y, w):
        step = lambda carry, _: calls.append(1) or ([x, *(2 * each for each in carry[:-1])], None)
        return lax.scan(step, [w] * 30, None, length=3)[0][2::27]

    jax.make_jaxpr(mapped(body))(X, Y, W)
    assert len(calls) == 1
    assert_right(body)


def test_token_in_a_loop():
    def body(x, y, w):
        step = lambda carry: (carry[0] + abs(x), lax.after_all(carry[1]))
        return lax.while_loop(lambda carry: carry[0][0] < 3, step, (w, lax.create_token()))[0]

    plain = lambda x, y, w: lax.while_loop(lambda c: c[0] < 3, lambda c: c + abs(x), w)
    assert jax.eval_shape(mapped(body), X, Y, W).shape == X.shape
    if not Releases("0.9.2", "0.12").include(jax.__version__):  # Those lower no such loop, without shard_map too.
        assert_right(body, "jit", plain=plain)


def test_sum_is_not_moved_into_a_narrower_type():
    def body(x, y, w):
        step = lambda total, _: (total + w.astype("bfloat16").astype("float32") * x, None)
        return lax.scan(step, x, None, length=2)[0]

    rows = jnp.array([1025.0, -1024, 1025, -1024])[:, None] * jnp.ones(3)
    assert_close(jax.grad(lambda w: mapped(body)(rows, Y, w).sum())(W), jnp.full(3, 4.0))


def clipped(w):
    clip = jax.custom_vjp(lambda a: a)
    clip.defvjp(lambda a: (a, None), lambda _, g: (jnp.clip(g, -1, 1),))
    return clip(w)


@pytest.mark.parametrize("name", [None, "jax_remat3", "jax_custom_vjp3"])
@pytest.mark.parametrize("place", ["top", "checkpoint", "branch", "loop"])
def test_rule_on_a_replicated_value_sees_the_summed_cotangent(place, name):
    bodies = {
        "top": lambda x, y, w: x * clipped(w),
        "checkpoint": jax.checkpoint(lambda x, y, w: x * clipped(w)),
        "branch": lambda x, y, w: lax.cond(x[0] > 0, lambda: x * clipped(w), lambda: x),
        "loop": lambda x, y, w: lax.scan(lambda h, _: (h * clipped(w), None), x, None, length=1)[0],
    }
    rows = X[X[:, 0] > 0] if place == "branch" else X
    with flag(name):
        got = jax.jit(jax.grad(lambda w: mapped(bodies[place])(X, Y, w).sum()))(W)
    assert_close(got, jnp.clip(rows.sum(0), -1, 1))


@check_vma
def test_root_of_a_function_with_a_psum():
    def body(x, y, w):
        residual = lambda z: z * lax.psum(x * x, AXES) - w
        return lax.custom_root(
            residual, w, lambda f, z: z - f(z) / lax.psum(x * x, AXES), lambda g, b: b / g(jnp.ones(3))
        )

    assert_right(body, collectives=True, plain=lambda x, y, w: w / lax.psum(x * x, AXES))


def test_under_checking_leaks():
    if stock_jax_leaks():
        pytest.skip("stock JAX leaks")
    with jax.checking_leaks():
        assert_right(lambda x, y, w: jax.nn.relu(x * w) * jax.nn.relu(w))


@check_vma
def test_name_of_a_scope_changes_nothing():
    def body(x, y, w):
        with jax.named_scope("transpose"):
            return lax.scan(lambda c, _: (c * x + lax.psum(c, AXES), None), w, None, length=2)[0]

    assert_right(body, collectives=True)


@since("0.7")
def test_structs_that_differ_stay_unequal():
    seen = []
    jax.eval_shape(
        mapped(lambda x, y, w: seen.append(jax.eval_shape(lambda: x) == jax.eval_shape(lambda: w)) or x), X, Y, W
    )
    with jaxshim.disabled():
        jax.eval_shape(
            mapped(lambda x, y, w: seen.append(jax.eval_shape(lambda: x) == jax.eval_shape(lambda: w)) or x), X, Y, W
        )
    assert seen[0] == seen[1]


def test_gradient_with_nothing_to_save_is_stock_jaxs_program():
    def body(x, y, w):
        return lax.scan(lambda h, layer: (jnp.tanh(h * layer), None), x, jnp.stack([w, w * w])[:1])[0]

    with jaxshim.disabled():
        stock = lowered(gradient(mapped(body)))
    assert lowered(gradient(mapped(body))) == stock
