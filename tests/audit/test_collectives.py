import jax
import jax.numpy as jnp
from jax import lax

import jaxshim
from support import W, X, Y, gradient, mapped


def rows(function):
    return [
        (row.primitive, row.axes, row.bytes, row.times, row.implicit) for row in jaxshim.collectives(function, X, Y, W)
    ]


def test_loops_are_multiplied_out_and_dead_code_is_left_out():
    def body(x, y, w):
        lax.psum(x, "j")
        inner = lambda c, _: (c + lax.all_gather(c, "i").sum(0), None)
        x = lax.scan(lambda c, _: lax.scan(inner, c, None, length=5), x, None, length=3)[0]
        return lax.while_loop(lambda c: c[0] < w[0], lambda c: (c[0] + 1, lax.pmax(c[1], ("j", "i"))), (0.0, x[:2]))[1]

    assert rows(mapped(body)) == [("all_gather", ("i",), 12, 15, False), ("pmax", ("i", "j"), 8, None, False)]


def test_a_sum_that_the_check_adds_is_implicit():
    body = lambda x, y, w: jnp.sin(lax.psum(x * w[0], "j"))
    found = rows(lambda x, y, w: gradient(mapped(body, ("i",)))(x, y, w)[2])
    assert found == [("psum", ("j",), 12, 1, False), ("psum", ("i", "j"), 4, 1, True)]
    assert not any(row[-1] for row in rows(gradient(mapped(body, ("i",), check_vma=False))))


def test_it_takes_shapes_and_prints_as_a_table():
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (X, Y, W)]
    head, row = str(jaxshim.collectives(jax.jit(mapped(lambda x, y, w: lax.psum(x, "i"))), *shapes)).splitlines()
    assert head.split() == ["primitive", "axes", "bytes", "times", "line", "implicit"]
    assert row.split()[:4] == ["psum", "i", "12", "1"] and f"{__file__}:" in row
