import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxshim._engine.patch import Releases
from support import LINE, X, python

chex = pytest.importorskip("chex")
FIRST = jax.devices()[0]


def test_sharded_leaf():
    tree = {"a": jax.device_put(X, NamedSharding(LINE, P("i")))}
    chex.assert_tree_is_sharded(tree, devices=jax.devices())
    chex.assert_tree_is_on_host(tree, allow_sharded_arrays=True)
    with pytest.raises(AssertionError, match="'a' is a ShardedDeviceArray.*Its sharding is NamedSharding"):
        chex.assert_tree_is_on_device(tree, platform="cpu")
    with pytest.raises(AssertionError, match="sharded arrays are disallowed.*NamedSharding"):
        chex.assert_tree_is_on_host(tree)


@pytest.mark.parametrize("place", [FIRST, NamedSharding(Mesh(np.array([FIRST]), ("i",)), P("i"))])
def test_ordinary_array(place):
    leaf = jax.device_put(X, place)
    chex.assert_tree_is_on_device(leaf, device=FIRST)
    chex.assert_tree_is_on_host(leaf)
    with pytest.raises(AssertionError, match="is not sharded"):
        chex.assert_tree_is_sharded(leaf, devices=[FIRST])


def test_one_replica_means_what_this_chex_says():
    from jax._src.api import device_put_replicated

    leaf = device_put_replicated(X, [FIRST])
    if Releases("0.1.92").include(chex.__version__):
        chex.assert_tree_is_on_device(leaf, device=FIRST)
    else:
        chex.assert_tree_is_sharded(leaf, devices=[FIRST])


@pytest.mark.parametrize("imports", ["jaxshim, chex", "chex, jaxshim"])
def test_either_order_of_import(imports):
    python(code=f"import {imports}; from jaxshim.patches.chex_sharding import probe; probe()")
