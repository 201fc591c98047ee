"""The rule by which every solver selects among candidate policies."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np

from jaxrisk.core.types import Numeric, Params
from jaxrisk.evaluation.returns import ReturnDistribution, StatisticsWithBounds
from jaxrisk.objectives import Objective, ReturnStatistics, Statistics
from jaxrisk.policies.trained import TrainedPolicy

TIE_TOLERANCE = 1e-15
"""Objective values within this relative difference are tied, such as two capped Sharpe ratios."""


class Candidate(NamedTuple):
    """A policy that a solver proposes.

    Attributes:
      policy: The policy.
      statistics: Its statistics, which are sampled unless the solver reads the model.
      params: The policy parameters that it was built from, or None.
      distribution: Its return distribution, or None if the solver has not computed it.
      multipliers: Its Lagrange multipliers in the measures' own units, shape [constraints], or None
        if the solver has none.
    """

    policy: TrainedPolicy
    statistics: StatisticsWithBounds
    params: Params = None
    distribution: ReturnDistribution | None = None
    multipliers: np.ndarray | None = None


def select_best(values: Numeric, violations: Numeric, means: Numeric) -> int:
    """Return the index of the best feasible candidate or, if there is none, the least infeasible.

    Args:
      values: The objective values, shape [candidates]. NaN ranks last.
      violations: How far each constraint is violated, shape [candidates, constraints]. Values of at
        most 0 are feasible. The largest violation is compared first.
      means: The mean returns, which break ties, shape [candidates].
    """
    violation_keys = np.sort(np.maximum(violations, 0), axis=-1).T
    best_value = values[np.lexsort((-values, *violation_keys))[0]]
    with np.errstate(invalid="ignore"):
        is_tied = np.abs(values - best_value) <= TIE_TOLERANCE * abs(best_value)
    tied_values = np.where(is_tied & np.isfinite(best_value), best_value, values)
    return int(np.lexsort((-np.asarray(means), -tied_values, *violation_keys))[0])


def select_by_statistics(objective: Objective, statistics: Statistics) -> int:
    """Apply `select_best` to point estimates with a leading axis over candidates."""
    # `is_feasible` allows for rounding error, which would favor slightly infeasible policies. Its
    # tolerance is therefore used only for a bound of 0.
    violations = objective.compute_max_excess(statistics)
    if objective.has_zero_bound:
        violations = np.where(objective.is_feasible(statistics), 0, violations)
    return select_best(objective.compute_value(statistics), violations[:, None], statistics.mean)


def select_by_bounds(objective: Objective, candidates: Sequence[Candidate]) -> Candidate:
    """Apply `select_best` to candidates whose constraints must hold at their lower bounds."""
    values = np.array([get_bounded_value(objective, candidate) for candidate in candidates])
    violations = np.zeros((len(candidates), len(objective.constraints)))
    for row, candidate in enumerate(candidates):
        low = cast(ReturnStatistics, candidate.statistics.low)
        minimums = [
            constraint.compute_min_feasible(low.mean) for constraint in objective.constraints
        ]
        violations[row] = np.subtract(minimums, low.signed_measures[1:])
    means = [candidate.statistics.value.mean for candidate in candidates]
    return candidates[select_best(values, violations, means)]


def get_bounded_value(objective: Objective, candidate: Candidate) -> float:
    """Return the estimated objective value, or −∞ if it has no finite lower bound."""
    estimate, low, _, _ = candidate.statistics
    has_lower_bound = objective.compute_value(low) > -np.inf
    return float(objective.compute_value(estimate)) if has_lower_bound else -np.inf


def is_candidate_feasible(objective: Objective, candidate: Candidate) -> bool:
    """Return whether the whole interval of each constrained measure satisfies its bound."""
    return bool(objective.is_feasible(candidate.statistics.low, candidate.statistics.high))
