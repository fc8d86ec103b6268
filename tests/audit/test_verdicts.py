"""Each verdict, and the places where saying can-check would be a lie."""

import functools
import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jaxshim
from programs import generate
from support import AXES, LINE, W, X, Y, assert_close, check_vma, gradient, mapped, since, unary_rule

WHOLE = P()
ONE = Mesh(np.array(jax.devices()[:1]), ("i",))


def over_i(body, out=WHOLE, check=False, mesh=LINE):
    return jaxshim.shard_map(body, mesh=mesh, in_specs=(P("i"), P()), out_specs=out, check_vma=check)


def kinds(function, *args):
    return {each.kind for each in jaxshim.audit(function, *args or (X, W)).findings}


def message(kind, function, *args):
    (found,) = [each.message for each in jaxshim.audit(function, *args or (X, W)).findings if each.kind == kind]
    return found


def shapes(*arrays):
    return [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays]


leave = unary_rule(lambda v: lax.psum(v, "i"), lambda v, g: g + 0 * v)
clip = unary_rule(lambda v: v, lambda _, g: g.clip(-3, 3))
fused = unary_rule(jnp.tanh, lambda v, g: g * (1 - jnp.tanh(v) ** 2))
megatron = lambda x, w: leave((x * w).sum())
harmless = lambda x, w: lax.psum((fused(w) * fused(x)).sum(), "i")

CALLERS = {
    "eager": lambda f: f,
    "jit": jax.jit,
    "grad": lambda f: jax.jit(jax.grad(f, 1)),
    "grad-of-jit": lambda f: jax.grad(jax.jit(f), 1),
    "remat": lambda f: jax.jit(jax.grad(jax.checkpoint(f), 1)),
    "vmap": lambda f: jax.jit(lambda x, w: jax.vmap(f, (None, 0))(x, jnp.stack([w, 2 * w]))),
    "scan": lambda f: jax.grad(lambda x, w: lax.scan(lambda c, _: (c + f(x, w), None), 0.0, None, length=2)[0], 1),
}


@pytest.mark.parametrize("caller", CALLERS.values(), ids=CALLERS)
def test_verdicts_do_not_depend_on_how_the_call_is_reached(caller):
    assert kinds(caller(over_i(harmless))) == {"can-check"}
    assert kinds(caller(over_i(megatron))) == {"wrong-gradient", "changes-with-check"}


def test_a_wrong_gradient_names_the_argument_the_factor_the_axis_and_the_cure():
    text = message("wrong-gradient", over_i(megatron))
    assert "for x, w is 1/4 of the numerical" in text and "size of 'i'" in text and "check on cures it" in text
    assert "4 times as large" in message("changes-with-check", over_i(megatron))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_wrong_gradient_with_the_check_on_along_one_of_two_axes(dtype):
    doubled = unary_rule(jnp.sin, lambda v, g: 2 * g * jnp.cos(v))
    body = lambda x, y, w: (doubled(x * w) + y).astype("float32")
    text = message("wrong-gradient", mapped(body), *[each.astype(dtype) for each in (X, Y, W)])
    assert "for x, w is 2 times" in text and "'i' or 'j'" in text


def test_a_weight_that_the_body_closes_over_is_tried_too():
    closing = lambda x, w: over_i(lambda x, _: leave(w.sum() * lax.stop_gradient(x.sum())))(x, 0)
    assert "closes over" in message("wrong-gradient", jax.jit(closing))


@pytest.mark.parametrize(
    "estimator",
    [
        unary_rule(lambda v: jnp.round(v), lambda _, g: g),
        unary_rule(jnp.sign, lambda _, g: g),
        unary_rule(lambda v: v, lambda _, g: -g),
        clip,
    ],
    ids=["round", "sign", "reversed", "clipped"],
)
def test_a_gradient_that_is_other_by_design_is_no_finding(estimator):
    assert kinds(over_i(lambda x, w: 12 * estimator(x * w), P("i"), check=True)) == set()


def test_clipping_shows_though_the_first_cotangent_is_too_small_to_clip():
    assert kinds(over_i(lambda x, w: 0.1 * x * clip(w), P("i"))) == {"changes-with-check"}


def test_a_truncated_solver_changes_though_its_gradient_is_taken_out_of_sight():
    matrix = np.diag([1.0, 4, 9]) + 0.5
    solve = lambda x, w: x * jax.scipy.sparse.linalg.bicgstab(lambda v: matrix @ v, w, maxiter=1)[0]
    assert kinds(jax.jit(over_i(solve, P("i")))) == {"changes-with-check"}


def test_an_uneven_call_keeps_its_value():
    rows = jaxshim.uneven.shard_map(lambda v: lax.pmean(v.mean(), "i"), mesh=LINE, in_specs=P("i"), out_specs=P())
    assert kinds(lambda x, w: assert_close(jax.jit(rows)(w), W.mean())) == set()


def test_a_first_call_on_zeros_does_not_decide():
    step = jax.jit(over_i(megatron))
    assert "wrong-gradient" in kinds(lambda x, w: (step(0 * x, 0 * w), step(x, w)))
    assert kinds(step, 0 * X, 0 * W) == {"not-analysed"}


def test_one_body_with_two_settings_is_tried_twice():
    def both(x, w):
        return [over_i(functools.partial(lambda x, w, n: [harmless, megatron][n](x, w), n=n))(x, w) for n in (0, 1)]

    assert kinds(both) == {"wrong-gradient", "changes-with-check"}


def test_an_eager_loop_is_not_traced_at_each_step():
    runs = []
    step = over_i(lambda x, w: runs.append(1) or lax.psum(x * w, "i"))
    assert kinds(lambda x, w: [step(x, w + n) for n in range(10)]) == {"can-check"} and len(runs) == 12


def test_effects_are_not_repeated():
    seen = []
    logged = lambda x, w: jax.debug.callback(lambda _: seen.append("debug"), w) or harmless(x, w)
    written = lambda x, w: io_callback(lambda _: seen.append("io"), None, w) or harmless(x, lax.stop_gradient(w))
    assert kinds(jax.jit(over_i(logged))) == {"can-check"} and kinds(jax.jit(over_i(written))) == {"not-analysed"}
    jax.effects_barrier()
    assert seen == ["debug"] * 4 + ["io"] * 4


@pytest.mark.parametrize("caller", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_what_may_hang_is_not_run(caller):
    looping = lambda x, w: lax.while_loop(lambda v: v.sum() < 9, lambda v: abs(v) + lax.pmax(abs(v), "i"), x)
    assert kinds(caller(lambda x, w: over_i(looping, P("i"))(x, w) + 1)) == {"may-hang"}


def test_a_backward_rule_that_may_hang_is_not_run():
    summing = unary_rule(lambda v: v, lambda _, g: lax.psum(g, "i"))
    body = lambda x, w: lax.cond(x[0, 0] > 0, summing, lambda v: v, x)
    assert "may-hang" in kinds(jax.jit(over_i(body, P("i"))))


def test_without_a_run_only_a_body_with_nothing_to_change_is_cleared():
    plain = lambda x, w: lax.psum(jax.nn.relu(x @ w).sum(), "i")
    solve = lambda x, w: jax.scipy.sparse.linalg.cg(lambda v: (1 + w * w) * v, w, maxiter=1)[0] * x
    assert kinds(over_i(plain), *shapes(X, W)) == {"can-check"}
    assert kinds(over_i(harmless), *shapes(X, W)) == kinds(over_i(solve, P("i")), *shapes(X, W)) == {"not-analysed"}


@since("0.6")
def test_an_abstract_mesh_of_many_devices():
    mesh = jax.sharding.AbstractMesh((256,), ("i",), axis_types=(jax.sharding.AxisType.Auto,))
    (finding,) = jaxshim.audit(
        over_i(lambda x, w: x.sum(), mesh=mesh), *shapes(np.ones((256, 3), "float32"), W)
    ).findings
    assert (finding.kind, finding.observed) == ("false-claim", None)


@since("0.7.1")
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_under_a_context_mesh(kind):
    with jax.set_mesh(jax.make_mesh((4,), ("i",), axis_types=(getattr(jax.sharding.AxisType, kind),))):
        found = kinds(jax.jit(over_i(megatron, mesh=None)), jax.device_put(X, P("i")), jax.device_put(W, P()))
    assert found == {"wrong-gradient", "changes-with-check"}


def test_an_axis_of_size_one_is_judged_as_a_larger_one():
    summed = unary_rule(lambda v: v, lambda _, g: lax.psum(g, "i"))
    assert kinds(over_i(lambda x, w: x.sum(), mesh=ONE)) == {"false-claim"}
    assert kinds(over_i(harmless, mesh=ONE)) == {"can-check"}
    for body in (megatron, lambda x, w: lax.psum(x * clip(w), "i"), lambda x, w: lax.psum(x * summed(w), "i")):
        found = kinds(over_i(body, mesh=ONE))
        assert found and found <= {"not-analysed", "changes-with-check"}


@check_vma
def test_a_gradient_in_the_body_on_one_device():
    step = lambda x, w: lax.pmean(jax.grad(lambda w: (x * w).sum())(w), "i")
    right = lambda x, w: lax.pmean(jax.grad(lambda w: (x * w).sum())(jaxshim.pvary(w, "i")), "i")
    assert "can-check" not in kinds(over_i(step, mesh=ONE)) and kinds(over_i(right, mesh=ONE)) == {"can-check"}


def test_two_causes_are_two_findings_with_their_leaves_by_path():
    body = lambda x, w: {"a": x.sum(), "b": [x.max() * w], "c": lax.axis_index("i") * 0, "fine": w}
    first, second = jaxshim.audit(over_i(body), X, W).findings
    assert "['a'], ['b'][0] are" in first.message and "x is split" in first.message and first.observed
    assert "result['c'] is" in second.message and second.observed is False


def test_a_refusal_with_the_check_on_is_reported_and_any_other_error_raised():
    assert kinds(over_i(lambda x, w: x.sum(), check=True)) == {"false-claim"}
    with pytest.raises(TypeError):
        jaxshim.audit(over_i(lambda x, w: x @ x, check=True), X, W)


def test_keys_integers_and_static_arguments():
    body = lambda x, key, n, name: lax.psum(fused(x) * jax.random.normal(key) * n * len(name), "i")
    f = jaxshim.shard_map(body, mesh=LINE, in_specs=(P("i"), P(), P()), out_specs=P(), check_vma=False)
    assert kinds(jax.jit(lambda *args: f(*args, name="abc")), X, jax.random.key(0), 3) == {"can-check"}


def test_the_result_prints_as_the_report_and_leaves_no_trace():
    step = jax.jit(over_i(harmless))
    before = step.lower(X, W).as_text()
    text = repr(jaxshim.audit(step, X, W))
    assert text.startswith("jaxshim audit: 1 place") and f"body: <lambda> at {__file__}" in text
    assert step.lower(X, W).as_text() == before


KINDS = ["switch", "scan", "call", "let", "jvp_rule", "backward_rule", "summing_rule", "psum", "gather", "gradient"]


@pytest.mark.parametrize("seed", range(int(os.environ.get("PROPERTY_SEEDS", 6))))
def test_no_verdict_disagrees_with_turning_the_check_on(seed):
    program = generate(seed, KINDS)
    varies = random.Random(seed).choice([AXES, program.varies, program.varies[1:]])
    off, on = (mapped(program.body, varies, check_vma=check) for check in (False, True))
    found = kinds(jax.jit(gradient(off)), X, Y, W)
    if "may-hang" in found:
        pytest.skip("it cannot be run")
    run = lambda f: jax.jit(lambda *args: (f(*args), gradient(f)(*args)))(X, Y, W)
    try:
        assert_close(run(on), run(off), 1e-3)
    except (AssertionError, ValueError):
        assert found and "can-check" not in found
    else:
        assert found == {"can-check"}
