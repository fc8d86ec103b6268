"""Wrapping a body's work in calls, branches, loops and rules must change neither its numbers nor its verdict."""

import os
import random

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from support import AXES, assert_refused, assert_right

first = lambda pair: pair[0]


def with_jvp_rule(f):
    ruled = jax.custom_jvp(f)
    ruled.defjvp(lambda primals, tangents: jax.jvp(f, primals, tangents))
    return ruled


def with_vjp_rule(f):
    ruled = jax.custom_vjp(f)
    ruled.defvjp(lambda *args: (ruled(*args), args), lambda args, g: jax.vjp(f, *args)[1](g))
    return ruled


WRAPPERS = {
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "cond": lambda f: lambda x, w: lax.cond(w[0] > 0, f, lambda x, w: 2 * f(x, w), x, w),
    "scan": lambda f: lambda x, w: lax.scan(lambda c, _: (c + f(x, w) / 2, None), jnp.zeros(3), None, length=2)[0],
    "map": lambda f: lambda x, w: first(lax.map(lambda w: f(x, w), w[None])),
    "vmap": lambda f: lambda x, w: first(jax.vmap(f, (None, 0))(x, w[None])),
    "named vmap": lambda f: (
        lambda x, w: first(jax.vmap(lambda w: lax.pmean(f(x, w), "b"), axis_name="b")(jnp.stack([w, w])))
    ),
    "jvp": lambda f: lambda x, w: first(jax.jvp(f, (x, w), (x, w))),
    "jvp rule": with_jvp_rule,
    "vjp rule": with_vjp_rule,
    "jaxpr": lambda f: lambda x, w: first(jax.core.eval_jaxpr((j := jax.make_jaxpr(f)(x, w)).jaxpr, j.consts, x, w)),
}
# Each with the axes along which its result can differ.
WORK = {
    "product": (lambda x, w: jnp.sin(x * w), AXES),
    "weight alone": (lambda x, w: jnp.sin(w), ()),
    "sum": (lambda x, w: jnp.sin(lax.psum(x * w, "j")), ("i",)),
    "own branch": (lambda x, w: lax.cond(x[0] > 0, jnp.sin, jnp.cos, w), AXES),
    "index": (lambda x, w: w * lax.axis_index("j"), ("j",)),
}


@pytest.mark.parametrize("seed", range(int(os.environ.get("PROPERTY_SEEDS", 16))))
def test_wrapped_work(seed):
    draw = random.Random(seed)
    (work, varies), names = WORK[draw.choice(list(WORK))], draw.choices(list(WRAPPERS), k=2)
    if "vjp rule" in names:  # It has no jvp, and a collective in a rule means another thing before JAX 0.6.
        names = [name for name in names if name not in ("jvp", "jvp rule")]
        work, varies = WORK["product"] if work is WORK["sum"][0] else (work, varies)
    wrapped = work
    for name in names:
        wrapped = WRAPPERS[name](wrapped)
    body, plain = (lambda x, y, w, f=f: f(x, w) for f in (wrapped, work))
    assert_right(body, draw.choice(["jit", "vmap"]) + " grad", varies, collectives=True, plain=plain)
    if varies:
        assert_refused(body, varies[1:])
