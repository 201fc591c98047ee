"""The compiled simulation behind a Monte Carlo sample.

The episodes of one batch run in parallel. For the average reward, trajectories of a fixed
length replace the episodes. A batch's random numbers depend only on the key and the batch's index.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike

from jaxrisk import rollout
from jaxrisk.envs.host import is_on_host
from jaxrisk.envs.protocol import Problem
from jaxrisk.evaluation.policy_caller import PolicyCaller
from jaxrisk.policies.spec import PolicySpec

EPISODES_PER_BATCH = 512
HOST_EPISODES_PER_BATCH = 32
TRAJECTORIES_PER_BATCH = 16
MAX_BATCHES_PER_CALL = 32

NON_TERMINATING_MESSAGE = (
    f"episodes do not end within {rollout.MAX_EPISODE_STEPS:,} steps, or their rewards grow about "
    "as fast as the discount weight decays, so the return cannot be measured; give a lower "
    "discount or a horizon"
)
NON_FINITE_REWARD_MESSAGE = (
    "the simulator returned a reward that is not finite, or rewards that overflow float32 before "
    "the discount makes them negligible, so the return cannot be measured; bound the reward, or "
    "give a lower discount or a horizon"
)
INVALID_ACTION_MESSAGE = (
    "the policy returned an action that is NaN, out of range or unavailable in its state; or else "
)


class EpisodeBatches(NamedTuple):
    """The result of `simulate_batches`.

    Attributes:
      values: The returns minus the offset, shape [MAX_BATCHES_PER_CALL, 1, batch size]. For the
        average reward, axis 1 has length 2 and holds the mean and the mean square of a trajectory's
        rewards minus the offset. Rows beyond the requested batches are 0.
      steps: The length of the longest episode, summed over the batches.
      remainder: The largest estimate of the absolute discounted rewards that were truncated.
      is_finite: Whether every reward was finite.
    """

    values: Array
    steps: Array
    remainder: Array
    is_finite: Array


def get_batch_size(problem: Problem) -> int:
    """Return the number of episodes, or of average-reward trajectories, in one batch."""
    if problem.average:
        return TRAJECTORIES_PER_BATCH
    return HOST_EPISODES_PER_BATCH if is_on_host(problem) else EPISODES_PER_BATCH


def estimate_rounding_error(episode_length: int) -> float:
    """Return the relative error of a return in float32, a bias that no sample size averages out."""
    # The growth with the episode length is a heuristic.
    return float(np.finfo(np.float32).eps * (2 + episode_length / 8))


def describe_failure(spec: PolicySpec, are_rewards_finite: ArrayLike) -> str:
    """Return the reason why the returns of `spec` are not finite."""
    if are_rewards_finite:
        return NON_TERMINATING_MESSAGE
    prefix = INVALID_ACTION_MESSAGE if isinstance(spec.policy, PolicyCaller) else ""
    return prefix + NON_FINITE_REWARD_MESSAGE


@jax.jit
def simulate_batches(
    spec: PolicySpec,
    key: Array,
    offset: ArrayLike,
    truncation_weight: float,
    block_count: int,
    start_index: int,
    batch_count: int,
) -> EpisodeBatches:
    """Simulate consecutive batches. All arguments are traced, so new values need no recompilation.

    Args:
      spec: The policy to simulate.
      key: The PRNG key of the whole sample.
      offset: Subtracted from the returns, or from the rewards for the average reward.
      truncation_weight: Episodes run at least until `discount ** t` falls below this value.
      block_count: The length of an average-reward trajectory, in blocks of `rollout.BLOCK_STEPS`.
      start_index: The index of the initial batch.
      batch_count: The number of batches; at most `MAX_BATCHES_PER_CALL`.
    """
    problem, policy, params = spec

    def simulate_trajectory(key: Array) -> Array:
        return rollout.sample_reward_moments(problem, policy, params, key, block_count, offset)

    def simulate_batch(key: Array) -> EpisodeBatches:
        if problem.average:
            moments = jax.vmap(simulate_trajectory)(jax.random.split(key, TRAJECTORIES_PER_BATCH))
            steps = jnp.int32(block_count * rollout.BLOCK_STEPS)
            return EpisodeBatches(moments.T, steps, jnp.zeros(()), jnp.isfinite(moments).all())
        sampled = rollout.sample_returns(
            problem, policy, params, key, get_batch_size(problem), offset, truncation_weight
        )
        return EpisodeBatches(
            sampled.returns[None], sampled.steps, sampled.remainder, sampled.is_finite
        )

    def add_batch(index: int, batches: EpisodeBatches) -> EpisodeBatches:
        batch = simulate_batch(jax.random.fold_in(key, start_index + index))
        return EpisodeBatches(
            batches.values.at[index].set(batch.values),
            batches.steps + batch.steps,
            jnp.maximum(batches.remainder, batch.remainder),
            batches.is_finite & batch.is_finite,
        )

    moment_count = 2 if problem.average else 1
    values = jnp.zeros((MAX_BATCHES_PER_CALL, moment_count, get_batch_size(problem)))
    empty_batches = EpisodeBatches(values, jnp.int32(0), jnp.zeros(()), jnp.bool(True))
    return lax.fori_loop(0, batch_count, add_batch, empty_batches)
