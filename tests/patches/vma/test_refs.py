import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxshim
from jaxshim._engine.patch import Releases
from jaxshim._vma.refs import new_ref
from support import LINE, W, X, assert_refused, assert_right, since

pytestmark = since("0.7.1")


def assign(ref, value):
    ref[...] = value


WRITERS = {
    "varying value": lambda ref, x: assign(ref, ref[...] * x),
    "varying index": lambda ref, x: ref.__setitem__((x[0] > 0).astype(int), 5.0),
    "cond": lambda ref, x: lax.cond(x[0] > 0, lambda: assign(ref, -ref[...]), lambda: None),
    "cond operand": lambda ref, x: lax.cond(x[0] > 0, lambda r: assign(r, 2 * r[...]), lambda r: None, ref),
    "scan": lambda ref, x: lax.scan(lambda _, a: (assign(ref, ref[...] * a), None), None, x),
    "jit": jax.jit(lambda ref, x: assign(ref, ref[...] + x)),
    "cond in scan": lambda ref, x: lax.scan(lambda _, a: (WRITERS["cond"](ref, a[None]), None), None, x),
    "while": lambda ref, x: lax.fori_loop(0, (2 * abs(x[0])).astype(int), lambda *_: assign(ref, 2 * ref[...]), None),
}


# What each writer leaves in the ref, worked out without one.
CONTENTS = {
    "varying value": lambda w, x: w * x,
    "varying index": lambda w, x: w.at[(x[0] > 0).astype(int)].set(5.0),
    "cond": lambda w, x: jnp.where(x[0] > 0, -w, w),
    "cond operand": lambda w, x: jnp.where(x[0] > 0, 2 * w, w),
    "scan": lambda w, x: w * x.prod(),
    "jit": lambda w, x: w + x,
    "cond in scan": lambda w, x: w * jnp.where(x > 0, -1, 1).prod(),
    "while": lambda w, x: w * 2 ** (2 * abs(x[0])).astype(int),
}


# There JAX fails at the gradient without shard_map too.
WITHOUT_GRADIENT = {
    "cond": Releases("0.7.1", "0.8.1"),
    "cond operand": Releases("0.7.1", "0.8.1"),
    "varying index": Releases("0.8.1", "0.11"),
    "cond in scan": Releases("0.7.1", "0.12.2"),
    "while": Releases("0.7.1"),
}


def modes(name):
    return "jit" if name in WITHOUT_GRADIENT and WITHOUT_GRADIENT[name].include(jax.__version__) else "jit grad"


@pytest.mark.parametrize("name", WRITERS)
def test_written_ref_varies(name):
    def body(x, y, w):
        ref = new_ref(w)
        before = ref[...]
        WRITERS[name](ref, x)
        return before, ref[...]

    plain = lambda x, y, w: (w, CONTENTS[name](w, x))
    assert_right(body, modes(name), plain=plain)
    assert_right(lambda *args: body(*args)[0], "jit", varies=())
    assert_refused(lambda *args: body(*args)[1], varies=("i",))


def test_ref_that_is_only_read_stays_replicated():
    def body(x, y, w):
        ref = new_ref(w)
        return ref[...], lax.cond(x[0] > 0, lambda: ref[...] * x, lambda: x) * ref[(x[1] > 1).astype(int)]

    plain = lambda x, y, w: (w, jnp.where(x[0] > 0, w * x, x) * w[(x[1] > 1).astype(int)])
    assert_right(body, modes("only read"), plain=plain)
    assert_right(lambda *args: body(*args)[0], "jit", varies=())


def test_one_ref_widens_another():
    def body(x, y, w):
        first, second = new_ref(w), new_ref(w)
        lax.fori_loop(0, 2, lambda *_: assign(second, first[...]) or assign(first, y), None)
        return second[...]

    assert_right(body, "jit", varies=("i",))
    assert_refused(body)


def test_replicated_ref_from_outside_cannot_be_given_varying_contents():
    write = jaxshim.shard_map(WRITERS["cond"], mesh=LINE, in_specs=(P(), P("i")), out_specs=None)

    def program(x):
        write(ref := new_ref(jnp.asarray(W)), x)
        return ref[...]

    with pytest.raises(ValueError, match="require replication"):
        jax.jit(program)(X[:, 0])


def test_widened_ref_leaks_no_tracer():
    def body(x, y, w):
        WRITERS["varying value"](ref := new_ref(w), x)
        return ref[...]

    with jax.checking_leaks():
        assert_right(body, "jit", plain=lambda x, y, w: w * x)


@since("0.7.2")
def test_transformations_of_a_ref_that_starts_from_a_constant():
    def body(x, y, w):
        ref = new_ref(jnp.zeros(3))
        ref[...] = jnp.sin(w * x)
        return ref[...]

    assert_right(body, "grad grad-of-jit vmap", plain=lambda x, y, w: jnp.sin(w * x))
