"""Measure jaxshim's costs and gains. Each figure is a ratio of two things timed in turns within one run.

python benchmarks/run.py [PART OF A NAME ...]
"""

import contextlib
import functools
import gc
import os
import resource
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
LAYERS = int(os.environ.get("LAYERS", 24))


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


def recurrence():
    h, w = np.random.default_rng(0).normal(size=(2, 128, 128)).astype("float32") / 11
    return lambda h, w: lax.scan(lambda h, _: (jnp.tanh(h @ w), None), h, None, length=200)[0], h[:16], w


def lstm():
    import flax.linen as nn

    model, x = nn.RNN(nn.OptimizedLSTMCell(128)), np.random.default_rng(0).normal(size=(16, 50, 64)).astype("float32")
    start = lambda x: (0 * x[:, 0, :1] + jnp.zeros(128),) * 2  # It varies, so that stock JAX takes it too.
    return lambda x, w: model.apply(w, x, initial_carry=start(x)), x, model.init(jax.random.key(0), x)


def tied_embeddings():
    import flax.linen as nn

    class Tied(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            table = nn.Embed(4096, 128)
            h = table(tokens) + self.param("positions", nn.initializers.normal(), (tokens.shape[1], 128))
            for _ in range(2):
                h += nn.SelfAttention(4)(nn.LayerNorm()(h))
                h += nn.Dense(128)(nn.gelu(nn.Dense(256)(nn.LayerNorm()(h))))
            return nn.logsumexp(table.attend(h), -1)

    tokens = np.random.default_rng(0).integers(4096, size=(4, 16))
    return lambda tokens, w: Tied().apply(w, tokens), tokens, Tied().init(jax.random.key(0), tokens)


def all_reduced(function, *args):
    return sum(row.bytes * row.times for row in jaxshim.collectives(function, *args) if row.primitive == "psum")


def gradients():
    """The last two need flax."""
    for build in (recurrence, lstm, tied_embeddings):
        body, x, w = build()
        x, w = (jax.device_put(a, NamedSharding(mesh_of(2), spec)) for a, spec in ((x, P("i")), (w, P())))
        runs = {}
        for side, check in (("check off", False), ("stock", True), ("jaxshim", True)):
            slope = jax.grad(lambda w, x, f=mapped(body, check): f(x, w).sum())  # noqa: B008
            with contextlib.nullcontext() if side == "jaxshim" else jaxshim.disabled():
                yield f"{build.__name__}, KiB all-reduced, {side}", all_reduced(slope, w, x) / 1024
                runs[side] = functools.partial(seconds, jax.jit(slope).lower(w, x).compile(), w, x)
        for side in ("stock", "jaxshim"):
            yield f"{build.__name__}, time, {side} ÷ check off", ratio(runs[side], runs["check off"])


def hard_loops():
    def nest(x, depth):
        inner = lambda c: nest(x + c, depth - 1) if depth > 1 else jax.grad(lambda a: (a * a * x).sum())(c * x)
        return lax.scan(lambda c, _: (c + inner(c), None), jnp.zeros(x.shape), None, length=2)[0]

    def carries(x, count):
        return lax.scan(
            lambda c, _: ([x, *(2 * each for each in c[:-1])], None), [jnp.zeros(x.shape)] * count, None, length=2
        )[0]

    def tracing(body, size, check):
        trace = lambda: jax.make_jaxpr(mapped(lambda x, w: body(x, size), check))(np.ones(4), 1.0)
        return lambda: seconds(trace, clock=time.process_time)

    for label, body, size in (
        ("12 loops around a gradient", nest, 12),
        ("300 carries that widen one by one", carries, 300),
    ):
        yield (
            f"tracing {label}, check on ÷ check off",
            ratio(tracing(body, size, True), tracing(body, size, False), ROUNDS // 3),
        )


def block(weights, x, total):
    """One layer of a transformer. `total` adds up what the devices along the model's axis have."""
    normed = lambda x, gain: gain * jax.nn.standardize(x)
    heads = (normed(x, weights["gains"][0]) @ weights["qkv"]).reshape(*x.shape[:2], 3, -1, 8)
    q, k, v = heads[:, :, 0], heads[:, :, 1], heads[:, :, 2]
    attention = jax.nn.softmax(jnp.einsum("bshd,bthd->bhst", q, k) - 1e9 * np.triu(np.ones((8, 8)), 1))
    x = x + total(jnp.einsum("bhst,bthd->bshd", attention, v).reshape(*x.shape[:2], -1) @ weights["out"])
    return x + total(jax.nn.gelu(normed(x, weights["gains"][1]) @ weights["wide"]) @ weights["narrow"])


def lower_step(wrap, place):
    """A training step with data and tensor parallelism. Its gradient is `place`d around or inside, or unsharded."""
    shapes = {"gains": (2, 32), "qkv": (32, 96), "out": (32, 32), "wide": (32, 64), "narrow": (64, 32)}
    specs = {"gains": P(), "qkv": P(None, "m"), "out": P("m"), "wide": P(None, "m"), "narrow": P("m")}
    is_sharded, mesh = place != "unsharded", Mesh(np.reshape(jax.devices(), (2, 2)), ("d", "m"))

    def loss(layers, x):
        layer = wrap(lambda weights, x: block(weights, x, lambda y: lax.psum(y, "m") if is_sharded else y))
        error = (functools.reduce(lambda x, weights: layer(weights, x), layers, x) ** 2).mean()
        return lax.pmean(error, "d") if is_sharded else error

    def descend(loss):
        return lambda layers, x: jax.tree_util.tree_map(lambda w, g: w - 0.1 * g, layers, jax.grad(loss)(layers, x))

    sharded = functools.partial(jaxshim.shard_map, mesh=mesh, in_specs=([specs] * LAYERS, P("d")))
    if place == "inside":
        step = sharded(descend(loss), out_specs=[specs] * LAYERS)
    else:
        step = descend(sharded(loss, out_specs=P()) if is_sharded else loss)
    abstract = lambda shape: jax.ShapeDtypeStruct(shape, "float32")
    jax.jit(step).lower([{name: abstract(shape) for name, shape in shapes.items()}] * LAYERS, abstract((4, 8, 32)))


def against_stock(measure, *options, rounds):
    lower = functools.partial(lower_step, *options)

    def patched():
        jax.clear_caches()
        return measure(lower)

    def stock():
        with jaxshim.disabled():
            return measure(lower)

    return ratio(patched, stock, rounds)


def cpu_time(function):
    return seconds(function, clock=time.process_time)


def without_shard_map():
    """This must come before the process's first shard_map."""
    yield "the transformer, ÷ stock", against_stock(cpu_time, lambda f: f, "unsharded", rounds=ROUNDS // 2)


def transformer():
    # Before JAX 0.6, a gradient of a loss that ends in pmean is refused inside the body.
    for place in ("around", "inside")[: 1 + (jax.__version_info__ >= (0, 6))]:
        for name, wrap in (("plain", lambda f: f), ("jitted", jax.jit), ("checkpointed", jax.checkpoint)):
            label = f"{name} layers, gradient {place}"
            yield f"{label}, ÷ stock", against_stock(cpu_time, wrap, place, rounds=ROUNDS // 6)
            if name == "checkpointed":
                yield f"{label}, peak memory ÷ stock", against_stock(peak_bytes, wrap, place, rounds=1)


def importing():
    children = lambda: sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    start = lambda modules: subprocess.check_call([sys.executable, "-c", f"import {modules}"])
    run = lambda modules: lambda: seconds(lambda: start(modules), clock=children)
    yield "import jaxshim, jax ÷ import jax", ratio(run("jaxshim, jax"), run("jax"))


def uneven_overheads():
    def layers(x, w):
        for _ in range(30):
            x = jax.nn.relu(x @ w)
        return x

    def compiling(rows):
        jax.clear_caches()
        f = jaxshim.uneven.shard_map(layers, **options)
        return seconds(lambda: jax.jit(jax.grad(lambda w: f(np.ones((rows, 16)), w).sum())).lower(w).compile())

    w, options = np.eye(16, dtype="float32"), {"mesh": mesh_of(4), "in_specs": (P("i"), P()), "out_specs": P("i")}
    yield (
        "compiling the gradient of 30 layers, 5 rows ÷ 8",
        ratio(lambda: compiling(5), lambda: compiling(8), ROUNDS // 6),
    )
    body = lambda x, w: jnp.tanh(x @ w) / lax.psum(x.sum(), "i")
    short, full = jaxshim.uneven.shard_map(body, **options), jaxshim.shard_map(body, **options)
    calls = (functools.partial(seconds, f, np.ones((rows, 16)), w) for f, rows in ((short, 5), (full, 8)))
    yield "a repeated eager call ÷ plain shard_map's", ratio(*calls, ROUNDS // 3)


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
    for benchmark in (without_shard_map, gradients, transformer, hard_loops, importing, uneven_overheads, uneven_batch):
        if not sys.argv[1:] or any(part.lower() in benchmark.__name__ for part in sys.argv[1:]):
            for label, figure in benchmark():
                print(f"{figure:8.2f}  {benchmark.__name__}: {label}", flush=True)
