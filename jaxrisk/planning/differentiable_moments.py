"""The mean and the variance of a known model's return, as differentiable JAX functions.

Let V and Λ be the mean and the variance of the return G from a state, and γ the discount. Then
Λ(s) = E δ² + γ² E Λ(s′), with the TD error δ = r + γ V(s′) − V(s) (Sobel 1982). Unlike E G² − V²,
that has no cancellation. Results have the precision of JAX's current float type.

`bounded_moments.py` solves the same equations on the host. The two are separate because its error
bounds need compensated arithmetic and data-dependent shapes, which cannot be traced.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxrisk.core.moments import Moments
from jaxrisk.envs.horizon import FiniteHorizonMDP, KnownModel, strip_horizon
from jaxrisk.envs.tabular import TabularMDP
from jaxrisk.planning.average_reward import AverageRewardSystem
from jaxrisk.planning.markov_chain import MarkovChain, StateMask, StateValues

Probabilities = Float[Array, "states actions"]
OutcomeValues = Float[Array, " outcomes"]

MAX_EXPECTED_STEPS = 1e9
"""Longer undiscounted episodes exceed the precision of float64, and count as non-terminating."""


def compute_state_moments(
    problem: KnownModel, policy: Probabilities, undiscounted: bool
) -> Moments:
    """Return the moments of the return, or of the long-run per-step reward, from each state.

    Args:
      problem: The model. With a horizon, its states are pairs of a time and a state.
      policy: Action probabilities, shape [states, actions].
      undiscounted: Must be True if the discount may be 1. Only the states reachable from the start
        are then solved, and the moments are NaN if nonzero rewards may continue forever.
    """
    if isinstance(problem, FiniteHorizonMDP):
        return _compute_horizon_moments(problem, policy)
    chain = build_markov_chain(problem, policy)
    if problem.average:
        return _compute_average_moments(problem, chain)
    if not undiscounted:
        return _solve_stationary_moments(problem, chain)
    chain, duration = build_episode_chain(problem, chain)
    terminates = jnp.all((duration > 0) & (duration < MAX_EXPECTED_STEPS))
    moments = _solve_stationary_moments(problem, chain)
    return Moments(*(jnp.where(terminates, moment, jnp.nan) for moment in moments))


def aggregate_start_moments(problem: KnownModel, state_moments: Moments) -> Moments:
    """Return the moments under the start distribution, by the law of total variance."""
    mdp = strip_horizon(problem)
    means = state_moments.mean[mdp.start_state]
    variances = state_moments.variance[mdp.start_state]
    mean = jnp.sum(mdp.start_probability * means)
    return Moments(mean, jnp.sum(mdp.start_probability * (variances + (means - mean) ** 2)))


def build_markov_chain(mdp: TabularMDP, policy: Probabilities) -> MarkovChain:
    """Return the Markov chain that `policy` induces. It has the outcomes of `mdp`, in order."""
    state_count, action_count = mdp.action_mask.shape
    probability = policy.ravel()[mdp.pair] * mdp.probability
    state = jnp.asarray(mdp.pair // action_count)
    return MarkovChain(state, jnp.asarray(mdp.next_state), probability, state_count)


def build_episode_chain(mdp: TabularMDP, chain: MarkovChain) -> tuple[MarkovChain, StateValues]:
    """Terminate `chain` outside `find_contributing_states`.

    Returns:
      The restricted chain, and its expected discounted number of steps from each state.
    """
    chain = chain.select_states(find_contributing_states(mdp, chain))
    return chain, chain.solve_values(jnp.ones(chain.state_count), mdp.discount)


def find_contributing_states(mdp: TabularMDP, chain: MarkovChain) -> StateMask:
    """Return a mask of the states that are reachable from the start and can reach a reward.

    The chain can terminate in all other states. A cycle without rewards has a finite return, but
    makes an undiscounted system singular.
    """
    no_states = jnp.zeros(chain.state_count, bool)
    is_start = no_states.at[mdp.start_state].max(mdp.start_probability > 0)
    return chain.find_reachable(is_start) & find_reward_reaching_states(mdp, chain)


def find_reward_reaching_states(mdp: TabularMDP, chain: MarkovChain) -> StateMask:
    """Return a mask of the states with a path to a reward that can differ from 0."""
    is_noisy = False if mdp.reward_noise is None else mdp.reward_noise > 0
    return chain.max_over_reachable(chain.compute_expectation((mdp.reward != 0) | is_noisy) > 0)


def compute_squared_td_errors(
    mdp: TabularMDP, chain: MarkovChain, values: StateValues, next_values: StateValues
) -> OutcomeValues:
    """Return E δ² for each outcome, where δ = r + γ next_values(s′) − values(s)."""
    td_error = mdp.reward + mdp.discount * next_values[chain.next_state] - values[chain.state]
    return compute_mean_square(mdp, td_error)


def compute_mean_square(mdp: TabularMDP, deviation: OutcomeValues) -> OutcomeValues:
    """Return E (deviation + reward noise)² for each outcome."""
    noise_variance = 0 if mdp.reward_noise is None else mdp.reward_noise**2
    return deviation**2 + noise_variance


def _solve_stationary_moments(mdp: TabularMDP, chain: MarkovChain) -> Moments:
    mean = chain.solve_values(chain.compute_expectation(jnp.asarray(mdp.reward)), mdp.discount)
    step_variance = chain.compute_expectation(compute_squared_td_errors(mdp, chain, mean, mean))
    variance = chain.solve_values(step_variance, mdp.discount**2)
    return Moments(mean, jnp.maximum(variance, 0))


def _compute_average_moments(mdp: TabularMDP, chain: MarkovChain) -> Moments:
    """Return the gain (long-run average) ρ of r, and the variance η − ρ², with η the gain of r²."""
    system = AverageRewardSystem.from_chain(chain)
    gain = system.compute_gain(chain.compute_expectation(jnp.asarray(mdp.reward)))
    # Centering the rewards on a start state's gain reduces cancellation.
    center = lax.stop_gradient(gain[mdp.start_state[0]])
    mean_square = system.compute_gain(
        chain.compute_expectation(compute_mean_square(mdp, mdp.reward - center))
    )
    return Moments(gain, jnp.maximum(mean_square - (gain - center) ** 2, 0))


def _compute_horizon_moments(problem: FiniteHorizonMDP, policy: Probabilities) -> Moments:
    """Return moments of shape [horizon · states], by backward induction."""
    mdp = problem.mdp

    def back_up_moments(
        next_moments: Moments, stage_policy: Probabilities
    ) -> tuple[Moments, Moments]:
        chain = build_markov_chain(mdp, stage_policy)
        mean = chain.compute_expectation(
            mdp.reward + mdp.discount * next_moments.mean[chain.next_state]
        )
        future_variance = mdp.discount**2 * chain.compute_expectation(
            next_moments.variance[chain.next_state]
        )
        step_variance = chain.compute_expectation(
            compute_squared_td_errors(mdp, chain, mean, next_moments.mean)
        )
        moments = Moments(mean, step_variance + future_variance)
        return moments, moments

    stage_policies = policy.reshape(problem.horizon, *mdp.action_mask.shape)
    terminal_moments = Moments(*jnp.zeros((2, len(mdp.action_mask))))
    _, stage_moments = lax.scan(back_up_moments, terminal_moments, stage_policies, reverse=True)
    return jax.tree.map(jnp.ravel, stage_moments)
