"""The policy gradient theorem and compatible function approximation (Sutton et al. 2000).

π is the policy, γ the discount, and ρ the long-run average reward. `ActionValues` defines d and Q.
These functions are traceable and do not validate their arguments. `gradients.py` wraps them.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrisk.core.errors import InputError
from jaxrisk.envs.protocol import Problem
from jaxrisk.envs.tabular import TabularMDP
from jaxrisk.planning.average_reward import AverageRewardSystem
from jaxrisk.planning.differentiable_moments import (
    Probabilities,
    build_markov_chain,
    find_reward_reaching_states,
)
from jaxrisk.planning.markov_chain import MarkovChain, StateMask, StateValues
from jaxrisk.policies.gibbs import Gibbs


class ActionValues(NamedTuple):
    """The state distribution and the action values in the policy gradient theorem.

    Attributes:
      distribution: d, shape [states]. For the average reward it is the limiting distribution from
        the start; for a return, the discounted visit counts Σ_t γᵗ P(s_t = s).
      q: Q, shape [states, actions]. For the average reward it is differential: Σ_t E (r_t − ρ).
        It is 0 for masked actions, and NaN where an undiscounted return may never end.
    """

    distribution: Float[Array, " states"]
    q: Float[Array, "states actions"]


def check_stationary(problem: Problem) -> None:
    """Raise `InputError` unless `problem` is a known model with no horizon."""
    if not isinstance(problem, TabularMDP):
        received = f"horizon={problem.horizon}" if problem.horizon else type(problem).__name__
        raise InputError(
            "the policy gradient theorem, which pifa uses, requires a known model with no horizon; "
            f"got {received}"
        )


def compute_action_values(mdp: TabularMDP, policy: Probabilities) -> ActionValues:
    """Return the state distribution d and the action values Q of `policy`."""
    chain = build_markov_chain(mdp, policy)
    reward = chain.compute_expectation(jnp.asarray(mdp.reward))
    if mdp.average:
        system = AverageRewardSystem.from_chain(chain)
        solve_values: Callable[[Array], Array] = system.compute_gain
        continuation = system.compute_bias(reward) - solve_values(reward)
    else:
        solvable_chain, is_endless = _remove_singular_states(mdp, chain)
        solve_values = functools.partial(solvable_chain.solve_values, discount=mdp.discount)
        continuation = jnp.where(is_endless, jnp.nan, mdp.discount * solve_values(reward))

    def compute_objective(state_reward: StateValues) -> Array:
        return jnp.sum(solve_values(state_reward)[mdp.start_state] * mdp.start_probability)

    # The objective is linear in each state's reward, with d as the coefficient.
    distribution = jax.grad(compute_objective)(reward)
    outcome_values = mdp.reward + continuation[mdp.next_state]
    q = jax.ops.segment_sum(mdp.probability * outcome_values, mdp.pair, mdp.action_mask.size)
    return ActionValues(distribution, q.reshape(mdp.action_mask.shape))


def compute_policy_gradient(
    mdp: TabularMDP, policy: Gibbs, params: Array, values: ActionValues
) -> Array:
    """Return Σ_s d(s) Σ_a ∇π(a|s) Q(s, a), with the shape of `params`."""
    occupancy = values.distribution[:, None] * policy.compute_probabilities(params, mdp)
    return policy.sum_state_action_scores(
        params, mdp, occupancy * _compute_advantages(mdp, policy, params, values)
    )


def compute_compatible_fit(
    mdp: TabularMDP, policy: Gibbs, params: Array, values: ActionValues
) -> Array:
    """Return the natural gradient: the minimum-norm w that minimizes Σ d π (Q − w · ∇ log π)²."""
    advantages = _compute_advantages(mdp, policy, params, values)
    features = policy.get_features(mdp)
    if features is None:
        is_visited = mdp.action_mask & (values.distribution[:, None] > 0)
        mean_advantage = jnp.mean(advantages, axis=1, where=mdp.action_mask, keepdims=True)
        return jnp.where(is_visited, advantages - mean_advantage, 0)
    probabilities = policy.compute_probabilities(params, mdp)
    scores = features - jnp.sum(probabilities[..., None] * features, axis=1, keepdims=True)
    sqrt_occupancy = jnp.sqrt(jnp.maximum(values.distribution, 0)[:, None] * probabilities)
    design_matrix = (sqrt_occupancy[..., None] * scores).reshape(-1, len(params))
    with jax.default_matmul_precision("highest"):
        return jnp.linalg.lstsq(design_matrix, (sqrt_occupancy * advantages).ravel())[0]


def _compute_advantages(
    mdp: TabularMDP, policy: Gibbs, params: Array, values: ActionValues
) -> Array:
    # A Gibbs policy with a finite return never reaches the states where Q is NaN.
    q = jnp.nan_to_num(values.q)
    return q - jnp.sum(policy.compute_probabilities(params, mdp) * q, axis=1, keepdims=True)


def _remove_singular_states(mdp: TabularMDP, chain: MarkovChain) -> tuple[MarkovChain, StateMask]:
    """Return a chain that is solvable in all states, and a mask of the non-terminating states.

    From those, undiscounted rewards may continue forever. With discount 1, every recurrent class
    makes the system of `chain` singular.
    """
    reaches_reward = find_reward_reaching_states(mdp, chain)
    is_undiscounted = mdp.discount == 1
    can_terminate = chain.max_over_reachable(~reaches_reward)
    is_endless = is_undiscounted & chain.max_over_reachable(~can_terminate)
    is_singular = is_endless | (is_undiscounted & ~reaches_reward)
    return chain.select_states(~is_singular), is_endless
