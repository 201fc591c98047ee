"""Solves an objective from a log: half of the rows choose the policy, and the others judge it."""

import dataclasses
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxrisk.core.concurrency import map_in_threads
from jaxrisk.envs.log import TransitionLog
from jaxrisk.envs.model import Model
from jaxrisk.envs.posterior import ModelPosterior
from jaxrisk.evaluation.costs import estimate_costs
from jaxrisk.evaluation.logs import LogEvaluation
from jaxrisk.evaluation.returns import StatisticsWithBounds
from jaxrisk.objectives import Objective
from jaxrisk.solvers.session import compute_reported_measures, get_cost_tail
from jaxrisk.solvers.solution import Solution

MARGIN_FACTOR = 2.5
"""The margin inside a bound, in half-widths of its interval. One covers the held-out interval, and
the rest the difference between the two halves."""


def solve_from_log(
    log: TransitionLog,
    objective: Objective,
    measure_settings: Mapping[str, Any],
    seed: int,
    solve_model: Callable[[Model, Objective], Solution],
) -> Solution:
    """Return the solution that `solve_model` finds, with statistics from rows that it never saw."""
    training, held_out = ModelPosterior.from_halves(log, seed)
    model = training.build_pessimistic_model()
    solution = solve_model(model, objective)
    if objective.is_constrained:
        evaluation = LogEvaluation(
            training.estimate, solution.policy, objective, seed, 1, posterior=training
        )
        tightened = _tighten_bounds(
            objective, evaluation.statistics._replace(value=solution.statistics.value)
        )
        if not tightened.is_feasible(solution.statistics.value):
            solution = solve_model(model, tightened)

    evaluation = LogEvaluation(
        held_out.estimate, solution.policy, objective, seed, posterior=held_out
    )
    # The reward and the costs have separate samplers, which can compile at the same time.
    tasks = [
        lambda: compute_reported_measures(evaluation, measure_settings),
        lambda: estimate_costs(evaluation, get_cost_tail(objective, measure_settings)),
    ]
    results: list[Any] = map_in_threads(operator.call, tasks)
    (returns, measures), (costs, _) = results
    neutral_statistics = solution.neutral_statistics
    if solution.neutral_policy is not None:
        neutral = LogEvaluation(
            held_out.estimate, solution.neutral_policy, seed=seed, posterior=held_out
        )
        neutral_statistics = neutral.statistics
    return dataclasses.replace(
        solution,
        risk=objective,
        statistics=evaluation.statistics,
        neutral_statistics=neutral_statistics,
        returns=returns,
        measures=measures,
        costs=costs,
    )


def _tighten_bounds(objective: Objective, statistics: StatisticsWithBounds) -> Objective:
    """Move every bound inward by `MARGIN_FACTOR` times the distance to its interval's worse end."""
    values, *ends = (objective.list_signed_measures(point)[1:] for point in statistics[:3])
    widths = np.nan_to_num(values - np.min(ends, axis=0), posinf=0).clip(min=0)
    constraints = []
    for constraint, value, width in zip(objective.constraints, values, widths, strict=True):
        bound = constraint.bound + constraint.sign * MARGIN_FACTOR * width
        if constraint.sign < 0 <= constraint.bound and value < 0:  # The bound must stay positive.
            bound = constraint.bound / (1 + width / max(-value, constraint.bound)) ** MARGIN_FACTOR
        constraints.append(dataclasses.replace(constraint, bound=float(bound)))
    return dataclasses.replace(objective, constraints=tuple(constraints))
