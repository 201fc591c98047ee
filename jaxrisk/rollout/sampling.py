"""Monte Carlo samples of returns and of long-run rewards, for evaluating a policy.

γ is the discount, and an episode's remainder is the sum of its discounted rewards after truncation.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike

from jaxrisk.core.types import EnvState, Params
from jaxrisk.envs.host import NO_SESSION, is_on_host
from jaxrisk.envs.protocol import Problem
from jaxrisk.policies.protocol import ParametricPolicy
from jaxrisk.rollout.collection import collect_trajectory
from jaxrisk.rollout.discounting import EVALUATION_TRUNCATION_WEIGHT
from jaxrisk.rollout.host import attach_session, step_batch
from jaxrisk.rollout.stepping import draw_noise
from jaxrisk.rollout.types import EpisodeState

MAX_REMAINDER = 1e-5
"""Episodes continue until the remainder is at most this fraction of Σ |γᵗ r| so far."""
MIN_WEIGHT = 1e-30
"""Sampling stops once γᵗ is below this value, before it underflows in float32."""
MAX_EPISODE_STEPS = 200_000
BLOCK_STEPS = 1024
"""The number of steps that `sample_reward_moments` holds in memory."""


class SampledReturns(NamedTuple):
    """The result of `sample_returns`.

    Attributes:
      returns: The returns minus the offset, shape [episode_count]. NaN for an episode that neither
        terminated nor decayed within `MAX_EPISODE_STEPS` steps.
      steps: The length of the longest episode.
      remainder: An estimate of the mean absolute sum of the truncated discounted rewards.
      is_finite: Whether every reward was finite.
    """

    returns: Array
    steps: Array
    remainder: Array
    is_finite: Array


class _EpisodeBatch(NamedTuple):
    timestep: Array
    env_state: EnvState
    weight: Array
    """γᵗ, or 0 once the episode has terminated."""
    total: Array
    absolute_total: Array
    """The mean over the episodes of the sum of |γᵗ r|."""
    remainder: Array
    session: Array | None


def sample_returns(
    problem: Problem,
    policy: ParametricPolicy,
    params: Params,
    key: Array,
    episode_count: int,
    return_offset: ArrayLike,
    truncation_weight: ArrayLike = EVALUATION_TRUNCATION_WEIGHT,
) -> SampledReturns:
    """Sample the returns, minus `return_offset`, of `episode_count` independent episodes.

    An episode is truncated once γᵗ is below `truncation_weight` and the latest rewards show
    that the remainder is negligible, which takes longer if rewards grow. The truncated tail is
    bootstrapped with `return_offset`.
    """
    sampler = policy.build_sampler(params, problem)
    reset_key, step_key = jax.random.split(key)

    def is_unfinished(batch: _EpisodeBatch) -> Array:
        has_decayed = batch.remainder <= MAX_REMAINDER * batch.absolute_total
        return batch.weight > jnp.where(has_decayed, truncation_weight, 0)

    def should_continue(batch: _EpisodeBatch) -> Array:
        can_continue = (batch.timestep < MAX_EPISODE_STEPS) & (batch.weight.max() > MIN_WEIGHT)
        return can_continue & jnp.isfinite(batch.absolute_total) & is_unfinished(batch).any()

    def take_step(batch: _EpisodeBatch) -> _EpisodeBatch:
        noise_key = jax.random.fold_in(step_key, batch.timestep)
        noise = draw_noise(problem, policy, noise_key, episode_count, 0.0)
        session, env_state, transition, _ = step_batch(
            problem,
            policy,
            sampler,
            return_offset,
            batch.session,
            batch.env_state,
            noise,
            bootstraps=False,
        )
        reward = jnp.where(batch.weight > 0, batch.weight * transition.reward, 0)
        magnitude = jnp.abs(reward).mean()
        return _EpisodeBatch(
            timestep=batch.timestep + 1,
            env_state=env_state,
            weight=batch.weight * transition.discount,
            total=batch.total + reward,
            absolute_total=batch.absolute_total + magnitude,
            # For rewards of constant size this tends to magnitude / (1 − γ).
            remainder=problem.discount**2 * batch.remainder + magnitude,
            session=session,
        )

    env_state = problem.reset(reset_key, episode_count)
    session = None
    if is_on_host(problem):
        session, env_state, _ = attach_session(
            problem, NO_SESSION, env_state, reset_key, is_single_episode=True
        )
    zero = jnp.zeros(())
    initial_batch = _EpisodeBatch(
        env_state=env_state,
        session=session,
        timestep=jnp.int32(0),
        weight=jnp.ones(episode_count),
        total=jnp.zeros(episode_count),
        absolute_total=zero,
        remainder=zero,
    )
    batch = lax.while_loop(should_continue, take_step, initial_batch)
    return SampledReturns(
        jnp.where(is_unfinished(batch), jnp.nan, batch.total),
        batch.timestep,
        jnp.where(batch.weight.max() > 0, batch.remainder, 0),
        jnp.isfinite(batch.absolute_total),
    )


def sample_reward_moments(
    problem: Problem,
    policy: ParametricPolicy,
    params: Params,
    key: Array,
    block_count: ArrayLike,
    reward_offset: ArrayLike,
) -> Array:
    """Sample the mean and the mean square of the reward minus `reward_offset`, shape [2].

    They are time averages over one trajectory of `block_count` · `BLOCK_STEPS` steps. The first
    quarter of the trajectory is discarded as burn-in.
    """
    burn_in_blocks = jnp.asarray(block_count) // 4
    reset_key, step_key = jax.random.split(key)

    def add_block(index: Array, carry: tuple[EpisodeState, Array]) -> tuple[EpisodeState, Array]:
        episode_state, totals = carry
        noise = draw_noise(problem, policy, jax.random.fold_in(step_key, index), BLOCK_STEPS, 0.0)
        trajectory = collect_trajectory(
            problem, policy, params, episode_state, noise, reward_offset
        )
        rewards = trajectory.transitions.reward
        moments = jnp.stack([rewards.mean(), (rewards**2).mean()])
        return trajectory.final_state, totals + moments * (index >= burn_in_blocks)

    initial_state = draw_noise(problem, policy, reset_key, 1, 0.0).initial_state
    _, totals = lax.fori_loop(0, block_count, add_block, (initial_state, jnp.zeros(2)))
    return totals / (block_count - burn_in_blocks)


def sample_rewards(
    problem: Problem,
    policy: ParametricPolicy,
    params: Params,
    key: Array,
    step_count: int,
    reward_offset: ArrayLike,
) -> Array:
    """Sample the rewards, minus `reward_offset`, of one trajectory of `step_count` steps.

    The first quarter of the trajectory is discarded as burn-in.
    """
    noise = draw_noise(problem, policy, key, step_count, 0.0)
    trajectory = collect_trajectory(
        problem, policy, params, noise.initial_state, noise, reward_offset
    )
    return trajectory.transitions.reward[step_count // 4 :]
