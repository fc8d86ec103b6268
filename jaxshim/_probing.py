"""What the probes share. They run on four devices that hold different data."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from jaxshim._api import shard_map
from jaxshim._jax.jaxprs import Value, equations, jaxprs_in_params
from jaxshim._jax.releases import jax, lax, np

if TYPE_CHECKING:
    from jax.sharding import Mesh, PartitionSpec


def data() -> Value:
    """One number for each device."""
    return np.array([1, -2, 3, -4], "float32")


def mesh_of(**sizes: int) -> Mesh:
    return jax.sharding.Mesh(np.reshape(jax.devices()[:4], tuple(sizes.values())), tuple(sizes))


def spec(*entries: object) -> PartitionSpec:
    return jax.sharding.PartitionSpec(*entries)


def mapped(body: Callable[..., Any], shared: int = 0, check: bool = True, varies: bool = True) -> Callable[..., Any]:
    """Map `body` over the axis "i". It gets a block of the first argument and `shared` whole ones."""
    in_specs, out_specs = (spec("i"), *[spec()] * shared), spec("i") if varies else spec()
    return shard_map(body, mesh=mesh_of(i=4), in_specs=in_specs, out_specs=out_specs, check_vma=check)


def gradient(body: Callable[..., Any]) -> Callable[[float], Any]:
    """The gradient in `w` of the total of `body(x, w)` over the devices."""
    return jax.jit(jax.grad(lambda w: mapped(body, shared=1)(data(), w).sum()))


def expect(got: Any, want: Any) -> None:
    if np.shape(got) != np.shape(want) or not np.allclose(got, want, rtol=1e-5):
        raise AssertionError(f"got {got}, not {want}")


def expect_no_sum_inside(primitive: str, function: Callable[..., Any], *args: Any) -> None:
    """Look at the jaxpr, since running a sum that only some devices reach would hang."""
    for eqn in equations(jax.make_jaxpr(function)(*args)):
        for jaxpr in jaxprs_in_params(eqn.params) if eqn.primitive.name == primitive else ():
            if any(inner.primitive.name.startswith("psum") for inner in equations(jaxpr)):
                raise AssertionError(f"the gradient has a psum inside the {primitive}")


def devices_disagree() -> None:
    """The probe for cond, on both checks."""
    constants = mapped(lambda x: lax.cond(x[0] > 0, lambda: 0, lambda: 1)[None])
    expect(constants(data()), [0, 1, 0, 1])
    slope = gradient(lambda x, w: lax.cond(x[0] > 0, lambda: 2 * w, lambda: 10 * w)[None])
    expect_no_sum_inside("cond", slope, 1.0)
    expect(slope(1.0), 24)
    shared = mapped(lambda x, w: lax.cond(w > 0, lambda: (x, w), lambda: (x, -w))[1], shared=1, varies=False)
    expect(shared(data(), 2.0), 2)


def weight_in_loop() -> None:
    """The probe for placement, on both checks."""
    slope = gradient(lambda x, w: lax.scan(lambda h, _: (h * w, None), x, None, length=3)[0])
    expect_no_sum_inside("scan", slope, 2.0)
    expect(slope(2.0), 12 * data().sum())


def reduce_in_groups() -> None:
    """The probe for collectives, on both checks."""
    groups = [[0, 1], [2, 3]]
    expect(mapped(lambda x: lax.psum(x * x, "i", axis_index_groups=groups))(data()), [5, 5, 25, 25])
    expect(gradient(lambda x, w: w * lax.pmax(x, "i", axis_index_groups=groups))(1.0), 8)
