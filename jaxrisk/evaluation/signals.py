"""Combines the evaluations of the return and of the costs into an objective's statistics."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from jaxrisk.core.cost_names import resolve_cost_name
from jaxrisk.envs.protocol import get_cost_names
from jaxrisk.envs.signals import select_cost
from jaxrisk.evaluation.returns import StatisticsWithBounds
from jaxrisk.objectives import Objective, ReturnStatistics
from jaxrisk.policies.spec import PolicySpec

SignalEstimator: TypeAlias = Callable[[str | None, Objective], StatisticsWithBounds]
"""Evaluates an objective without costs on one signal: a negated cost, or for None the reward."""


def select_cost_spec(spec: PolicySpec, name: str) -> PolicySpec:
    """Return a spec with the same episodes as `spec`, whose return is the cost `name`, negated."""
    name = resolve_cost_name(name, get_cost_names(spec.problem))
    return spec._replace(problem=select_cost(spec.problem, name))


def estimate_with_costs(objective: Objective, estimate: SignalEstimator) -> StatisticsWithBounds:
    """Return the statistics of an objective that has cost constraints, one signal at a time."""
    signals = [None, *(constraint.signal for constraint in objective.cost_constraints)]
    terms = [objective.remove_costs()]
    terms += [Objective(constraint.measure) for constraint in objective.cost_constraints]
    counts = [len(objective.measures), *(1 for _ in objective.cost_constraints)]
    results = list(map(estimate, signals, terms))
    signed: np.ndarray = np.hstack(
        [
            [term.list_signed_measures(point)[:count] for point in result[:3]]
            for term, count, result in zip(terms, counts, results, strict=True)
        ]
    )
    signed[1:] = np.sort(signed[1:], axis=0)  # A negative sign swaps the two bounds.
    cost_stds = np.sqrt([result.value.variance for result in results[1:]])
    value, low, high = (
        ReturnStatistics(point.mean, point.variance, signed_measures, cost_stds)
        for point, signed_measures in zip(results[0][:3], signed, strict=True)
    )
    return StatisticsWithBounds(value, low, high, max(result.episodes for result in results))
