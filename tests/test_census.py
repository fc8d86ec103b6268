"""The tables of primitives against the numbers, and the safe answer for all that they leave out."""

import functools
import itertools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax._src import core
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jaxshim._jax.holders import holder_of
from jaxshim._jax.jaxprs import equations, evaluate, interpret, is_differentiable, opened
from jaxshim._jax.origins import name_of
from jaxshim._rules import primitives
from jaxshim._rules.variance import Variance
from support import LINE, assert_close

A = np.array([[0.6, 0.2, 0.1], [0.3, 0.9, 0.4], [0.2, 0.5, 0.8]], "float32")
ROWS, KEY = np.array([2, 0]), jax.random.key(0)
UNARY = """abs sign floor ceil round is_finite sqrt rsqrt cbrt exp exp2 expm1 log log1p logistic sin cos tan asin acos
atan sinh cosh tanh asinh acosh atanh erf erfc erf_inv lgamma digamma bessel_i0e bessel_i1e square log2 neg real
cumsum cummax cummin cumprod cumlogsumexp sort stop_gradient"""
BINARY = "add sub mul div nextafter max min rem pow atan2 polygamma zeta igamma igammac eq ne lt le gt ge complex dot"
INTEGER = "bitwise_and bitwise_or bitwise_xor shift_left shift_right_arithmetic shift_right_logical"


def pooled(a, start, how):
    return lax.reduce_window(a, start, how, (2, 2), (1, 1), "VALID")


def integers(a):
    return (9 * a).astype("int32")


EXAMPLES = [
    *(getattr(lax, name) for name in UNARY.split() if hasattr(lax, name) and name != "real"),
    *(lambda a, name=name: getattr(lax, name)(a, a.T) for name in BINARY.split()),
    *(lambda a, name=name: getattr(lax, name)(integers(a), integers(a.T)) for name in INTEGER.split()),
    lambda a: [f(lax.complex(a, a.T)) for f in (lax.real, lax.imag, lax.conj, jnp.fft.fft)],
    lambda a: [f(integers(a)) for f in (lax.clz, lax.population_count, lax.bitwise_not)],
    lambda a: [jnp.copy(a), checkpoint_name(a, "n"), a.reshape(9), a[None].squeeze(0), a[::-1], a[:2], a**3],
    lambda a: [lax.dynamic_slice(a, ROWS, (1, 2)), lax.dynamic_update_slice(a, a[:1], ROWS), jnp.concatenate([a, a])],
    lambda a: [lax.pad(a, a[0, 0], [(1, 0, 1)] * 2), jnp.split(a, 3), jnp.stack([a, a]), list(a), jnp.tile(a, 2)],
    lambda a: [jnp.where(a > 0.4, a, a.T), a[ROWS], lax.clamp(0.2, a, 0.7), lax.betainc(a, a, a)],
    lambda a: [
        getattr(a.at[ROWS], how)(a[:2])
        for how in ("set", "add", "subtract", "mul", "min", "max")
        if hasattr(a.at[0], how)
    ],
    lambda a: [
        a.sum(0),
        a.max(),
        a.min(),
        a.prod(),
        (a > 0).all(),
        (a > 0).any(),
        a.argmax(),
        a.argmin(),
        lax.top_k(a, 2),
    ],
    lambda a: [pooled(a, 0.0, lax.add), pooled(a, np.inf, lax.min), pooled(a, 1.0, lax.mul), jnp.convolve(a[0], a[1])],
    lambda a: jax.jvp(functools.partial(pooled, start=-np.inf, how=lax.max), [a], [a.T]),
    jax.grad(lambda a: (pooled(a, -np.inf, lax.max) * a[:2, :2] + a[1:, 1:]).sum()),
    lambda a: [
        f(a @ a.T) for f in (jnp.linalg.cholesky, jnp.linalg.inv, jnp.linalg.qr, jnp.linalg.eigh, jnp.linalg.svd)
    ],
    lambda a: [lax.reduce_precision(a, 5, 5), lax.bitcast_convert_type(a, "int32"), a.astype("complex64")],
    lambda a: [jax.random.gamma(jax.random.fold_in(jax.random.split(KEY)[0], 1), a), jax.random.uniform(KEY)],
    lambda a: lax.with_sharding_constraint(a, NamedSharding(LINE, P())),
]
UNCOVERED = {"stage", "reshard", "mesh_cast", "stop_gradient", "unstack", "stack", "tile", "split", "scatter-sub"}
"""Each passes entries on. Not every release has a public call that binds it."""


def on_floats(eqn):
    return all(any(is_differentiable(atom.aval) for atom in atoms) for atoms in (eqn.invars, eqn.outvars))


@functools.cache
def specimens():
    """An equation for each primitive in the examples, with operands that it really had."""
    found = {}

    def keep(eqn, operands):
        if (holder := holder_of(eqn)) and name_of(eqn.primitive) in ("jit", "custom_jvp_call", "custom_linear_solve"):
            interpret(holder.held[0].jaxpr, [operands[n] for n in holder.held[0].operands], keep)
        name = name_of(eqn.primitive)
        if name not in found or not on_floats(found[name][0]):
            found[name] = eqn, operands
        return evaluate(eqn, operands)

    for example in EXAMPLES:
        interpret(jax.make_jaxpr(example)(A), [jnp.asarray(A)], keep)
    return found


def every_primitive():
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("jax.") and module]
    return {value for module in modules for value in list(vars(module).values()) if type(value) is core.Primitive}


def test_the_examples_reach_each_primitive_that_is_listed_as_linear():
    present = set(map(name_of, every_primitive()))
    assert (primitives.ADDITIVE | primitives.FACTORS.keys()) & present <= specimens().keys() | UNCOVERED


def test_what_is_listed_as_linear_is():
    draw, tried = np.random.default_rng(0).standard_normal, 0
    for name, (eqn, operands) in specimens().items():
        floats = [n for n, atom in enumerate(eqn.invars) if is_differentiable(atom.aval)] * on_floats(eqn)
        choices = [[n] for n in floats] + [floats] if name in primitives.FACTORS else [floats]
        for positions in (each for each in choices if each and primitives.is_linear_in(name, each)):
            first, second = (
                {n: draw(np.shape(operands[n])).astype(eqn.invars[n].aval.dtype) for n in positions} for _ in "12"
            )
            at = lambda changed, eqn=eqn, operands=operands: evaluate(
                eqn, [changed.get(n, x) for n, x in enumerate(operands)]
            )
            both = at({n: 3 * first[n] + second[n] for n in positions})
            assert_close(both, [3 * a + b for a, b in zip(at(first), at(second))], 1e-3)
            tried += 1
    assert tried > 30


def test_what_is_listed_as_arithmetic_has_no_state_or_effect():
    listed = {name: each for name, each in specimens().items() if name in primitives.ARITHMETIC}
    assert len(listed) > 110
    for name, (eqn, operands) in listed.items():
        first, second = (jax.tree_util.tree_map(repr, evaluate(eqn, operands)) for _ in "12")
        assert first == second and not eqn.effects and "axis_name" not in eqn.params, name


def test_every_other_primitive_gets_the_safe_answer():
    jaxpr = jax.make_jaxpr(jnp.sin)(1.0)
    variance, (eqn,) = Variance(jaxpr, [frozenset()], {"i": 4}, is_typed=False), opened(jaxpr).eqns
    listed = primitives.ARITHMETIC | primitives.PASSING | primitives.CASTS | primitives.REF_OPERATIONS
    listed |= primitives.COLLECTIVES | {"axis_index", "pure_callback"}
    others = [each for each in every_primitive() if name_of(each) not in listed]
    assert len(others) > 20
    for primitive in [*others, core.Primitive("add")]:
        assert variance.action(variance.top, eqn.replace(primitive=primitive, params={}), eqn.outvars[0]).is_opaque
        assert not any(
            primitives.is_linear_in(name_of(primitive), each) for each in itertools.combinations(range(2), 1)
        )


def solve(a):
    return lax.custom_linear_solve(lambda v: a @ v, a[0], lambda _, b: b / a[1], lambda _, b: b / a[2, 0])


HOLDERS = {
    "jit": lambda a: jax.jit(lambda b: (b * a, b[0]))(a.T),
    "checkpoint": lambda a: jax.checkpoint(lambda b: (b[0], b * a))(a.T),
    "custom_jvp_call": jax.nn.relu,
    "cond": lambda a: lax.switch(integers(a)[0, 0], [lambda b: b * a[0], lambda b: b + a[0, 0]], a[:2]),
    "scan": lambda a: lax.scan(lambda c, x: (c * a[0, 0], (x.sum(), c)), a[:2], a),
    "while": lambda a: lax.while_loop(lambda c: c[0] < a[0, 0], lambda c: (c[0] + 1, c[1] * a[0]), (0.0, a[:2])),
    "custom_linear_solve": solve,
    "composite": lambda a: lax.composite(lambda b: (b[0], b), name="a.b")(a),
}


@pytest.mark.parametrize("name", [name for name in HOLDERS if name != "composite" or hasattr(lax, name)])
def test_each_holder_pairs_values_of_one_type(name):
    eqn = next(eqn for eqn in equations(jax.make_jaxpr(HOLDERS[name])(A)) if name_of(eqn.primitive) == name)
    holder = holder_of(eqn)
    fits = lambda inner, outer: inner.aval.shape in (outer.aval.shape, outer.aval.shape[name == "scan" :])
    for held in holder.held:
        assert len(held.inputs) == len(held.operands)
        assert all(fits(v, eqn.invars[n]) for v, n in zip(held.inputs, held.operands))
        assert all(fits(v, eqn.outvars[n]) for v, n in zip(opened(held.jaxpr).outvars, held.results))
    assert all(eqn.invars[n].aval.shape == v.aval.shape for n, v in zip(holder.carry, eqn.outvars))
