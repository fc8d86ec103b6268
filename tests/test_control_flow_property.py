"""Random nests of control flow, whose predicates differ between devices, against a per-device reference.

The generator also works out along which axes each result varies. So it checks both that the
strongest true claim of replication passes and that any stronger one is refused.
"""

import os
import random

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from support import AXES, MODES, W, X, Y, assert_refused, assert_right, mapped, sums_inside

SEEDS = range(int(os.environ.get("PROPERTY_SEEDS", 12)))
GIVEN = [set(AXES), {"i"}, set()]  # x, y and w


class Generator:
    """A node is a pair of functions: from the values in scope to a value, and from their axes to its."""

    def __init__(self, seed, kinds, predicates=None):
        self.random, self.kinds, self.predicates = random.Random(seed), kinds, predicates

    def node(self, depth, scope):
        return getattr(self, self.random.choice(self.kinds) if depth else "leaf")(depth - 1, scope)

    def leaf(self, depth, scope):
        a, b = self.random.randrange(scope), self.random.choice([2, scope - 1, None])
        if b is None:
            return (lambda values: jnp.cos(values[a]) if a else jnp.ones(3)), lambda axes: axes[a] if a else set()
        return (lambda values: jnp.sin(values[a] * values[b] + 0.3)), lambda axes: axes[a] | axes[b]

    def call(self, depth, scope):
        wrap, (f, axes_of) = self.random.choice([jax.jit, jax.checkpoint]), self.node(depth, scope)
        return (lambda values: wrap(lambda *args: f(list(args)))(*values)), axes_of

    def predicate(self):
        return self.random.choice(self.predicates or range(3))

    def switch(self, depth, scope):
        chooser, column = self.predicate(), self.random.randrange(3)
        branches = [self.node(self.random.randint(0, depth), scope) for _ in range(self.random.choice([2, 3]))]

        def run(values):
            index = (values[chooser][column] + 1).astype(int)
            return lax.switch(index, [lambda f=f: f(values) for f, _ in branches])

        return run, lambda axes: axes[chooser].union(*(axes_of(axes) for _, axes_of in branches))

    def loop(self, depth, scope, bound, bound_axes):
        start, start_axes = self.leaf(0, scope)
        step, step_axes = self.node(depth, scope + 1)

        def axes_of(axes):
            carry = start_axes(axes) | bound_axes(axes)
            for _ in AXES:
                carry = carry | step_axes([*axes, carry])
            return carry

        # The sine keeps JAX from seeing a carry that is only passed on.
        return lambda values: lax.fori_loop(
            0, bound(values), lambda _, c: jnp.sin(step([*values, c])), start(values)
        ), axes_of

    def scan(self, depth, scope):
        return self.loop(depth, scope, lambda values: 2, lambda axes: set())

    def while_loop(self, depth, scope):
        n = self.predicate()
        return self.loop(depth, scope, lambda values: (2 * abs(values[n][0])).astype(int), lambda axes: axes[n])


def generate(*args):
    f, axes_of = Generator(*args).node(3, 3)
    return (lambda *values: f(list(values))), tuple(axis for axis in AXES if axis in axes_of(GIVEN))


def check(body, varies, modes):
    assert_right(body, modes, varies)
    for dropped in varies:
        assert_refused(body, tuple(axis for axis in varies if axis != dropped))


@pytest.mark.parametrize("seed", SEEDS)
def test_values_gradients_and_refusals(seed):
    mode = ["grad", "grad-of-jit", "remat"][seed % 3]
    check(*generate(seed, ["switch", "switch", "scan", "call"]), f"jit {mode}")


@pytest.mark.parametrize("seed", SEEDS)
def test_with_trip_counts(seed):
    check(*generate(seed, ["switch", "scan", "while_loop", "while_loop", "call"]), ["jit", "jvp", "vmap"][seed % 3])


@pytest.mark.parametrize("seed", SEEDS)
def test_no_sum_in_a_branch_that_only_some_devices_take(seed):
    body, varies = generate(seed, ["switch", "switch", "scan", "call"], [0])
    assert not sums_inside("cond", jax.make_jaxpr(MODES["grad"](mapped(body, varies)))(X, Y, W))
