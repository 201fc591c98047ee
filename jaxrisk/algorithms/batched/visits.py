"""The statistics of the visited states, from which a run normalizes its observations."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxrisk.core.precision import matmul
from jaxrisk.envs.protocol import Problem, has_discrete_observations
from jaxrisk.envs.return_augmentation import ReturnAugmentedEnv
from jaxrisk.policies.normalized import InputStatistics
from jaxrisk.rollout.parallel import ParallelSteps


class VisitStatistics(NamedTuple):
    """The statistics of the states that one iteration visited.

    Attributes:
      inputs: The statistics of the observations, or None if those are state indices.
      squared_surplus: The mean square of the projected return minus the threshold.
    """

    inputs: InputStatistics | None
    squared_surplus: Array


def measure_visits(problem: Problem, steps: ParallelSteps, weights: Array) -> VisitStatistics:
    """Return the statistics of the states in `steps`, under the `weights` [steps, environments]."""
    squared_surplus = jnp.zeros(())
    if isinstance(problem, ReturnAugmentedEnv):
        projected = jax.vmap(jax.vmap(problem.project_return))(steps.progress.env_state)
        squared_surplus = jnp.average((projected - problem.threshold) ** 2, weights=weights)
    if has_discrete_observations(problem):
        return VisitStatistics(None, squared_surplus)
    observations = steps.transitions.state.reshape(weights.size, -1)
    inputs = InputStatistics.from_samples(observations, weights.ravel())
    return VisitStatistics(inputs, squared_surplus)


def pool_visits(visits: VisitStatistics, probabilities: Array) -> VisitStatistics:
    """Combine statistics along their leading axis, by the law of total variance."""
    assert visits.inputs is not None
    mean, variance_of_mean = InputStatistics.from_samples(visits.inputs.mean, probabilities)
    variance = matmul(probabilities, visits.inputs.variance) + variance_of_mean
    squared_surplus = matmul(probabilities, visits.squared_surplus)
    return VisitStatistics(InputStatistics(mean, variance), squared_surplus)
