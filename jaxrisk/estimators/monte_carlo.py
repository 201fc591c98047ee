"""REINFORCE for the mean and the variance: gradients from complete returns."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike

from jaxrisk import rollout
from jaxrisk.backends.scan import scan_linear_recurrence
from jaxrisk.core.moments import Moments, shift_mean
from jaxrisk.core.struct import pytree_dataclass, static_field
from jaxrisk.core.types import Params
from jaxrisk.critics.running import RunningMoments
from jaxrisk.envs.protocol import Problem
from jaxrisk.estimators.base import Estimate
from jaxrisk.estimators.on_policy import OnPolicyEstimator, OnPolicyState
from jaxrisk.policies.protocol import ParametricPolicy
from jaxrisk.rollout import Trajectory


class _EpisodeSums(NamedTuple):
    """The sums of the discounted rewards and of the scores ∇ log π over the episode in progress."""

    partial_return: Array
    score_sum: Params


@pytree_dataclass
class MonteCarloEstimator(OnPolicyEstimator):
    """Estimates ∇V = E[R Σψ] and ∇Λ = E[(R² − 2RJ) Σψ] from complete returns R.

    V and Λ are the mean and the variance of R, and J is the running estimate of V. Σψ is the sum of
    the scores ψ_t = ∇ log π(a_t|s_t) over an episode.

    A discounted episode is truncated once γᵗ falls below 0.001, and the remainder of its return is
    bootstrapped with J.

    Attributes:
      baseline: Whether to weight the scores by R − J and (R − J)² instead, which gives the same
        expectations with much lower variance.
      to_go: Whether an action's weight excludes the rewards that preceded the action.
      mean_first: Whether J is updated with this iteration's returns before the gradient is
        computed, as in the MVP algorithm (Xie et al. 2018).
    """

    baseline: bool = static_field(default=True)
    to_go: bool = static_field(default=False)
    mean_first: bool = static_field(default=False)

    critic_types = (RunningMoments,)

    def _init_accumulators(
        self, problem: Problem, critic: RunningMoments, params: Params
    ) -> _EpisodeSums:
        return _EpisodeSums(jnp.zeros(()), optax.tree.zeros_like(params))

    def _compute_max_episode_steps(self, problem: Problem) -> Array:
        return rollout.compute_truncation_horizon(problem)

    def _process_trajectory(
        self,
        problem: Problem,
        policy: ParametricPolicy,
        critic: RunningMoments,
        params: Params,
        state: OnPolicyState,
        trajectory: Trajectory,
        start_observations: Array,
        key: Array,
        iteration: ArrayLike,
    ) -> tuple[OnPolicyState, Estimate]:
        transitions = trajectory.transitions
        previous_moments = state.critic_params
        previous_return, previous_score_sum = state.accumulators
        discounts = rollout.compute_discount_weights(problem.discount, trajectory.timesteps)
        is_last = jnp.asarray(transitions.ends_episode)
        partial_returns = scan_linear_recurrence(
            trajectory.timesteps > 0, discounts * transitions.reward, previous_return
        )
        returns = partial_returns + discounts * transitions.discount * previous_moments.mean
        moments = critic.update(previous_moments, returns, is_last, critic.step(iteration))
        mean = moments.mean if self.mean_first else previous_moments.mean

        def compute_score_weights(returns: Array) -> Moments:
            if self.baseline:
                return Moments(returns - mean, (returns - mean) ** 2)
            return Moments(returns, returns * (returns - 2 * mean))

        def sum_weighted_scores(weights: Array) -> Params:
            return policy.sum_scores(params, problem, transitions, weights)

        # A step is weighted by its episode's return, or by 0 if the episode is still in progress.
        is_complete = jnp.cumsum(is_last[::-1])[::-1] > 0
        episode_returns = scan_linear_recurrence(~is_last, is_last * returns, 0.0, reverse=True)
        score_weights = Moments(
            *(is_complete * weights for weights in compute_score_weights(episode_returns))
        )
        # These terms are determined before the action, so subtracting them adds no bias.
        if self.to_go:
            prior_returns = partial_returns - discounts * transitions.reward
            if self.baseline:
                prior_returns += discounts * mean
            prior_weights = compute_score_weights(prior_returns)
        else:
            prior_weights = Moments(0 * partial_returns, 0 * partial_returns)

        def compute_gradient(weights: Array, prior_weights: Array) -> Params:
            # The first episode may have started in an earlier rollout.
            total = optax.tree.add_scale(
                sum_weighted_scores(weights - prior_weights), weights[0], previous_score_sum
            )
            return jax.tree.map(lambda leaf: leaf / state.mean_episode_count, total)

        jacobian = Moments(*map(compute_gradient, score_weights, prior_weights))
        pending_score_sum = optax.tree.add_scale(
            sum_weighted_scores(1.0 - is_complete), ~is_complete[0], previous_score_sum
        )
        accumulators = _EpisodeSums(partial_returns[-1], pending_score_sum)
        next_state = state._replace(critic_params=moments, accumulators=accumulators)
        return next_state, Estimate(shift_mean(moments, state.return_offset), jacobian)
