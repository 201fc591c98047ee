"""Bellman backups for the entropic risk −log(E exp(−βG)) / β, with bounds on their errors.

G is the return and β is the risk aversion. A backup is a shifted log-mean-exp over the outcomes of
an `OutcomeTable` row. The risk of an undiscounted return is a fixed point of the backup, which is
linear in z = exp(−β · value). Value iteration approaches that fixed point, linear solves refine it,
and a final backup verifies the bounds around it. Error terms include a safety factor of 2.
"""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import bicgstab, splu

from jaxrisk.measures.entropic import compute_log_mean_exp
from jaxrisk.planning import graph
from jaxrisk.planning.linear import MAX_KRYLOV_STEPS, UNDISCOUNTED, LinearSystem
from jaxrisk.planning.outcome_table import OutcomeTable

MAX_EXPONENT = 500.0
"""The largest exponent in a backup, safely below the overflow of float64 at 709."""
MAX_LINEAR_GAP = 8.0
"""The linear correction is well scaled once a backup changes β · value by less than this."""
MAX_SWEEPS = 4096
MAX_CORRECTIONS = 6
MAX_FACTORIZED_STATES = 4096
"""Larger systems try BiCGSTAB before a sparse LU factorization."""
DIVERGENCE_MARGIN = 1e-12
"""Divergence is certain only if it survives shrinking every weight by this fraction."""


class EntropicBackup(NamedTuple):
    """The result of `back_up_entropic`."""

    value: np.ndarray
    """The entropic risk of each row. It is 0 for a row with no outcomes."""
    error_bound: np.ndarray
    """Bounds the rounding error of `value`."""
    tilted_probability: np.ndarray
    """Each outcome's probability, weighted by exp(−β · its value) and normalized in its row."""


@np.errstate(all="ignore")
def back_up_entropic(
    table: OutcomeTable, next_values: np.ndarray, aversion: float, discount: float = 1.0
) -> EntropicBackup:
    """Compute the entropic risk of reward + `discount` · `next_values`, which may be infinite."""
    # Gaussian noise of variance σ² lowers the entropic risk by βσ² / 2.
    reward = table.reward - aversion * table.noise_variance / 2
    continuation = discount * next_values[table.next_state] if discount else 0.0
    outcome_value = reward + continuation
    minimum = np.full(len(table.row_state), np.inf)
    np.minimum.at(minimum, table.row, outcome_value)
    # Centering on the mean avoids the cancellation that a rare, very large loss would cause.
    center = np.clip(
        table.compute_expectation(outcome_value), minimum, minimum + MAX_EXPONENT / aversion
    )
    # Rounding can push the exponent past MAX_EXPONENT. Up to 1.2 times that does not overflow.
    center = np.where(aversion * (center - minimum) > 1.2 * MAX_EXPONENT, minimum, center)
    exponent = aversion * (center[table.row] - outcome_value)
    weight = np.exp(exponent)
    total = table.compute_expectation(weight)
    value = (
        center
        - compute_log_mean_exp(total, table.compute_expectation(np.expm1(exponent))) / aversion
    )
    tilt = weight / total[table.row]
    magnitude = table.compute_expectation((np.abs(reward) + np.abs(continuation)) * (1 + tilt))
    rounding = 2 * table.relative_error_bound * (magnitude + np.abs(center))
    is_finite = np.isfinite(minimum) & ~table.reduce_any_by_row(outcome_value == np.inf)
    # +∞ represents an unknown upper bound.
    infinite_value = np.where(
        (minimum == -np.inf) | (table.outcome_counts == 0), np.minimum(minimum, 0), np.inf
    )
    return EntropicBackup(
        np.where(is_finite, value, infinite_value),
        np.where(is_finite, rounding, 0),
        table.probability * tilt,
    )


def bound_atom_entropic(
    low: np.ndarray, high: np.ndarray, masses: np.ndarray, aversion: float
) -> tuple[float, float]:
    """Bound the entropic risk of a discrete distribution with values between `low` and `high`."""
    zeros = np.zeros(len(masses))
    table = OutcomeTable(
        1, np.zeros(1, np.intp), zeros.astype(np.intp), np.arange(len(masses)), masses, zeros, zeros
    )
    lower = back_up_entropic(table, low, aversion)
    upper = back_up_entropic(table, high, aversion)
    return float(lower.value[0] - lower.error_bound[0]), float(
        upper.value[0] + upper.error_bound[0]
    )


@np.errstate(all="ignore")
def bound_total_entropic(
    chain: OutcomeTable, aversion: float, mean_bound: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Bound the entropic risk of an undiscounted return, from each state of an absorbing chain.

    z = E exp(−βG) solves z = M z + b. M holds the transition probabilities weighted by
    exp(−β · reward), and b sums those weights over the transitions to absorbing states. z is
    infinite, and the risk is −∞, in the states that can reach a block of M whose spectral radius
    is at least 1.

    Args:
      chain: A Markov chain, with one row for each state.
      aversion: β.
      mean_bound: An upper bound on each state's mean return, and therefore on its entropic risk.

    Returns:
      The lower and the upper bounds. Both are −∞ where divergence is certain.
    """
    # A state that cannot reach a reward is treated as absorbing.
    chain = chain.select_rows(
        graph.find_ancestors(chain, chain.reduce_any_by_row(chain.has_reward))
    )
    values = np.where(chain.outcome_counts > 0, mean_bound, 0)
    is_divergent = np.zeros(chain.state_count, bool)
    sweep_count = 0
    correction_count = 0
    while correction_count < MAX_CORRECTIONS and sweep_count < MAX_SWEEPS:
        backup = back_up_entropic(chain, values, aversion)
        is_finite = np.isfinite(values)
        difference = np.where(is_finite, values - backup.value, 0)
        if (np.abs(difference) <= backup.error_bound).all():
            break
        gap = aversion * difference
        excess_gap = aversion * (difference - backup.error_bound)
        if excess_gap.max() > MAX_LINEAR_GAP:
            sweep_count += 1
            values = backup.value
            # Once every path contains a cycle, z grows this fast only if a cycle amplifies it.
            diverges = excess_gap > MAX_LINEAR_GAP + 2 * math.log(chain.state_count)
            diverges &= sweep_count > chain.state_count
            is_unbounded = diverges
        else:
            correction_count += 1
            gap = np.clip(gap, -MAX_LINEAR_GAP, MAX_LINEAR_GAP)
            weights = np.exp(gap)[chain.state] * backup.tilted_probability
            weights = np.where(is_finite[chain.state], weights, 0)
            # The new z is z · (1 + correction), which must be positive.
            correction = _solve_linear(chain, weights, np.expm1(gap))
            is_unbounded = ~(correction > -1)
            diverges = is_unbounded
            if is_unbounded.any():
                shrunk = _solve_linear(chain, (1 - DIVERGENCE_MARGIN) * weights, np.expm1(gap))
                diverges = is_unbounded & (shrunk < -1)
            values = values - np.log1p(correction) / aversion
        if is_unbounded.any():
            values = np.where(graph.find_ancestors(chain, is_unbounded), -np.inf, values)
            is_divergent |= graph.find_ancestors(chain, diverges)
    low, high = _verify_bounds(chain, aversion, values)
    return low, np.where(is_divergent, -np.inf, np.minimum(high, mean_bound))


def _verify_bounds(
    chain: OutcomeTable, aversion: float, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return bounds around `values` that one more backup confirms, and infinite ones elsewhere."""
    finite = chain.select_rows(np.isfinite(values))
    backup = back_up_entropic(finite, values, aversion)
    tilted = dataclasses.replace(finite, probability=backup.tilted_probability)
    residual = np.where(
        finite.outcome_counts > 0, np.abs(backup.value - values) + backup.error_bound, 0
    )
    error = LinearSystem(tilted, UNDISCOUNTED).bound_total(2 * residual)
    low = np.where(np.isfinite(values + error), values - error, -np.inf)
    lower = back_up_entropic(chain, low, aversion)
    is_unverified = ~(lower.value - lower.error_bound >= low) | np.isinf(low)
    high = values + error
    upper = back_up_entropic(chain, high, aversion)
    is_unverified |= ~(upper.value + upper.error_bound <= high)
    is_unverified = graph.find_ancestors(chain, is_unverified)
    return np.where(is_unverified, -np.inf, low), np.where(is_unverified, np.inf, high)


def _solve_linear(chain: OutcomeTable, weights: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Solve x = target + Σ weights · x(s′), or return NaN if that fails."""
    size = chain.state_count
    transitions = sparse.csc_array((weights, (chain.state, chain.next_state)), (size, size))
    matrix = sparse.csc_array(sparse.eye_array(size) - transitions)
    if size > MAX_FACTORIZED_STATES:
        scale = np.abs(target).max()
        solution, status = bicgstab(matrix, target / scale, rtol=1e-10, maxiter=MAX_KRYLOV_STEPS)
        if status == 0:
            return solution * scale
    try:
        return splu(matrix, diag_pivot_thresh=0).solve(target)
    except RuntimeError:  # The matrix is singular in float64.
        return np.where(chain.outcome_counts > 0, np.nan, 0)
