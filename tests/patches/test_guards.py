"""Each refusal, told from the others by its words, and the fixes that the messages propose."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxshim
from support import AXES, MESH, W, X, Y, assert_right, check_vma, gradient, mapped, rule, unary_rule


def on_identity(backward):
    return unary_rule(lambda v: v, backward)


def in_a_varying_branch(f):
    """The rule cannot move out, since it stands in a loop."""
    looped = lambda w: lax.scan(lambda c, _: (f(c), c), w, None, length=2)[1].sum(0)
    return lambda x, y, w: lax.cond(
        x[0] > 0, lambda: lax.scan(lambda c, _: (c * f(w) + looped(w), None), x, None, length=2)[0], lambda: x
    )


product = lambda a, b: a * b
slope_in_w = lambda x, w: jax.grad(lambda w: (x * w).sum())(w)
spread = lambda v: jaxshim.pvary(v, AXES)

RULES = {
    "psum at .* is ambiguous": lambda x, y, w: x * on_identity(lambda _, g: lax.psum(g, "i"))(w),
    "needs the summed cotangent for": in_a_varying_branch(on_identity(lambda _, g: jnp.tanh(g))),
    "combines the summed cotangent": in_a_varying_branch(on_identity(lambda v, g: g + v)),
    "does not depend on the one that it takes": in_a_varying_branch(on_identity(lambda v, _: jnp.cos(v))),
    "collective to a cotangent that has not been summed": in_a_varying_branch(
        on_identity(lambda _, g: lax.pmean(g, "i"))
    ),
    "has summed itself": lambda x, y, w: rule(product, lambda s, g: (g * s[1], lax.all_gather(g * s[0], AXES).sum(0)))(
        x, w
    ),
}
RULES_WITH_TYPES = {
    "saved a gradient that is summed": lambda x, y, w: rule(product, lambda s, g: (g, g * s), save=slope_in_w)(x, w),
    "summed again": lambda x, y, w: x * on_identity(lambda _, g: lax.psum(g, AXES))(y * x),
}


def refused(message, function):
    with pytest.raises(ValueError, match=rf"(?s)(?=.*test_guards.py:\d+)(?=.*JAXSHIM_DISABLE=)(?=.*{message})"):
        jax.make_jaxpr(function)(X, Y, W)


@pytest.mark.parametrize("message", [*RULES, *(pytest.param(each, marks=check_vma) for each in RULES_WITH_TYPES)])
def test_backward_rules(message):
    refused(message, gradient(mapped({**RULES, **RULES_WITH_TYPES}[message])))


def test_pvary_on_the_operand_is_the_fix():
    bounded = on_identity(lambda _, g: jnp.tanh(g))
    assert_right(in_a_varying_branch(lambda v: bounded(spread(v))), "grad")


def test_a_masking_rule_is_linear_and_needs_no_fix():
    assert_right(in_a_varying_branch(rule(jax.nn.relu, lambda s, g: (jnp.where(s[0] > 0, g, 0),))), "grad")


def test_a_rule_that_communicates_before_a_proven_claim():
    own_part = lambda _, g: (lax.dynamic_index_in_dim(g, lax.axis_index("j"), keepdims=False),)
    gather = rule(lambda v: lax.all_gather(v, "j"), own_part)
    refused("may expect the whole cotangent", gradient(mapped(lambda x, y, w: gather(x), ("i",))))
    assert_right(lambda x, y, w: lax.all_gather(x, "j"), "grad", ("i",), collectives=True)


GRADIENTS = {
    "valid either way": lambda x, y, w: slope_in_w(x, w),
    "a second time": lambda x, y, w: lax.pmean(slope_in_w(x, w), AXES),
    "only through a predicate": lambda x, y, w: slope_in_w(x, lax.cond(x[0] > 0, jnp.sin, jnp.cos, w)),
}
CALLS = {
    "direct": lambda f: f,
    "vmap of jit": lambda f: lambda x, y, w: jax.vmap(jax.jit(f), (None, None, 0))(x, y, w[None])[0],
}


@check_vma
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize("message", GRADIENTS)
def test_ambiguous_gradients(message, call):
    refused(message, mapped(call(GRADIENTS[message])))


def test_a_saved_pullback_around_a_rule_with_a_branch_is_not_ambiguous():
    chosen = lambda x, w: lax.cond(x[0] > 0, jnp.sin, jnp.cos, w)
    inner = rule(chosen, lambda saved, g: jax.vjp(chosen, *saved)[1](g))
    outer = jax.custom_vjp(inner)
    outer.defvjp(lambda *args: jax.vjp(inner, *args), lambda pullback, g: pullback(g))
    assert_right(lambda x, y, w: outer(x, w), "grad", plain=lambda x, y, w: chosen(x, w))


def test_the_fixes_for_an_ambiguous_gradient():
    assert_right(lambda x, y, w: slope_in_w(x, spread(w)))
    assert_right(lambda x, y, w: lax.pmean(slope_in_w(x, spread(w)), AXES), varies=(), collectives=True)


def test_the_fixes_for_a_false_claim():
    chosen = lambda flag, w: lax.cond(flag, jnp.sin, jnp.cos, w)
    for reduce in (lax.pmin, lax.pmax):
        assert_right(lambda x, y, w, reduce=reduce: chosen(reduce(x[0] > 0, AXES), w), varies=(), collectives=True)
    assert_right(lambda x, y, w: lax.pmax(w + 0 * lax.axis_index("i"), "i"), "jit", (), collectives=True)


def test_a_solve_that_has_no_clear_transpose():
    def body(x, y, w):
        operator = lambda v: 4 * v + lax.all_gather(x[0] * v, AXES).sum(0)
        return x * jax.scipy.sparse.linalg.gmres(operator, w, solve_method="incremental")[0]

    refused("has no clear gradient", gradient(mapped(body)))


def test_a_collective_along_the_axis_of_a_split_batch():
    mean = jaxshim.shard_map(lambda v: lax.pmean(v, "i"), mesh=MESH, in_specs=P("j"), out_specs=P("j"))
    refused("would mix the examples", lambda x, y, w: jax.vmap(mean, spmd_axis_name="i")(x[:, :2]))


def test_an_adaptive_solver_whose_backward_rule_widens_its_loop():
    diffrax = pytest.importorskip("diffrax")

    def body(x, y, w):
        term, controller = diffrax.ODETerm(lambda t, v, w: jnp.sin(v) - w * v), diffrax.PIDController(1e-4, 1e-4)
        options = {"stepsize_controller": controller, "max_steps": 32}
        return diffrax.diffeqsolve(term, diffrax.Bosh3(), 0.0, 1.0, 0.1, x, w, **options).ys[-1]

    assert_right(body, "grad", tolerance=1e-3)


AT_A_WIDENED_CARRY = {
    "linear_transpose": lambda x, v: jax.linear_transpose(lambda u: x * jnp.cumsum(u), v)(x)[0],
    "from a struct": lambda x, v: jax.linear_transpose(jnp.cumsum, jax.ShapeDtypeStruct((3,), "float32"))(v)[0],
    "grad of grad": lambda x, v: jax.grad(lambda u: (jax.grad(lambda t: jnp.sin(t * x).sum())(u) ** 2).sum())(v),
    "jvp of grad": lambda x, v: jax.jvp(jax.grad(lambda u: jnp.sin(u * x).sum()), [v], [x * v])[1],
    "linearized grad": lambda x, v: jax.linearize(jax.grad(lambda u: jnp.sin(u * x).sum()), v)[1](v),
}


@pytest.mark.parametrize("slope", AT_A_WIDENED_CARRY.values(), ids=AT_A_WIDENED_CARRY)
def test_derivatives_at_a_widened_carry_need_no_refusal(slope):
    assert_right(lambda x, y, w: lax.scan(lambda v, _: (v + 0.1 * x * slope(x, v), None), w, None, length=2)[0])
