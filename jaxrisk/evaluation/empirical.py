"""The empirical distribution of sampled returns, with confidence intervals."""

import functools
import math

import numpy as np

from jaxrisk.evaluation import tail_tests
from jaxrisk.evaluation.bounded import BUILT_IN_MEASURES
from jaxrisk.evaluation.confidence_intervals import (
    BOUND_DIRECTIONS,
    Z_95,
    compute_interval_offsets,
    estimate_mean,
    is_dominated_by_few_values,
)
from jaxrisk.evaluation.returns import IntervalEstimate, ReturnDistribution
from jaxrisk.evaluation.sampled_custom_measure import estimate_custom_measure
from jaxrisk.measures import Chance, CVaR, Distribution, Entropic, EVaR, Measure, Variance

BLOCK_COUNT = 1024
"""A compressed sample has up to this many evenly spaced block edges, and as many geometric ones."""


class EmpiricalReturnDistribution(ReturnDistribution):
    """The distribution of independent sampled returns.

    A measure's standard error is that of its mean utility, since the utility is its influence
    function. Anchors (the statistics that a utility depends on, such as a quantile) are computed
    from `distribution`, which is much smaller than the sample: it holds the means of blocks of
    sorted returns, and the blocks shrink to single returns in the lower tail.

    Args:
      values: The returns, shape [episodes].
      value_error: How far rounding and truncation may have moved any return.
      z: The half-width of confidence intervals in standard errors.
    """

    def __init__(self, values: np.ndarray, value_error: float, z: float = Z_95) -> None:
        self._values = np.sort(values)
        self.value_error = value_error
        self._z = z
        self.episodes = len(values)
        self.distribution = _average_blocks(self._values, _compute_block_edges(self.episodes))

    def remove_unsupported_bounds(self, measure: Measure, interval: np.ndarray) -> np.ndarray:
        """Return (value, low, high), with ±∞ in place of any bound that a heavy tail invalidates.

        Args:
          measure: A built-in measure other than `Chance`, which no tail affects.
          interval: Its (value, low, high) by the normal approximation.
        """
        value, low, high = interval
        lower_tail_index = tail_tests.estimate_tail_index(self._values)
        upper_tail_index = tail_tests.estimate_tail_index(-self._values[::-1])
        if measure.power == 1 and lower_tail_index >= tail_tests.MAX_INDEX_FOR_MEAN:
            low = -np.inf
        ignores_upper_tail = isinstance(measure, CVaR | Entropic | EVaR)
        if not ignores_upper_tail and upper_tail_index >= tail_tests.MAX_INDEX_FOR_MEAN:
            high = np.inf
        if measure.power == 2:
            squared_tail_index = lower_tail_index
            if isinstance(measure, Variance):
                squared_tail_index = max(lower_tail_index, upper_tail_index)
            if squared_tail_index >= tail_tests.MAX_INDEX_FOR_VARIANCE:
                high = np.inf
        return np.array([value, low, high])

    def _estimate_measure(self, measure: Measure) -> IntervalEstimate:
        if type(measure) not in BUILT_IN_MEASURES:
            return estimate_custom_measure(
                measure, self._values, self._two_tailed_distribution, self.value_error, self._z
            )
        if isinstance(measure, Chance):
            return self._estimate_probability_below(measure.level)
        anchor = measure.anchor(self.distribution)
        utilities = measure.utility(self._values, anchor)
        interval = estimate_mean(utilities, self._z)
        if measure.power == 1:
            # These measures are monotone and translation equivariant, hence 1-Lipschitz.
            interval += self.value_error * BOUND_DIRECTIONS
        else:
            interval = np.maximum(interval, 0)
        value, low, high = self.remove_unsupported_bounds(measure, interval).tolist()
        if isinstance(measure, Entropic | EVaR):
            aversion = measure.aversion if isinstance(measure, Entropic) else anchor[0]
            has_light_tail = tail_tests.has_exponential_moment(self._values, float(aversion))
            if not has_light_tail or is_dominated_by_few_values(utilities):
                low = -math.inf
        return IntervalEstimate(value, low, high)

    def _estimate_probability_below(self, level: float) -> IntervalEstimate:
        """Estimate P(return < `level`).

        Rounding may move a return that equals `level` to either side of it. Returns within
        `value_error` of `level` are therefore not counted. The fraction of returns in the equally
        wide band below that one estimates how many of them are truly below `level`.
        """
        thresholds = level - self.value_error * np.array([3, 1])
        fraction_below_band, fraction = self._values.searchsorted(thresholds) / self.episodes
        variance = fraction * (1 - fraction)
        third_moment = variance * (1 - 2 * fraction)
        offsets = compute_interval_offsets(variance, third_moment, self.episodes, self._z)
        interval = fraction + offsets
        # Add half of that fraction to the estimate, and all of it to the upper bound.
        interval += (fraction - fraction_below_band) * np.array([0.5, 0, 1])
        # This is Wilson's upper bound for an event that was never observed.
        interval[2] = max(interval[2], self._z**2 / self.episodes)
        return IntervalEstimate(*interval.clip(0, 1).tolist())

    def _estimate_quantile(self, probability: float) -> IntervalEstimate:
        # The number of returns below the true quantile is binomial.
        expected_count = self.episodes * probability
        half_width = self._z * math.sqrt(expected_count * (1 - probability))
        # The factor 1 − 1e-12 keeps rounding error from raising an integer count to the next rank.
        ranks = np.ceil(expected_count * (1 - 1e-12) + half_width * BOUND_DIRECTIONS).astype(int)
        return IntervalEstimate(*self._values.take(ranks - 1, mode="clip").tolist())

    @functools.cached_property
    def _two_tailed_distribution(self) -> Distribution:
        """A refinement of `distribution` that also resolves single returns in the upper tail."""
        edges = _compute_block_edges(self.episodes)
        return _average_blocks(self._values, np.union1d(edges, self.episodes - edges))


def _compute_block_edges(sample_size: int) -> np.ndarray:
    geometric_edges = np.geomspace(1, sample_size, BLOCK_COUNT)
    linear_edges = np.linspace(0, sample_size, BLOCK_COUNT)
    return np.unique(np.append(geometric_edges, linear_edges).round().astype(int))


def _average_blocks(sorted_values: np.ndarray, edges: np.ndarray) -> Distribution:
    """Return the distribution of the means of the blocks between consecutive indices in `edges`."""
    starts = edges[:-1]
    sizes = np.diff(edges)
    # Summing differences from the minimum keeps the mean of a constant block exact.
    minima = sorted_values[starts]
    excess_sums = np.add.reduceat(sorted_values - minima.repeat(sizes), starts)
    return Distribution(minima + excess_sums / sizes, sizes / len(sorted_values))
