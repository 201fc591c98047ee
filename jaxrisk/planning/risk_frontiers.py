"""Outer bounds on the pairs of a mean and a variance, or a CVaR, that any policy can have."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxrisk.core.moments import Moments
from jaxrisk.planning.compensated import EPSILON
from jaxrisk.planning.utility_bounds import Lattice, Shortfall, SquaredError, UtilityBounds

MIN_POINTS = 64
MAX_POINTS = 2**14
MAX_STAGE_VALUES = 2**24
"""The maximum of outcomes × lattice points, which bounds the memory."""
STAGE_OVERHEAD = 1e5
"""The fixed cost of a stage, in outcomes × lattice points."""
MAX_PASS_WORK = 2e9
"""A model gets no lattice if a pass on `MIN_POINTS` exceeds both this cost and its budget."""
EXTENT_STDS = 6
"""The lattice extends this many standard deviations beyond the anchors of interest."""
REACH_GROWTH = 6
MAX_REACH_STDS = 300
"""The variance's anchors exceed the highest mean by at most this many standard deviations."""
INITIAL_CELLS = 128
SPLIT_CELLS = 16
SPLIT_ROUNDS = 14
"""The search over means splits the `SPLIT_CELLS` best cells into quarters this many times."""
PLANNED_PASSES = 8
MAX_PASSES = 64
"""A constrained CVaR's lattice is sized for the first number of passes; the second is the limit."""
WEIGHT_GROWTH = 3
TARGET_GAP = 2e-4
"""The search for a multiplier ends at this gap, relative to the standard deviation."""


class Reference(NamedTuple):
    """What is known before a lattice is chosen. It affects only how tight a bound is.

    Attributes:
      max_mean: An upper bound on the mean of every policy.
      neutral_variance: The variance of the risk-neutral optimum.
      solution: The moments of the best policy found.
    """

    max_mean: float
    neutral_variance: float
    solution: Moments

    @property
    def mean_gap(self) -> float:
        return max(self.max_mean - float(self.solution.mean), 0)

    @property
    def std(self) -> float:
        return math.sqrt(max(self.neutral_variance, float(self.solution.variance))) or self.mean_gap


class VarianceFrontier:
    """Bounds the variance at every mean m by h(y) − (m − y)², where h(y) ≤ E (return − y)².

    Args:
      work: The approximate cost of one pass, in stages × outcomes × lattice points.
    """

    def __init__(self, bounds: UtilityBounds, work: float) -> None:
        self._bounds = bounds
        self._work = work
        self._anchors = np.zeros(0)
        self._min_errors = np.zeros(0)
        self._reach = 0.0

    def maximize(
        self,
        compute_value: Callable[[Moments], np.ndarray],
        means: tuple[float, float],
        max_variance: float,
        reference: Reference,
    ) -> tuple[float, float]:
        """Bound an objective of the moments.

        Args:
          compute_value: The objective, which must not fall with the mean, and must be monotone in
            the variance at every mean.
          means: The range of the mean.
          max_variance: The bound on the variance, which may be infinite.

        Returns:
          The bound, which is −∞ if no policy satisfies the constraints, and the anchor y that
          decides it. The policies that minimize E (return − y)² come close to the bound.
        """
        std = reference.std
        low = max(means[0], self._bounds.bound_min_mean())
        if low > means[1]:
            return -math.inf, math.nan
        # The best anchor exceeds the mean by half the frontier's slope, which a chord estimates.
        variance_gap = max(reference.neutral_variance - float(reference.solution.variance), 0)
        reach = variance_gap / (reference.mean_gap or math.inf)
        reach = min(max(reach, std), MAX_REACH_STDS * std)
        if not self._reach:
            self._add_anchors(reach, reference)
        while True:
            value, anchor = self._search_means(compute_value, low, means[1], max_variance, std)
            is_at_edge = anchor > reference.max_mean + self._reach
            if not is_at_edge or self._reach >= MAX_REACH_STDS * std:
                return value, anchor
            self._add_anchors(REACH_GROWTH * self._reach, reference)

    def _add_anchors(self, reach: float, reference: Reference) -> None:
        margin = EXTENT_STDS * reference.std + reference.mean_gap
        lattice = _build_lattice(self._bounds, -reach - margin, margin, self._work, subdivides=True)
        self._reach = math.inf if lattice is None else reach
        if lattice is not None:
            center, values = self._bounds.bound_utility(SquaredError(), lattice)
            self._anchors = np.append(self._anchors, center - lattice.spacing * lattice.positions)
            self._min_errors = np.append(self._min_errors, -values * lattice.spacing**2)

    @np.errstate(over="ignore", invalid="ignore")
    def _search_means(
        self,
        compute_value: Callable[[Moments], np.ndarray],
        low: float,
        high: float,
        max_variance: float,
        std: float,
    ) -> tuple[float, float]:
        """Return the objective's bound by branch and bound, and the anchor that decides it."""

        def evaluate(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
            variance, anchor = self._bound_variance(starts, ends)
            values = np.fmax(
                compute_value(Moments(ends, variance)),
                compute_value(Moments(ends, np.full_like(ends, min(max_variance, 1e300)))),
            )
            return np.stack(
                [np.where(variance > max_variance, -np.inf, values), starts, ends, anchor]
            )

        core_low = max(low, min(high - std, self._anchors.min(initial=high)))
        edges = np.unique(np.append(low, np.linspace(core_low, high, INITIAL_CELLS)))
        edges = np.resize(edges, max(len(edges), 2))
        cells = evaluate(edges[:-1], edges[1:])
        for _ in range(SPLIT_ROUNDS):
            cells = cells[:, np.argsort(-cells[0])]
            _, starts, ends, _ = cells[:, :SPLIT_CELLS]
            # An infinite cell keeps its length, so only its finite end is split off.
            edges = np.linspace(np.where(np.isfinite(starts), starts, ends - std), ends, 5)
            edges[0] = starts
            cells = np.hstack(
                [cells[:, SPLIT_CELLS:], evaluate(edges[:-1].ravel(), edges[1:].ravel())]
            )
        value, _, _, anchor = cells[:, np.argmax(cells[0])]
        return float(value + 4 * EPSILON * abs(value) if value > -np.inf else value), float(anchor)

    def _bound_variance(
        self, starts: np.ndarray, ends: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return a lower bound on the variance for every range of means, and its anchor."""
        anchors = self._anchors
        if not len(anchors):
            return np.zeros_like(ends), ends
        distance = np.maximum(anchors - starts[:, None], ends[:, None] - anchors)
        distance += 4 * EPSILON * np.abs(anchors).max()
        variance = self._min_errors * (1 - 8 * EPSILON) - distance**2 * (1 + 8 * EPSILON)
        return np.maximum(variance.max(axis=1), 0), anchors[variance.argmax(axis=1)]


class CVaRFrontier:
    """Bounds w · mean + tail · CVaR, for some weights w and every range of the quantile ν.

    The bound is the best value of w · mean − E (ν − return)₊ + tail · ν. Each range has its own
    best weight, so the result has no duality gap.

    Args:
      work: The approximate cost of one query, in stages × outcomes × lattice points.
    """

    def __init__(self, bounds: UtilityBounds, tail: float, work: float) -> None:
        self._bounds = bounds
        self._tail = tail
        self._work = work
        self._lattice: Lattice | None = None
        self._passes: dict[float, np.ndarray] = {}
        """For every weight, the bound in every range."""
        self._max_quantiles = np.zeros(0)

    def bound_mean(self, min_cvar: float, multiplier: float, reference: Reference) -> float:
        """Bound the mean subject to CVaR ≥ `min_cvar`, or return −∞ if no policy has that CVaR.

        Args:
          multiplier: The constraint's multiplier, or NaN if no feasible policy has one.
        """
        if not self._prepare(min_cvar, reference, PLANNED_PASSES):
            return math.inf

        def bound_by_range(weight: float, sums: np.ndarray) -> np.ndarray:
            slack = sums - self._tail * min_cvar + 4 * EPSILON * (abs(sums) + abs(min_cvar))
            means = slack / weight if weight else np.where(slack < 0, -np.inf, np.inf)
            return np.where(self._max_quantiles < min_cvar, -np.inf, means)

        weights = [self._tail / multiplier] if multiplier > 0 else [0.0, self._tail]
        target = -math.inf if math.isnan(multiplier) else float(reference.solution.mean)
        return self._search(bound_by_range, weights, target, reference)

    def bound_cvar(
        self, min_mean: float, multiplier: float, best_cvar: float, reference: Reference
    ) -> float:
        """Bound the CVaR subject to mean ≥ `min_mean`, which may be −∞.

        Args:
          multiplier: The multiplier of `min_mean`.
          best_cvar: The CVaR of the best policy found.
        """
        is_constrained = multiplier > 0 and math.isfinite(min_mean)
        if not self._prepare(best_cvar, reference, PLANNED_PASSES if is_constrained else 1):
            return math.inf

        def bound_by_range(weight: float, sums: np.ndarray) -> np.ndarray:
            required = weight * min_mean if weight else 0.0
            cvars = (sums - required + 4 * EPSILON * (abs(sums) + abs(required))) / self._tail
            return np.minimum(cvars, self._max_quantiles)

        weights = [self._tail * multiplier] if is_constrained else [0.0]
        target = best_cvar if is_constrained else math.inf
        return self._search(bound_by_range, weights, target, reference)

    def _prepare(self, cvar: float, reference: Reference, pass_count: int) -> bool:
        """Choose the lattice if there is none yet, and return whether one is affordable."""
        if self._lattice is None and not self._bounds.has_noise:
            margin = EXTENT_STDS * reference.std
            depth = np.clip(reference.max_mean - cvar, 0, MAX_REACH_STDS * reference.std)
            self._lattice = _build_lattice(
                self._bounds, -margin, depth + margin, self._work / pass_count, subdivides=False
            )
        return self._lattice is not None

    def _search(
        self,
        bound_by_range: Callable[[float, np.ndarray], np.ndarray],
        initial_weights: list[float],
        target: float,
        reference: Reference,
    ) -> float:
        """Add passes for the range with the highest bound, until that bound is near `target`."""
        assert self._lattice is not None
        pass_work = _estimate_pass_work(self._bounds, len(self._lattice.positions))
        pass_count = int(np.clip(self._work / pass_work, len(initial_weights), MAX_PASSES))
        pending = list(initial_weights)
        for _ in range(pass_count):
            self._add_pass(pending.pop(0), reference.max_mean)
            weights = np.array(sorted(self._passes))
            values = np.array([bound_by_range(weight, self._passes[weight]) for weight in weights])
            worst = values.min(axis=0).argmax()
            bound = float(values[:, worst].min())
            if bound <= target + TARGET_GAP * reference.std:
                break
            if not pending:
                is_positive = weights > 0
                pending.append(_choose_weight(weights[is_positive], values[is_positive, worst]))
        return bound

    def _add_pass(self, weight: float, max_mean: float) -> None:
        assert self._lattice is not None
        if weight in self._passes:
            return
        tail = self._tail
        spacing, positions = self._lattice
        center, values = self._bounds.bound_utility(Shortfall(weight), self._lattice)
        quantiles = center - spacing * positions[::-1]
        sums = weight * center + spacing * values[::-1] + tail * quantiles
        self._max_quantiles = np.concatenate([quantiles, [np.inf]])
        if spacing == self._bounds.reward_divisor:  # Every quantile is then a lattice point.
            inner = sums[1:]
        else:  # Between two points, the slope in ν is between tail − 1 and tail.
            inner = sums[:-1] + tail * np.clip(np.diff(sums) + (1 - tail) * spacing, 0, spacing)
        # Beyond the ends, the shortfall is at least 0 and at least ν − mean.
        below = weight * max_mean + tail * quantiles[0]
        above = (1 + weight) * max_mean - (1 - tail) * max(quantiles[-1], max_mean)
        rounding = 16 * EPSILON * (1 + weight) * np.abs(quantiles).max()
        self._passes[weight] = np.concatenate([[below], inner, [above]]) + rounding
        self._max_quantiles += 4 * EPSILON * np.abs(quantiles).max()


def _choose_weight(weights: np.ndarray, values: np.ndarray) -> float:
    """Return the next point of a search for the minimum of `values` over ascending `weights`."""
    index = values.argmin()
    neighbors = np.concatenate(
        [[weights[0] / WEIGHT_GROWTH**2], weights, [weights[-1] * WEIGHT_GROWTH**2]]
    )
    lower, best, upper = neighbors[index : index + 3]
    return math.sqrt(best * (lower if best / lower > upper / best else upper))


def _estimate_pass_work(bounds: UtilityBounds, point_count: int) -> float:
    return (1 + bounds.stage_count) * (bounds.outcome_count * point_count + STAGE_OVERHEAD)


def _build_lattice(
    bounds: UtilityBounds, low: float, high: float, work: float, subdivides: bool
) -> Lattice | None:
    """Return the finest lattice from `low` to `high` that `work` allows, or None if there is none.

    If the rewards have a common divisor that is no finer, the spacing divides it. It equals the
    divisor unless `subdivides`.
    """
    is_affordable = _estimate_pass_work(bounds, MIN_POINTS) <= max(work, MAX_PASS_WORK)
    if not (is_affordable and 1e-100 < high - low < 1e100 and bounds.is_bounded):
        return None
    values_per_stage = min(work / (1 + bounds.stage_count), MAX_STAGE_VALUES)
    spacing = (high - low) / np.clip(
        values_per_stage / bounds.outcome_count, MIN_POINTS, MAX_POINTS
    )
    if (divisor := bounds.reward_divisor) >= spacing:
        spacing = divisor / (divisor // spacing if subdivides else 1)
    positions = np.arange(math.floor(low / spacing), math.ceil(high / spacing) + 1)
    return Lattice(float(spacing), positions)
