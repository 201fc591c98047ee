"""Exact policy evaluation on a known model. Float64 is enabled only inside each call."""

import functools

import jax
import numpy as np
from jaxtyping import Array
from numpy.typing import ArrayLike

from jaxrisk.backends.scan import serialize_vmap_on_cpu
from jaxrisk.core.moments import Moments
from jaxrisk.core.precision import EXACT_TOLERANCE
from jaxrisk.envs.horizon import KnownModel, strip_horizon
from jaxrisk.envs.model import Model
from jaxrisk.envs.protocol import Problem
from jaxrisk.planning.arguments import require_known_model, resolve_probabilities
from jaxrisk.planning.batching import call_batched_in_float64
from jaxrisk.planning.bounded_moments import bound_start_moments, bound_state_moments
from jaxrisk.planning.screening import compute_screened_moments

NON_TERMINATION_MESSAGE = (
    "the return never ends, or episodes are too long for exact evaluation; "
    "set a lower discount or a horizon"
)
SLOW_MIXING_MESSAGE = (
    "the Markov chain mixes too slowly for an exact average reward; set discount < 1 instead"
)
MIN_COMPILED_WORK = 2e7
"""The host work, in outcomes processed, above which a compiled batch evaluation is faster."""
CALL_OVERHEAD = 2000
"""The fixed cost of one Bellman backup on the host, in outcomes."""
BACKUPS_PER_SOLVE = 16
"""The approximate cost of an infinite-horizon evaluation on the host, in Bellman backups."""
MIN_VARIANCE = 1e-200
"""An absolute tolerance on both moments. It covers the underflow terms in their error bounds."""


def evaluate(
    problem: Problem | Model, probabilities: ArrayLike | None = None, *, by_state: bool = False
) -> Moments:
    """Compute the exact mean and variance of a policy's return.

    For an average-reward problem they are the long-run mean and variance of the per-step reward.

    Args:
      problem: A known (tabular) model. With a horizon, `states` below counts pairs of a time and
        a state, ordered by time.
      probabilities: Action probabilities, shape [..., states, actions]. Leading axes are batch
        axes. Defaults to the uniform policy.
      by_state: Whether to return the moments from every state instead of from the start
        distribution. With discount 1, they are 0 in states that the policy cannot reach from the
        start.

    Returns:
      `Moments` of NumPy float64 values, shape [...], or [..., states] with `by_state`. A checked
      bound puts the mean within 10⁻⁹ · (|mean| + standard deviation) of its true value, and the
      variance within 10⁻⁹ · variance. Both are NaN if no such bound holds, or if an undiscounted
      return may never end.

    Raises:
      InputError: If `problem` is not a known model, or `probabilities` has the wrong shape or is
        not a distribution over the available actions of every state.
    """
    problem = require_known_model(problem)
    policies = resolve_probabilities(problem, probabilities)
    batch_shape = policies.shape[:-2]
    policies = policies.reshape(-1, *policies.shape[-2:])
    state_shape = (policies.shape[1],) if by_state else ()
    moments = np.full((2, len(policies), *state_shape), np.nan)
    pending_indices: np.ndarray = np.arange(len(policies))
    if not by_state and estimate_host_work(problem, len(policies)) >= MIN_COMPILED_WORK:
        screen_policies = functools.partial(_screen_policies, bool(problem.discount == 1))
        moments[:] = call_batched_in_float64(screen_policies, problem, policies)
        pending_indices = np.flatnonzero(np.isnan(moments).any(axis=0))
    for index in pending_indices:
        moments[:, index] = _evaluate_on_host(problem, policies[index], by_state)
    # Indexing with () converts a 0-dimensional array to a scalar.
    return Moments(*(moment.reshape(batch_shape + state_shape)[()] for moment in moments))


def describe_evaluation_failure(problem: KnownModel) -> str:
    """Return the error message that explains why `evaluate` returned NaN."""
    return SLOW_MIXING_MESSAGE if problem.average else NON_TERMINATION_MESSAGE


def estimate_host_work(problem: KnownModel, policy_count: int) -> int:
    """Estimate the outcomes that the host processes to evaluate `policy_count` policies."""
    backup_count = policy_count * (problem.horizon or BACKUPS_PER_SOLVE)
    return backup_count * (len(strip_horizon(problem).pair) + CALL_OVERHEAD)


@np.errstate(invalid="ignore")
def _evaluate_on_host(problem: KnownModel, policy: np.ndarray, by_state: bool) -> Moments:
    """Return the result of `evaluate` for one valid policy, without compiling anything."""
    stage_policies = policy.reshape(-1, *strip_horizon(problem).action_mask.shape)
    bound_moments = bound_state_moments if by_state else bound_start_moments
    value, low, high = bound_moments(problem, stage_policies)
    std = np.sqrt(value.variance)
    mean_tolerance = EXACT_TOLERANCE * (np.abs(value.mean) + std) + MIN_VARIANCE
    # A variance of 0 defines no scale, so its square root is compared with the mean.
    variance_scale = np.where(std > 0, value.variance, EXACT_TOLERANCE * value.mean**2)
    is_exact = high.mean - low.mean <= 2 * mean_tolerance
    is_exact &= high.variance - low.variance <= 2 * EXACT_TOLERANCE * variance_scale + MIN_VARIANCE
    return Moments(*(np.where(is_exact, moment, np.nan) for moment in value))


@functools.partial(jax.jit, static_argnums=0)
def _screen_policies(undiscounted: bool, problem: KnownModel, policies: Array) -> Moments:
    """Return each policy's moments, or NaN if it requires the host's tighter error bounds."""
    screen = functools.partial(compute_screened_moments, undiscounted=undiscounted)
    return jax.vmap(serialize_vmap_on_cpu(screen), (None, 0))(problem, policies)
