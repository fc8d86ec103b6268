"""Partly manual meshes, nested shard_map, and the check turned off."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxshim
from support import MESH, W, X, Y, assert_close, mapped, since

ROWS = np.concatenate([Y, Y[::-1] + 0.1], axis=1)


def branch_and_loop(v, w):
    total = lax.scan(lambda c, _: (c + v * w[0], None), jnp.zeros_like(v, shape=v.shape) * 0, None, length=2)[0]
    return lax.cond(v[0, 0] > 0, lambda: total * w[1], lambda: total + w[2])


def value_and_gradient(f, x):
    return jax.jit(jax.value_and_grad(lambda x, w: (f(x, w) ** 2).sum(), (0, 1)))(x, W)


@since("0.4.29")
def test_scan_on_a_partly_manual_mesh():
    body = lambda v, w: lax.scan(lambda c, _: (c + v * w[0], None), v, None, length=2)[0]
    f = jaxshim.shard_map(body, mesh=MESH, in_specs=(P("i"), P()), out_specs=P("i"), axis_names={"i"})
    assert_close(f(ROWS, W), ROWS * (1 + 2 * W[0]))


@since("0.4.31")  # Earlier, XLA cannot compile a cond on such a mesh.
def test_partly_manual_mesh():
    f = jaxshim.shard_map(branch_and_loop, mesh=MESH, in_specs=(P("i"), P()), out_specs=P("i"), axis_names={"i"})
    plain = lambda x, w: jnp.concatenate([branch_and_loop(row[None], w) for row in x])
    assert_close(f(ROWS, W), plain(ROWS, W))
    assert_close(value_and_gradient(f, ROWS), value_and_gradient(plain, ROWS))


@since("0.6.1")
@pytest.mark.parametrize("inner_check", [True, False])
def test_nested_shard_map(inner_check):
    def outer(out_specs):
        specs = {"in_specs": (P(None, "j"), P()), "out_specs": P(None, "j")}
        inner = jaxshim.shard_map(branch_and_loop, axis_names={"j"}, check_vma=inner_check, **specs)
        return jaxshim.shard_map(inner, mesh=MESH, in_specs=(P("i"), P()), out_specs=out_specs, axis_names={"i"})

    plain = lambda x, w: jnp.block([[branch_and_loop(part[None], w) for part in (row[:3], row[3:])] for row in x])
    assert_close(jax.jit(outer(P("i")))(ROWS, W), plain(ROWS, W))
    with pytest.raises(ValueError, match="require replication"):
        jax.jit(outer(P()))(ROWS, W)
    for transform in (lambda f: f, jax.checkpoint):
        assert_close(value_and_gradient(transform(outer(P("i"))), ROWS), value_and_gradient(plain, ROWS))


def test_with_the_check_off_nothing_changes():
    body = lambda x, y, w: lax.cond(x[0] > 0, lambda: w * x, lambda: w)
    trace = lambda: str(jax.make_jaxpr(jax.grad(lambda w: mapped(body, check_vma=False)(X, Y, w).sum()))(W))
    patched = trace()
    with jaxshim.disabled():
        assert trace() == patched


@since("0.6")
@pytest.mark.parametrize("row", [branch_and_loop, lambda v, w: jax.nn.relu(v * w)])
def test_vmap_along_another_axis_of_the_mesh(row):
    body = lambda v, w: (row(v, w), lax.psum(v.sum() * w, "i"), jnp.sin(w))
    f = jaxshim.shard_map(body, mesh=MESH, in_specs=(P("i"), P()), out_specs=(P("i"), P(), P()))
    plain = lambda x, w: (jnp.concatenate([row(v[None], w) for v in x]), x.sum() * w, jnp.sin(w))
    loss = lambda f: lambda x, w: sum((each**2).sum() for each in f(x, w))
    outer = lambda f, **options: jax.jit(jax.value_and_grad(loss(jax.vmap(f, (0, None), **options)), (0, 1)))
    inner = lambda f, **options: jax.jit(jax.vmap(jax.grad(loss(f), (0, 1)), (0, None), **options))
    for gradient in (outer, inner):
        assert_close(gradient(f, spmd_axis_name="j")(X.reshape(2, 2, 3), W), gradient(plain)(X.reshape(2, 2, 3), W))
