"""Traceable moments for batches of policies, which are NaN unless a simple error bound is small.

The moments come from `differentiable_moments.py`. The bound is the maximum Bellman residual times
the maximum expected duration. It is conservative, so callers pass the policies with NaN moments
to `bounded_moments.py`, which bounds the error state by state.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from jaxrisk.core.moments import Moments
from jaxrisk.core.precision import EXACT_TOLERANCE
from jaxrisk.envs.horizon import FiniteHorizonMDP, KnownModel
from jaxrisk.envs.tabular import TabularMDP
from jaxrisk.planning.average_reward import AverageRewardSystem
from jaxrisk.planning.compensated import EPSILON, bound_relative_rounding
from jaxrisk.planning.differentiable_moments import (
    Probabilities,
    aggregate_start_moments,
    build_episode_chain,
    build_markov_chain,
    compute_mean_square,
    compute_squared_td_errors,
    compute_state_moments,
)
from jaxrisk.planning.markov_chain import MarkovChain


def compute_screened_moments(
    problem: KnownModel, policy: Probabilities, undiscounted: bool
) -> Moments:
    """Return the moments from the start, or NaN unless the error bound shows that they are exact.

    Args:
      problem: The model.
      policy: Action probabilities, shape [states, actions].
      undiscounted: Must be True if the discount may be 1.
    """
    state_moments = compute_state_moments(problem, policy, undiscounted)
    moments = aggregate_start_moments(problem, state_moments)
    if isinstance(problem, FiniteHorizonMDP):
        errors = _bound_horizon_errors(problem, policy, state_moments)
    elif problem.average:
        errors = _bound_average_errors(problem, policy, moments)
    else:
        errors = _bound_return_errors(problem, policy, state_moments, undiscounted)
    mean_error, variance_error = errors
    # An error in the state values changes the standard deviation σ by at most twice as much, and so
    # the variance by about 4σ · mean_error. The factor 5 adds a margin for the second-order term.
    variance_error += 5 * mean_error * jnp.sqrt(moments.variance)
    is_exact = variance_error < EXACT_TOLERANCE * moments.variance
    return Moments(*(jnp.where(is_exact, moment, jnp.nan) for moment in moments))


def _bound_return_errors(
    mdp: TabularMDP, policy: Probabilities, state_moments: Moments, undiscounted: bool
) -> tuple[Array, Array]:
    chain = build_markov_chain(mdp, policy)
    max_duration = jnp.reciprocal(1 - mdp.discount)
    if undiscounted:
        chain, duration = build_episode_chain(mdp, chain)
        duration_residual = _bound_residual(chain, 1.0, mdp.discount, duration)
        # The true duration is at most duration.max() / (1 − duration_residual).
        max_duration = jnp.where(duration_residual < 0.5, 2 * duration.max(), jnp.inf)
    mean, variance = state_moments
    squared_td_errors = compute_squared_td_errors(mdp, chain, mean, mean)
    return (
        max_duration * _bound_residual(chain, mdp.reward, mdp.discount, mean),
        max_duration * _bound_residual(chain, squared_td_errors, mdp.discount**2, variance),
    )


def _bound_horizon_errors(
    problem: FiniteHorizonMDP, policy: Probabilities, state_moments: Moments
) -> tuple[Array, Array]:
    mdp = problem.mdp
    chain = build_markov_chain(mdp, policy.reshape(-1, *mdp.action_mask.shape).max(axis=0))
    max_duration = jnp.minimum(problem.horizon, 1 / (1 - mdp.discount))
    rounding = max_duration * _bound_expectation_rounding(chain).max()
    magnitude = (
        chain.compute_expectation(jnp.abs(mdp.reward)).max() + jnp.abs(state_moments.mean).max()
    )
    return rounding * magnitude, rounding * state_moments.variance.max()


def _bound_average_errors(
    mdp: TabularMDP, policy: Probabilities, moments: Moments
) -> tuple[Array, Array]:
    chain = build_markov_chain(mdp, policy)
    system = AverageRewardSystem.from_chain(chain)
    recurrent = chain.select_states(system.is_recurrent)

    def bound_gain(reward: Array) -> Array:
        # For any state values h, the gain (long-run average) of `reward` lies within the range of
        # E[reward + h(s′) − h(s)] (Odoni 1969).
        relative_values = system.solve_relative_values(chain.compute_expectation(reward))
        return _bound_residual(recurrent, reward, 1.0, relative_values)

    deviation = mdp.reward - moments.mean
    excess_square = compute_mean_square(mdp, deviation) - moments.variance
    return bound_gain(deviation), bound_gain(excess_square)


def _bound_residual(
    chain: MarkovChain, reward: ArrayLike, discount: ArrayLike, values: Array
) -> Array:
    """Return the maximum of |E[reward + discount · values(s′) − values(s)]|, rounding included."""
    next_value = discount * values[chain.next_state]
    td_error = reward + next_value - values[chain.state]
    rounding = _bound_expectation_rounding(chain) * chain.compute_expectation(jnp.abs(td_error))
    rounding += 2 * EPSILON * chain.compute_expectation(jnp.abs(reward) + jnp.abs(next_value))
    return jnp.max(jnp.abs(chain.compute_expectation(td_error)) + rounding)


def _bound_expectation_rounding(chain: MarkovChain) -> Array:
    ones = jnp.ones_like(chain.probability)
    return bound_relative_rounding(jax.ops.segment_sum(ones, chain.state, chain.state_count))
