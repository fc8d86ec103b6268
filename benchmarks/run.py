"""Measure jaxshim's costs and gains. Each figure is a ratio of two things timed in turns within one run.

python benchmarks/run.py [PART OF A NAME ...]
"""

import gc
import os
import statistics
import subprocess
import sys
import time
import tracemalloc

os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=4"
os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxshim

ROUNDS = int(os.environ.get("ROUNDS", 30))


def ratio(first, second, rounds=ROUNDS):
    """The median of first ÷ second over pairs of runs, which take turns at going first."""
    first(), second()
    pairs = [(first(), second()) if turn % 2 else (second(), first())[::-1] for turn in range(rounds)]
    return statistics.median(a / b for a, b in pairs)


def seconds(function, *args, clock=time.perf_counter):
    gc.collect()
    start = clock()
    jax.block_until_ready(function(*args))
    return clock() - start


def peak_bytes(function):
    gc.collect()
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def mesh_of(count):
    return Mesh(np.array(jax.devices()[:count]), ("i",))


def mapped(body, check=True):
    return jaxshim.shard_map(body, mesh=mesh_of(2), in_specs=(P("i"), P()), out_specs=P("i"), check_vma=check)


def loop_gradient():
    def gradient(check):
        f = mapped(lambda h, w: lax.scan(lambda h, _: (jnp.tanh(h @ w), None), h, None, length=200)[0], check)
        return jax.jit(jax.grad(lambda w: f(h, w).sum()))

    h, w = np.random.default_rng(0).normal(size=(2, 128, 128)).astype("float32") / 11
    h, on, off = h[:16], gradient(True), gradient(False)
    yield "check on ÷ check off", ratio(lambda: seconds(on, w), lambda: seconds(off, w), 4 * ROUNDS)
    yield "all-reduces in the program", on.lower(w).as_text().count("stablehlo.all_reduce")
    with jaxshim.disabled():
        yield "the same ratio on stock JAX", ratio(lambda: seconds(on, w), lambda: seconds(off, w), 4 * ROUNDS)


def nested_scans():
    def nest(x, depth):
        step = lambda c, _: (c + (nest(x + c, depth - 1) if depth > 1 else x), None)
        return lax.scan(step, jnp.zeros(x.shape), None, length=2)[0]

    def tracing(depth, check):
        trace = lambda: jax.make_jaxpr(mapped(lambda x, w: nest(x, depth), check))(np.ones(4), 1.0)
        return lambda: seconds(trace, clock=time.process_time)

    yield "tracing at depth 10, check on ÷ check off", ratio(tracing(10, True), tracing(10, False))
    yield "depth 20 ÷ depth 10, check on (quadratic is 4)", ratio(tracing(20, True), tracing(10, True))


def chain(equations):
    def body(x, w):
        for _ in range(equations // 2):
            x = lax.sin(lax.mul(x, w))
        return x

    return body


def model(x, w):
    for _ in range(10):
        x = jax.nn.softmax(jax.nn.relu(x * w) - x.mean())
    return lax.scan(lambda h, _: (jnp.tanh(h) * x, None), x, None, length=3)[0]


def against_stock(measure, make_program, rounds=ROUNDS):
    def lower():
        jax.jit(make_program()).lower(np.ones(4, "float32"), np.ones((), "float32"))

    def patched():
        jax.clear_caches()
        return measure(lower)

    def stock():
        with jaxshim.disabled():
            return measure(lower)

    return ratio(patched, stock, rounds)


def tracing_and_lowering():
    cpu_time = lambda function: seconds(function, clock=time.process_time)
    gradient = lambda f: jax.grad(lambda x, w: f(x, w).sum())
    yield "a model's gradient inside shard_map, ÷ stock", against_stock(cpu_time, lambda: gradient(mapped(model)))
    yield "a model's gradient outside, ÷ stock", against_stock(cpu_time, lambda: gradient(model))
    for count, rounds in ((1000, ROUNDS), (10000, ROUNDS // 3 + 1)):
        inside = lambda count=count: mapped(chain(count))
        yield f"{count} equations inside, ÷ stock", against_stock(cpu_time, inside, rounds)
        yield f"{count} equations outside, ÷ stock", against_stock(cpu_time, lambda n=count: chain(n), rounds)
        yield f"{count} equations inside, peak memory ÷ stock", against_stock(peak_bytes, inside, 1)


def importing():
    run = lambda modules: lambda: seconds(lambda: subprocess.check_call([sys.executable, "-c", f"import {modules}"]))
    yield "import jaxshim, jax ÷ import jax", ratio(run("jaxshim, jax"), run("jax"))


def uneven_batch():
    rows, mesh = 4093, mesh_of(4)
    x, w = (np.random.default_rng(0).normal(size=(n, 256)).astype("float32") / 16 for n in (rows, 256))
    x, w = jax.device_put((x, w), NamedSharding(mesh, P()))
    losses = lambda x, w: (jnp.tanh(jnp.tanh(x @ w) @ w) ** 2).sum(1)
    options = {"mesh": mesh, "in_specs": (P("i"), P()), "out_specs": P()}

    def masked(x, w):
        is_real = lax.axis_index("i") * len(x) + jnp.arange(len(x)) < rows
        return lax.psum(jnp.where(is_real, losses(x, w), 0).sum(), "i") / rows

    by_hand = lambda x, w: jaxshim.shard_map(masked, **options)(jnp.pad(x, ((0, -rows % 4), (0, 0))), w)
    uneven = jaxshim.uneven.shard_map(lambda x, w: lax.psum(losses(x, w).sum(), "i") / rows, **options)
    for name, transform in (("mean loss", lambda f: f), ("its gradient", lambda f: jax.grad(f, 1))):
        runs = [lambda f=jax.jit(transform(f)): seconds(f, x, w) for f in (uneven, by_hand)]  # noqa: B008
        yield f"{name}, ÷ padding and masking by hand", ratio(*runs, 2 * ROUNDS)


if __name__ == "__main__":
    print(f"JAX {jax.__version__}, {os.cpu_count()} cores")
    for benchmark in (loop_gradient, nested_scans, tracing_and_lowering, importing, uneven_batch):
        if not sys.argv[1:] or any(part.lower() in benchmark.__name__ for part in sys.argv[1:]):
            for label, figure in benchmark():
                print(f"{figure:6.2f}  {benchmark.__name__}: {label}", flush=True)
