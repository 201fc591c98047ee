"""The base class of likelihood-ratio estimators, which record one on-policy trajectory."""

import abc
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from jaxrisk import rollout
from jaxrisk.core.struct import pytree_dataclass, static_field
from jaxrisk.core.types import ArrayTree, CriticParams, Params
from jaxrisk.envs.protocol import Problem
from jaxrisk.estimators.base import AnyCritic, Estimate, RolloutEstimator
from jaxrisk.estimators.episode_statistics import EpisodeStatistics, suggest_smoothing
from jaxrisk.estimators.start_distribution import sample_start_observations
from jaxrisk.policies.protocol import ParametricPolicy
from jaxrisk.rollout import (
    EpisodeState,
    OnlineCriticUpdate,
    RolloutNoise,
    Trajectory,
)

EPISODE_COUNT_WINDOW = 64
"""The effective number of iterations in the moving average of episodes per rollout."""


class OnPolicyState(NamedTuple):
    """The state of an `OnPolicyEstimator`.

    Attributes:
      episode_state: The state from which the next rollout continues.
      critic_params: The critic's weights.
      return_offset: The critic learns the return, or the average reward, minus this value.
      mean_episode_count: A moving average of the number of episodes per rollout. Dividing by the
        current rollout's count instead would bias the gradient.
      accumulators: The subclass's running sums, such as those over the episode in progress.
      compatible_params: The weights of the compatible critic, or None if there is no such critic.
      statistics: The estimates from the TD errors, or None if the critic's prediction is reported.
    """

    episode_state: EpisodeState
    critic_params: CriticParams
    return_offset: Array
    mean_episode_count: Array
    accumulators: ArrayTree
    compatible_params: CriticParams = None
    statistics: EpisodeStatistics | None = None


@pytree_dataclass
class OnPolicyEstimator(RolloutEstimator):
    """An estimator that simulates only the current policy. Episodes continue across rollouts.

    Attributes:
      centre: Whether to subtract the mean of a pilot rollout from the return, so that a large
        constant in the rewards neither reduces precision nor slows learning.
    """

    centre: bool = static_field(default=True)

    interleaves_runs = True  # On a CPU, several runs on a tabular problem share one rollout loop.
    target_iterations = 6000  # The gradient from one rollout is noisy, and takes many small steps.

    def suggest_settings(
        self, problem: Problem, policy: ParametricPolicy, critic: AnyCritic
    ) -> dict[str, float]:
        """Suggest a slow actor, and smoothing unless the critic is a table."""
        return {"actor.reach_growth": 0.005} | suggest_smoothing(problem, critic)

    def count_transitions(self, iteration_count: int) -> int:
        """Count the transitions of the pilot rollout and of one rollout per iteration."""
        pilot_count = 1 if self.centre else 0
        return self.step_count * (pilot_count + iteration_count)

    def estimate_run_bytes(self, pair_count: int, parameter_count: int) -> int:
        """Estimate the memory of one run's tables and recorded trajectory."""
        # A rough allowance of 64 bytes (16 float32 values) per table entry and 128 per transition.
        return 64 * (max(pair_count, parameter_count) + 2 * self.step_count)

    def init(
        self,
        problem: Problem,
        policy: ParametricPolicy,
        critic: AnyCritic,
        params: Params,
        key: Array,
    ) -> OnPolicyState:
        """Create the state, with a pilot rollout if `centre` is set; see `Estimator.init`."""
        noise = self.draw_noise(problem, policy, key)
        offset = rollout.estimate_pilot_mean(problem, policy, params, noise) if self.centre else 0.0
        return OnPolicyState(
            episode_state=noise.initial_state,
            critic_params=critic.init(problem),
            return_offset=jnp.asarray(offset, float),
            mean_episode_count=jnp.ones(()),
            accumulators=self._init_accumulators(problem, critic, params),
        )

    def draw_noise(self, problem: Problem, policy: ParametricPolicy, key: Array) -> RolloutNoise:
        """Draw the randomness of one rollout."""
        restart_probability = self._compute_restart_probability(problem)
        return rollout.draw_noise(problem, policy, key, self.step_count, restart_probability)

    def estimate(
        self,
        problem: Problem,
        policy: ParametricPolicy,
        critic: AnyCritic,
        params: Params,
        carried: OnPolicyState,
        key: Array,
        iteration: ArrayLike,
    ) -> tuple[OnPolicyState, Estimate]:
        """Collect one trajectory and estimate from it; see `Estimator.estimate`."""
        noise_key, start_key, subclass_key = jax.random.split(key, 3)
        trajectory = rollout.collect_trajectory(
            problem,
            policy,
            params,
            carried.episode_state,
            self.draw_noise(problem, policy, noise_key),
            carried.return_offset,
            max_episode_steps=self._compute_max_episode_steps(problem),
            critic_update=self._build_critic_update(critic, carried, iteration),
        )
        start_observations = sample_start_observations(problem, start_key)

        ema_step_size = 1 / jnp.minimum(jnp.asarray(iteration) + 1, EPISODE_COUNT_WINDOW)
        count_error = jnp.sum(trajectory.transitions.ends_episode) - carried.mean_episode_count
        # With the floor, a rollout shorter than an episode takes the published per-step update.
        mean_episode_count = jnp.maximum(
            carried.mean_episode_count + ema_step_size * count_error, 1
        )
        state = carried._replace(
            episode_state=trajectory.final_state, mean_episode_count=mean_episode_count
        )

        return self._process_trajectory(
            problem,
            policy,
            critic,
            params,
            state,
            trajectory,
            start_observations,
            subclass_key,
            iteration,
        )

    @abc.abstractmethod
    def _process_trajectory(
        self,
        problem: Problem,
        policy: ParametricPolicy,
        critic: AnyCritic,
        params: Params,
        state: OnPolicyState,
        trajectory: Trajectory,
        start_observations: Array,
        key: Array,
        iteration: ArrayLike,
    ) -> tuple[OnPolicyState, Estimate]:
        """Update the critic on `trajectory`, and estimate the moments and their Jacobian.

        The rewards are shifted to subtract `state.return_offset` from the return.
        `start_observations` is a sample of the start distribution, and `key` is for any further
        sampling.
        """

    def _init_accumulators(self, problem: Problem, critic: AnyCritic, params: Params) -> ArrayTree:
        """Create the initial `OnPolicyState.accumulators`."""
        return None

    def _build_critic_update(
        self, critic: AnyCritic, state: OnPolicyState, iteration: ArrayLike
    ) -> OnlineCriticUpdate | None:
        """Build the critic update to apply during collection, or None for no online update."""
        return None

    def _compute_restart_probability(self, problem: Problem) -> ArrayLike:
        """Compute the per-step probability of restarting the episode."""
        return 0.0

    def _compute_max_episode_steps(self, problem: Problem) -> Array | None:
        """Compute the maximum number of steps per episode, or None if there is no maximum."""
        return None
