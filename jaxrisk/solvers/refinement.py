"""Refines a policy under a variance constraint by the conditional gradient method.

A search in a large model has too few runs and iterations to converge. Each step here linearizes the
mean and the variance in the action probabilities, and moves toward the best policy under that
linearized constraint, which is greedy for some multiplier. Unlike a softmax, it does not saturate.
"""

from typing import TypeGuard

import jax
import numpy as np

from jaxrisk.core.moments import Moments
from jaxrisk.core.precision import call_in_float64
from jaxrisk.envs.protocol import Problem
from jaxrisk.envs.tabular import TabularMDP
from jaxrisk.estimators.exact import ExactState, differentiate_moments
from jaxrisk.objectives import Objective
from jaxrisk.planning.markov_chain import MAX_DENSE_STATES

STEP_SIZES = 0.6 * 0.955 ** np.arange(100)
"""The fraction of the way to the linearized optimum that each step moves."""
MIN_MARGIN = 3e-5
"""The relative slack that covers the error of the iterative linear solves."""
MULTIPLIER_RANGE = 1e6
"""The multiplier is within this factor of the ratio of the gradients' norms."""
BISECTION_STEPS = 16


def can_refine(problem: Problem, objective: Objective) -> TypeGuard[TabularMDP]:
    """Return whether `problem` is a large stationary table, and `objective` bounds its variance."""
    if not isinstance(problem, TabularMDP) or problem.average:
        return False
    has_bound = objective.is_variance_constrained_mean and objective.is_constrained
    return has_bound and len(problem.action_mask) > MAX_DENSE_STATES


def refine_policy(
    mdp: TabularMDP, max_variance: float, policy: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return the best iterate that appears feasible, or else `policy`, and the last multiplier.

    Args:
      policy: The action probabilities to start from, shape [states, actions].
    """
    state = call_in_float64(jax.jit(ExactState.from_mdp), mdp)
    target = (1 - 2 * MIN_MARGIN) * max_variance
    best_policy = policy
    best_mean = -np.inf
    multiplier = np.nan
    predicted_variance = np.inf
    for step_size in STEP_SIZES:
        state, moments, gradients = call_in_float64(_differentiate, mdp, policy, state)
        if not np.isfinite(moments).all():
            break
        if moments.variance <= (1 - MIN_MARGIN) * max_variance and moments.mean > best_mean:
            best_policy = policy
            best_mean = moments.mean
        # The next linearization is expected to understate the variance as much as the last one.
        bias = max(moments.variance - predicted_variance, 0)
        max_change = (target - bias - moments.variance) / step_size
        optimum, multiplier = _solve_linearized(mdp.action_mask, policy, gradients, max_change)
        direction = optimum - policy
        predicted_variance = moments.variance + step_size * np.sum(gradients.variance * direction)
        policy = policy + step_size * direction
    return best_policy, multiplier


def _solve_linearized(
    action_mask: np.ndarray, policy: np.ndarray, gradients: Moments, max_change: float
) -> tuple[np.ndarray, float]:
    """Maximize the linearized mean, with the linearized variance rising by at most `max_change`.

    Returns:
      The policy and the multiplier.
    """
    limit = max_change + np.sum(gradients.variance * policy)
    mean_gradient = np.where(action_mask, gradients.mean, -np.inf)
    states = np.arange(len(policy))
    unit = np.abs(gradients.mean).sum() / (np.abs(gradients.variance).sum() or 1)

    def select_greedy(multiplier: float) -> tuple[np.ndarray, float]:
        actions = np.argmax(mean_gradient - multiplier * unit * gradients.variance, axis=1)
        return actions, gradients.variance[states, actions].sum()

    low = 1 / MULTIPLIER_RANGE
    high = MULTIPLIER_RANGE
    for _ in range(BISECTION_STEPS):
        middle = (low * high) ** 0.5
        low, high = (middle, high) if select_greedy(middle)[1] > limit else (low, middle)
    risky_actions, risky_variance = select_greedy(low)
    safe_actions, safe_variance = select_greedy(high)
    weight = np.clip((limit - safe_variance) / ((risky_variance - safe_variance) or 1), 0, 1)
    one_hot = np.eye(policy.shape[1])
    return weight * one_hot[risky_actions] + (1 - weight) * one_hot[safe_actions], high * unit


_differentiate = jax.jit(differentiate_moments)
