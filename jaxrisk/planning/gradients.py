"""Exact gradients of a Gibbs policy on a known model, and the quantities that define them.

π is the policy, a softmax with parameters θ. d is its state distribution and Q its action values.
These functions validate their arguments and return NumPy arrays. Float64 is enabled only inside
each call.
"""

import functools

import jax
import numpy as np
from jaxtyping import Array
from numpy.typing import ArrayLike

from jaxrisk.core.errors import InputError
from jaxrisk.core.moments import Moments
from jaxrisk.core.precision import call_in_float64
from jaxrisk.envs.horizon import KnownModel
from jaxrisk.envs.model import Model, get_problem
from jaxrisk.envs.protocol import Problem
from jaxrisk.planning.arguments import require_known_model, resolve_probabilities, validate_shape
from jaxrisk.planning.batching import call_batched_in_float64
from jaxrisk.planning.differentiable_moments import aggregate_start_moments, compute_state_moments
from jaxrisk.planning.evaluation import describe_evaluation_failure, evaluate
from jaxrisk.planning.learnability import check_unichain
from jaxrisk.planning.policy_gradient import (
    ActionValues,
    check_stationary,
    compute_action_values,
    compute_compatible_fit,
    compute_policy_gradient,
)
from jaxrisk.policies.gibbs import Gibbs

DEFAULT_FAMILY = Gibbs()


def probabilities_of(
    problem: Problem | Model, params: ArrayLike, *, family: Gibbs = DEFAULT_FAMILY
) -> np.ndarray:
    """Compute the action probabilities π(a|s) of a Gibbs policy.

    Args:
      problem: A problem with discrete states.
      params: The policy parameters θ, shape [..., states, actions] for a tabular policy or
        [..., features] for a policy with features. Leading axes are batch axes.
      family: The policy parameterization. The default uses the problem's features, or one
        parameter for each state and action if it has none.

    Returns:
      A NumPy float64 array of shape [..., states, actions].

    Raises:
      InputError: If `problem` is not a problem, or `params` has the wrong shape.
    """
    unwrapped = get_problem(problem)
    params_shape = _get_params_shape(unwrapped, family)
    batch_shape = np.shape(params)[: -len(params_shape)]
    batch = validate_shape("params", params, batch_shape + params_shape).reshape(-1, *params_shape)
    probabilities = call_batched_in_float64(_compute_probabilities, (unwrapped, family), batch)
    return probabilities.reshape(batch_shape + probabilities.shape[1:])


def exact_gradients(
    problem: Problem | Model, params: ArrayLike, *, family: Gibbs = DEFAULT_FAMILY
) -> Moments:
    """Compute the gradients of the exact mean and variance, by automatic differentiation.

    Args:
      problem: A known (tabular) model.
      params: The policy parameters θ, shape [states, actions] for a tabular policy or [features]
        for a policy with features.
      family: The policy parameterization, as for `probabilities_of`.

    Returns:
      `Moments` that hold the gradient of the mean and the gradient of the variance, as NumPy
      float64 arrays with the shape of `params`.

    Raises:
      InputError: If `problem` is not a known model, or `params` has the wrong shape.
    """
    problem = require_known_model(problem)
    params = validate_shape("params", params, _get_params_shape(problem, family))
    undiscounted = bool(problem.discount == 1)
    return call_in_float64(_compute_jacobian, undiscounted, problem, family, params)


def action_values(problem: Problem | Model, probabilities: ArrayLike | None = None) -> ActionValues:
    """Compute a policy's state distribution d and action values Q.

    Args:
      problem: A known (tabular) model with no horizon.
      probabilities: Action probabilities, shape [states, actions]. Defaults to the uniform policy.

    Returns:
      `ActionValues` of NumPy float64 arrays. For a return, `distribution` [states] holds the
      discounted visit counts and `q` [states, actions] the expected returns. For the average
      reward they hold the limiting distribution and the differential action values. `q` is 0 for
      masked actions, and NaN where an undiscounted return may never end.

    Raises:
      InputError: If `problem` is not a known model or has a horizon, `probabilities` is not a
        valid policy, or `evaluate` returns NaN for it.
    """
    problem = require_known_model(problem)
    check_stationary(problem)
    policy = resolve_probabilities(problem, probabilities)
    if np.isnan(evaluate(problem, policy).mean):
        raise InputError(describe_evaluation_failure(problem))
    return call_in_float64(jax.jit(compute_action_values), problem, policy)


def policy_gradient(
    problem: Problem | Model,
    params: ArrayLike,
    q: ArrayLike | None = None,
    *,
    family: Gibbs = DEFAULT_FAMILY,
) -> np.ndarray:
    """Compute the mean's gradient by the policy gradient theorem: Σ_s d(s) Σ_a ∇π(a|s) Q(s, a).

    Args:
      problem: A known (tabular) model with no horizon.
      params: The policy parameters θ, shape [states, actions] for a tabular policy or [features]
        for a policy with features.
      q: Action values to use instead of the exact Q, shape [states, actions].
      family: The policy parameterization, as for `probabilities_of`.

    Returns:
      A NumPy float64 array with the shape of `params`.

    Raises:
      InputError: If `params` or `q` has the wrong shape, an average-reward problem has several
        reachable recurrent classes, or `action_values` rejects the problem or the policy.
    """
    problem = require_known_model(problem)
    params = validate_shape("params", params, _get_params_shape(problem, family))
    values = _compute_gibbs_action_values(problem, family, params)
    if q is not None:
        values = values._replace(q=validate_shape("q", q, values.q.shape))
    return call_in_float64(jax.jit(compute_policy_gradient), problem, family, params, values)


def compatible_fit(
    problem: Problem | Model, params: ArrayLike, *, family: Gibbs = DEFAULT_FAMILY
) -> np.ndarray:
    """Fit the compatible approximation f_w = w · ∇ log π to Q by least squares.

    Args:
      problem: A known (tabular) model with no horizon.
      params: The policy parameters θ, shape [states, actions] for a tabular policy or [features]
        for a policy with features.
      family: The policy parameterization, as for `probabilities_of`.

    Returns:
      The minimum-norm w that minimizes Σ d π (Q − f_w)², which is the natural gradient of the mean.
      It is a NumPy float64 array with the shape of `params`.

    Raises:
      InputError: If `params` has the wrong shape, an average-reward problem has several reachable
        recurrent classes, or `action_values` rejects the problem or the policy.
    """
    problem = require_known_model(problem)
    params = validate_shape("params", params, _get_params_shape(problem, family))
    values = _compute_gibbs_action_values(problem, family, params)
    return call_in_float64(jax.jit(compute_compatible_fit), problem, family, params, values)


def _get_params_shape(problem: Problem, family: Gibbs) -> tuple[int, ...]:
    return jax.eval_shape(family.init, problem).shape


def _compute_gibbs_action_values(
    problem: KnownModel, family: Gibbs, params: ArrayLike
) -> ActionValues:
    if problem.average:
        check_unichain(problem)
    return action_values(problem, probabilities_of(problem, params, family=family))


@functools.partial(jax.jit, static_argnums=0)
def _compute_jacobian(
    undiscounted: bool, problem: KnownModel, policy: Gibbs, params: Array
) -> Moments:
    def compute_moments(params: Array) -> Moments:
        probabilities = policy.compute_probabilities(params, problem)
        state_moments = compute_state_moments(problem, probabilities, undiscounted)
        return aggregate_start_moments(problem, state_moments)

    return jax.jacrev(compute_moments)(params)


@jax.jit
def _compute_probabilities(context: tuple[Problem, Gibbs], params_batch: Array) -> Array:
    problem, policy = context
    return jax.vmap(policy.compute_probabilities, in_axes=(0, None))(params_batch, problem)
