"""Traces the efficient frontier: the best mean found at each level of a risk measure."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, cast

import numpy as np
from annotated_types import Ge, Le

from jaxrisk.algorithms.learner import Learner
from jaxrisk.core.cost_names import DEFAULT_COST
from jaxrisk.core.devices import prefer_host
from jaxrisk.core.errors import InputError, get_registered
from jaxrisk.core.settings import replace_fields, validate_value
from jaxrisk.envs.model import Model
from jaxrisk.envs.protocol import Problem, check_has_return, get_cost_names
from jaxrisk.measures import Mean
from jaxrisk.measures.registry import list_tail_measures, map_setting_owners
from jaxrisk.objectives import Constraint, Objective, ReturnStatistics, TailGoal, VarianceLimit
from jaxrisk.objectives.costs import COST_KEYWORDS, CostKey, flatten_cost_bounds, list_cost_labels
from jaxrisk.objectives.parse import (
    add_cost_bounds,
    apply_measure_settings,
    select_measure_settings,
    validate_measure_settings,
)
from jaxrisk.runner.trainer import Progress
from jaxrisk.solvers.budget import SearchOptions
from jaxrisk.solvers.population import NEARLY_RISKLESS_FRACTION
from jaxrisk.solvers.preparation import Restriction
from jaxrisk.solvers.selection import Candidate
from jaxrisk.solvers.session import Session
from jaxrisk.solvers.solution import Solution

EXACT_LENGTH_FACTOR = 0.55
"""Exact runs are shorter than in `solve`, since neighboring bounds exchange their best runs."""
REFINED_BOUND_COUNT = 4
"""An exact search is repeated at this many bounds, just below the largest jumps in the mean."""
EXACT_COST_RANGE = 1e4
SAMPLED_COST_RANGE = 2
"""The search for the lowest cost sets its bound this many of the cost's magnitudes below that of
the risk-neutral policy. A learner's multiplier needs a bound of the cost's own size."""
MIN_RELATIVE_GAIN = 1e-6
"""A gain in the mean below this many standard deviations does not make a new point."""


@prefer_host()
def frontier(
    model: Model | Problem,
    *,
    against: str | None = None,
    points: int = 16,
    algorithm: str | Learner | None = None,
    seeds: int | None = None,
    transitions: float | None = None,
    seed: int = 0,
    progress: Progress | None = None,
    **settings: Any,
) -> list[Solution]:
    """Return the best policies found under a range of bounds on one risk measure.

    The bounds are evenly spaced from the lowest risk found to that of the risk-neutral policy. For
    the variance, they are evenly spaced in the standard deviation.

    Args:
      model: The result of `load`, or any problem.
      against: The name of a registered measure other than the mean. By default it is the one whose
        setting is given, or else "variance". For a cost it is "cost" or "cost_NAME", followed by
        "_cvar" for its CVaR.
      points: The number of bounds, from 2 to 1,024.
      algorithm: As for `solve`.
      seeds: The number of initial runs for each bound. If None, it depends on the problem's size.
      transitions: As for `solve`.
      seed: As for `solve`.
      progress: As for `solve`.
      **settings: Settings of measures, such as `tail`, `aversion` and `level`; and `max_cost` and
        `max_cost_cvar`, whose constraints hold at every point.

    Returns:
      At most `points` solutions in order of increasing risk, none of which dominates another.

    Raises:
      InputError: If an argument is invalid, or for any reason that `solve` raises it.
    """
    model = Model.from_problem(model)
    point_count = validate_point_count(points)
    cost_names = get_cost_names(model.problem)
    against = select_risk_name(against, settings, cost_names)
    cost_bounds = flatten_cost_bounds({key: settings.pop(key, None) for key in COST_KEYWORDS})
    measure_settings = validate_measure_settings(settings)
    cost_key = list_cost_labels(cost_names).get(against)
    if cost_key is not None:
        objective = TailGoal("mean", **cost_bounds).resolve_costs(cost_names)
        objective = add_cost_bounds(objective, {cost_key.bound_key: 0.0})
    elif cost_bounds or against != "variance":
        objective = TailGoal(against, **cost_bounds).resolve_costs(cost_names)
    else:
        objective = VarianceLimit()
    objective = apply_measure_settings(objective, measure_settings)
    if measure_settings or (objective.augments_state and not objective.cost_constraints):
        check_has_return(model.problem)
    options = SearchOptions(algorithm, seeds, transitions, seed, progress, EXACT_LENGTH_FACTOR)

    def trace(session: Session) -> list[Solution]:
        if cost_key is not None:
            results = _trace_cost(session, objective, cost_key, point_count, seeds)
        elif objective.augments_state:
            results = _trace_tail_measure(session, objective, point_count, seeds)
        else:
            results = _trace_variance(session, point_count, seeds)
        return [session.build_solution(*result, measure_settings) for result in results]

    session = Session(model, objective, options)
    solutions = trace(session)
    if Restriction.ABSORBING in session.preparation.alternatives:
        solutions += [
            solution.replace_neutral(solutions[0])
            for solution in trace(Session(model, objective, options, Restriction.ABSORBING))
        ]
    if cost_bounds:
        solutions = [solution for solution in solutions if solution.feasible]
        if not solutions:
            raise InputError(f"no policy was found that satisfies {cost_bounds}; relax the bounds")
    solutions = _remove_dominated(solutions, against)
    indices = np.linspace(0, len(solutions) - 1, point_count).round().astype(int)
    return [solutions[index] for index in np.unique(indices)]


def validate_point_count(points: int) -> int:
    """Return `points`, or raise InputError if it is out of range."""
    return validate_value("points", Annotated[int, Ge(2), Le(1024)], points)


def select_risk_name(
    against: str | None, settings: Mapping[str, Any], cost_names: Sequence[str]
) -> str:
    """Return `against` normalized. If None, the measure implied by `settings`, or "variance"."""
    owners = map_setting_owners()
    implied = [owners[name].name for name in select_measure_settings(settings)]
    names = {name: name for name in ("variance", *list_tail_measures())}
    for label, (cost_name, measure_name) in list_cost_labels(cost_names).items():
        names[label] = label
        if len(cost_names) == 1:
            names[CostKey(DEFAULT_COST, measure_name).label] = label
        if measure_name == "mean":
            names.setdefault(cost_name, label)
    return get_registered("risk", against or next(iter(implied), "variance"), names)


def _find_riskiest(session: Session, cost_constraints: Sequence[Constraint]) -> Candidate:
    """Return the policy with the highest mean that satisfies the fixed constraints."""
    if not cost_constraints:
        return session.neutral
    return session.solve([Objective(Mean(), tuple(cost_constraints))])[0]


def _trace_cost(
    session: Session, objective: Objective, key: CostKey, point_count: int, seed_count: int | None
) -> list[tuple[Objective, Candidate]]:
    """Solve for bounds between the lowest cost found and that of the policy with the best mean."""
    index = objective.bound_keys.index(key.bound_key)
    fixed = objective.constraints[:index] + objective.constraints[index + 1 :]
    riskiest = _find_riskiest(session, fixed)

    def set_bound(bound: float) -> Objective:
        return replace_fields(objective, {key.bound_key: float(bound)})

    def estimate_cost(candidate: Candidate) -> tuple[float, float]:
        """Return the upper end of the constrained measure's interval, and the cost's std."""
        low = cast(ReturnStatistics, session.evaluate(objective, candidate).statistics.low)
        return -low.signed_measures[1 + index], cast(np.ndarray, low.cost_stds)[index]

    highest, std = estimate_cost(riskiest)
    # The least infeasible policy for an unattainable bound has the lowest cost.
    distance = (abs(highest) + std or 1) * (
        EXACT_COST_RANGE if session.reads_model else SAMPLED_COST_RANGE
    )
    (safest,) = session.solve([set_bound(highest - distance)], session.scale_seed_count(1 / 2))
    lowest, _ = estimate_cost(safest)
    bounds = np.linspace(lowest, highest, point_count if lowest < highest else 2)
    objectives = list(map(set_bound, bounds))
    return _solve_interior(session, objectives, safest, riskiest, seed_count)


def _solve_interior(
    session: Session,
    objectives: list[Objective],
    safest: Candidate,
    riskiest: Candidate,
    seed_count: int | None,
) -> list[tuple[Objective, Candidate]]:
    """Pair the first and the last of `objectives` with the endpoints, and solve the others."""
    interior = []
    if len(objectives) > 2:
        seed_count = seed_count or _count_seeds_per_bound(session, len(objectives))
        interior = session.solve(objectives[1:-1], seed_count)
    # The endpoints' multipliers belong to other objectives.
    safest, riskiest = (endpoint._replace(multipliers=None) for endpoint in (safest, riskiest))
    return list(zip(objectives, [safest, *interior, riskiest], strict=True))


def _trace_tail_measure(
    session: Session, objective: Objective, point_count: int, seed_count: int | None
) -> list[tuple[Objective, Candidate]]:
    """Solve for bounds between the optimum of `objective` and the policy with the best mean."""
    neutral = _find_riskiest(session, objective.cost_constraints)
    # The fractions of a full search, here and in `_trace_variance`, are empirical choices.
    (safest,) = session.solve([objective], session.scale_seed_count(1 / 2))
    neutral = neutral._replace(distribution=session.evaluate(objective, neutral).distribution)

    def get_signed_bound(candidate: Candidate) -> float:
        estimate, low, _, _ = session.evaluate(objective, candidate).statistics
        lower_bound = objective.compute_value(low)
        return objective.compute_value(estimate) if lower_bound == -np.inf else lower_bound

    best = get_signed_bound(safest)
    worst = get_signed_bound(neutral)
    measure = objective.measures[0]
    bounds = measure.sign * np.linspace(best, worst, point_count if best > worst else 2)
    objectives = [
        dataclasses.replace(
            objective,
            measure=Mean(),
            constraints=(Constraint(measure, bound), *objective.cost_constraints),
        )
        for bound in bounds.tolist()
    ]
    return _solve_interior(session, objectives, safest, neutral, seed_count)


def _trace_variance(
    session: Session, point_count: int, seed_count: int | None
) -> list[tuple[Objective, Candidate]]:
    """Return the risk-neutral policy, and then the solutions for increasing variance bounds."""
    neutral = session.neutral
    max_variance = float(neutral.statistics.value.variance)
    if not max_variance > 0:
        return [(VarianceLimit(), neutral)]
    floor = NEARLY_RISKLESS_FRACTION * max_variance
    candidates = session.solve([VarianceLimit(floor)], session.scale_seed_count(1 / 3))
    min_variance = max(float(candidates[0].statistics.high.variance), floor)
    objectives = [VarianceLimit(min_variance)]
    if min_variance < max_variance and point_count > 2:
        stds = np.linspace(min_variance**0.5, max_variance**0.5, point_count)
        objectives += [VarianceLimit(float(std**2)) for std in stds[1:-1]]
        candidates += session.solve(
            objectives[1:], seed_count or _count_seeds_per_bound(session, point_count)
        )
        if session.reads_model:
            means = [candidate.statistics.value.mean for candidate in (*candidates, neutral)]
            indices = np.sort(np.argsort(-np.diff(means))[:REFINED_BOUND_COUNT])
            refined = [objectives[index] for index in indices]
            session.solve(refined, seed_count or session.scale_seed_count(1 / 2))
            candidates = list(map(session.population_solver.select_from_archive, objectives))
    return [(VarianceLimit(), neutral), *zip(objectives, candidates, strict=True)]


def _count_seeds_per_bound(session: Session, point_count: int) -> int:
    """Return the runs per bound, so that all bounds together cost about 1.5 full searches."""
    return session.scale_seed_count(min(1, 1.5 / point_count))


def _remove_dominated(solutions: list[Solution], against: str) -> list[Solution]:
    """Return the Pareto-optimal solutions in order of increasing risk."""
    min_gain = MIN_RELATIVE_GAIN * max(solution.variance for solution in solutions) ** 0.5

    def get_sort_key(solution: Solution) -> tuple[float, float, float]:
        constraint = solution.risk.get_constraint(against)
        risk = -constraint.sign * solution.get_estimate(against).value
        return risk, -solution.mean, -constraint.signed_bound

    optimal: list[Solution] = []
    for solution in sorted(solutions, key=get_sort_key):
        if not optimal or solution.mean > optimal[-1].mean + min_gain:
            optimal.append(solution)
    return optimal
