import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify
from jax.sharding import PartitionSpec as P

import jaxshim
from support import MESH, W, X, Y, assert_close, mapped, since


def positive_below(x, limit):
    checkify.check(x[1] < limit, "inside: {} of {}", x[1], x)
    return 2 * x


@pytest.mark.parametrize("check", [True, False])
@pytest.mark.parametrize("outer", [jax.jit, lambda f: f])
def test_checks_before_inside_and_after(outer, check):
    def program(limits):
        checkify.check(limits[0] > 0, "before")
        result = mapped(lambda x, y, w: positive_below(x, w[1]), check_vma=check)(X, Y, limits)
        checkify.check(result.max() < limits[2], "after")
        return result

    run = outer(checkify.checkify(program))
    error, result = run(jnp.array([1.0, 9, 9]))
    assert error.get() is None
    assert_close(result, 2 * X)
    assert run(jnp.array([1.0, 2, 0]))[0].get().startswith("inside: 2.2")
    assert run(jnp.array([-1.0, 2, 0]))[0].get().startswith("before")
    assert run(jnp.array([1.0, 9, 0]))[0].get().startswith("after")


def test_index_error_on_one_device():
    run = jax.jit(checkify.checkify(mapped(lambda x, y, w: w[abs(x[1]).astype(int)]), errors=checkify.index_checks))
    assert run(X, Y, W)[0].get() is None
    assert "out-of-bounds" in run(2 * X, Y, W)[0].get()


def test_checks_in_loops_and_branches_leave_replicated_results_so():
    def body(x, y, w):
        step = lambda c, _: (lax.cond(x[0] < 0, lambda: positive_below(x, c[1]).sum(), lambda: 0.0) * 0 + c, None)
        lax.scan(step, w, None, length=2)
        return 3 * w

    error, result = jax.jit(checkify.checkify(mapped(body, ())))(X, Y, W)
    assert "inside" in error.get()
    assert_close(result, 3 * W[None])


def test_checkify_inside_the_body():
    def body(x, y, w):
        return checkify.checkify(lambda: lax.scan(lambda c, _: (positive_below(x, c[1]), None), w, w)[0])()

    error, _ = jax.jit(mapped(body))(X, Y, W)
    assert "inside" in error.get()


def test_gradient_under_checkify():
    f = mapped(lambda x, y, w: lax.cond(x[0] > 0, lambda: jnp.log(w * w), lambda: x * w))
    slope = jax.grad(lambda w: f(X, Y, w).sum())
    error, got = jax.jit(checkify.checkify(slope, errors=checkify.float_checks))(W)
    assert error.get() is None
    assert_close(got, 4 / W + X[1] + X[2])


@since("0.4.29")
def test_partly_manual_mesh():
    body = lambda x: positive_below(x[0], 1)[None]
    run = checkify.checkify(jaxshim.shard_map(body, mesh=MESH, in_specs=P("i"), out_specs=P("i"), axis_names={"i"}))
    assert jax.jit(run)(Y)[0].get() is None
    assert "inside" in jax.jit(run)(np.float32(2) * Y)[0].get()
