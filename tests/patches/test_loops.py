import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.lax import scan

import jaxshim
from support import AXES, MODES, W, X, Y, assert_close, assert_refused, assert_right, check_vma, mapped


def test_scan_carry_starts_as_a_python_scalar():
    assert_right(lambda x, y, w: scan(lambda c, a: (c + a, c * a), 0.0, x * w), " ".join(MODES))


def test_scan_carry_is_reset_to_a_replicated_value():
    assert_right(lambda x, y, w: scan(lambda c, _: (w, c * y), x, None, length=2))


def test_each_carry_gets_the_fewest_axes():
    def loop(x, y, w):
        step = lambda c, _: ((c[0] * w, c[1] + y, c[2] + c[3], c[3] * x), None)
        return scan(step, (w, w, w, w), None, length=3)[0]

    assert_right(lambda *args: loop(*args)[0], varies=())
    assert_right(lambda *args: loop(*args)[1], varies=("i",))
    assert_right(lambda *args: loop(*args)[2])
    assert_refused(lambda *args: loop(*args)[2], varies=("i",))


def test_while_with_its_own_trip_count():
    body = lambda x, y, w: lax.while_loop(lambda v: abs(v).sum() < 9 * abs(x[0]), lambda v: 1.5 * v, w)
    assert_right(body, "eager jit jvp vmap")
    assert_refused(body, varies=("i",), modes="eager jit")


def test_trip_count_reaches_the_gradient_of_later_uses():
    assert_right(lambda x, y, w: w * lax.fori_loop(0, (3 * abs(x[0])).astype(int), lambda _, n: n + 1, 0))


def test_trip_count_that_varies_only_after_some_steps():
    def body(x, y, w):
        step = lambda c: (c[1] + 1, c[2] + 1, c[2] + abs(y[0]), c[3] * w)
        return lax.while_loop(lambda c: c[0] < 4.2, step, (0.0, 0.0, 0.0, w))[3]

    assert_right(body, "jit", varies=("i",))
    assert_refused(body)


def test_while_until_all_devices_agree():
    body = lambda x, y, w: lax.while_loop(
        lambda c: lax.pmax(abs(c[0]).max(), AXES) > 1, lambda c: (c[0] / 2, c[1] + 1), (x, w)
    )[1]
    assert_right(body, "jit", varies=(), collectives=True)


def test_cast_written_by_hand_still_works_on_a_widened_carry():
    assert_right(lambda x, y, w: scan(lambda c, _: (jaxshim.pvary(c, AXES) * x, None), w, None, length=2)[0])


@pytest.mark.parametrize("depth", [0, 4])
def test_gradient_inside_the_body_sees_the_widened_carry(depth):
    def idle(value, depth):
        return scan(lambda c, _: (idle(c, depth - 1), None), value, None, length=1)[0] if depth else 1 * value

    def body(x, y, w):
        descend = lambda v, _: (idle(v, depth) - 0.1 * jax.grad(lambda v: ((v - x) ** 2).sum())(v) + y * x, None)
        return scan(descend, w, None, length=3)[0]

    assert_right(body)


@pytest.mark.parametrize("transform", [lambda f: f, jax.grad], ids=["value", "gradient"])
def test_solve_for_a_widened_carry(transform):
    def body(x, y, w):
        energy = lambda c: jnp.sin(jnp.linalg.solve(3 * jnp.eye(3) + jnp.outer(w, w[::-1]), c)).sum()
        return scan(lambda c, _: (c + x * transform(energy)(c), None), w, None, length=2)[0]

    assert_right(body)


@pytest.mark.parametrize("derivative", [jax.jacrev, jax.hessian])
def test_jacobian_at_a_widened_carry_is_each_devices_own(derivative):
    def body(x, y, w):
        slope = derivative(lambda v: jnp.tanh(v * x) + jnp.sin(v))
        return scan(lambda v, _: (v + x * y * slope(v).reshape(-1, 3).sum(0), None), w, None, length=2)[0]

    assert_right(body)


@check_vma
def test_jacobian_that_a_widened_carry_would_sum_is_refused():
    def body(x, y, w):
        return scan(lambda v, _: (x * jax.jacrev(lambda u: jnp.tanh(u * v))(w)[0], None), w, None, length=2)[0]

    with pytest.raises(ValueError, match=r"test_loops.py:\d+ .*jaxshim.pvary"):
        mapped(body)(X, Y, W)


def test_newton_steps_from_a_shared_start():
    def body(x, y, w):
        slope = jax.grad(lambda v: (v**2 + v**4).sum())
        step = lambda v: jax.scipy.sparse.linalg.cg(lambda t: jax.jvp(slope, (v,), (t,))[1], slope(v))[0]
        return scan(lambda v, _: (v - step(v) + x, None), w, None, length=2)[0]

    assert_right(body, "jit")


def test_gradient_inside_a_loop_with_its_own_trip_count_is_each_devices_own():
    def body(x, y, w):
        loss = lambda v: ((v - x) ** 2).sum()
        return lax.while_loop(lambda v: loss(v) > 0.1, lambda v: v - 0.1 * jax.grad(loss)(v), jaxshim.pvary(w, AXES))

    assert_right(body, "jit")


def test_nested_bodies_run_a_bounded_number_of_times():
    calls = []

    def nest(x, depth):
        def step(c, _):
            calls.append(depth)
            return c + (nest(x, depth - 1) if depth else x), None

        return scan(step, jnp.zeros(3), None, length=1)[0]

    assert_close(jax.jit(mapped(lambda x, y, w: nest(x, 11)))(X, Y, W), X)
    assert len(calls) <= 2 * 12


def test_key_as_a_carry():
    def body(x, y, w):
        step = lambda key, a: (jax.random.fold_in(key, (9 * abs(a)).astype(int)), jax.random.uniform(key))
        return w * scan(step, jax.random.key(0), x)[1]

    assert_right(body)


@check_vma
def test_carry_that_is_only_passed_on_stays_replicated():
    body = lambda x, y, w: lax.while_loop(lambda c: c[0] < x[0], lambda c: (c[0] + c[1][0], c[1]), (0.0, w))[1]
    assert_right(body, "jit", varies=())


@pytest.mark.parametrize("step", [lambda c, x: (c + x)[:2], lambda c, x: (c + x).astype(int), lambda c, x: (c, x)])
def test_real_mismatch_keeps_jaxs_error(step):
    with pytest.raises(TypeError, match="carry"):
        mapped(lambda x, y, w: scan(lambda c, _: (step(c, x), None), w, None, length=2)[0])(X, Y, W)
    with pytest.raises(TypeError, match="body"):
        mapped(lambda x, y, w: lax.while_loop(lambda c: True, lambda c: step(c, x), w))(X, Y, W)


def test_outside_shard_map_nothing_changes():
    def program(x):
        return lax.cond(x[0] > 0, lambda: scan(lambda c, a: (c + a, c), 0.0, x)[1], lambda: x)

    text = lambda: jax.jit(jax.grad(lambda x: program(x).sum())).lower(np.ones(3)).as_text()
    patched = text()
    with jaxshim.disabled():
        assert text() == patched
