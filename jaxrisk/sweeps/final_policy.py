"""Simulates a run for the choice of a deterministic policy, and for its undiscounted return."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxrisk.algorithms.learner import Learner
from jaxrisk.evaluation.evaluate import SCREENING_Z
from jaxrisk.evaluation.sampling import MonteCarloSample
from jaxrisk.policies.spec import PolicySpec
from jaxrisk.rollout.parallel import EpisodeProgress, collect_parallel_steps, start_episodes

EPISODE_COUNT = 128
DEFAULT_TIME_LIMIT = 1000
"""The length of an undiscounted episode, if the simulator has no horizon and no `time_limit`."""


def select_policy(learner: Learner, spec: PolicySpec, key: Array) -> PolicySpec:
    """Return the deterministic version of `spec` if it is feasible and no worse, or else `spec`."""
    params = learner.remove_noise(spec.params)
    if params is None:
        return spec
    objective = learner.risk
    deterministic_spec = spec._replace(params=params)
    stochastic, deterministic = (
        MonteCarloSample(variant, key, objective.augments_state)
        .ensure_batches(1)
        .estimate_statistics(objective, SCREENING_Z)
        for variant in (spec, deterministic_spec)
    )
    # The samples are paired, so a policy whose violation is no larger keeps the run's margin.
    is_safe = objective.is_feasible(deterministic.low, deterministic.high) or (
        objective.compute_max_excess(deterministic.value)
        <= objective.compute_max_excess(stochastic.value)
    )
    gain = objective.compute_value(deterministic.value) - objective.compute_value(stochastic.value)
    return deterministic_spec if is_safe and gain >= 0 else spec


@jax.jit
def estimate_episode_return(spec: PolicySpec, key: Array) -> Array:
    """Return the mean undiscounted sum of the rewards until an episode ends or is truncated."""
    problem = spec.problem
    step_limit = problem.horizon or getattr(problem, "time_limit", None) or DEFAULT_TIME_LIMIT
    keys = jax.random.split(key, 1 + step_limit)

    def take_step(
        carry: tuple[EpisodeProgress, Array], key: Array
    ) -> tuple[tuple[EpisodeProgress, Array], Array]:
        progress, is_active = carry
        progress, steps = collect_parallel_steps(*spec, progress, key, 1)
        reward = jnp.where(is_active, steps.transitions.reward[0], 0).mean()
        return (progress, is_active & ~jnp.asarray(steps.transitions.ends_episode)[0]), reward

    carry = start_episodes(problem, keys[0], EPISODE_COUNT), jnp.ones(EPISODE_COUNT, bool)
    return lax.scan(take_step, carry, keys[1:])[1].sum()
