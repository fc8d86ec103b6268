import jax
import jax.numpy as jnp
import pytest
from jax import lax

from jaxshim._jax.jaxprs import equations
from jaxshim._jax.vma import varying
from support import (
    AXES,
    MODES,
    W,
    X,
    Y,
    assert_close,
    assert_refused,
    assert_right,
    check_vma,
    mapped,
    reference,
    sums,
    sums_inside,
)


def test_constant_branches():
    assert_right(lambda x, y, w: lax.cond(x[0] > 0, lambda: 0, lambda: 1), "eager jit")


def test_shared_weight_when_devices_disagree():
    assert_right(lambda x, y, w: lax.cond(x[0] > 0, lambda: 2 * w, lambda: w * w), " ".join(MODES))


def test_switch_on_one_axis_keeps_the_other_replicated():
    def body(x, y, w):
        return lax.switch((y[0] + 1).astype(int), [lambda: w * y, lambda: jnp.ones(3), lambda: jnp.cos(w)])

    assert_right(body, "eager jit grad remat", varies=("i",))
    assert_refused(body, varies=("j",), modes="eager jit")


def test_results_are_joined_with_the_fewest_axes():
    def body(x, y, w):
        return lax.cond(w[0] > 0, lambda: (w, x, w), lambda: (y, w, -w))

    assert_right(lambda *args: body(*args)[0], varies=("i",))
    assert_right(lambda *args: body(*args)[1])
    assert_right(lambda *args: body(*args)[2], varies=())


def doubled_jvp(f):
    g = jax.custom_jvp(f)
    g.defjvp(lambda primals, tangents: (f(*primals), 2 * jax.jvp(f, primals, tangents)[1]))
    return g


def doubled_vjp(f):
    g = jax.custom_vjp(f)
    g.defvjp(lambda *args: (f(*args), args), lambda args, cotangent: jax.vjp(f, *args)[1](2 * cotangent))
    return g


def in_scan(f):
    return lambda a, b: lax.scan(lambda c, _: (f(c, b), None), a, None, length=2)[0]


def in_cond(f):
    return lambda a, b: lax.cond(a[1] > 1, f, jnp.add, a, b)


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint, doubled_jvp, doubled_vjp, in_scan, in_cond])
def test_no_sum_inside_a_branch(wrap):
    inner = wrap(lambda a, b: jnp.sin(a) * b)

    def body(x, y, w):
        return lax.cond(x[0] > 0, lambda v: inner(x, w) + inner(v, w), jnp.tanh, y)

    assert not sums_inside("cond", jax.make_jaxpr(MODES["grad"](mapped(body)))(X, Y, W))
    assert_right(body, "grad grad-of-jit")


def test_cast_along_another_axis_than_the_predicates_leaves_the_branch_too():
    body = lambda x, y, w: lax.cond(y[0] > 0, lambda: x * w, lambda: x)
    assert not sums_inside("cond", jax.make_jaxpr(MODES["grad"](mapped(body)))(X, Y, W))
    assert_right(body)


def test_saved_constant_of_one_branch():
    body = lambda x, y, w: lax.cond(x[0] > 0, lambda: w * jnp.cos(jnp.arange(3.0)), lambda: w)
    assert_right(body, "grad remat")


@check_vma
def test_residuals_that_a_checkpoint_saves_from_a_branch_vary():
    body = lambda x, y, w: lax.cond(x[0] > 0, lambda: w * jnp.cos(w), lambda: w)
    conds = [e for e in equations(jax.make_jaxpr(MODES["remat"](mapped(body)))(X, Y, W)) if e.primitive.name == "cond"]
    assert max(len(eqn.outvars) for eqn in conds) > 1
    assert {varying(result.aval) for eqn in conds for result in eqn.outvars} == {frozenset(AXES)}
    assert_right(body, "remat")


def test_integers_and_keys_as_operands():
    def body(x, y, w):
        draw = lambda key, n: n * w * jax.random.normal(key, (3,))
        return lax.cond(x[0] > 0, draw, lambda key, n: y, jax.random.key(1), 3)

    assert_right(body)


def test_users_collective_stays_in_its_branch():
    body = lambda x, y, w: lax.cond(w[0] > 0, lambda: lax.psum(x * w, AXES), lambda: w)
    jaxpr = jax.make_jaxpr(mapped(body, ()))(X, Y, W)
    assert len(sums(jaxpr)) == len(sums_inside("cond", jaxpr)) == 1
    assert_right(body, varies=(), collectives=True)


def test_platform_dependent():
    assert_right(lambda x, y, w: lax.platform_dependent(x, w, cpu=jnp.multiply, default=lambda a, b: b))


def test_under_vmap_inside_the_body():
    assert_right(lambda x, y, w: jax.vmap(lambda a, b: lax.cond(a > 0, lambda: b * b, lambda: 3 * b))(x, w))


def test_with_jit_disabled():
    with jax.disable_jit():
        assert_right(lambda x, y, w: lax.cond(x[0] > 0, lambda: w, lambda: -w), "eager")


def test_second_derivative():
    body = lambda x, y, w: lax.cond(x[0] > 0, lambda: w**3, lambda: jnp.sin(w) * y)
    second = lambda f: jax.jit(jax.hessian(lambda w: (f(X, Y, w) ** 2).sum()))(W)
    assert_close(second(mapped(body)), second(reference(body)))
