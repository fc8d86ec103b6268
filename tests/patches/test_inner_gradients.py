"""A gradient inside the body gives what it would with the check off, or what its claim needs, or is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxshim
from support import LINE, assert_close, check_rep, check_vma, twice

ROWS = np.array([1.0, 2.0, 3.0, 4.0], "float32")
WAYS = {
    "eager": lambda f: f,
    "jit": jax.jit,
    "grad": lambda f: lambda x, w: jax.vjp(f, x, w)[0],
}


def run(body, out_specs, way="jit"):
    return WAYS[way](jaxshim.shard_map(body, mesh=LINE, in_specs=(P("i"), P()), out_specs=out_specs))(ROWS, 1.0)


def own(x, w):
    return jax.grad(lambda w: (w * x).sum())(w)


def in_a_loop(body):
    return lambda x, w: twice(lambda w: body(x, w), w)


AMBIGUOUS = {
    "mean of the gradient": (lambda x, w: lax.pmean(own(x, w), "i"), P()),
    "in a jitted helper": (lambda x, w: lax.pmean(jax.jit(own)(x, w), "i"), P()),
    "in a loop": (in_a_loop(lambda x, w: w - lax.pmean(own(x, w), "i")), P()),
    "returned sharded": (lambda x, w: own(x, w)[None], P("i")),
    "for each example": (lambda x, w: jax.vmap(own, (0, None))(x, w), P("i")),
    "in a branch": (lambda x, w: lax.cond(x[0] > 2, lambda: own(x, w), lambda: w)[None], P("i")),
}


@check_vma
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", AMBIGUOUS)
def test_ambiguous_gradient_is_refused(name, way):
    line = own.__code__.co_firstlineno + 1
    with pytest.raises(ValueError, match=rf"(?s)test_inner_gradients.py:{line} .*'i'.*pmean.*pvary"):
        run(*AMBIGUOUS[name], way)


@check_vma
def test_toggle_gives_stock_jaxs_sum():
    with jaxshim.disabled("ambiguous-gradients"):
        assert run(*AMBIGUOUS["mean of the gradient"]) == ROWS.sum()


@check_vma
@pytest.mark.parametrize("way", WAYS)
def test_sum_that_the_claim_needs_runs(way):
    step = lambda x, w: w - own(x, w)
    assert run(step, P(), way) == -9 and run(in_a_loop(step), P(), way) == -19


CLEAR = {
    "pvary": lambda x, w: lax.pmean(own(x, jaxshim.pvary(w, "i")), "i"),
    "replicated loss": lambda x, w: lax.pmean(jax.grad(lambda w: lax.pmean((w * x).sum(), "i"))(w), "i"),
    "gathered weights": lambda x, w: lax.pmean(own(x, lax.all_gather(w, "i")[0]), "i"),
    "unused gradient": lambda x, w: (own(x, w), lax.pmean(x[0], "i"))[1],
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", CLEAR)
def test_step_that_says_what_it_means_runs_on_every_release(name, way):
    assert run(CLEAR[name], P(), way) == 2.5


@check_rep
def test_psum_in_the_loss_is_refused_where_it_would_give_other_numbers():
    body = lambda x, w: jax.grad(lambda x: lax.psum((x * x).sum(), "i"))(x)
    with pytest.raises(ValueError, match="counts once for each device"):
        run(body, P("i"))


def test_the_fix_for_that_gives_the_same_numbers_everywhere():
    loss = lambda x: jaxshim.pvary(lax.psum((x * x).sum(), "i") ** 2, "i") / jaxshim.axis_size("i")
    assert_close(run(lambda x, w: jax.grad(loss)(x), P("i")), jax.grad(lambda x: (x * x).sum() ** 2)(ROWS))


def newton_step(reduce):
    """It is not linear in the gradient, so a pmean of its result would be wrong."""
    return lambda x, w: w - 1 / reduce(jax.grad(lambda w: lax.pmean((w * x).sum(), "i"))(w))


@check_rep
def test_false_claim_on_a_gradient_is_told_to_average_the_gradient():
    with pytest.raises(ValueError, match=r"own gradient at \S*test_inner_gradients.py:\d+.*lax.pmean\(gradient, 'i'\)"):
        run(newton_step(lambda g: g), P())


def test_that_advice_gives_the_right_number_everywhere():
    assert_close(run(newton_step(lambda g: lax.pmean(g, "i")), P()), 1 - 1 / ROWS.mean())


def test_descent_from_a_constant_is_each_devices_own_or_refused():
    def body(x, w):
        step = lambda z, _: (z - 0.5 * jax.grad(lambda z: ((z - x) ** 2).sum() / 2)(z) + 0 * x, None)
        return lax.scan(step, jnp.zeros(1), None, length=2)[0]

    assert_close(run(body, P("i")), 0.75 * ROWS)
