import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxshim
from jaxshim._jax.releases import is_at_least
from support import AXES, LINE, MESH, W, X, Y, assert_close, assert_right, mapped


def test_shard_map_as_a_decorator():
    @jaxshim.shard_map(mesh=LINE, in_specs=P("i"), out_specs=P())
    def total(x):
        return lax.psum(x, "i") / jaxshim.axis_size("i")

    assert total.__name__ == "total"
    assert_close(total(X), X.mean(0)[None])


def test_check_can_be_turned_off():
    assert_close(mapped(lambda x, y, w: w + 0 * x, (), check_vma=False)(X, Y, W), W[None])


@pytest.mark.parametrize(
    "release, options",
    [
        ("0.6.1", {"in_specs": P("i")}),
        ("0.6.1", {"mesh": MESH}),
        ("0.4.31", {"mesh": MESH, "in_specs": None}),
        ("0.4.29", {"mesh": MESH, "in_specs": P("i"), "axis_names": {"i"}}),
    ],
)
def test_what_an_old_jax_cannot_do_names_the_release(release, options):
    if is_at_least(release):
        pytest.skip("this JAX can")
    with pytest.raises(NotImplementedError, match=f"needs JAX {release}"):
        jaxshim.shard_map(jnp.sin, out_specs=P("i"), **options)


@pytest.mark.skipif(not is_at_least("0.4.31"), reason="needs JAX 0.4.31")
def test_none_marks_static_arguments():
    f = jaxshim.shard_map(lambda text: jnp.full(1, len(text)), mesh=LINE, in_specs=None, out_specs=P("i"))
    assert_close(f("abc"), np.full(4, 3))


def test_axis_size_is_a_python_integer():
    sizes = []
    jax.jit(mapped(lambda x, y, w: sizes.extend([jaxshim.axis_size("j"), jaxshim.axis_size(AXES)]) or x))(X, Y, W)
    assert sizes == [2, 4] and type(sizes[0]) is int


def test_pvary_does_nothing_outside_shard_map():
    tree = {"a": W, "b": 1}
    assert all(jaxshim.pvary(tree, "i")[key] is tree[key] for key in tree)
    assert not jax.make_jaxpr(lambda w: jaxshim.pvary(w, AXES))(W).eqns


def test_pvary_accepts_what_already_varies():
    body = lambda x, y, w: jaxshim.pvary([x * w, y * w, jnp.sin(w)], AXES)
    assert_right(body, "eager jit grad vmap")
    assert_right(jax.jit(body))
    assert_right(lambda x, y, w: jaxshim.pvary(w, ["i"]), varies=("i",))
    assert_right(lambda x, y, w: jaxshim.pvary(w, "i"), varies=())  # It makes nothing differ.
    assert_close(mapped(lambda x, y, w: jaxshim.pvary(x, "i"), check_vma=False)(X, Y, W), X)


def test_pvary_names_an_unknown_axis():
    with pytest.raises(ValueError, match=r"\('k',\).*\('i', 'j'\)"):
        mapped(lambda x, y, w: jaxshim.pvary(w, "k"))(X, Y, W)


@pytest.mark.parametrize("check", [True, False])
def test_data_parallel_step_gives_the_same_numbers_on_every_release(check):
    def step(x, y, w):
        gradient = jax.grad(lambda w: (x @ w) ** 2)(jaxshim.pvary(w, AXES))
        return w - 0.1 * lax.pmean(gradient, AXES)

    want = W - 0.1 * (2 * (X @ W)[:, None] * X).mean(0)
    for run in (lambda f: f, jax.jit):
        assert_close(run(mapped(step, (), check_vma=check))(X, Y, W), want[None])


def test_require():
    jaxshim.require("cond-rule", "cond-axes")
    with jaxshim.disabled(), pytest.raises(jaxshim.PatchError, match="cond-.* is off"):
        jaxshim.require("cond-rule", "cond-axes")


def test_a_keyword_gets_its_parameters_spec_or_is_passed_whole():
    body = lambda x, w, scale=1.0, *, name: x * w * scale * len(name)
    f = jaxshim.shard_map(body, mesh=LINE, in_specs=(P("i"), P()), out_specs=P("i"))
    assert_close(f(w=W, x=X, name="ab", scale=W), 2 * X * W * W)
    assert_close(jax.grad(lambda scale: f(X, W, name="a", scale=scale).sum())(1.0), (X * W).sum())
    with pytest.raises(TypeError, match="multiple values"):
        f(X, x=X, name="a")
