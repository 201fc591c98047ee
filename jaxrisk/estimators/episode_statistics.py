"""Estimates of the return's moments from the TD errors along on-policy trajectories.

With the critic's TD errors δ_t, the discount γ and the martingale
M_t = V(s₀) − E[V(s₀)] + Σ_{k<t} γᵏ δ_k, the return G satisfies, for any critic V,

    E[G] = E[V(s₀)] + E[Σ_t γᵗ δ_t]
    E[(G − E[V(s₀)])²] = Var[V(s₀)] + E[Σ_t (γ²ᵗ δ_t² + 2 γᵗ δ_t M_t)]

These estimates follow the policy at once, whereas a critic's prediction lags by about 1 / (1 − γ)
updates of every state.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike

from jaxrisk import rollout
from jaxrisk.backends.scan import scan_linear_recurrence
from jaxrisk.core.moments import Moments, pool_moments, shift_mean
from jaxrisk.core.types import CriticParams
from jaxrisk.critics.protocol import ValueCritic
from jaxrisk.critics.td import Critic, is_tabular_critic
from jaxrisk.envs.protocol import Problem, Transition
from jaxrisk.estimators.start_distribution import predict_moments
from jaxrisk.rollout import Trajectory

EPISODE_WINDOW = 16
"""The moving averages span at least this many episodes, which limits the bias of their ratios."""
OFFSET_STEP_SIZE = 0.2
"""The fraction of its estimated error by which the return offset moves in an iteration."""


class StepWeights(NamedTuple):
    """The factors of every step of a trajectory, shape [rollout_length].

    Attributes:
      importance: γᵗ divided by the probability that an episode has no restart in t steps.
      discount: γᵗ.
      martingale: M_t.
      martingale_baseline: A scalar with mean about 0, which follows the part of M_t that all the
        steps share. Subtracting it removes most of the noise of long episodes.
    """

    importance: Array
    discount: Array
    martingale: Array
    martingale_baseline: Array


class _RolloutAverages(NamedTuple):
    """Moving averages of per-rollout sums. Both weights have an expectation of 1 per episode."""

    start_mean: Array
    start_variance: Array
    error_sum: Array
    error_weight: Array
    square_sum: Array
    square_weight: Array


class EpisodeStatistics(NamedTuple):
    """The running state of the estimates.

    Attributes:
      moments: The latest estimate of the mean and the variance of the return.
      martingale: M for the episode in progress.
      averages: The moving averages from which `moments` is computed.
    """

    moments: Moments
    martingale: Array
    averages: _RolloutAverages

    @classmethod
    def zeros(cls) -> "EpisodeStatistics":
        """Create the state before the first rollout."""
        zero = jnp.zeros(())
        return cls(Moments(zero, zero), zero, _RolloutAverages(*[zero] * 6))

    @property
    def episode_count(self) -> Array:
        """The mean number of episodes per rollout, with a floor that makes it safe to divide by."""
        return jnp.maximum(self.averages.error_weight, 1 / EPISODE_WINDOW)


class CriticEvaluation(NamedTuple):
    """A critic's view of one rollout.

    Attributes:
      critic: The critic.
      critic_params: Its weights at the start of the rollout.
      return_offset: The critic predicts the return minus this value.
      start_observations: A sample of the start distribution.
      td_errors: The TD errors δ_t of the mean, shape [rollout_length].
    """

    critic: ValueCritic
    critic_params: CriticParams
    return_offset: Array
    start_observations: Array
    td_errors: Array


def update_statistics(
    statistics: EpisodeStatistics,
    problem: Problem,
    trajectory: Trajectory,
    evaluation: CriticEvaluation,
    restart_rate: ArrayLike,
    iteration: ArrayLike,
) -> tuple[EpisodeStatistics, StepWeights]:
    """Add one rollout to `statistics`, and also return the weights of its steps."""
    critic, critic_params, return_offset, start_observations, td_errors = evaluation
    is_exact_critic = is_tabular_critic(critic, problem)
    if isinstance(critic, Critic) and not is_exact_critic:
        # The sums telescope only if the critic is the same in every step, unlike an online one.
        compute_errors = jax.vmap(critic.compute_td_errors, (None, 0, None))
        td_errors = compute_errors(critic_params, trajectory.transitions, 0.0).mean
        evaluation = evaluation._replace(td_errors=td_errors)
    predictions = predict_moments(critic, critic_params, start_observations)
    start = pool_moments(Moments(predictions.mean, jnp.zeros_like(predictions.mean)))
    restart_probability = rollout.compute_restart_probability(problem, restart_rate, len(td_errors))
    weights, martingale = _compute_step_weights(
        problem, trajectory, evaluation, start.mean, restart_probability, statistics.martingale
    )

    # A table converges to the true values, where the terms δ_t M_t have mean 0 and only add noise.
    squares = weights.discount * td_errors**2
    if not is_exact_critic:
        squares += 2 * td_errors * weights.martingale
    discounts = trajectory.transitions.discount
    sample = _RolloutAverages(
        start_mean=return_offset + start.mean,
        start_variance=jnp.asarray(start.variance),
        error_sum=jnp.sum(weights.importance * td_errors),
        error_weight=jnp.sum(weights.importance * (1 - discounts)),
        square_sum=jnp.sum(weights.importance * squares),
        square_weight=jnp.sum(weights.importance * weights.discount * (1 - discounts**2)),
    )
    step_size = jnp.clip(
        statistics.averages.error_weight / EPISODE_WINDOW, 1 / (1 + jnp.asarray(iteration)), 1
    )
    averages = optax.incremental_update(sample, statistics.averages, step_size)

    # A weight below `step_size` means that not even one episode has ended.
    correction = averages.error_sum / jnp.maximum(averages.error_weight, step_size)
    variance = averages.start_variance + averages.square_sum / jnp.maximum(
        averages.square_weight, step_size
    )
    if not is_exact_critic:
        variance = jnp.maximum(variance - correction**2, 0)
    # Without restarts, a problem that never terminates has no episodes to average over.
    moments = optax.tree.where(
        jnp.greater(restart_rate, 0),
        Moments(averages.start_mean + correction, variance),
        shift_mean(pool_moments(predictions), return_offset),
    )
    return EpisodeStatistics(moments, martingale, averages), weights


def suggest_smoothing(problem: Problem, critic: object) -> dict[str, float]:
    """Return the multiplier's smoothing for estimates that include the noisy terms δ_t M_t."""
    return {} if is_tabular_critic(critic, problem) else {"multiplier.smoothing": 0.7}


def update_return_offset(return_offset: Array, transitions: Transition, td_errors: Array) -> Array:
    """Move the offset toward the value at which the TD errors sum to 0 (Naik et al. 2024).

    TD learning corrects an error that all states share at a rate proportional to 1 − γ. Until it
    has, that error inflates the squared TD errors, and so the estimated variance.
    """
    shift_weights = jnp.asarray(transitions.shift_weight)
    # The second term shrinks the step if few episodes have terminated, whose returns are noisy.
    total_weight = shift_weights.sum() + EPISODE_WINDOW * shift_weights.max()
    error = td_errors.sum() / jnp.where(total_weight > 0, total_weight, jnp.inf)
    return return_offset + OFFSET_STEP_SIZE * error


def _compute_step_weights(
    problem: Problem,
    trajectory: Trajectory,
    evaluation: CriticEvaluation,
    start_value: Array,
    restart_probability: ArrayLike,
    initial_martingale: Array,
) -> tuple[StepWeights, Array]:
    """Return the weights of the steps, and M for the episode in progress after the last step."""
    timesteps = trajectory.timesteps
    discounts = rollout.compute_discount_weights(problem.discount, timesteps)
    importance = rollout.compute_discount_weights(
        problem.discount / (1 - restart_probability), timesteps
    )
    discounted_errors = discounts * evaluation.td_errors
    is_episode_start = timesteps == 0
    start_deviations = jnp.zeros(())
    if not problem.fixed_start:
        states = trajectory.transitions.state
        values = predict_moments(evaluation.critic, evaluation.critic_params, states).mean
        start_deviations = is_episode_start * (values - start_value)
    inclusive_sums = scan_linear_recurrence(
        ~is_episode_start, discounted_errors + start_deviations, initial_martingale
    )
    baseline = _average_stopped_martingale(trajectory.transitions, importance, inclusive_sums)
    weights = StepWeights(importance, discounts, inclusive_sums - discounted_errors, baseline)
    return weights, inclusive_sums[-1]


def _average_stopped_martingale(
    transitions: Transition, importance: Array, next_martingale: Array
) -> Array:
    """Average M where the return ends, reading the discount as a probability of continuing."""
    stop_weights = importance * (1 - transitions.discount)
    # An episode's length is correlated with its M, so the average of few terminations is shrunk.
    total_weight = stop_weights.sum() + EPISODE_WINDOW * jnp.any(transitions.discount == 0)
    return jnp.sum(stop_weights * next_martingale) / jnp.where(total_weight > 0, total_weight, 1)
