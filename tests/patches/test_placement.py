"""On random dataflow graphs, a gradient all-reduces as few bytes as a search through every cut finds."""

import itertools
import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxshim
from jaxshim._jax.jaxprs import equations, jaxprs_in_params
from support import LINE, W, X, Y, assert_close, assert_right, check_vma, flag, gradient, mapped

SIZES, INPUTS = [1, 2, 5, 16], 2


def draw_graph(draw):
    """The size of each value, the operands of each, and the values that meet varying data."""
    sizes, operands = [draw.choice(SIZES) for _ in range(INPUTS)], [()] * INPUTS
    for _ in range(7):
        first = draw.randrange(len(sizes))
        others = [n for n, size in enumerate(sizes) if size == sizes[first] and n != first]
        is_sum = others and draw.random() < 0.5
        operands.append((first, draw.choice(others)) if is_sum else (first,))
        sizes.append(sizes[first] if is_sum else draw.choice(SIZES))
    return sizes, operands, draw.sample(range(len(sizes)), draw.randint(2, 4))


def least(sizes, operands, used, trips):
    inner, cost = range(INPUTS, len(sizes)), [*sizes[:INPUTS], *(trips * size for size in sizes[INPUTS:])]
    choices = (set(wide) for count in range(len(sizes)) for wide in itertools.combinations(inner, count))
    return 4 * min(
        sum(cost[n] for n in {*used, *(m for each in wide for m in operands[each])} - wide) for wide in choices
    )


def body_of(sizes, operands, used, wrap):
    def losses(x, *values):
        for size, given in list(zip(sizes, operands))[INPUTS:]:
            first = values[given[0]]
            matrix = np.cos(np.arange(size * len(first), dtype="float32")).reshape(size, -1) / 3
            values += (first * values[given[1]] if len(given) > 1 else jnp.tanh(matrix @ first),)
        return sum(jnp.sin(values[n] * x).sum() for n in used)

    return lambda x, *weights: wrap(losses, x[0], weights)[None]


def in_a_loop(f, x, w):
    return lax.scan(lambda h, _: (f(h, *w) / 9, None), x, None, length=3)[0]


WRAPS = [
    lambda f, x, w: f(x, *w),
    lambda f, x, w: jax.jit(f)(x, *w),
    lambda f, x, w: jax.checkpoint(f)(x, *w),
    in_a_loop,
    lambda f, x, w: lax.cond(x > 0, lambda: f(x, *w), lambda: x),
]


def all_reduced(jaxpr):
    total = 0
    for eqn in jaxpr.eqns:
        total += sum(4 * each.aval.size for each in eqn.invars) if eqn.primitive.name.startswith("psum") else 0
        total += eqn.params.get("length", 1) * max(map(all_reduced, jaxprs_in_params(eqn.params)), default=0)
    return total


@pytest.mark.parametrize("seed", range(int(os.environ.get("PROPERTY_SEEDS", 20))))
def test_cut_is_the_least(seed):
    graph, wrap = draw_graph(random.Random(seed)), WRAPS[seed % len(WRAPS)]
    body, x = body_of(*graph, wrap), np.array([0.5, -1.0, 2.0, -0.3], "float32")
    weights = [np.linspace(0.2, 1, size, dtype="float32") for size in graph[0][:INPUTS]]
    f = jaxshim.shard_map(body, mesh=LINE, in_specs=(P("i"), *[P()] * INPUTS), out_specs=P("i"))
    slope = jax.grad(lambda weights: f(x, *weights).sum())
    assert all_reduced(jax.make_jaxpr(slope)(weights).jaxpr) == least(*graph, 3 if wrap is in_a_loop else 1)
    plain = jax.grad(lambda weights: lax.map(lambda row: body(row[None], *weights), x).sum())
    assert_close(jax.jit(slope)(weights), jax.jit(plain)(weights))


@check_vma
@pytest.mark.parametrize("seed", range(4))
def test_cut_is_the_least_inside_the_body(seed):
    graph, wrap = draw_graph(random.Random(seed)), WRAPS[seed]
    body, x = body_of(*graph, wrap), np.array([0.5, -1.0, 2.0, -0.3], "float32")
    weights = [np.linspace(0.2, 1, size, dtype="float32") for size in graph[0][:INPUTS]]
    slope = lambda x, weights: jax.grad(lambda weights: body(x, *weights).sum())(weights)
    f = jaxshim.shard_map(slope, mesh=LINE, in_specs=(P("i"), P()), out_specs=P())
    assert all_reduced(jax.make_jaxpr(f)(x, weights).jaxpr) == least(*graph, 3 if wrap is in_a_loop else 1)
    plain = jax.grad(lambda weights: lax.map(lambda row: body(row[None], *weights), x).sum())
    assert_close(jax.jit(f)(x, weights), jax.jit(plain)(weights))


@pytest.mark.parametrize("wrap", WRAPS[:4])
def test_operand_that_no_branch_uses_is_not_summed(wrap):
    x, weights = np.array([0.5, -1.0, 2.0, -0.3], "float32"), [np.ones((), "float32"), np.ones(100, "float32")]
    choose = lambda x, *weights: lax.cond(x > 0, lambda w: w[0] * x, lambda w: x, weights)
    body = lambda x, weights: wrap(choose, x[0], weights)[None]
    f = jaxshim.shard_map(body, mesh=LINE, in_specs=(P("i"), P()), out_specs=P("i"))
    slope = jax.grad(lambda weights: f(x, weights).sum())
    assert all_reduced(jax.make_jaxpr(slope)(weights).jaxpr) == 4
    assert_close(slope(weights), jax.grad(lambda w: lax.map(lambda row: body(row[None], w), x).sum())(weights))


@pytest.mark.parametrize("use", ["direct", "jit", "cond", "inner loop"])
def test_loop_saves_no_copy_of_its_weight_for_each_step(use):
    x, w = np.cos(np.arange(12, dtype="float32")).reshape(4, 3), np.sin(np.arange(9, dtype="float32")).reshape(3, 3)
    layer = lambda h, w: jnp.tanh(h @ w)
    step = {
        "direct": lambda h, w, t: layer(h, w),
        "jit": lambda h, w, t: jax.jit(layer)(h, w),
        "cond": lambda h, w, t: lax.cond(t % 2 == 0, layer, lambda h, w: 2 * h, h, w),
        "inner loop": lambda h, w, t: lax.scan(lambda h, _: (layer(h, w), None), h, None, length=2)[0],
    }[use]
    body = lambda x, w: lax.scan(lambda h, t: (step(h, w, t), None), x, jnp.arange(7))[0]

    def slope(check):
        f = jaxshim.shard_map(body, mesh=LINE, in_specs=(P("i"), P()), out_specs=P("i"), check_vma=check)
        return jax.grad(lambda w: f(x, w).sum())

    def copies(check):
        shapes = [each.aval.shape for eqn in equations(jax.make_jaxpr(slope(check))(w)) for each in eqn.outvars]
        return any(7 in shape and shape[-2:] == (3, 3) for shape in shapes)

    assert copies(True) <= copies(False)
    assert_close(slope(True)(w), jax.grad(lambda w: body(x, w).sum())(w))


@pytest.mark.parametrize("wrap", WRAPS)
def test_moved_sums_pass_jaxs_own_checks(wrap):
    def body(x, y, w):
        step = lambda h, t: (h * jnp.sin(w * t)[::-1], None)
        return wrap(lambda x, w: lax.scan(step, x * y, jnp.arange(3.0))[0].sum(), x[0], [w])

    with flag("jax_enable_checks"):
        assert_right(body, "grad")


def solve_by(transpose_solve):
    return lambda a, b: lax.custom_linear_solve(
        lambda v: a @ v, b, lambda _, b: jnp.linalg.solve(a, b), lambda _, b: transpose_solve(a, b)
    )


STEPS = {
    "solve": (jnp.linalg.solve, 1),
    "inv": (lambda a, b: jnp.linalg.inv(a) @ b, 1),
    "cholesky": (lambda a, b: jax.scipy.linalg.solve(a @ a.T, b, assume_a="pos"), 1),
    "complex": (lambda a, b: jnp.exp(1j * b).imag / 5, 1),
    "one step of cg": (lambda a, b: jax.scipy.sparse.linalg.cg(a @ a.T, b, maxiter=1)[0], 5),
    "from a first guess": (solve_by(lambda a, b: 0.5 + (b - a.T @ jnp.full(3, 0.5)) / 3), 5),
    "clipped": (solve_by(lambda a, b: jnp.clip(b, -0.1, 0.1)), 5),
}


@pytest.mark.parametrize("name", STEPS)
def test_sum_leaves_a_loop_across_linear_solvers_and_complex_numbers(name):
    (step, sums), x = STEPS[name], np.cos(np.arange(12, dtype="float32")).reshape(4, 3)
    a, w = 3 * np.eye(3, dtype="float32") + x[:3], x[3]
    body = lambda x, w: lax.scan(lambda h, t: (h + jnp.sin(h * step(a, w * t)), None), x, jnp.arange(1.0, 6))[0]
    f = jaxshim.shard_map(body, mesh=LINE, in_specs=(P("i"), P()), out_specs=P("i"))
    slope = lambda f: jax.grad(lambda w: f(x, w).sum())
    assert all_reduced(jax.make_jaxpr(slope(f))(w).jaxpr) == sums * w.nbytes
    for order in (slope, lambda f: jax.grad(lambda w: slope(f)(w).sum())):
        assert_close(jax.jit(order(f))(w), jax.jit(order(body))(w), 1e-3)


@check_vma
def test_a_repeated_eager_gradient_gets_the_same_inner_jaxprs():
    layer = jax.jit(lambda h, w: jnp.tanh(h * jnp.sin(w)))
    slope = gradient(mapped(lambda x, y, w: layer(layer(x, w), w)))

    def inner_jaxprs():
        eqns = equations(jax.make_jaxpr(lambda: slope(X, Y, W))())
        return {eqn.params["jaxpr"] for eqn in eqns if eqn.params.get("name") == "<lambda>"}

    first = inner_jaxprs()
    assert first
    assert first == inner_jaxprs()
