"""Primitives that a library defines, long after the import."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax._src import core, effects
from jax.interpreters import ad, batching, mlir

import jaxshim
from support import AXES, MODES, W, X, Y, assert_close, assert_refused, assert_right, check_vma, mapped, reference


def forgetful(first, *rest, **params):
    return core.ShapedArray(first.shape, first.dtype)


def define(name, function, abstract_eval=forgetful):
    primitive = core.Primitive(name)
    primitive.def_impl(function)
    primitive.def_abstract_eval(abstract_eval)
    mlir.register_lowering(primitive, mlir.lower_fun(function, multiple_results=False))
    return primitive


def all_reduce(**options):
    return define("all_reduce", lambda a, *, over: lax.psum(a, over), **options)


@pytest.mark.parametrize("abstract_eval", [forgetful, lambda first, second: first])
def test_gradient_has_its_sum(abstract_eval):
    product = define("product", jnp.multiply, abstract_eval)
    ad.defjvp(product, lambda t, a, b: product.bind(t, b), lambda t, a, b: product.bind(t, a))
    ad.primitive_transposes[product] = lambda g, a, b: (product.bind(g, b), None)
    assert_right(lambda x, y, w: product.bind(w, x), "eager jit grad")
    assert_right(lambda x, y, w: product.bind(w, y), varies=("i",))
    assert_refused(lambda x, y, w: product.bind(w, x), varies=("i",))


def test_name_shared_with_one_of_jaxs_gets_no_special_rule():
    impostor = define("cond", jnp.add)
    batching.defvectorized(impostor)
    assert_right(lambda x, y, w: impostor.bind(w, x), "jit")


def test_one_that_names_an_axis_varies_along_it():
    offset = define("offset", lambda a, *, axis_name: a + lax.axis_index(axis_name))
    body = lambda x, y, w: offset.bind(w, axis_name="j")
    assert_close(jax.jit(mapped(body, ("j",)))(X, Y, W), jnp.stack([W, W + 1]))
    assert_refused(body)


def test_one_that_holds_a_jaxpr_varies_along_the_axes_named_in_it():
    call = define("call", lambda a, *, held: core.jaxpr_as_fun(held)(a)[0])
    assert_refused(lambda x, y, w: call.bind(w, held=jax.make_jaxpr(lambda a: a + lax.axis_index("i"))(w)))


def test_one_with_effects_varies_everywhere():
    class Reads(core.Effect):
        pass

    effects.control_flow_allowed_effects.add_type(Reads)
    read = core.Primitive("read")
    read.def_effectful_abstract_eval(lambda *_: (core.ShapedArray((3,), jnp.float32), {Reads()}))
    for body in (lambda x, y, w: read.bind(), lambda x, y, w: lax.scan(lambda c, _: (read.bind(c), None), w, w)[0]):
        with pytest.raises(ValueError, match="require replication"):
            jax.make_jaxpr(mapped(body, ("i",)))(X, Y, W)


def test_declared_all_reduce():
    primitive = all_reduce()
    body = lambda x, y, w: w * primitive.bind(lax.stop_gradient(x), over=("j",))
    assert_refused(body, varies=("i",))
    jaxshim.declare_primitive(primitive, reduces=lambda params: params["over"])
    plain = reference(lambda x, y, w: w * lax.psum(lax.stop_gradient(x), "j"), ("i",), collectives=True)
    for mode in ("eager", "jit", "grad"):
        assert_close(MODES[mode](mapped(body, ("i",)))(X, Y, W), MODES[mode](plain)(X, Y, W))
    assert_refused(body)


def test_declared_to_vary():
    primitive = define("rank", lambda a: a + lax.axis_index("i"))
    jaxshim.declare_primitive(primitive, varies="i")
    assert_close(jax.jit(mapped(lambda x, y, w: primitive.bind(w), ("i",)))(X, Y, W), jnp.stack([W, W + 1]))
    assert_refused(lambda x, y, w: primitive.bind(w))


def test_bad_declarations():
    with pytest.raises(TypeError, match="Primitive"):
        jaxshim.declare_primitive(jnp.sin, reduces="i")
    with pytest.raises(ValueError, match="both reduce and vary"):
        jaxshim.declare_primitive(all_reduce(), reduces=AXES, varies="i")


@check_vma
def test_primitives_own_rule_wins():
    def abstract_eval(a, *, over):
        if hasattr(a, "mat"):
            return a.update(manual_axis_type=a.mat.update(varying=a.mat.varying - set(over)))
        return a.update(vma=a.vma - set(over))

    primitive = all_reduce(abstract_eval=abstract_eval)
    assert_close(jax.jit(mapped(lambda x, y, w: primitive.bind(x, over=AXES), ()))(X, Y, W), X.sum(0)[None])
