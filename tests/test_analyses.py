"""The shared analyses on their own, with no shard_map."""

import itertools
import random

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from jaxshim._rules.flow import BackwardFlow, Reach
from jaxshim._rules.linearity import is_linear_from
from jaxshim._rules.min_cut import Network
from jaxshim._rules.variance import Sense, Variance


def rotate(a, b, c):
    return lax.scan(lambda carry, _: ((carry[1], carry[2], carry[2]), carry[0]), (a, b, c), None, length=3)


REACHED = {
    "call": (lambda a, b, c: jax.jit(lambda a, b: (b, a * b))(a, b), ["b", "ab"]),
    "one call at two sites": (lambda a, b, c: (jnp.sin(a), jnp.sin(b)), ["a", "b"]),
    "branches and predicate": (lambda a, b, c: lax.cond(a > 0, lambda: (b, b), lambda: (c, -b)), ["abc", "ab"]),
    "carry to its fixed point": (rotate, ["abc", "bc", "c", "abc"]),
    "trip count": (
        lambda a, b, c: lax.while_loop(lambda v: v[0] < a, lambda v: (v[0] + 1, -v[1]), (0.0, b)),
        ["a", "ab"],
    ),
    "paired operands": (lambda a, b, c: jax.device_put((a, b)), ["a", "b"]),
}


@pytest.mark.parametrize("function, want", REACHED.values(), ids=REACHED)
def test_flow_forward_and_backward(function, want):
    top = Reach().run(jax.make_jaxpr(function)(1.0, 2.0, 3.0), [1, 2, 4])
    letters = lambda fact: "".join(name for n, name in enumerate("abc") if fact >> n & 1)
    assert [letters(top.read(atom)) for atom in top.outputs] == want
    back = BackwardFlow().run(top, [1 << n for n in range(len(want))])
    assert [back.read(v) for v in back.inputs] == [sum(1 << n for n, w in enumerate(want) if x in w) for x in "abc"]


VARYING = {
    "psum": (lambda x, w: lax.psum(x, "i"), "j", "j"),
    "all_gather": (lambda x, w: lax.all_gather(x, "i"), "j", "ij"),
    "axis_index": (lambda x, w: w * lax.axis_index("j"), "j", "j"),
    "whole permutation": (lambda x, w: lax.ppermute(w, "i", [(0, 1), (1, 0)]), "", "i"),
    "part of one": (lambda x, w: lax.ppermute(w, "i", [(0, 1)]), "i", "i"),
    "predicate": (lambda x, w: lax.cond(lax.pmax(x, "j") > 0, lambda: w, lambda: -w), "i", "i"),
    "state": (lambda x, w: lax.rng_uniform(w, w, ()), "ij", "ijk"),
    "size 1": (lambda x, w: w * lax.axis_index("k"), "", "k"),
}


@pytest.mark.parametrize("function, real, typed", VARYING.values(), ids=VARYING)
def test_variance(function, real, typed):
    sizes = {"i": 2, "j": 2, "k": 1}
    jaxpr = jax.make_jaxpr(function, axis_env=list(sizes.items()))(1.0, 2.0)
    variance = Variance(jaxpr, [frozenset("ij"), frozenset()], sizes, is_typed=False)
    assert (variance.output_axes(), variance.output_axes(Sense.TYPED)) == ([set(real)], [set(typed)])


LINEAR = {
    "scaled": (lambda x, g: jnp.sin(x) * g / x - g, True),
    "masked": (lambda x, g: jnp.where(x > 0, g, 0), True),
    "looped": (lambda x, g: lax.fori_loop(0, 3, lambda _, v: v * x + g, g), True),
    "offset": (lambda x, g: g + x, False),
    "masked with an offset": (lambda x, g: jnp.where(x > 0, g, 1), False),
    "squared": (lambda x, g: g * g, False),
    "divisor": (lambda x, g: x / g, False),
    "rounded": (lambda x, g: g.astype(int).astype(float), False),
    "predicate": (lambda x, g: lax.cond(g > 0, lambda: g, lambda: 2 * g), False),
    "squared on the second trip": (lambda x, g: lax.fori_loop(0, 2, lambda _, v: v * g, x), False),
    "callback": (lambda x, g: jax.pure_callback(lambda v: v, g, g), False),
}


@pytest.mark.parametrize("function, want", LINEAR.values(), ids=LINEAR)
def test_linearity(function, want):
    assert is_linear_from(jax.make_jaxpr(function)(jnp.float32(1), jnp.float32(2)), 1) == want


@pytest.mark.parametrize("seed", range(20))
def test_min_cut_against_trying_every_cut(seed):
    draw, inner = random.Random(seed), range(3, 8)
    edges = [
        (a, b, draw.choice([1, 2, 3, 2**70])) for a, b in itertools.permutations(range(8), 2) if draw.random() < 0.4
    ]
    network = Network()
    for edge in edges:
        network.add(*edge)
    cost = lambda side: sum(capacity for start, end, capacity in edges if start not in side and end in side)
    sides = [{2, *more} for count in range(6) for more in itertools.combinations(inner, count)]
    assert network.sink_side([0, 1], 2) == min(sides, key=cost)
