"""Confidence intervals of a user-defined measure of sampled returns.

Nothing is inferred from the measure's `sign`, `power` or base class. It may be negative,
discontinuous, or sensitive to either tail. Every property that the interval depends on is found by
evaluating the utility: near the sampled returns for the effect of rounding, and beyond them for
the effect of returns that were not sampled.
"""

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from jaxrisk.core.precision import use_float64
from jaxrisk.evaluation import tail_tests
from jaxrisk.evaluation.confidence_intervals import estimate_mean, is_dominated_by_few_values
from jaxrisk.evaluation.returns import IntervalEstimate
from jaxrisk.measures import Distribution, Measure

Utility: TypeAlias = Callable[[np.ndarray], np.ndarray]
"""A measure's utility with its anchor fixed, elementwise over float64 returns."""

GROWTH_PROBE_DISTANCE = 2.0**20
"""The utility's growth is measured this many sample ranges beyond the sample."""
MAX_POLYNOMIAL_ORDER = 4
"""A utility that grows faster than this power of the return is treated as exponential."""
MAX_GROWTH_ORDER = 8
"""Caps the growth order, which multiplies the estimation error of a tail index near 0."""
OUTER_PROBE_DISTANCES = 2.0 ** np.arange(128)
"""A utility that is constant on the sample is evaluated this many sample ranges beyond its ends."""
INNER_PROBE_COUNT = 1024
"""The number of evenly spaced points in the sample range at which such a utility is evaluated."""


@np.errstate(all="ignore")
def estimate_custom_measure(
    measure: Measure,
    sorted_returns: np.ndarray,
    compressed: Distribution,
    value_error: float,
    z: float,
) -> IntervalEstimate:
    """Estimate `measure`, with an infinite bound on any side where the tail is too heavy.

    Args:
      measure: The measure. It receives float64 NumPy arrays.
      sorted_returns: The sample in ascending order, shape [episodes].
      compressed: A small approximation of the sample, from which the anchor is computed.
      value_error: How far rounding and truncation may have moved any return.
      z: The half-width of the confidence interval in standard errors.
    """
    with use_float64():  # A measure may compute with jax.numpy.
        anchor = measure.anchor(compressed)

        def compute_utility(returns: np.ndarray) -> np.ndarray:
            utilities = np.asarray(measure.utility(returns, anchor), np.float64)
            return np.broadcast_to(utilities, returns.shape)

        # A measure that overrides `__call__` can differ from its expected utility by a constant.
        offset = float(measure(compressed)) - compressed.compute_expectation(
            compute_utility(compressed.values)
        )
        interval = _estimate_mean_utility(compute_utility, sorted_returns, value_error, z)
    value, low, high = (interval + (offset if math.isfinite(offset) else 0)).tolist()
    if not math.isfinite(value):
        return IntervalEstimate(value, -math.inf, math.inf)
    return IntervalEstimate.from_bounds(value, low, high)


def _estimate_mean_utility(
    utility: Utility, sorted_returns: np.ndarray, value_error: float, z: float
) -> np.ndarray:
    utilities = utility(sorted_returns)
    value, low, high = estimate_mean(utilities, z)

    # `fmin` and `fmax` skip a perturbed return that is outside the utility's domain.
    perturbed = [utility(sorted_returns + error) for error in (-value_error, value_error)]
    low -= np.mean(utilities - np.fmin.reduce([utilities, *perturbed]))
    high += np.mean(np.fmax.reduce([utilities, *perturbed]) - utilities)

    utility_range = np.ptp(utilities)
    if utility_range == 0:
        # The standard error is 0, but by Wilson's bound an unobserved event may have this
        # probability.
        probability = z**2 / len(utilities)
        changes = _find_unobserved_changes(utility, sorted_returns, utilities[0])
        low += probability * changes.min()
        high += probability * changes.max()
        utility_range = np.ptp(changes)

    directions = _find_unbounded_directions(utility, sorted_returns, utilities, utility_range)
    return np.array(
        [value, -np.inf if -1 in directions else low, np.inf if 1 in directions else high]
    )


def _find_unobserved_changes(
    utility: Utility, sorted_returns: np.ndarray, constant: float
) -> np.ndarray:
    """Return values of `utility` − `constant` at unsampled returns; it is 0 on the whole sample.

    They are 0, its values within the sample range, and the nearest nonzero one beyond each end.
    """
    inner_probes = np.linspace(sorted_returns[0], sorted_returns[-1], INNER_PROBE_COUNT)
    changes = [np.zeros(1), utility(inner_probes) - constant]
    for side in (-1, 1):
        outer = utility(_extrapolate(sorted_returns, side * OUTER_PROBE_DISTANCES)) - constant
        changes.append(outer[np.abs(outer) > 0][:1])
    return np.nan_to_num(np.concatenate(changes))


def _find_unbounded_directions(
    utility: Utility, sorted_returns: np.ndarray, utilities: np.ndarray, utility_range: float
) -> set[int]:
    """Return the sides, −1 for lower and 1 for upper, on which the utility's tail is too heavy."""
    directions = set()
    for side in (-1, 1):
        if _estimate_tail_index(utilities, side) >= tail_tests.MAX_INDEX_FOR_MEAN:
            directions.add(side)

        # That test misses a utility that varies only in a small tail of the returns. If it grows
        # with the power p of a return whose tail index is ξ, then its tail index is p ξ.
        probe = _extrapolate(sorted_returns, np.array([side * GROWTH_PROBE_DISTANCE]))
        change = utility(probe)[0] - utilities[0 if side < 0 else -1]
        if np.isnan(change) or abs(change) <= utility_range:
            continue
        growth_order = np.log(abs(change) / utility_range) / math.log(GROWTH_PROBE_DISTANCE)
        growth_order = min(growth_order, MAX_GROWTH_ORDER)
        tail_index = _estimate_tail_index(sorted_returns, side)
        is_heavy = growth_order * tail_index >= tail_tests.MAX_INDEX_FOR_MEAN
        is_exponential = growth_order > MAX_POLYNOMIAL_ORDER
        if is_heavy or (is_exponential and is_dominated_by_few_values(utilities)):
            directions.add(1 if change > 0 else -1)
    return directions


def _estimate_tail_index(values: np.ndarray, side: int) -> float:
    """Estimate the index of the lower tail if `side` is −1, and of the upper tail if it is 1."""
    return tail_tests.estimate_tail_index(np.sort(-side * values))


def _extrapolate(sorted_returns: np.ndarray, distances: np.ndarray) -> np.ndarray:
    """Return the points at `distances` sample ranges above the sample, or below it if negative."""
    lowest = sorted_returns[0]
    highest = sorted_returns[-1]
    sample_range = highest - lowest or np.spacing(max(abs(lowest), 1.0))
    return np.where(distances < 0, lowest, highest) + distances * sample_range
