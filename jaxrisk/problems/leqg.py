"""A linear-quadratic-Gaussian control problem, whose entropic optimum is known (Jacobson 1973)."""

from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
from annotated_types import Ge, Le
from jax.tree_util import Partial
from jaxtyping import Array

from jaxrisk.core.ranges import NonNegative
from jaxrisk.envs.simulator import Simulator
from jaxrisk.envs.spaces import Box
from jaxrisk.problems.from_functions import simulator

TIME_STEP = 0.2
MAX_FORCE = 5.0
VELOCITY_COST = 0.1
INITIAL_STATE = np.array([[1.0, 0.0], [-0.5, 0.0]])


def leqg(
    stiffness: NonNegative = 0.5,
    position_noise: NonNegative = 0.05,
    velocity_noise: NonNegative = 0.25,
    steps: Annotated[int, Ge(1), Le(10_000)] = 20,
) -> Simulator:
    """Bring two masses that a spring couples to rest, under noise and a quadratic cost.

    The state holds each mass's position and velocity, shape [2, 2]. The action is a force on each,
    from −5 to 5. A step of length 0.2 costs 0.2 Σ (position² + 0.1 velocity² + force²).

    Args:
      stiffness: The spring constant.
      position_noise: The standard deviation of the noise in a position, per step.
      velocity_noise: The standard deviation of the noise in a velocity, per step.
      steps: The horizon.
    """
    return simulator(
        _reset,
        Partial(_step, stiffness, np.array([position_noise, velocity_noise])),
        actions=Box(np.full(2, -MAX_FORCE), np.full(2, MAX_FORCE)),
        horizon=steps,
        noise=_sample_noise,
    )


def _reset(key: Array) -> Array:
    return jnp.asarray(INITIAL_STATE)


def _sample_noise(key: Array, count: int) -> Array:
    return jax.random.normal(key, (4 * count,)).reshape(count, 2, 2)


def _step(
    stiffness: float, noise_std: Array, state: Array, force: Array, noise: Array
) -> tuple[Array, Array, bool]:
    position, velocity = state.T
    acceleration = force + stiffness * (position[::-1] - position)
    next_state = state + TIME_STEP * jnp.stack([velocity, acceleration], axis=1) + noise_std * noise
    cost = TIME_STEP * jnp.sum(position**2 + VELOCITY_COST * velocity**2 + force**2)
    return next_state, -cost, False
