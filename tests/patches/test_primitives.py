"""JAX's own primitives that have no rule, or forget that an operand varies."""

import contextlib
import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import io_callback, sparse

from jaxshim._jax.releases import is_at_least
from support import AXES, W, X, Y, assert_close, assert_refused, assert_right, mapped, since

VECTOR = jax.ShapeDtypeStruct((3,), "float32")


def pallas(kernel, *operands, out=VECTOR):
    from jax.experimental import pallas

    return pallas.pallas_call(kernel, out, interpret=True)(*operands)


def multiply_kernel(a, b, out):
    out[...] = a[...] * b[...]


def batched_double(v):
    double = jax.custom_batching.custom_vmap(lambda a: 2 * a)
    double.def_vmap(lambda size, batched, a: (2 * a, True))
    return double(v)


# Each makes a varying value from x, through a primitive that needs no derivative.
SOURCES = {
    "pure_callback": lambda x, w: jax.pure_callback(np.multiply, VECTOR, w, x),
    "rng_bit_generator": lambda x, w: lax.rng_bit_generator(jnp.full(4, abs(9 * x[0]), "uint32"), (3,))[1] % 7,
    "reduce": lambda x, w: lax.reduce(w, 9 * x[0], lambda a, b: jnp.maximum(a, b), (0,)),
    "reduce_window": lambda x, w: lax.reduce_window(w, 9 * x[0], lambda a, b: jnp.maximum(a, b), (2,), (1,), "SAME"),
    "sparse": lambda x, w: sparse.BCOO((x, jnp.array([[0, 1], [1, 2], [2, 0]])), shape=(3, 3)) @ w,
    "custom_vmap": lambda x, w: batched_double(x),
    "pallas": lambda x, w: pallas(multiply_kernel, w, x),
    "searchsorted": lambda x, w: jnp.searchsorted(jnp.sort(w), x),
    "insert": lambda x, w: jnp.insert(x, 0, 0)[:3],
    "sort_beside_constant": lambda x, w: lax.sort((x, jnp.arange(3.0)))[1],
}


@pytest.mark.parametrize("name", SOURCES)
def test_result_varies_with_an_operand(name):
    source = lambda x, y, w: SOURCES[name](lax.stop_gradient(x), lax.stop_gradient(w))
    assert_right(lambda x, y, w: w * source(x, y, w))
    assert_refused(source, varies=("i",))


@pytest.mark.parametrize("name", SOURCES)
def test_result_of_replicated_operands_is_replicated(name):
    assert_right(lambda x, y, w: SOURCES[name](w, w), "jit", varies=())


@pytest.mark.parametrize("name", SOURCES)
def test_result_follows_an_operand_that_is_widened_later(name):
    def body(x, y, w):
        inner = lambda c: lax.scan(lambda _, __: (SOURCES[name](c, w).sum() + w, None), w, None, length=1)[0]
        return lax.scan(lambda c, _: ((c[0] + x, inner(c[0])), None), (w, w), None, length=2)[0][1]

    assert_right(body, "jit")
    assert_refused(body)


def test_io_callback_may_differ_on_every_device():
    body = lambda x, y, w: io_callback(np.negative, VECTOR, w)
    assert_close(jax.jit(mapped(body))(X, Y, W), np.tile(-W, (4, 1)))
    assert_refused(body, varies=("i",))


def test_named_value_under_checkpoint():
    policy = jax.checkpoint_policies.save_only_these_names("i")
    layer = jax.checkpoint(lambda a, b: jnp.sin(checkpoint_name(a * b, "i")), policy=policy)
    assert_right(lambda x, y, w: layer(x, w))
    assert_right(lambda x, y, w: layer(w, w), varies=())


def test_linear_call():
    scale = lambda a, b: jax.custom_derivatives.linear_call(lambda r, v: r * v, lambda r, g: r * g, a, b)
    assert_right(lambda x, y, w: scale(lax.stop_gradient(x), w), "jit grad" if is_at_least("0.6") else "jit")


def test_sparse_gradient():
    assert_right(lambda x, y, w: SOURCES["sparse"](x, w))


def test_constants_through_primitives_with_several_results():
    def body(x, y, w):
        values, places = lax.top_k(jnp.arange(5.0), 3)
        return x[places - 2] * values + jax.jit(lambda: lax.sort((w, jnp.ones(3))))()[0]

    assert_right(body, "eager jit grad")


@since("0.4.33")
def test_optimization_barrier():
    assert_right(lambda x, y, w: jnp.multiply(*lax.optimization_barrier((x, w))), "eager jit")


def test_debugging_leaves_types_alone():
    seen = []

    def body(x, y, w):
        jax.debug.inspect_array_sharding(x, callback=seen.append)
        return lax.cond(w[0] > 0, lambda: (jax.debug.callback(seen.append, x), w)[1], lambda: -w)

    assert_close(jax.jit(mapped(body, ()))(X, Y, W), W[None])
    jax.effects_barrier()
    assert len(seen) >= 5


def test_constant_computed_while_tracing():
    def body(x, y, w):
        with jax.ensure_compile_time_eval():
            return w * jnp.arange(5.0)[abs(x).astype(int)]

    assert_right(body)


@since("0.6.2")
@pytest.mark.parametrize(
    "call",
    [lambda out, *args: pallas(multiply_kernel, *args, out=out), lambda out, *args: jax.ffi.ffi_call("k", out)(*args)],
    ids=["pallas", "ffi"],
)
def test_axes_declared_on_a_kernels_result_win(call, request):
    like_w = lambda w: jax.ShapeDtypeStruct((3,), "float32", sharding=jax.typeof(w).sharding, **declared(jax.typeof(w)))
    declared = lambda t: {"manual_axis_type": t.manual_axis_type} if hasattr(t, "mat") else {"vma": t.vma}
    body = lambda x, y, w: call(like_w(w), w, 0 * x + 2)
    with pytest.raises(ValueError, match="require replication"):
        jax.eval_shape(mapped(lambda x, y, w: call(like_w(y), w, w), ()), X, Y, W)
    # What a Pallas kernel reads can be seen, and that wins over a declaration which is too narrow.
    is_seen = "pallas" in request.node.name
    with pytest.raises(ValueError, match="require replication") if is_seen else contextlib.nullcontext():
        assert jax.eval_shape(mapped(body, ()), X, Y, W).shape == (1, 3)


@since("0.4.38")
def test_ffi_call_varies_with_its_operands():
    ffi = jax.ffi if is_at_least("0.5") else importlib.import_module("jax.extend.ffi")
    trace = lambda body, varies: jax.make_jaxpr(mapped(body, varies))(X, Y, W)  # No such target is registered.
    call = lambda x, y, w: ffi.ffi_call("kernel", VECTOR)(w, y)
    assert trace(call, ("i",)).out_avals[0].shape == (2, 3)
    with pytest.raises(ValueError, match="require replication"):
        trace(call, ())


def test_replicated_result_of_a_call_stays_so():
    pair = jax.jit(lambda a, b: (lax.psum(a, AXES), 2 * b, a))
    assert_right(lambda x, y, w: jnp.multiply(*pair(x, w)[:2]), varies=(), collectives=True)
