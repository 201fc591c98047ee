"""Evaluation of a critic under the start distribution."""

import jax
from jaxtyping import Array

from jaxrisk.core.moments import Moments, pool_moments
from jaxrisk.core.types import CriticParams
from jaxrisk.critics.protocol import ValueCritic
from jaxrisk.envs.protocol import Problem

START_SAMPLE_SIZE = 64
"""The number of initial states on which a critic is evaluated if the start is random."""


def sample_start_observations(problem: Problem, key: Array) -> Array:
    """Sample observations of initial states; only one if the moments do not depend on the draw."""
    sample_size = 1 if problem.fixed_start or problem.average else START_SAMPLE_SIZE
    return jax.vmap(problem.observe)(problem.reset(key, sample_size))


def predict_moments(
    critic: ValueCritic, critic_params: CriticParams, observations: Array
) -> Moments:
    """Predict the moments for a batch of observations."""
    return jax.vmap(critic.moments, in_axes=(None, 0))(critic_params, observations)


def predict_start_moments(
    critic: ValueCritic, critic_params: CriticParams, start_observations: Array
) -> Moments:
    """Predict the moments under the start distribution, from a sample of that distribution."""
    return pool_moments(predict_moments(critic, critic_params, start_observations))
