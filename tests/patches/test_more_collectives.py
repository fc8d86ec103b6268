"""Collectives over a named vmap, and ragged_all_to_all."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxshim
from support import LINE, assert_close, assert_right, since

OVER_A_BATCH = {
    "pmean": lambda v: v - lax.pmean(v, "b"),
    "with a mesh axis": lambda v: v * lax.pmean(v, ("b", "j")),
    "then the mesh": lambda v: lax.pmean(lax.psum(v, "b") ** 2, "i"),
    "count": lambda v: v / lax.psum(1, ("i", "b")),
    "index": lambda v: v * lax.axis_index("b"),
    "all_gather": lambda v: v * lax.all_gather(v, "b").sum(0),
    "ppermute": lambda v: v * lax.ppermute(v, "b", [(0, 1), (1, 0)]),
    "in a loop": lambda v: lax.scan(lambda c, _: (jnp.sin(c + lax.pmean(c, "b")), None), v, None, length=2)[0],
    "in a call": jax.jit(lambda v: v * lax.psum(v, "b")),
}


@pytest.mark.parametrize("work", OVER_A_BATCH.values(), ids=OVER_A_BATCH)
def test_named_vmap(work):
    batched = jax.vmap(work, axis_name="b")
    assert_right(
        lambda x, y, w: batched(jnp.stack([x * w, y])) + batched(jnp.stack([w, w * w])), "grad", collectives=True
    )


@since("0.5.3")
@pytest.mark.parametrize("seed", range(2))
def test_ragged_all_to_all_with_empty_slices(seed):
    draw = np.random.default_rng(seed)
    sizes = draw.integers(0, 3, (4, 4)) * (draw.random((4, 4)) < 0.7)
    starts, places = np.cumsum(sizes, 1) - sizes, np.cumsum(sizes, 0) - sizes
    x, filler, weights = draw.standard_normal((3, 32, 2)).astype("float32")

    def plain(x, filler):
        for sender, receiver in np.ndindex(4, 4):
            rows = np.arange(sizes[sender, receiver])
            sent = x[8 * sender + starts[sender, receiver] + rows]
            filler = filler.at[8 * receiver + places[sender, receiver] + rows].set(sent)
        return filler

    body = lambda x, filler, *plan: lax.ragged_all_to_all(x, filler, *plan, axis_name="i")
    mapped = jaxshim.shard_map(body, mesh=LINE, in_specs=P("i"), out_specs=P("i"))
    sharded = lambda x, filler: mapped(x, filler, *[each.ravel() for each in (starts, sizes, places, sizes.T)])
    both = lambda f: jax.jit(jax.value_and_grad(lambda *args: (f(*args) * weights).sum(), (0, 1)))(x, filler)
    assert_close(both(sharded), both(plain))
