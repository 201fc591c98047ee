"""Proves an upper bound on the objective of every policy that satisfies the constraints.

Leaving a constraint out, or replacing it by one that it implies, can only raise the bound. Each
kind of constraint therefore narrows the range of the mean by itself, and the objective is then
bounded within that range. docs/guarantees.md states when the result is tight.
"""

import functools
import math

import numpy as np

from jaxrisk.core.moments import Moments
from jaxrisk.core.precision import EXACT_TOLERANCE
from jaxrisk.envs.horizon import KnownModel
from jaxrisk.evaluation.returns import IntervalEstimate, StatisticsWithBounds
from jaxrisk.measures import Chance, CVaR, Entropic, EVaR, Mean, Semivariance, Variance
from jaxrisk.objectives import Objective
from jaxrisk.objectives.moment_measures import PenalizedMean, Sharpe
from jaxrisk.planning.cost_program import CostProgram
from jaxrisk.planning.risk_frontiers import CVaRFrontier, Reference, VarianceFrontier
from jaxrisk.planning.utility_bounds import UtilityBounds

DEFAULT_WORK = 2e8
THOROUGH_WORK = 4e9
"""The budget of a lattice in stages × outcomes × points, at about 10⁹ a second. The second is for
`policy_class="history"`."""
AT_MOST_MEAN = Mean, CVaR, EVaR, Entropic
"""The measures that never exceed the mean."""


class OptimumBounds:
    """Bounds objectives on one known model, and reuses its dynamic programs across them.

    Args:
      max_mean: An upper bound on the mean of every policy, which may be infinite.
      neutral_variance: The variance of the risk-neutral optimum.
      work: `DEFAULT_WORK` or `THOROUGH_WORK`.
    """

    def __init__(
        self, problem: KnownModel, max_mean: float, neutral_variance: float, work: float
    ) -> None:
        self._problem = problem
        self._max_mean = max_mean
        self._neutral_variance = neutral_variance
        self._work = work
        self._has_lattice = math.isfinite(max_mean + neutral_variance) and not problem.average
        self._cvar_frontiers: dict[float, CVaRFrontier] = {}
        self._cost_programs: dict[tuple[str, ...], CostProgram] = {}

    def get_cost_program(self, objective: Objective) -> CostProgram:
        """Return the linear program for the expected costs that `objective` constrains."""
        names = tuple(constraint.cost_key.cost_name for constraint in objective.cost_constraints)
        if names not in self._cost_programs:
            self._cost_programs[names] = CostProgram(self._problem, names)
        return self._cost_programs[names]

    def find_variance_target(self, objective: Objective) -> float | None:
        """Return a y for which minimizing E (return − y)² solves an objective of the two moments.

        The result is None for any other objective, or if no bound can be computed.
        """
        settings = objective.settings
        is_of_moments = [type(measure) for measure in objective.measures] in (
            [Mean, Variance],
            [Variance, Mean],
            [Variance],
        )
        if not (is_of_moments and self._has_lattice) or objective.cost_constraints:
            return None
        min_mean, max_variance = (
            default if settings[key] is None else settings[key]
            for key, default in (("min_mean", -math.inf), ("max_variance", math.inf))
        )
        # No policy is known yet, so this stands in for a typical solution.
        guess = Moments(
            self._max_mean - self._neutral_variance**0.5,
            min(max_variance, self._neutral_variance / 2),
        )
        bound, anchor = self._variance_frontier.maximize(
            Objective(objective.measure).compute_value,
            (min_mean, self._max_mean),
            max_variance,
            Reference(self._max_mean, self._neutral_variance, guess),
        )
        return anchor if math.isfinite(bound) else None

    def bound_objective(
        self, objective: Objective, statistics: StatisticsWithBounds, multipliers: np.ndarray
    ) -> float:
        """Return the bound on `objective.compute_value`, or −∞ if no policy is feasible.

        Args:
          statistics: Those of the best policy found, which guide the discretization.
          multipliers: Estimates of the constraints' multipliers, or NaN where there is none.
        """
        estimate = statistics.value
        reference = Reference(self._max_mean, self._neutral_variance, Moments(*estimate[:2]))
        # These are the signed bounds after the tolerance of `feasible`.
        minimums = [
            float(constraint.compute_min_feasible(estimate.mean))
            for constraint in objective.constraints
        ]
        return_count = len(objective.return_constraints)
        max_mean = self._max_mean
        if objective.cost_constraints:  # A cost's mean is at most its CVaR.
            cost_bounds = -np.array(minimums[return_count:])
            max_mean = min(max_mean, self.get_cost_program(objective).bound_mean(cost_bounds))
        measure = objective.measure
        if type(measure) in AT_MOST_MEAN and attains_bound(objective, statistics, max_mean):
            return max_mean

        min_mean = -math.inf
        max_variance = math.inf
        mean_multiplier = 0.0
        terms = zip(objective.measures[1:], minimums, multipliers, strict=False)
        for constrained, minimum, multiplier in terms:
            if type(constrained) in AT_MOST_MEAN and minimum > min_mean:
                min_mean = minimum
                mean_multiplier = multiplier
            if type(constrained) is Variance:
                max_variance = min(max_variance, -minimum)
            elif type(constrained) is Entropic and self._bound_entropic(constrained) < minimum:
                return -math.inf
            elif type(constrained) in (CVaR, EVaR) and self._has_lattice:  # EVaR ≤ CVaR.
                frontier = self._get_cvar_frontier(constrained.tail)
                max_mean = min(max_mean, frontier.bound_mean(minimum, multiplier, reference))
        if max_mean < min_mean or max_mean == -math.inf:
            return -math.inf

        is_of_moments = type(measure) in (Variance, PenalizedMean, Sharpe)
        if self._has_lattice and (is_of_moments or math.isfinite(max_variance)):
            term = Objective(measure if is_of_moments else Mean())
            bound, _ = self._variance_frontier.maximize(
                term.compute_value, (min_mean, max_mean), max_variance, reference
            )
            if is_of_moments or bound == -math.inf:
                return bound
            max_mean = bound
        if isinstance(measure, CVaR | EVaR) and measure.is_built_in() and self._has_lattice:
            value = float(objective.compute_value(estimate))
            frontier = self._get_cvar_frontier(measure.tail)
            return min(max_mean, frontier.bound_cvar(min_mean, mean_multiplier, value, reference))
        if type(measure) is Entropic:
            return min(max_mean, self._bound_entropic(measure))
        if type(measure) in (*AT_MOST_MEAN, PenalizedMean):
            return max_mean
        return 0.0 if type(measure) in (Variance, Semivariance, Chance) else math.inf

    @functools.cached_property
    def _utility_bounds(self) -> UtilityBounds:
        return UtilityBounds(self._problem)

    @functools.cached_property
    def _variance_frontier(self) -> VarianceFrontier:
        return VarianceFrontier(self._utility_bounds, self._work)

    def _get_cvar_frontier(self, tail: float) -> CVaRFrontier:
        frontier = CVaRFrontier(self._utility_bounds, tail, self._work)
        return self._cvar_frontiers.setdefault(tail, frontier)

    def _bound_entropic(self, measure: Entropic) -> float:
        if not (self._has_lattice and self._utility_bounds.is_bounded):
            return math.inf
        return self._utility_bounds.bound_entropic(measure.aversion)


def attains_bound(
    objective: Objective, statistics: StatisticsWithBounds, bound: float | None
) -> bool:
    """Return whether a policy is feasible, and its objective is provably as good as `bound`."""
    value, low, high, episodes = statistics
    if episodes or bound is None or not (objective.is_feasible(low, high) and math.isfinite(bound)):
        return False
    lowest = float(min(map(objective.compute_value, (low, high))))
    estimate = float(objective.compute_value(value))
    gap = IntervalEstimate.from_bounds(estimate, min(lowest, bound), bound)
    gap = gap.collapse_if_exact(float(value.variance) ** (objective.measure.power / 2))
    return gap.low == gap.high or bound - lowest <= EXACT_TOLERANCE * abs(estimate)
