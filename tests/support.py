"""A 2x2 mesh whose devices hold different data, and a reference that runs each device's share apart."""

import contextlib
import functools
import os
import pathlib
import subprocess
import sys
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jaxshim
from hangs import trapped
from jaxshim._jax.jaxprs import equations, jaxprs_in_params
from jaxshim._jax.releases import is_at_least

ROOT = pathlib.Path(__file__).parent.parent
AXES = ("i", "j")
MESH = Mesh(np.reshape(jax.devices(), (2, 2)), AXES)
LINE = Mesh(np.array(jax.devices()), ("i",))

# A body gets three vectors. x is its own, y is shared along "j", and w is shared by all.
X = np.array([[0.8, 0.3, 1.7], [-1.2, 2.2, 0.4], [-0.5, 1.1, -0.9], [1.9, -0.7, 0.6]], "float32")
Y = np.array([[1.4, -0.2, 0.7], [-0.8, 0.9, 1.6]], "float32")
W = np.array([0.6, 1.3, -0.4], "float32")

check_vma = pytest.mark.skipif(not is_at_least("0.6"), reason="types hold varying axes from JAX 0.6")
check_rep = pytest.mark.skipif(is_at_least("0.6"), reason="for check_rep, before JAX 0.6")


def since(release):
    return pytest.mark.skipif(not is_at_least(release), reason=f"needs JAX {release}")


@contextlib.contextmanager
def flag(name):
    """Turn on one of JAX's flags, if this release has it."""
    before = jax.config.values.get(name)
    if before is not None:
        jax.config.update(name, True)
    try:
        yield
    finally:
        if before is not None:
            jax.config.update(name, before)


def mapped(body, varies=AXES, **options):
    """A function of (X, Y, W) whose results have a row for each device along `varies`."""

    def rows(x, y, w):
        return jax.tree_util.tree_map(lambda result: jnp.asarray(result)[None], body(x[0], y[0], w))

    out_specs = P(tuple(varies)) if varies else P()
    return jaxshim.shard_map(rows, mesh=MESH, in_specs=(P(AXES), P("i"), P()), out_specs=out_specs, **options)


def reference(body, varies=AXES, collectives=False):
    """The same without shard_map. A body with collectives runs under named vmaps."""

    def run(x, y, w):
        if collectives:
            row = jax.vmap(body, (0, None, None), axis_name="j")
            grid = jax.vmap(row, (0, 0, None), axis_name="i")(x.reshape(2, 2, -1), y, w)
            results = jax.tree_util.tree_map(lambda each: each.reshape(4, *each.shape[2:]), grid)
        else:
            results = jax.lax.map(lambda blocks: body(*blocks, w), (x, jnp.repeat(y, 2, axis=0)))
        devices = [2 * i + j for i in range(1 + ("i" in varies)) for j in range(1 + ("j" in varies))]
        return jax.tree_util.tree_map(lambda each: each[np.array(devices)], results)

    return run


def rule(forward, backward, save=lambda *args: args):
    f = jax.custom_vjp(forward)
    f.defvjp(lambda *args: (f(*args), save(*args)), backward)
    return f


def unary_rule(forward, backward):
    return rule(forward, lambda saved, g: (backward(*saved, g),))


def twice(step, start):
    return jax.lax.scan(lambda carry, _: (step(carry), None), start, None, length=2)[0]


def lowered(function):
    """The program's text, without the marks that XLA needs on every loop before JAX 0.4.32."""
    with jaxshim.disabled("while-sharding"):
        text = jax.jit(function).lower(X, Y, W).as_text()
    # Before JAX 0.6 a psum's axes come out of a set, so their order follows the process's hash seed.
    return text.replace("dense<[[0, 2, 1, 3]]>", "dense<[[0, 1, 2, 3]]>")


@functools.cache
def stock_jax_leaks():
    """On the oldest releases every checked shard_map leaks a tracer."""
    with jaxshim.disabled(), jax.checking_leaks():
        try:
            jax.make_jaxpr(mapped(lambda x, y, w: x * w))(X, Y, W)
        except Exception as error:
            assert "Leaked" in str(error)
            return True
    return False


def gradient(function):
    """Every entry gets its own weight, so that each device has its own cotangent."""

    def loss(*args):
        results = jnp.concatenate([each.ravel() for each in jax.tree_util.tree_leaves(function(*args))])
        return results @ jnp.sin(1.0 + jnp.arange(results.size))

    return jax.grad(loss, (0, 1, 2))


MODES = {
    "eager": lambda f: f,
    "jit": jax.jit,
    "grad": lambda f: jax.jit(gradient(f)),
    "grad-of-jit": lambda f: jax.jit(gradient(jax.jit(f))),
    "eager-grad": gradient,
    "remat": lambda f: jax.jit(gradient(jax.checkpoint(f, policy=jax.checkpoint_policies.everything_saveable))),
    "jvp": lambda f: jax.jit(lambda *args: jax.jvp(f, args, tuple(jnp.sin(arg) for arg in args))),
    "vmap": lambda f: jax.jit(lambda x, y, w: jax.vmap(f, (None, None, 0))(x, y, jnp.stack([w, 0.5 * w]))),
}


def assert_close(got, want, tolerance=1e-4):
    assert jax.tree_util.tree_structure(got) == jax.tree_util.tree_structure(want)
    for first, second in zip(jax.tree_util.tree_leaves(got), jax.tree_util.tree_leaves(want)):
        assert np.shape(first) == np.shape(second)
        np.testing.assert_allclose(first, second, rtol=tolerance, atol=tolerance)


def assert_right(body, modes="jit grad", varies=AXES, collectives=False, tolerance=1e-4, plain=None):
    for mode in modes.split():
        run = MODES[mode](mapped(body, varies))
        if "grad" in mode or mode == "remat":
            assert not trapped(jax.make_jaxpr(run)(X, Y, W))  # Running one would hang.
        assert_close(run(X, Y, W), MODES[mode](reference(plain or body, varies, collectives))(X, Y, W), tolerance)


def assert_refused(body, varies=(), modes="jit"):
    for mode in modes.split():
        with pytest.raises(ValueError, match="require replication"):
            MODES[mode](mapped(body, varies))(X, Y, W)


def sums(jaxpr):
    return [eqn for eqn in equations(jaxpr) if eqn.primitive.name.startswith("psum")]


def sums_inside(primitive, jaxpr):
    holders = [eqn for eqn in equations(jaxpr) if eqn.primitive.name == primitive]
    return [total for eqn in holders for held in jaxprs_in_params(eqn.params) for total in sums(held)]


def python(*arguments, code=None, check=True, cwd=None, **environment):
    """Run a fresh interpreter, which finds this jaxshim."""
    command = [sys.executable, *arguments, *(["-c", textwrap.dedent(code)] if code else [])]
    path = os.pathsep.join(filter(None, [environment.pop("PYTHONPATH", None), str(ROOT)]))
    environment = {**os.environ, "PYTHONPATH": path, **environment}
    process = subprocess.run(command, env=environment, cwd=cwd, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0 or not check, process.stdout + process.stderr
    return process
