"""Components of a return distribution: disjoint sets of paths, with bounds on their integrals.

The built-in measures reduce to a few expectations: the first two moments, the shortfall
E (x − G)₊ = E max(x − G, 0) of the return G below a threshold x, and the probability of falling
below a level. An expectation is the sum of the components' integrals, so every component can use a
different method to bound its term.
"""

import abc
import dataclasses

import numpy as np

from jaxrisk.evaluation.atoms import PropagationResult
from jaxrisk.evaluation.convexity import Bounds, bound_chord_slopes, bound_jensen_gap
from jaxrisk.evaluation.enumeration import Paths
from jaxrisk.planning.compensated import EPSILON

TIE_TOLERANCE = 1e-12
"""A return counts as equal to a level only if their relative difference is at most this value."""
PROPAGATION_ROUNDING = 1e-11
"""Bounds the relative rounding error of the masses after a pass over a grid."""


class Component(abc.ABC):
    """A subset of a policy's paths. Integrals are over those paths, weighted by probability."""

    mass: float
    """The total probability of the paths."""

    @abc.abstractmethod
    def bound_shortfall(self, thresholds: np.ndarray, center: float) -> Bounds:
        """Bound the integral of (x − G)₊.

        Args:
          thresholds: The values of x, in ascending order.
          center: The argument of later calls to `bound_moments`, so that one pass can serve both.
        """

    @abc.abstractmethod
    def bound_moments(self, center: float) -> Bounds:
        """Bound the integrals of G − c, (G − c)² and (c − G)₊², where c is `center`."""

    def bound_cdf(self, thresholds: np.ndarray, center: float) -> Bounds:
        """Return a lower bound on P(G ≤ x) and an upper bound on P(G < x), for each threshold x.

        Both are slopes of the shortfall, which is convex, so its chords bound them.
        """
        left, right = bound_chord_slopes(thresholds, self.bound_shortfall(thresholds, center))
        return Bounds(np.clip(left, 0, self.mass), np.clip(right, 0, self.mass))

    def bound_probability_below(
        self, level: float, thresholds: np.ndarray, center: float
    ) -> Bounds:
        """Bound P(G < `level`). `thresholds` must contain `level` and values around it."""
        low, high = self.bound_cdf(thresholds, center)
        index = thresholds.searchsorted(level)
        return Bounds(low[index], high[index])


@dataclasses.dataclass
class KnownReturns(Component):
    """Paths whose returns are known up to rounding, after an enumeration of `step_count` steps."""

    paths: Paths
    step_count: int

    def __post_init__(self) -> None:
        self.mass = float(self.paths.mass.sum())
        # One rounding error for each term, 4 for each step behind a mass, and a margin of 8.
        self.sum_rounding = EPSILON * (len(self.paths.mass) + 4 * self.step_count + 8)
        """Bounds the relative error of a sum of nonnegative terms weighted by the masses."""

    def bound_shortfall(self, thresholds: np.ndarray, center: float) -> Bounds:
        _, low, high, mass = self.paths
        return Bounds(
            compute_shortfall(high, mass, thresholds) * (1 - self.sum_rounding),
            compute_shortfall(low, mass, thresholds) * (1 + self.sum_rounding),
        )

    def bound_moments(self, center: float) -> Bounds:
        _, low, high, mass = self.paths
        min_deviation = low - center
        max_deviation = high - center
        nearest = np.clip(0, min_deviation, max_deviation)
        farthest = np.maximum(-min_deviation, max_deviation)
        integrands = np.array(
            [
                [min_deviation, nearest**2, np.minimum(max_deviation, 0) ** 2],
                [max_deviation, farthest**2, np.minimum(min_deviation, 0) ** 2],
            ]
        )
        lower, upper = integrands @ mass
        rounding = self.sum_rounding * (np.abs(integrands[1]) @ mass)
        return Bounds(lower - rounding, upper + rounding)

    def bound_cdf(self, thresholds: np.ndarray, center: float) -> Bounds:
        _, low, high, mass = self.paths
        return Bounds(
            _sum_masses_below(high, mass, np.nextafter(thresholds, np.inf)),
            _sum_masses_below(low, mass, thresholds),
        )

    def bound_probability_below(
        self, level: float, thresholds: np.ndarray, center: float
    ) -> Bounds:
        """Bound P(G < `level`). A return that equals `level` up to rounding is not below it."""
        _, low, high, mass = self.paths
        is_near = np.abs(self.paths.round_returns() - level) <= TIE_TOLERANCE * abs(level)
        is_tie = is_near & (high >= level - EPSILON * abs(level))
        return Bounds(mass[(high < level) & ~is_tie].sum(), mass[(low < level) & ~is_tie].sum())


@dataclasses.dataclass
class ConvexOrderBounds(Component):
    """Paths whose return lies between `contracted` and `dilated` in the convex order."""

    contracted: PropagationResult
    dilated: PropagationResult

    def __post_init__(self) -> None:
        self.mass = float(self.contracted.masses.sum()) * (1 + PROPAGATION_ROUNDING)
        self._error = max(self.contracted.error, self.dilated.error)

    def bound_shortfall(self, thresholds: np.ndarray, center: float) -> Bounds:
        values, masses, variance, _ = self.dilated
        truncation_error = [
            masses @ bound_jensen_gap(values - threshold, variance) for threshold in thresholds
        ]
        low = compute_shortfall(self.contracted.values, self.contracted.masses, thresholds)
        high = compute_shortfall(values, masses, thresholds) + truncation_error
        error = self._error * self.mass**0.5 + PROPAGATION_ROUNDING * high
        return Bounds(np.maximum(low - error, 0), high + error)

    def bound_moments(self, center: float) -> Bounds:
        def integrate_moments(atoms: PropagationResult) -> np.ndarray:
            return np.array(compute_moment_integrands(atoms.values - center)) @ atoms.masses

        low = integrate_moments(self.contracted)
        remainder_variance = self.dilated.masses @ self.dilated.remainder_variance
        high_squares = integrate_moments(self.dilated)[1:] + remainder_variance
        error = self._error + PROPAGATION_ROUNDING * high_squares[0] ** 0.5
        mean_error = error * self.mass**0.5
        return Bounds(
            np.append(low[0] - mean_error, np.maximum(np.sqrt(low[1:]) - error, 0) ** 2),
            np.append(low[0] + mean_error, (np.sqrt(high_squares) + error) ** 2),
        )


def compute_moment_integrands(deviation: np.ndarray) -> list[np.ndarray]:
    """Return the three integrands of `Component.bound_moments`, where `deviation` is G − c."""
    return [deviation, deviation**2, np.minimum(deviation, 0) ** 2]


def compute_shortfall(values: np.ndarray, masses: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Return Σ masses · (x − values)₊ for each threshold x, from sums of nonnegative terms."""
    order = np.argsort(values, kind="stable")
    values = values[order]
    cumulative_mass = masses[order].cumsum()
    value_shortfalls = np.append(0, np.cumsum(np.diff(values) * cumulative_mass[:-1]))
    index = np.maximum(values.searchsorted(thresholds) - 1, 0)
    excess = np.maximum(thresholds - values[index], 0)
    return value_shortfalls[index] + cumulative_mass[index] * excess


def _sum_masses_below(values: np.ndarray, masses: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    order = np.argsort(values, kind="stable")
    return np.append(0, masses[order].cumsum())[values[order].searchsorted(thresholds)]
