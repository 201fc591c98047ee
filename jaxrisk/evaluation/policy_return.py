"""The return of one policy on a known model: an estimate, and the components that bound it.

Paths are enumerated exactly while they are few (`enumeration`). The unfinished ones are propagated
on a grid (`atoms`), which gives the estimate and, for a Markov policy, the bounds. A policy that
depends on the accumulated return is bounded by backward induction instead (`adaptive_bounds`). The
worst case and the entropic risk have separate recursions (`remainder_bounds`).
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from jaxrisk.core.moments import Moments
from jaxrisk.envs.model import Model
from jaxrisk.evaluation.adaptive_bounds import AdaptiveBounds
from jaxrisk.evaluation.atoms import MAX_CELL_DENSITY, AtomPropagator, Grid, PropagationResult
from jaxrisk.evaluation.components import Component, ConvexOrderBounds, KnownReturns
from jaxrisk.evaluation.decision_process import DecisionProcess
from jaxrisk.evaluation.enumeration import enumerate_paths
from jaxrisk.evaluation.remainder_bounds import RemainderBounds
from jaxrisk.measures import Distribution
from jaxrisk.planning.bounded_moments import bound_start_moments
from jaxrisk.planning.compensated import EPSILON
from jaxrisk.planning.entropic_bounds import bound_atom_entropic
from jaxrisk.policies.adaptive import AdaptivePolicy
from jaxrisk.policies.tabular import TabularPolicy

ENUMERATION_WORK_FRACTION = 0.05
INDUCTION_WORK_FRACTION = 0.25
"""Enumeration and induction may expand these fractions of the outcomes of a pass over the grid,
since each of their outcomes costs more."""
MAX_GRID_REFINEMENTS = 4
MAX_CENTER_SHIFT = 0.1
"""Bounds on the moments are reused for a center within this many standard deviations."""
OUTLIER_RATIO = 30.0
"""A scale is attributed to outliers if it is this many times that of the lower half of the mass."""


class PolicyReturn:
    """The return of a policy that is not a mixture.

    Args:
      model: The known model.
      policy: A tabular policy, or one component of an adaptive policy.
      work: The approximate number of outcomes that a pass over the grid may expand.
      allows_coarse: If false, raise `TooLargeError` as soon as `work` requires a grid so coarse
        that `distribution` would understate the risk, or that its bounds would be very wide.
      induction_factor: A factor on the work of an adaptive policy's bounds, whose width is
        inversely proportional to it.

    Attributes:
      distribution: An estimate of the return distribution.
      is_enumerated: Whether the paths that the enumeration did not finish have negligible weight.
      is_adaptive: Whether the actions on those paths still depend on the accumulated return.
    """

    def __init__(
        self,
        model: Model,
        policy: TabularPolicy | AdaptivePolicy,
        work: float,
        allows_coarse: bool = True,
        induction_factor: float = 1.0,
    ) -> None:
        self._process = DecisionProcess(model, policy)
        self._remainder_bounds = RemainderBounds(self._process)
        self._work = work
        self._allows_coarse = allows_coarse
        self._induction_work = induction_factor * INDUCTION_WORK_FRACTION * work
        enumeration = enumerate_paths(self._process, ENUMERATION_WORK_FRACTION * work)
        self._finished = enumeration.finished
        self._frontier = enumeration.frontier
        self._time = enumeration.time
        self._has_frontier = len(self._frontier.state) > 0
        self.is_enumerated = enumeration.is_complete
        self.is_adaptive = bool(self._process.is_adaptive(self._time)[self._frontier.state].any())
        self._entropic_cache: dict[tuple[float, int], tuple[float, float]] = {}
        self._moment_cache: tuple[float, np.ndarray] | None = None
        self._grid = self._choose_initial_grid()
        self._contracted: PropagationResult | None = None
        terms = [Distribution(self._finished.round_returns(), self._finished.mass)]
        if self._has_frontier:
            self._contracted = self._contract_and_refine_grid()
            terms.append(Distribution(self._contracted.values, self._contracted.masses))
        self.distribution = mix_distributions(terms, np.ones(len(terms)))

    @functools.cached_property
    def components(self) -> list[Component]:
        """Disjoint components that together contain all paths."""
        components: list[Component] = []
        if len(self._finished.state):
            components.append(KnownReturns(self._finished, self._time))
        if self.is_adaptive:
            components.append(
                AdaptiveBounds(
                    self._process,
                    self._frontier,
                    self._time,
                    self._grid,
                    self._induction_work,
                    self._allows_coarse,
                )
            )
        elif self._contracted is not None:
            dilated = self._propagate_frontier(dilate=True)
            components.append(ConvexOrderBounds(self._contracted, dilated))
        return components

    @functools.cached_property
    def markov_moments(self) -> tuple[Moments, ...] | None:
        """The moments and their lower and upper bounds, or None if the policy is ever adaptive."""
        process = self._process
        if process.is_adaptive(0)[process.start.next_state].any():
            return None
        return bound_start_moments(process.model.problem, process.reference_policy)

    @functools.cached_property
    def min_frontier_return(self) -> float:
        """A lower bound on the return of every path that the enumeration did not finish."""
        if not self._has_frontier:
            return math.inf
        remainder = self._remainder_bounds.bound_worst_case(self._time)[self._frontier.state]
        return float((self._frontier.accumulated_return + remainder).min())

    @property
    def min_return(self) -> float:
        """A lower bound on the return of every path."""
        return float(self._finished.low.min(initial=self.min_frontier_return))

    def bound_component_moments(self, center: float) -> np.ndarray:
        """Return the lower and upper bounds on E (G − center) and E (G − center)², shape [2, 2].

        The result for a nearby center is shifted, which spares every new mixture an induction.
        """
        max_shift = MAX_CENTER_SHIFT * self.distribution.std if self.is_adaptive else 0
        if self._moment_cache is None or abs(self._moment_cache[0] - center) > max_shift:
            terms = [component.bound_moments(center) for component in self.components]
            self._moment_cache = center, np.sum(terms, axis=0)[:, :2]
        cached_center, bounds = self._moment_cache
        shift = cached_center - center
        if not shift:
            return bounds
        deviations, squares = bounds.T
        rounding = 8 * EPSILON * np.array([-1, 1])
        squares = (
            squares
            + np.sort(2 * shift * deviations)
            + shift**2
            + rounding * (squares[1] + shift**2)
        )
        return np.column_stack([deviations + shift + rounding * abs(shift), squares])

    def bound_entropic(self, aversion: float, max_steps: int) -> tuple[float, float]:
        """Bound the entropic risk, by a recursion over at most `max_steps` discounted steps."""
        key = (aversion, max_steps)
        if key not in self._entropic_cache:
            self._entropic_cache[key] = self._compute_entropic_bounds(aversion, max_steps)
        return self._entropic_cache[key]

    def _compute_entropic_bounds(self, aversion: float, max_steps: int) -> tuple[float, float]:
        finished = self._finished
        frontier = self._frontier
        if not self._has_frontier:
            return bound_atom_entropic(finished.low, finished.high, finished.mass, aversion)
        tolerance = float(self.distribution.std) or self._grid.scale
        # The target width of the bounds, relative to the return's scale, is an empirical choice.
        tolerance *= 1e-12 if self.is_enumerated else 1e-7
        remainder = self._remainder_bounds
        for end_time in remainder.list_truncation_times(self._time, aversion, tolerance, max_steps):
            remainder_low, remainder_high = remainder.bound_entropic(self._time, end_time, aversion)
            low, high = bound_atom_entropic(
                np.append(finished.low, frontier.low + remainder_low[frontier.state]),
                np.append(finished.high, frontier.high + remainder_high[frontier.state]),
                np.append(finished.mass, frontier.mass),
                aversion,
            )
            if high - low <= tolerance + 1e-13 * abs(high):
                break
        return low, high

    def _choose_initial_grid(self) -> Grid:
        """Return a grid with the mean and the standard deviation of the frontier's returns."""
        if not self._has_frontier:
            return Grid(0.0, 1.0)
        frontier = self._frontier
        process = self._process
        remainder = process.get_reference_remainder(self._time)
        totals = frontier.accumulated_return + remainder.mean[frontier.state]
        weights = frontier.mass / frontier.mass.sum()
        center = weights @ totals
        variance = np.nan_to_num(remainder.variance[frontier.state], posinf=0)
        scale = math.sqrt(weights @ ((totals - center) ** 2 + variance))
        min_scale = 1e-13 * abs(center)  # A smaller scale is mostly rounding error.
        if not scale > min_scale:
            rewards = np.abs(process.support.reward) + np.sqrt(process.support.noise_variance)
            scale = min_scale + np.median(rewards[rewards > 0]) * process.discount**self._time
        return Grid(float(center), max(float(scale), 1e-100))

    def _contract_and_refine_grid(self) -> PropagationResult:
        """Run the contracting pass, and repeat it on a finer grid while outliers set the scale."""
        for _ in range(MAX_GRID_REFINEMENTS):
            contracted = self._propagate_frontier(dilate=False)
            robust_grid = fit_robust_grid(Distribution(contracted.values, contracted.masses))
            scale = max(robust_grid.scale, self._grid.scale / MAX_CELL_DENSITY)
            is_resolved = OUTLIER_RATIO * scale > self._grid.scale or self.is_enumerated
            if is_resolved or scale < 1e-12 * abs(robust_grid.center):
                break
            if robust_grid.scale == 0 and robust_grid.center == self._grid.center:
                break
            self._grid = Grid(robust_grid.center, scale)
        return contracted

    def _propagate_frontier(self, dilate: bool) -> PropagationResult:
        allows_coarse = dilate or self._allows_coarse
        propagator = AtomPropagator(self._process, self._grid, dilate, self._work, allows_coarse)
        return propagator.propagate(self._frontier, self._time, truncate=self.is_enumerated)


def fit_robust_grid(returns: Distribution) -> Grid:
    """Return a center and a scale from the lower half, unaffected by outliers and large gains."""
    low, center, median = (float(returns.quantile(level)) for level in (0.01, 0.25, 0.5))
    return Grid(center, median - low)


def mix_distributions(distributions: Sequence[Distribution], weights: np.ndarray) -> Distribution:
    """Return the weighted sum of `distributions`, with distinct values in ascending order."""
    values = []
    masses = []
    for distribution, weight in zip(distributions, weights, strict=True):
        if weight > 0:
            values.append(distribution.values)
            masses.append(weight * distribution.probabilities)
    distinct_values, index = np.unique(np.concatenate(values), return_inverse=True)
    return Distribution(distinct_values, np.bincount(index, np.concatenate(masses)))
