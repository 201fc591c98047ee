"""Exact gradients, computed from a known model without simulation."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike

from jaxrisk.backends.scan import serialize_vmap_on_cpu
from jaxrisk.core.errors import InputError
from jaxrisk.core.moments import Moments, shift_mean
from jaxrisk.core.struct import pytree_dataclass
from jaxrisk.core.types import Params
from jaxrisk.envs.horizon import KnownModel, strip_horizon
from jaxrisk.envs.protocol import Problem
from jaxrisk.envs.tabular import TabularMDP
from jaxrisk.estimators.base import Estimate, Estimator, check_policy_type
from jaxrisk.planning import policy_gradient
from jaxrisk.planning.adjoint import AdjointSolution, compute_policy_gradients
from jaxrisk.planning.differentiable_moments import (
    aggregate_start_moments,
    build_markov_chain,
    compute_state_moments,
    find_contributing_states,
)
from jaxrisk.planning.markov_chain import MAX_DENSE_STATES
from jaxrisk.policies.gibbs import Gibbs
from jaxrisk.policies.protocol import ParametricPolicy

TRANSITIONS_PER_ITERATION = 4096
"""The number of transitions that one iteration counts as in a run's budget."""
OUTCOMES_PER_ROLLOUT = 256
"""A rough number of outcomes that occupy as much of an accelerator as one rollout."""
UNIFORM_START_WEIGHT = 1e-8
"""The weight of the moments averaged over all states, relative to those of the start distribution.

Without this term, rounding would remove the gradient in states that the policy has stopped
visiting, and the policy could never return to them.
"""
ITERATIVE_START_WEIGHT = 1e-3
"""The same weight for a model that is solved iteratively. A smaller one needs more iterations."""


class ExactState(NamedTuple):
    """The state of an `ExactEstimator` on a stationary model.

    Attributes:
      state_mask: The states that contribute to the return, which every Gibbs policy shares.
      solution: The linear solves of the previous iteration, from which the next ones start.
    """

    state_mask: Array
    solution: AdjointSolution

    @classmethod
    def from_mdp(cls, mdp: TabularMDP) -> "ExactState":
        """Return the state before the first iteration."""
        chain = build_markov_chain(mdp, jnp.asarray(mdp.action_mask, float))
        return cls(find_contributing_states(mdp, chain), AdjointSolution.zeros(chain.state_count))


@pytree_dataclass
class ExactEstimator(Estimator):
    """Differentiates the exact moments with respect to π, and maps that to a step in θ.

    The policy π must be `Gibbs`, with parameters θ. Sweeps and `solve` run this estimator in
    float64; other callers get JAX's current precision.
    """

    critic_types = (type(None),)
    model_free = False

    def count_transitions(self, iteration_count: int) -> int:
        """Count a nominal number of transitions per iteration, since none is simulated."""
        return TRANSITIONS_PER_ITERATION * iteration_count

    def estimate_run_bytes(self, pair_count: int, parameter_count: int) -> int:
        """Estimate the memory of one run, excluding `estimate_solver_bytes`."""
        # A rough allowance of 256 bytes (32 float64 values) per table entry.
        return 256 * max(pair_count, parameter_count)

    def check_problem(self, problem: Problem, parameter_count: int) -> None:
        """Raise `InputError` unless the problem has a known model."""
        if not isinstance(problem, KnownModel):
            raise InputError(
                f"exact gradients require a problem with a known model; got "
                f"{type(problem).__name__}. Use a model-free algorithm, such as score"
            )

    def init(
        self, problem: Problem, policy: ParametricPolicy, critic: None, params: Params, key: Array
    ) -> ExactState | None:
        """Create the state; see `Estimator.init`. A horizon or an average reward needs none."""
        check_policy_type(policy, Gibbs, type(self).__name__)
        if not isinstance(problem, TabularMDP) or problem.average:
            return None
        return ExactState.from_mdp(problem)

    def estimate(
        self,
        problem: Problem,
        policy: ParametricPolicy,
        critic: None,
        params: Params,
        carried: ExactState | None,
        key: Array,
        iteration: ArrayLike,
    ) -> tuple[ExactState | None, Estimate]:
        """Compute the exact moments and their ascent directions; see `Estimator.estimate`."""
        return serialize_vmap_on_cpu(self._compute_estimate)(problem, policy, params, carried)

    def _compute_estimate(
        self, problem: Any, policy: Gibbs, params: Array, state: ExactState | None
    ) -> tuple[ExactState | None, Estimate]:
        probabilities = policy.compute_probabilities(params, problem)
        state, moments, gradients = differentiate_moments(problem, probabilities, state)
        return state, Estimate(moments, self._compute_jacobian(problem, policy, params, gradients))

    def _compute_jacobian(
        self, problem: Any, policy: Gibbs, params: Array, probability_gradients: Moments
    ) -> Moments:
        """Convert the moments' gradients in π(a|s) to ascent directions in θ."""
        return Moments(
            *(
                policy.compute_ascent_direction(params, problem, gradient)
                for gradient in probability_gradients
            )
        )


@pytree_dataclass
class ExactCompatibleEstimator(ExactEstimator):
    """Computes ∇V = Σ_s d(s) Σ_a ∇π f_w with the least-squares w (Sutton et al. 2000).

    V is the mean return, d is the state occupancy, and f_w = w · ∇ log π is the compatible
    approximation of the advantage. The gradient of the variance is exact too.
    """

    def check_problem(self, problem: Problem, parameter_count: int) -> None:
        """Raise `InputError` unless the problem is a stationary known model."""
        policy_gradient.check_stationary(problem)

    def _compute_jacobian(
        self, problem: Any, policy: Gibbs, params: Array, probability_gradients: Moments
    ) -> Moments:
        problem, _ = _center_rewards(problem)
        probabilities = policy.compute_probabilities(params, problem)
        values = policy_gradient.compute_action_values(problem, probabilities)
        compatible_weights = policy_gradient.compute_compatible_fit(problem, policy, params, values)
        fitted_values = values._replace(q=policy.compute_logits(compatible_weights, problem))
        return Moments(
            policy_gradient.compute_policy_gradient(problem, policy, params, fitted_values),
            policy.sum_state_action_scores(
                params, problem, probabilities * probability_gradients.variance
            ),
        )


def differentiate_moments(
    problem: Any, probabilities: Array, state: ExactState | None
) -> tuple[ExactState | None, Moments, Moments]:
    """Return the next `state`, a policy's moments, and their gradients in its `probabilities`."""
    problem, mean_offset = _center_rewards(problem)
    if state is None:
        differentiate = jax.jacrev(_compute_regularized_moments, argnums=1, has_aux=True)
        gradients, moments = differentiate(problem, probabilities)
    else:
        state, moments, gradients = _solve_adjoint(problem, probabilities, state)
    return state, shift_mean(moments, mean_offset), gradients


def estimate_solver_bytes(problem: KnownModel) -> int:
    """Conservatively estimate the memory needed to differentiate through the model."""
    mdp = strip_horizon(problem)
    state_count = len(mdp.action_mask)
    element_count = len(mdp.pair) * (problem.horizon or 1)
    if state_count <= MAX_DENSE_STATES and not problem.horizon:
        element_count += state_count**2
    return 64 * element_count  # A rough allowance of 8 float64 values per element.


def estimate_gradient_seconds(problem: KnownModel) -> float:
    """Estimate the time of an exact gradient on one core.

    The coefficients are empirical. Nothing is timed, so a search's budget is reproducible.
    """
    mdp = strip_horizon(problem)
    state_count = len(mdp.action_mask)
    backup_time = 0.02 * (len(mdp.pair) + mdp.action_mask.size)
    if problem.horizon:
        return 1e-6 * (20 + problem.horizon * (1 + backup_time))
    solve_time = 1e-4 * state_count**3 if state_count <= MAX_DENSE_STATES else 25 * backup_time
    return 1e-6 * (20 + backup_time + solve_time) * (3 if mdp.average else 1)


def count_equivalent_rollouts(problem: KnownModel) -> int:
    """Return the number of rollouts that occupy as much of an accelerator as one exact gradient."""
    return math.ceil(len(strip_horizon(problem).pair) / OUTCOMES_PER_ROLLOUT)


def _compute_regularized_moments(
    problem: KnownModel, probabilities: Array
) -> tuple[Moments, Moments]:
    """Return the moments with and without the term of `UNIFORM_START_WEIGHT`."""
    moments_by_state = compute_state_moments(problem, probabilities, undiscounted=False)
    moments = aggregate_start_moments(problem, moments_by_state)
    uniform_moments = Moments(*map(jnp.mean, moments_by_state))
    return optax.tree.add_scale(moments, UNIFORM_START_WEIGHT, uniform_moments), moments


def _solve_adjoint(
    mdp: TabularMDP, probabilities: Array, state: ExactState
) -> tuple[ExactState, Moments, Moments]:
    """Return the next state, the moments, and their gradients in `probabilities`."""
    outcome_mask = state.state_mask[mdp.pair // mdp.action_mask.shape[1]]
    masked_mdp = dataclasses.replace(mdp, probability=mdp.probability * outcome_mask)
    is_dense = len(probabilities) <= MAX_DENSE_STATES
    weight = UNIFORM_START_WEIGHT if is_dense else ITERATIVE_START_WEIGHT
    solution, moments, gradients = compute_policy_gradients(
        masked_mdp, probabilities, weight, state.solution
    )
    return state._replace(solution=solution), moments, gradients


def _center_rewards(problem: KnownModel) -> tuple[KnownModel, ArrayLike]:
    """Subtract the mean reward, for precision, if the problem never terminates.

    Returns:
      The problem with shifted rewards, and the amount by which its mean decreased.
    """
    if not isinstance(problem, TabularMDP) or problem.terminal is not None:
        return problem, 0.0
    mean_reward = jnp.average(problem.reward, weights=problem.probability)
    centered_problem = dataclasses.replace(problem, reward=problem.reward - mean_reward)
    mean_offset = mean_reward if problem.average else mean_reward / (1 - problem.discount)
    return centered_problem, mean_offset
