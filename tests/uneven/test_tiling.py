import re

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jaxshim.uneven import Tiling
from support import LINE, MESH


def test_five_over_four():
    tiling = Tiling([5], [4])
    assert tiling == Tiling((5,), (4,), (2,))
    assert tiling.sizes == ((2, 2, 1, 0),)
    assert [list(range(5)[cut]) for (cut,) in tiling.slices.values()] == [[0, 1], [2, 3], [4], []]


def test_tile_larger_than_the_array():
    assert Tiling((2, 2), (2, 2), (2, 3)).sizes == ((2, 0), (2, 0))


@pytest.mark.parametrize(
    "args, message",
    [
        (((6, 3), (2, 2), (2, 3)), "dimension 0 has size 6.* cover only 4"),
        (((6, 3), (2,)), "rank 1.* rank 2"),
        (((6, 3), (2, 2), (3,)), "rank 1.* rank 2"),
        (((6, 3), (1, 1)), "Replicate.* one device"),
        (((6,), (0,)), "tiles must be at least 1"),
        (((-1,), (2,)), "shape must be at least 0"),
    ],
)
def test_invalid_tilings(args, message):
    with pytest.raises(ValueError, match=message):
        Tiling(*args)


def test_sizes_must_be_integers():
    with pytest.raises(TypeError, match="shape must be a sequence of integers"):
        Tiling((2.5,), (2,))


@pytest.mark.parametrize("spec, message", [(P("k"), "only the mesh's axes"), (P("i", None, None), "rank 2")])
def test_invalid_specs(spec, message):
    with pytest.raises(ValueError, match=message):
        Tiling.from_spec((5, 3), MESH, spec)


@pytest.mark.parametrize(
    "shape, mesh, spec",
    [((5, 7), LINE, P("i")), ((3, 7), LINE, P("i")), ((5, 7), MESH, P("j", "i")), ((11, 9), MESH, P(None, ("i", "j")))],
)
def test_tile_shape_is_what_xla_compiles(shape, mesh, spec):
    def constrained(x):
        constrain = lambda v: jax.lax.with_sharding_constraint(v, NamedSharding(mesh, spec))
        return constrain(jax.numpy.sin(constrain(x))).sum()

    text = jax.jit(constrained).lower(np.ones(shape, "float32")).compile().as_text()
    compiled = {tuple(map(int, sizes.split(","))) for sizes in re.findall(r"f32\[([\d,]+)\]\S* sine\(", text)}
    assert compiled == {Tiling.from_spec(shape, mesh, spec).tile_shape}
