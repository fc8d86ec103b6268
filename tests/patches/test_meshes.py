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


@since("0.6.1")
@pytest.mark.parametrize("outer, inner", ["ij", "ji"])
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_nested_body_with_replicated_values_and_indices(outer, inner, transform):
    def body(x, w):
        place = 2 * lax.axis_index(outer) + lax.axis_index(inner)
        return jax.nn.relu(x * w) + place, lax.psum(x * w, (outer, inner)), w * w

    def plain(x, w):
        return jax.nn.relu(x * w) + jnp.arange(4)[:, None], (x * w).sum(0, keepdims=True), w * w

    f = body
    for axis, mesh in ((inner, None), (outer, MESH)):
        specs = {"in_specs": (P(axis), P()), "out_specs": (P(axis), P(), P())}
        f = jaxshim.shard_map(f, mesh=mesh, axis_names={axis}, **specs)
    both = lambda f: jax.value_and_grad(lambda x, w: sum(jnp.sin(each).sum() for each in f(x, w)), (0, 1))
    assert_close(transform(both(f))(X, W), both(plain)(X, W))


def nested(body, inner_check=True):
    return jaxshim.shard_map(body, in_specs=P("j"), out_specs=P("j"), axis_names={"j"}, check_vma=inner_check)


def partly_manual(body, out_specs, check=True):
    return jaxshim.shard_map(
        body, mesh=MESH, in_specs=(P("i"), P()), out_specs=out_specs, axis_names={"i"}, check_vma=check
    )


@since("0.6.1")
@pytest.mark.parametrize("check, inner_check", [(True, False), (False, True), (False, False)])
def test_eager_nested_call_with_a_check_off(check, inner_check):
    f = partly_manual(lambda x, w: nested(lambda v: v * w, inner_check)(x), P("i"), check)
    assert_close(f(X, W), X * W)
    assert_close(jax.grad(lambda w: f(X, w).sum())(W), X.sum(0))


@since("0.7")  # Earlier, XLA aborts on an all_gather on such a mesh.
def test_eager_analysis_sees_through_a_nested_call():
    gathered = partly_manual(lambda x, w: nested(jnp.sin)(lax.all_gather(x, "i", tiled=True)), P())
    assert_close(gathered(X, W), np.sin(X))
    slope = lambda x, w: jax.grad(lambda w: (x * w).sum())(w)
    with pytest.raises(ValueError, match="ambiguous"):
        partly_manual(lambda x, w: nested(jnp.sin)(x * slope(x, w)), P("i"))(X, W)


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
