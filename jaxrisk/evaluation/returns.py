"""Estimates of a policy's return with their bounds, whether from a model or from samples."""

import abc
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np

from jaxrisk.core.moments import Moments
from jaxrisk.core.precision import EXACT_TOLERANCE
from jaxrisk.core.ranges import PositiveFraction
from jaxrisk.core.settings import configure, validate_value
from jaxrisk.measures import MEASURES, Distribution, Mean, Measure, Variance
from jaxrisk.measures.registry import make_measure
from jaxrisk.objectives import Objective, ReturnStatistics, Statistics, TailGoal

ROUNDING_TOLERANCE = 1e-13
"""Bounds whose relative difference is at most this value differ only by rounding."""
ZERO_TOLERANCE = 1e-12
"""The tolerance, in standard deviations, of an interval that contains 0 and so has no scale."""
ZERO_STD_TOLERANCE = 1e-14
"""A standard deviation is 0 if its bounds are 0 and at most this fraction of the mean."""
UNDERFLOW_TOLERANCE = 1e-90
"""An absolute tolerance, for statistics so close to 0 that the relative tolerances vanish."""
HISTOGRAM_TAIL = 1e-4
"""The probability that a histogram omits on either side."""


class IntervalEstimate(NamedTuple):
    """An estimate of a statistic of the return, with an interval for its true value.

    For a known model the interval is guaranteed to contain the true value, and it is a single point
    if the estimate is exact. For a sample it is a 95% confidence interval. A bound is infinite if
    no finite one can be justified, as for a sample with a heavy tail.

    Attributes:
      value: The point estimate.
      low: The lower bound.
      high: The upper bound.
    """

    value: float
    low: float
    high: float

    @classmethod
    def from_bounds(cls, value: float, low: float, high: float) -> Self:
        """Build an estimate from bounds that rounding may have left out of order.

        Args:
          value: The point estimate.
          low: The lower bound, or NaN if there is none.
          high: The upper bound, or NaN if there is none.

        Returns:
          The sorted bounds, and `value` clipped to them.
        """
        low, high = sorted([float(np.fmax(low, -np.inf)), float(np.fmin(high, np.inf))])
        return cls(min(max(value, low), high), low, high)

    def collapse_if_exact(self, std: float) -> Self:
        """Collapse a negligibly narrow interval of a statistic that has the return's units.

        Args:
          std: The standard deviation of the return, which sets the scale of the tolerance.

        Returns:
          An estimate whose bounds equal `value` if it is exact, and otherwise `self`.
        """
        if self.low <= 0 <= self.high:
            tolerance = ZERO_TOLERANCE * std
        else:
            magnitude = abs(self.value)
            tolerance = max(EXACT_TOLERANCE * min(magnitude, std), ROUNDING_TOLERANCE * magnitude)
        return self._collapse_if_narrower(tolerance + UNDERFLOW_TOLERANCE)

    def collapse_square_if_exact(self, mean: float) -> Self:
        """Collapse a negligibly narrow interval of a nonnegative statistic, such as a variance.

        Args:
          mean: The mean of the return, which sets the scale below which the statistic is 0.

        Returns:
          An estimate whose bounds equal its value if it is exact, and otherwise `self`.
        """
        if self.low == 0 and self.high**0.5 <= ZERO_STD_TOLERANCE * abs(mean) + UNDERFLOW_TOLERANCE:
            return self._replace(value=0.0, low=0.0, high=0.0)
        return self._collapse_if_narrower(EXACT_TOLERANCE * self.value)

    def _collapse_if_narrower(self, tolerance: float) -> Self:
        is_exact = math.isfinite(tolerance) and self.high - self.low <= tolerance
        return self._replace(low=self.value, high=self.value) if is_exact else self


class StatisticsWithBounds(NamedTuple):
    """The statistics that an objective depends on, with elementwise bounds.

    Attributes:
      value: The point estimates: `ReturnStatistics` if the objective has `augments_state`, and
        otherwise `Moments`.
      low: The lower bounds, of the same type. They equal `value` if it is exact.
      high: The upper bounds, of the same type.
      episodes: The number of simulated episodes, or 0 if the statistics come from a model.
    """

    value: Statistics
    low: Statistics
    high: Statistics
    episodes: int = 0

    @classmethod
    def from_exact(cls, moments: Moments) -> Self:
        """Return `moments` with bounds of zero width."""
        return cls(moments, moments, moments)

    @classmethod
    def from_bounds(
        cls, value: Sequence[float], low: Sequence[float], high: Sequence[float]
    ) -> Self:
        """Return a model's (mean, variance) with guaranteed bounds, collapsed if they are exact."""
        mean, variance = (
            IntervalEstimate(*map(float, entries)) for entries in zip(value, low, high, strict=True)
        )
        return cls.from_intervals(
            mean.collapse_if_exact(variance.value**0.5),
            variance.collapse_square_if_exact(mean.value),
        )

    @classmethod
    def from_intervals(
        cls,
        mean: IntervalEstimate | np.ndarray,
        variance: IntervalEstimate | np.ndarray,
        episodes: int = 0,
    ) -> Self:
        """Combine the (value, low, high) of the mean with that of the variance."""
        value, low, high = map(Moments, np.array(mean), np.array(variance))
        return cls(value, low, high, episodes)

    def get_interval(self, name: str) -> IntervalEstimate:
        """Return the estimate of the moment `name`, which is "mean" or "variance"."""
        return IntervalEstimate(
            *(float(getattr(statistics, name)) for statistics in (self.value, self.low, self.high))
        )


def build_nan_statistics(objective: Objective | None) -> StatisticsWithBounds:
    """Return the placeholder statistics of a policy whose return could not be evaluated."""
    mean, variance = np.full(2, np.nan)
    statistics: Statistics = Moments(mean, variance)
    if objective is not None and objective.augments_state:
        signed_measures = np.full(1 + len(objective.constraints), np.nan)
        cost_count = len(objective.cost_constraints)
        cost_stds = np.full(cost_count, np.nan) if cost_count else None
        statistics = ReturnStatistics(mean, variance, signed_measures, cost_stds)
    return StatisticsWithBounds(statistics, statistics, statistics, episodes=1)


class ReturnDistribution(abc.ABC):
    """The distribution of a policy's return, as `jaxrisk.distribution` computes it.

    It comes either from a known model, and then its estimates have guaranteed bounds, or from
    simulated episodes, and then they have 95% confidence intervals.

    Attributes:
      distribution: A discrete approximation with ascending values, for plots. It has no error
        bounds: use `measure` and `quantile` for those.
      episodes: The number of simulated episodes, or 0 if the distribution comes from a model.
    """

    distribution: Distribution
    episodes: int = 0

    def quantile(self, probability: float) -> IntervalEstimate:
        """Estimate the value at risk: the smallest x with P(return ≤ x) ≥ `probability`.

        Args:
          probability: The fraction of lowest returns, in (0, 1].

        Returns:
          The quantile and its bounds.

        Raises:
          InputError: If `probability` is out of range.
        """
        return self._estimate_quantile(validate_value("probability", PositiveFraction, probability))

    def measure(self, measure: Measure) -> IntervalEstimate:
        """Estimate one risk measure.

        Args:
          measure: A built-in or user-defined measure, such as `CVaR(0.1)`. It need not be
            registered.

        Returns:
          The measure and its bounds. For a known model, a user-defined measure has finite bounds
          only if every return can be enumerated.

        Raises:
          InputError: If a setting of `measure` is missing or out of range.
        """
        return self._estimate_measure(measure.validate())

    def measures(
        self,
        tail: float | None = None,
        aversion: float | None = None,
        level: float | None = None,
        **settings: float | None,
    ) -> dict[str, IntervalEstimate]:
        """Estimate every built-in measure whose settings are all specified.

        The mean, the variance and the semivariance need no setting.

        Args:
          tail: The fraction of lowest returns. It adds "var" (the quantile), "cvar" and "evar".
          aversion: The risk aversion β of the entropic risk. It adds "entropic".
          level: A threshold on the return. It adds "chance", the probability of a lower return.
          **settings: The settings of measures that were added with `register_measure`. Such a
            measure is included only if one of them is its own. `measure` evaluates any other.

        Returns:
          The estimates, by the names of the measures.

        Raises:
          InputError: If a setting is unknown or out of range.
        """
        custom_names = settings.keys()
        settings = {"tail": tail, "aversion": aversion, "level": level, **settings}
        settings = {name: value for name, value in settings.items() if value is not None}
        configure(TailGoal(), settings)  # Validates the names and the ranges.
        estimates = {} if tail is None else {"var": self.quantile(tail)}
        for name, cls in MEASURES.items():
            field_names = {field.name for field in cls.list_fields()}
            if field_names <= settings.keys() and (cls.is_built_in() or field_names & custom_names):
                estimates[name] = self.measure(make_measure(name, settings))
        return estimates

    def histogram(
        self, bins: int, included_values: Iterable[float] = ()
    ) -> tuple[np.ndarray, np.ndarray]:
        """Compute a histogram that spans the quantiles from 0.0001 to 0.9999.

        Args:
          bins: The number of bins of equal width; at least 2.
          included_values: Other values that the range must cover, such as markers in a plot.

        Returns:
          The probability of every bin, shape [bins], and the bin edges, shape [bins + 1].
        """
        values, probabilities = self.distribution
        covered_values = [
            self.distribution.quantile(HISTOGRAM_TAIL),
            self.distribution.quantile(1 - HISTOGRAM_TAIL),
            *included_values,
        ]
        low = min(covered_values)
        high = max(covered_values)
        span = high - low or 1e-6 * abs(low) or 1  # A constant return needs a nonzero span too.
        # The padding centers the outer bins on `low` and `high`.
        padding = span / (2 * bins - 2)
        edges = np.linspace(low - padding, high + padding, bins + 1)
        return np.histogram(values, edges, weights=probabilities)

    def estimate_statistics(self, objective: Objective | None = None) -> StatisticsWithBounds:
        """Estimate the statistics that an objective is a function of.

        Args:
          objective: The objective. With None, only the mean and the variance are estimated.

        Returns:
          A named tuple of `value`, `low`, `high` and `episodes`. The first three have the fields
          `mean` and `variance`, and also `signed_measures` if `objective.augments_state`.
        """
        measures = objective.measures if objective is not None and objective.augments_state else []
        # Tail measures are estimated before the moments, which their pass over a model also yields.
        signed = np.array([measure.sign * np.array(self.measure(measure)) for measure in measures])
        moments = StatisticsWithBounds.from_intervals(
            self.measure(Mean()), self.measure(Variance()), self.episodes
        )
        if not measures:
            return moments
        signed_bounds = signed[:, 1:]  # A negative sign swaps the two bounds.
        return StatisticsWithBounds(
            ReturnStatistics(moments.value.mean, moments.value.variance, signed[:, 0]),
            ReturnStatistics(moments.low.mean, moments.low.variance, signed_bounds.min(axis=1)),
            ReturnStatistics(moments.high.mean, moments.high.variance, signed_bounds.max(axis=1)),
            self.episodes,
        )

    @abc.abstractmethod
    def _estimate_measure(self, measure: Measure) -> IntervalEstimate: ...

    @abc.abstractmethod
    def _estimate_quantile(self, probability: float) -> IntervalEstimate: ...
