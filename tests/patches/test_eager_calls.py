import jax
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxshim
from jaxshim._vma.refs import new_ref
from support import LINE, MESH, X, assert_close, assert_right, since


@since("0.4.31")
@pytest.mark.parametrize("check", [True, pytest.param(False, marks=since("0.4.36"))])
def test_partly_manual_mesh_with_a_static_argument(check):
    scale = [2.0]
    body = lambda x, power: scale[0] * lax.psum((x**power).sum(), "i")
    f = jaxshim.shard_map(body, mesh=MESH, in_specs=(P("i"), None), out_specs=P(), axis_names={"i"}, check_vma=check)
    assert_close(jax.grad(f)(X, 2), 4 * X)
    scale[0] = 3.0  # An eager call reads it again.
    assert_close(f(X, 2), 3 * (X**2).sum())


@since("0.7.1")
def test_ref_of_the_bodys_own():
    def body(x, y, w):
        total = new_ref(w)
        total[...] += x * y
        return total[...]

    assert_right(body, "eager eager-grad", plain=lambda x, y, w: w + x * y)


@since("0.8.2")
def test_ref_as_an_argument_and_an_unreduced_result():
    def add_one(ref):
        ref[...] += 1

    with jax.set_mesh(jax.make_mesh((4,), ("i",), axis_types=(jax.sharding.AxisType.Explicit,))):
        x = jax.device_put(X, P("i"))
        jaxshim.shard_map(add_one, in_specs=P("i", None), out_specs=None)(ref := new_ref(x))
        assert_close(ref[...], X + 1)
        shares = jaxshim.shard_map(lambda x: lax.pcast(x, "i", to="unreduced"), out_specs=P(unreduced={"i"}))(x)
        assert_close(jax.sharding.reshard(shares, P()), X.sum(0, keepdims=True))


def test_other_bodies_still_run_op_by_op():
    f = jaxshim.shard_map(lambda x, n: x if n > 0 else -x, mesh=LINE, in_specs=(P("i"), P()), out_specs=P("i"))
    assert_close(f(X, np.int32(-1)), -X)


@since("0.8")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_auto_in_the_old_signature():
    from jax.experimental.shard_map import shard_map

    f = shard_map(lambda x: lax.psum(x, "i"), MESH, P("i"), P(), False, frozenset("j"))
    assert_close(f(X), X[:2] + X[2:])
