"""True claims of replication are accepted, and false ones are explained."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jaxshim
from support import AXES, LINE, MODES, W, X, Y, assert_close, assert_refused, assert_right, mapped, sums

everything = lambda x: lax.all_gather(lax.all_gather(x, "j"), "i").ravel()[::4]
PROVEN = {
    "gather": lambda x, y, w: everything(x) * w,
    "loop": lambda x, y, w: lax.scan(lambda c, a: (jnp.sin(c * a), None), w, everything(x))[0],
    "predicate": lambda x, y, w: lax.cond(everything(x)[0] > 0, lambda: w * w, lambda: w),
    "gather in a loop": lambda x, y, w: lax.fori_loop(0, 2, lambda _, c: everything(c * x), w),
    "ring of equal values": lambda x, y, w: lax.ppermute(everything(x), "i", [(0, 1), (1, 0)]),
}


@pytest.mark.parametrize("name", PROVEN)
def test_proven(name):
    assert_right(PROVEN[name], "eager jit grad", varies=(), collectives=True)


UNPROVEN = {
    "one axis of two": lambda x, y, w: lax.all_gather(x, "i"),
    "groups": lambda x, y, w: lax.all_gather(y, "i", axis_index_groups=[[0], [1]]),
    "broken ring": lambda x, y, w: lax.ppermute(w, "i", [(0, 1)]),
    "own row": lambda x, y, w: lax.all_gather(y, "i")[lax.axis_index("i")],
    "later step": lambda x, y, w: lax.fori_loop(0, 2, lambda _, c: (c[1], x), (everything(x),) * 2)[0],
}


@pytest.mark.parametrize("name", UNPROVEN)
def test_unproven(name):
    assert_refused(UNPROVEN[name], modes="eager jit grad")


def test_axis_of_size_one():
    mesh = Mesh(np.reshape(jax.devices(), (4, 1)), AXES)
    f = jaxshim.shard_map(jnp.sin, mesh=mesh, in_specs=P(*AXES), out_specs=P("i"))
    assert_close(jax.jit(jax.grad(lambda x: f(x).sum()))(X), np.cos(X))


def test_gradient_of_a_gather_has_no_all_reduce():
    f = jaxshim.shard_map(lambda x: lax.all_gather(x, "i", tiled=True), mesh=LINE, in_specs=P("i"), out_specs=P())
    assert not [eqn for eqn in sums(jax.make_jaxpr(jax.grad(lambda x: f(x).sum()))(X)) if "scatter" not in str(eqn)]


def from_a_predicate(x, y, w):
    is_positive = y[0] > 0
    chosen = lax.cond(is_positive, lambda: w, lambda: -w)
    return {"fine": w, "chosen": jnp.sin(chosen)}


@pytest.mark.parametrize("mode", ["eager", "jit", "grad", "eager-grad", "vmap"])
def test_refusal_names_the_result_the_axis_the_lines_and_a_fix(mode):
    first = from_a_predicate.__code__.co_firstlineno
    with pytest.raises(ValueError, match="require replication") as caught:
        MODES[mode](mapped(from_a_predicate, ()))(X, Y, W)
    message = str(caught.value)
    assert "['chosen']" in message and "fine" not in message and "'i'" in message and "'j'" not in message
    assert f"test_claims.py:{first + 2}: it decides the branch" in message and "lax.pmax" in message
    assert "check_vma=False" not in message and "check_rep=False" not in message
