"""Helpers that compile and run JAX functions for tests."""

import functools

import jax
import numpy as np

import jaxrisk
from jaxrisk.core.devices import DeviceProfile

jit_unoptimized = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
"""`jax.jit` for programs that run for microseconds, where LLVM's optimizer dominates the time."""


def make_gpu_profile(**changes):
    """Return the profile of a simulated GPU, whose programs run on the CPU."""
    cpu_devices = tuple(jax.local_devices(backend="cpu")[:1])
    return DeviceProfile("gpu", "simulated GPU", cpu_devices, 2**36, 9.0)._replace(**changes)


def sample_estimates(gradient, critic, problem, params, runs, iterations=1, skip=0, select=None):
    """Run the estimator `gradient` with fixed `params`, after `skip` warm-up iterations.

    Returns:
      `select(estimate)`, by default the Jacobian, with leaves of shape [runs, iterations, ...].
    """
    policy = jaxrisk.Gibbs()
    critic = critic.on(problem)

    @jax.jit
    @jax.vmap
    def run_estimator(key):
        def run_iteration(state, iteration):
            iteration_key = jax.random.fold_in(key, iteration)
            state, estimate = gradient.estimate(
                problem, policy, critic, params, state, iteration_key, iteration
            )
            return state, select(estimate) if select else estimate.jacobian

        initial_state = gradient.init(problem, policy, critic, params, key)
        return jax.lax.scan(run_iteration, initial_state, np.arange(skip + iterations))[1]

    samples = jax.device_get(run_estimator(jax.random.split(jax.random.key(0), runs)))
    return jax.tree.map(lambda leaf: leaf[:, skip:], samples)
