"""The gradients of a stationary model's moments in the policy, by five linear solves.

With the state values V and Λ of the mean and the variance, and their TD errors δ and ε,

    ∂V / ∂π(a|s) = d₁(s) E[δ | s, a]
    ∂Λ / ∂π(a|s) = d₂(s) E[ε | s, a] + 2 m(s) E[δ | s, a]

up to a constant in each state. d₁ and d₂ are the visits discounted by γ and γ², and m weighs the
visits by the discounted TD errors before them. Automatic differentiation solves the same systems,
but cannot start them from the solutions for a similar policy.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import ArrayLike

from jaxrisk.core.moments import Moments
from jaxrisk.envs.tabular import TabularMDP
from jaxrisk.planning.differentiable_moments import (
    OutcomeValues,
    Probabilities,
    aggregate_start_moments,
    build_markov_chain,
    compute_mean_square,
)
from jaxrisk.planning.markov_chain import BellmanSystem, StateValues

VALUE_TOLERANCE = 1e-5
"""The relative error of V and Λ in a large model. The reported statistics do not depend on it."""
UNDISCOUNTED_STEPS = 1e4
"""The episode length for which `VALUE_TOLERANCE` holds if the discount is close to 1."""
VISIT_TOLERANCE = 1.0
"""The residual of the visits in a large model, relative to the visits from `uniform_weight`."""


class AdjointSolution(NamedTuple):
    """V, Λ, d₁, d₂ and m for one policy."""

    mean: StateValues
    variance: StateValues
    visits: StateValues
    squared_visits: StateValues
    weighted_visits: StateValues

    @classmethod
    def zeros(cls, state_count: int) -> "AdjointSolution":
        """Return the initial guess for the first policy."""
        return cls(*jnp.zeros((len(cls._fields), state_count)))


def compute_policy_gradients(
    mdp: TabularMDP, policy: Probabilities, uniform_weight: ArrayLike, guess: AdjointSolution
) -> tuple[AdjointSolution, Moments, Moments]:
    """Return the solutions, the moments from the start, and their gradients [states, actions].

    Args:
      mdp: A model whose return is finite from every state.
      policy: Action probabilities, shape [states, actions].
      uniform_weight: The gradients include those of the states' average moments, with this weight.
      guess: Where the solves of a large model start.
    """
    chain = build_markov_chain(mdp, policy)
    discount = mdp.discount
    system = BellmanSystem.from_chain(chain, discount)
    squared_system = BellmanSystem.from_chain(chain, discount**2)

    tolerance = VALUE_TOLERANCE * jnp.maximum(1 - discount, 1 / UNDISCOUNTED_STEPS)
    reward = jnp.asarray(mdp.reward)
    mean = system.solve_values(chain.compute_expectation(reward), guess.mean, tolerance)
    errors = reward + discount * mean[chain.next_state] - mean[chain.state]
    squares = compute_mean_square(mdp, errors)
    step_variance = chain.compute_expectation(squares)
    variance = squared_system.solve_values(step_variance, guess.variance, tolerance)
    moments = aggregate_start_moments(mdp, Moments(mean, jnp.maximum(variance, 0)))

    start = jnp.zeros(chain.state_count).at[mdp.start_state].add(mdp.start_probability)
    floor = uniform_weight / chain.state_count
    tolerance = jnp.divide(VISIT_TOLERANCE * floor, jnp.maximum(guess.visits.max(), 1))
    visits = system.solve_visits(start + floor, guess.visits, tolerance)
    squared_visits = squared_system.solve_visits(start + floor, guess.squared_visits, tolerance)
    inflow = chain.reverse().compute_expectation(squared_visits[chain.state] * errors)
    source = start * (mean - moments.mean) + discount * inflow
    weighted_visits = system.solve_visits(source, guess.weighted_visits, tolerance)

    def expect_by_pair(values: OutcomeValues) -> Probabilities:
        totals = jax.ops.segment_sum(mdp.probability * values, mdp.pair, policy.size)
        return totals.reshape(policy.shape)

    advantages = expect_by_pair(errors)
    variance_errors = squares + discount**2 * variance[chain.next_state] - variance[chain.state]
    gradients = Moments(
        visits[:, None] * advantages,
        squared_visits[:, None] * expect_by_pair(variance_errors)
        + 2 * weighted_visits[:, None] * advantages,
    )
    solution = AdjointSolution(mean, variance, visits, squared_visits, weighted_visits)
    return solution, moments, gradients
