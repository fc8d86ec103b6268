"""What only the new tracker has: structs with axes, reduced types, and JAX's own checks of jaxprs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxshim._engine.patch import Releases
from support import MODES, W, X, Y, assert_close, assert_right, check_vma, mapped, since

pytestmark = check_vma


@since("0.7")
@pytest.mark.parametrize("check", [True, False])
def test_equinox_compares_structs_by_shape_and_dtype_inside_shard_map(check):
    equinox, plain = pytest.importorskip("equinox"), jax.ShapeDtypeStruct((3,), "float32")

    def body(x, y, w):
        structs = jax.eval_shape(lambda: (x, w, x[:2], x.astype(int)))
        assert [equinox.tree_equal(each, plain) for each in structs] == [True, True, False, False]
        return x

    jax.jit(mapped(body, check_vma=check))(X, Y, W)


def test_retyped_jaxprs_pass_jaxs_own_checks():
    def body(x, y, w):
        inner = lambda c: lax.cond(y[0] > 0, jax.checkpoint(jax.nn.relu), jax.jit(jnp.sin), c * w)
        step = lambda c, _: (x + lax.scan(lambda c, _: (inner(c), None), c, None, length=2)[0], None)
        return lax.scan(step, w, None, length=2)[0]

    with jax.enable_checks(True):
        assert_right(body, "jit grad remat jvp")


@since("0.8.2")
def test_reduced_weight_in_a_branch():
    mesh = jax.make_mesh((4,), ("i",), axis_types=(jax.sharding.AxisType.Explicit,))
    body = lambda x, w: lax.cond(x[0, 0] > 0, lambda: x * w, lambda: 2 * x * w)
    with jax.set_mesh(mesh):
        f = jax.shard_map(body, in_specs=(P("i"), P(reduced={"i"})), out_specs=P("i"))
        loss = lambda w, x: f(x, jax.reshard(w, P(reduced={"i"}))).sum()
        got = jax.jit(jax.grad(loss))(jax.device_put(W, P()), jax.device_put(X, P("i")))
    assert_close(got, (X * np.where(X[:, :1] > 0, 1, 2)).sum(0))


@pytest.mark.skipif(not Releases("0.8.2", "0.10").include(jax.__version__), reason="others want a cast for it")
def test_result_that_is_left_unreduced():
    mesh = jax.make_mesh((4,), ("i",), axis_types=(jax.sharding.AxisType.Explicit,))
    with jax.set_mesh(mesh):
        f = jax.shard_map(lambda x: (x * x).sum(0), in_specs=P("i"), out_specs=P(None, unreduced={"i"}))
        loss = lambda x: jax.reshard(f(x), P()) @ W
        got = jax.jit(jax.value_and_grad(loss))(jax.device_put(X, P("i")))
    assert_close(got, ((X * X).sum(0) @ W, 2 * X * W))


def test_gradient_inside_the_body_still_sums_over_devices():
    got = MODES["jit"](mapped(lambda x, y, w: jax.grad(lambda w: x @ w)(w), ()))(X, Y, W)
    assert_close(got, X.sum(0)[None])
