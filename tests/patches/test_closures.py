"""A value that the body closes over means what it would as an argument with `P()`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxshim
from jaxshim._jax.releases import is_at_least
from support import MESH, W, X, assert_close, since

BODIES = {
    "product": lambda row, w, key: row * w + jnp.zeros_like(w),
    "mask": lambda row, w, key: jax.vmap(lambda a: jnp.sum(a * w, where=w > 0))(row),
    "carry": lambda row, w, key: lax.scan(lambda c, a: (c * a + row, None), w, w)[0],
    "operand of a cond": lambda row, w, key: lax.cond(row[0] > 0, lambda w: w * row, lambda w: w, w),
    "key": lambda row, w, key: row * w * jax.random.normal(jax.random.fold_in(key, 3), (3,)),
}


@since("0.6.2")
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("name", BODIES)
def test_array_that_is_placed_on_the_mesh(name, kind):
    body, key = BODIES[name], jax.random.key(0)
    both = lambda f: jax.jit(jax.value_and_grad(lambda *args: jnp.sin(f(*args)).sum()))
    want = both(lambda w, x, key: lax.map(lambda row: body(row, w, key), x))(W, X, key)
    mesh = jax.make_mesh((4,), ("i",), axis_types=(getattr(jax.sharding.AxisType, kind),))
    w, x, key = (jax.device_put(a, NamedSharding(mesh, spec)) for a, spec in [(W, P()), (X, P("i")), (key, P())])
    f = lambda w, x, key: jaxshim.shard_map(lambda x: body(x[0], w, key)[None], in_specs=P("i"), out_specs=P("i"))(x)
    with (jax.set_mesh if is_at_least("0.7.1") else jax.sharding.use_mesh)(mesh):
        assert_close(both(f)(w, x, key), want)
        assert_close(jax.jit(lambda x: jnp.sin(f(w, x, key)).sum())(x), want[0])


STEPS = {
    "product": lambda x, w: jnp.sin(x * w),
    "loop": lambda x, w: lax.scan(lambda c, _: (jnp.sin(c * w + x), None), jnp.zeros(2), None, length=2)[0],
    "branch": lambda x, w: lax.cond(x[0] > 2, lambda: w * x, lambda: jnp.cos(w) * x * x),
}


@pytest.mark.parametrize("batched", [0, 1])
@pytest.mark.parametrize("name", STEPS)
def test_vmap_on_a_mesh_axis(name, batched):
    """The body closes over w, which is batched or not."""
    rows, step = np.arange(1, 9, dtype="float32").reshape(2, 4), STEPS[name]
    args, axes = [(rows, 0.3), (rows[0], np.array([0.3, 0.6], "float32"))][batched], [(0, None), (None, 0)][batched]
    f = lambda x, w: jaxshim.shard_map(lambda x: step(x, w), mesh=MESH, in_specs=P("j"), out_specs=P("j"))(x)
    sharded = jax.vmap(f, axes, spmd_axis_name="i")
    plain = jax.vmap(lambda x, w: jax.vmap(step, (0, None))(x.reshape(2, 2), w).ravel(), axes)
    slope = lambda f, n: jax.jit(jax.value_and_grad(lambda *args: (f(*args) ** 2).sum(), n))(*args)
    assert_close(slope(sharded, batched), slope(plain, batched))
    if is_at_least("0.4.36"):
        assert_close(slope(sharded, 1 - batched), slope(plain, 1 - batched))
    else:
        with pytest.raises(ValueError, match="Broadcast that operand"):
            slope(sharded, 1 - batched)
