"""Seeded random bodies. Each is a right program, and has a twin in plain JAX with no rule, ref or solver in it."""

import random
from typing import Callable, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

import jaxshim

AXES = frozenset("ij")
GIVEN = (AXES, frozenset("i"), frozenset())  # x, y and w


class Node(NamedTuple):
    run: Callable
    """From the vectors in scope, and whether to be the twin, to a vector."""
    axes: Callable
    """From the axes along which those can differ, to the result's."""


class Place(NamedTuple):
    depth: int
    scope: int = 3
    banned: frozenset = frozenset()

    def inner(self, added=0, banned=()):
        return Place(self.depth - 1, self.scope + added, self.banned | set(banned))


COLLECTIVES = ("psum", "gather", "summing_rule", "shared_solve")


def product(a, b):
    return jnp.sin(a * b + 0.3)


def with_backward_rule(style):
    f = jax.custom_vjp(product)
    rules = {
        "by hand": (
            lambda a, b: (f(a, b), (a, b, jnp.cos(a * b + 0.3))),
            lambda r, g: (g * r[2] * r[1], g * r[2] * r[0]),
        ),
        "saved pullback": (lambda a, b: jax.vjp(product, a, b), lambda pullback, g: pullback(g)),
        "gradient": (lambda a, b: (f(a, b), (a, b)), lambda r, g: jax.vjp(product, *r)[1](g)),
    }
    f.defvjp(*rules[style])
    return f


def with_jvp_rule():
    f = jax.custom_jvp(product)
    f.defjvp(lambda p, t: (f(*p), jnp.cos(p[0] * p[1] + 0.3) * (t[0] * p[1] + p[0] * t[1])))
    return f


class Generator:
    def __init__(self, seed, kinds, predicates=(0, 1, 2)):
        self.random, self.kinds, self.predicates = random.Random(seed), kinds, predicates
        self.drawn = set()
        """The kinds in the program, and "varying" if a predicate is."""

    def node(self, place):
        kinds = [kind for kind in self.kinds if kind not in place.banned]
        kind = self.random.choice(kinds) if place.depth > 0 else "leaf"
        self.drawn.add(kind)
        return getattr(self, kind)(place)

    def leaf(self, place):
        a, b = self.random.randrange(place.scope), self.random.choice([2, place.scope - 1, None])
        if b is None:
            return Node(lambda v, _: jnp.cos(v[a]) if a else jnp.ones(3), lambda axes: axes[a] if a else frozenset())
        return Node(lambda v, _: product(v[a], v[b]), lambda axes: axes[a] | axes[b])

    def unary(self, place, function, twin=None, axes_of=lambda axes: axes):
        a = self.node(place.inner())
        return Node(lambda v, plain: (plain and twin or function)(a.run(v, plain)), lambda axes: axes_of(a.axes(axes)))

    def binary(self, place, function, twin):
        a, b = self.node(place.inner()), self.leaf(place)
        run = lambda v, plain: (twin if plain else function)(a.run(v, plain), b.run(v, plain))
        return Node(run, lambda axes: a.axes(axes) | b.axes(axes))

    def let(self, place):
        first, rest = self.node(place.inner()), self.node(place.inner(1))
        return Node(
            lambda v, plain: rest.run([*v, first.run(v, plain)], plain),
            lambda axes: rest.axes([*axes, first.axes(axes)]),
        )

    def call(self, place):
        wrap = self.random.choice([jax.jit, jax.checkpoint])
        f = self.node(place.inner(banned=["ref"] if wrap is jax.checkpoint else []))
        return Node(lambda v, plain: f.run(v, plain) if plain else wrap(lambda *args: f.run(args, plain))(*v), f.axes)

    def predicate(self):
        """Also what may not stand under it."""
        chooser = self.random.choice(self.predicates)
        self.drawn |= {"varying"} if GIVEN[chooser] else set()
        return chooser, COLLECTIVES if GIVEN[chooser] else ()

    def switch(self, place):
        (chooser, banned), column = self.predicate(), self.random.randrange(3)
        inner = place.inner(banned=banned)
        branches = [
            self.node(inner._replace(depth=self.random.randint(0, inner.depth)))
            for _ in range(self.random.choice([2, 3]))
        ]

        def run(v, plain):
            index = jnp.clip((v[chooser][column] + 1).astype(int), 0, len(branches) - 1)
            if plain:
                return jnp.stack([each.run(v, plain) for each in branches])[index]
            return lax.switch(index, [lambda each=each: each.run(v, plain) for each in branches])

        return Node(run, lambda axes: axes[chooser].union(*(each.axes(axes) for each in branches)))

    def loop(self, place, count, most, count_axes=frozenset(), banned=()):
        start, step = self.leaf(place), self.node(place.inner(1, banned))

        def run(v, plain):
            # The sine keeps JAX from seeing a carry that is only passed on.
            advance, carry = lambda _, c: jnp.sin(step.run([*v, c], plain)), start.run(v, plain)
            for n in range(most) if plain else ():
                carry = jnp.where(n < count(v), advance(n, carry), carry)
            return carry if plain else lax.fori_loop(0, count(v), advance, carry)

        def axes_of(axes):
            carry = start.axes(axes) | count_axes
            for _ in AXES:
                carry |= step.axes([*axes, carry])
            return carry

        return Node(run, axes_of)

    def scan(self, place):
        return self.loop(place, lambda v: 2, 2)

    def while_loop(self, place):
        n, banned = self.predicate()
        return self.loop(
            place, lambda v: jnp.minimum((1.5 * abs(v[n][0])).astype(int) + (n == 2), 2), 2, GIVEN[n], banned
        )

    def backward_rule(self, place):
        return self.binary(
            place, with_backward_rule(self.random.choice(["by hand", "saved pullback", "gradient"])), product
        )

    def jvp_rule(self, place):
        return self.binary(place, with_jvp_rule(), product)

    def summing_rule(self, place):
        axis = self.random.choice("ij")
        total = jax.custom_vjp(lambda a: lax.psum(a, axis))
        total.defvjp(lambda a: (total(a), None), lambda _, g: (jaxshim.pvary(g, axis),))
        function = lambda a: total(jaxshim.pvary(a, axis))
        return self.unary(place, function, lambda a: lax.psum(a, axis), lambda axes: axes - {axis})

    def psum(self, place):
        axis, reduce = self.random.choice("ij"), self.random.choice([lax.psum, lax.pmean])
        return self.unary(place, lambda a: reduce(a, axis), None, lambda axes: axes - {axis})

    def gather(self, place):
        axis = self.random.choice("ij")
        return self.unary(place, lambda a: product(*lax.all_gather(a, axis)), None, lambda axes: axes - {axis})

    def narrow(self, place):
        # Quarters are exact in bfloat16, so that no value depends on where it is rounded.
        quarters = lambda a: a + lax.stop_gradient(jnp.round(4 * a) / 4 - a)
        return self.unary(place, lambda a: quarters(a).astype("bfloat16").astype("float32"))

    def solve(self, place):
        def root(a, b):
            newton = lambda f, z: lax.fori_loop(0, 2, lambda _, z: z - f(z) / (2 + a * a), z)
            return lax.custom_root(lambda z: (2 + a * a) * z - b, jnp.zeros(3), newton, lambda g, y: y / g(jnp.ones(3)))

        cg = lambda a, b: jax.scipy.sparse.linalg.cg(lambda z: (2 + a * a) * z, b)[0]
        dense = lambda a, b: jnp.linalg.solve(jnp.diag(2 + a * a), b)
        return self.binary(place, self.random.choice([root, cg, dense]), lambda a, b: b / (2 + a * a))

    def shared_solve(self, place):
        a, axes = self.node(place.inner()), tuple(sorted(AXES))

        def run(v, plain):
            scale = 2 + a.run(v, plain) ** 2
            if plain:
                return v[2] / lax.psum(scale, axes)
            return jax.scipy.sparse.linalg.cg(lambda z: lax.psum(scale * z, axes), v[2])[0]

        return Node(run, lambda _: frozenset())

    def ref(self, place):
        (n, _), a, b = self.predicate(), self.node(place.inner()), self.leaf(place)

        def run(v, plain):
            first, second = a.run(v, plain), b.run(v, plain)
            if plain:
                return jnp.where(v[n][0] > 0, first * second, first)
            ref = jax.new_ref(first)
            lax.cond(v[n][0] > 0, lambda: ref.__setitem__(..., ref[...] * second), lambda: None)
            return ref[...]

        return Node(run, lambda axes: axes[n] | a.axes(axes) | b.axes(axes))

    def gradient(self, place):
        """Each device's own, which means the same on every release."""
        at, f = self.leaf(place), self.node(place.inner(1, [*COLLECTIVES, "while_loop", "narrow", "backward_rule"]))

        def run(v, plain):
            point = at.run(v, plain) if plain else jaxshim.pvary(at.run(v, plain), AXES)
            return jax.grad(lambda a: (f.run([*v, a], plain) * a).sum())(point)

        return Node(run, lambda axes: at.axes(axes) | f.axes([*axes, at.axes(axes)]))


class Program(NamedTuple):
    body: Callable
    twin: Callable
    varies: tuple
    drawn: set


def generate(seed, kinds, predicates=(0, 1, 2), depth=3):
    generator = Generator(seed, kinds, predicates)
    node = generator.node(Place(depth))
    return Program(
        lambda *v: node.run(v, False), lambda *v: node.run(v, True), tuple(sorted(node.axes(GIVEN))), generator.drawn
    )
