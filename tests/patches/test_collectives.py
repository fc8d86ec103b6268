import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxshim
from support import AXES, LINE, W, X, assert_close, assert_right

GROUPS = [[0, 2], [1, 3]]


def test_sum_of_partly_and_wholly_replicated_values():
    body = lambda x, y, w: lax.psum(y * w, AXES) + lax.psum(w, "i") + lax.pmean(lax.pmean(x, "j"), AXES)
    assert_right(body, "eager jit grad vmap", varies=(), collectives=True)


def test_pmax_and_pmin():
    body = lambda x, y, w: lax.pmax(x, AXES) + lax.pmin(y, AXES) + lax.pmax(w, "j")
    assert_right(body, "eager jit", varies=(), collectives=True)


def test_permutation_of_a_replicated_value():
    assert_right(lambda x, y, w: x * lax.ppermute(w * y, "j", [(0, 1), (1, 0)]), collectives=True)


@pytest.mark.parametrize("reduction, combine", [(lax.psum, np.add), (lax.pmax, np.maximum), (lax.pmin, np.minimum)])
def test_result_within_groups_varies(reduction, combine):
    def over(out_specs):
        body = lambda x: reduction(x, "i", axis_index_groups=GROUPS)
        return jaxshim.shard_map(body, mesh=LINE, in_specs=P("i"), out_specs=out_specs)

    assert_close(over(P("i"))(X), np.tile(combine(X[:2], X[2:]), (2, 1)))
    with pytest.raises(ValueError, match="require replication"):
        over(P())(X)


def test_gradient_of_a_sum_within_groups():
    body = lambda x, w: x * lax.psum(x * w, "i", axis_index_groups=GROUPS)
    f = jaxshim.shard_map(body, mesh=LINE, in_specs=(P("i"), P()), out_specs=P("i"))
    plain = lambda x, w: x * jax.numpy.tile((x[:2] + x[2:]) * w, (2, 1))
    gradient = lambda f: jax.jit(jax.grad(lambda x, w: (f(x, w) ** 2).sum(), (0, 1)))(X, W)
    assert_close(gradient(f), gradient(plain))


def test_pmax_of_negative_floats_beside_integers():
    body = lambda x, y, w: lax.pmax((-abs(x), (9 * y).astype(int)), AXES)
    assert_right(body, "eager jit", varies=(), collectives=True)


@pytest.mark.parametrize("check", [True, False])
def test_derivatives_of_pmax_and_pmin_share_ties(check):
    x = np.array([1.0, 3.0, 3.0, 2.0], "float32")
    body = lambda x, w: lax.pmax(x * w, "i") ** 2 * x + lax.pmin(w, "i")
    f = jaxshim.shard_map(body, mesh=LINE, in_specs=(P("i"), P()), out_specs=P("i"), check_vma=check)
    plain = lambda x, w: (x * w).max() ** 2 * x + w
    for derivative in (lambda f: jax.grad(f, (0, 1)), lambda f: jax.grad(jax.grad(f, 1), 1)):
        got, want = (jax.jit(derivative(lambda *args, f=f: f(*args).sum()))(x, 2.0) for f in (f, plain))
        assert_close(got, want)


def test_one_sum_of_a_loss_and_a_count():
    body = lambda x, y, w: jnp.divide(*lax.psum((x * w, (x > 0) + 1.0), "i"))
    assert_right(body, collectives=True, plain=lambda x, y, w: lax.psum(x * w, "i") / lax.psum((x > 0) + 1.0, "i"))


def test_one_mean_of_a_loss_and_its_metrics():
    body = lambda x, y, w: lax.pmean((x * w, x > 0, y * w), "i")[0]
    assert_right(body, "grad eager-grad remat", collectives=True, plain=lambda x, y, w: lax.pmean(x * w, "i"))
