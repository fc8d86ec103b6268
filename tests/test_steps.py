"""The step for a model with state in docs/steps.md. Its other examples are run by test_docs.py."""

import re

import jax
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxshim
from support import LINE, ROOT, assert_close

pytest.importorskip("flax")
try:
    from flax import nnx
except (ImportError, AttributeError) as error:  # It lags behind the newest JAX.
    pytest.skip(f"no flax.nnx: {error}", allow_module_level=True)


def model_of(axis):
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(4, 4, rngs=rngs), nnx.BatchNorm(4, axis_name=axis, rngs=rngs), nnx.Linear(4, 1, rngs=rngs)
    return nnx.Sequential(*layers, nnx.Dropout(1e-9, rngs=rngs))


def test_state_of_an_nnx_model_is_kept():
    (code,) = re.findall(r"```py\n(.*?)```", (ROOT / "docs" / "steps.md").read_text(), re.DOTALL)
    names = {"jax": jax, "jaxshim": jaxshim, "lax": lax, "nnx": nnx, "P": P, "mesh": LINE, "model": model_of("i")}
    exec(code, names)
    batch, plain = np.cos(np.arange(32.0) ** 2).reshape(8, 4), model_of(None)
    got = jax.jit(names["step"])(names["params"], names["rest"], batch)
    want = nnx.grad(lambda model: (model(batch) ** 2).mean())(plain), nnx.split(plain, nnx.Param, ...)[2]
    numbers = lambda tree: [
        x for x in jax.tree_util.tree_leaves(tree) if not jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
    ]
    assert_close(numbers(got), numbers(want))
