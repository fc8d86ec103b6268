"""Fit the decay rates of an ODE with a data-parallel optax step, and an adaptive solver inside it.

Each device takes its own number of solver steps, and the check stays on. Needs optax and diffrax.
"""

import os

os.environ.setdefault("XLA_FLAGS", "--xla_force_host_platform_device_count=4")

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jaxshim

mesh = Mesh(np.array(jax.devices()), ("data",))
optimizer = optax.adam(0.1)


def solve(rates, start):
    term = diffrax.ODETerm(lambda t, y, rates: -rates * y)
    controller = diffrax.PIDController(rtol=1e-4, atol=1e-6)
    solution = diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 1, 0.1, start, rates, stepsize_controller=controller)
    return solution.ys[-1]


def loss(rates, starts, ends):
    return ((jax.vmap(solve, (None, 0))(rates, starts) - ends) ** 2).mean()


@jax.jit
@jaxshim.shard_map(mesh=mesh, in_specs=(P(), P(), P("data"), P("data")), out_specs=P())
def step(rates, state, starts, ends):
    # With pvary each device gets the gradient of its own loss, on every JAX.
    gradient = jax.grad(loss)(jaxshim.pvary(rates, "data"), starts, ends)
    updates, state = optimizer.update(jax.lax.pmean(gradient, "data"), state)
    return optax.apply_updates(rates, updates), state


true_rates = np.array([0.5, 2.0], "float32")
starts = np.random.default_rng(0).uniform(0.5, 4, (2 * mesh.size, 2)).astype("float32")
rates = jax.device_put(jnp.ones(2), jax.sharding.NamedSharding(mesh, P()))
state = optimizer.init(rates)
for _ in range(150):
    rates, state = jax.block_until_ready(step(rates, state, starts, starts * np.exp(-true_rates)))
print("fitted rates: {:.2f} {:.2f}".format(*rates))
