"""Mean-variance policy iteration, MVPI (Zhang, Liu and Whiteson 2021)."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from jaxrisk.core.moments import Moments
from jaxrisk.core.struct import pytree_dataclass
from jaxrisk.core.types import CriticParams, Params
from jaxrisk.critics.protocol import ValueCritic
from jaxrisk.envs.protocol import Problem
from jaxrisk.estimators.on_policy import OnPolicyState
from jaxrisk.estimators.score import ScoreFunctionEstimator
from jaxrisk.rollout import Trajectory


class _MVPIAccumulators(NamedTuple):
    mean_reward: Array
    """The running mean y of the per-step reward."""
    penalty_critic_params: CriticParams
    is_first_iteration: Array


@pytree_dataclass
class MVPIEstimator(ScoreFunctionEstimator):
    """A risk-neutral actor-critic on the reward r − λ (r² − 2ry), where y is the mean reward.

    TD learning is linear in the reward, so a second critic for the penalty r² − 2ry serves every
    multiplier λ. In the Jacobian, the penalty's gradient replaces that of the return's variance. It
    is the gradient of the per-step reward's variance, which only bounds the return's variance. The
    multiplier is still updated from the return's variance.

    If `centre` is set, the penalty is (r − y)². That has the same gradient in a problem that never
    terminates, and otherwise does not reward longer episodes.
    """

    has_variance_gradient = False

    def _init_accumulators(
        self, problem: Problem, critic: ValueCritic, params: Params
    ) -> _MVPIAccumulators:
        return _MVPIAccumulators(jnp.zeros(()), critic.init(problem), jnp.bool(True))

    def _compute_advantages(
        self,
        problem: Problem,
        critic: ValueCritic,
        state: OnPolicyState,
        trajectory: Trajectory,
        start_observations: Array,
        td_errors: Moments,
        iteration: ArrayLike,
    ) -> tuple[OnPolicyState, Moments]:
        state, weights = self._update_statistics(
            problem, critic, state, trajectory, start_observations, td_errors.mean, iteration
        )
        step_size = critic.step(iteration)
        transitions = trajectory.transitions
        mean_reward, penalty_critic_params, is_first_iteration = state.accumulators
        rewards = transitions.reward + transitions.shift_weight * state.return_offset
        mean_step_size = jnp.where(is_first_iteration & self.centre, 1, step_size)
        mean_reward += mean_step_size * (rewards.mean() - mean_reward)

        if self.centre:
            penalties = (rewards - mean_reward) ** 2
        else:
            penalties = rewards * (rewards - 2 * mean_reward)
        penalty_critic_params, penalty_td_errors = critic.update_on_trajectory(
            penalty_critic_params, transitions._replace(reward=penalties), step_size
        )

        advantages = Moments(
            weights.importance * self._apply_gae(trajectory, td_errors).mean,
            weights.importance * self._apply_gae(trajectory, penalty_td_errors).mean,
        )
        accumulators = _MVPIAccumulators(mean_reward, penalty_critic_params, jnp.bool(False))
        return state._replace(accumulators=accumulators), advantages
