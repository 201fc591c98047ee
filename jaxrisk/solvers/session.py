"""Dispatches the objectives on one model to the solvers, and evaluates their results."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxrisk.core.errors import InputError
from jaxrisk.core.moments import Moments
from jaxrisk.core.ranges import Seed
from jaxrisk.core.settings import validate_value
from jaxrisk.envs.model import Model
from jaxrisk.evaluation.costs import estimate_costs
from jaxrisk.evaluation.evaluate import EvaluationBudget, PolicyEvaluation
from jaxrisk.evaluation.returns import IntervalEstimate, ReturnDistribution, StatisticsWithBounds
from jaxrisk.measures import CVaR, Mean, Variance
from jaxrisk.measures.registry import map_setting_owners
from jaxrisk.objectives import Objective, VarianceLimit
from jaxrisk.objectives.parse import select_measure_settings
from jaxrisk.policies.tabular import TabularPolicy
from jaxrisk.solvers.budget import MIN_SEED_COUNT, SearchOptions
from jaxrisk.solvers.column_generation import ColumnGenerationSolver
from jaxrisk.solvers.dynamic_programming import DynamicProgrammingSolver
from jaxrisk.solvers.finalists import FinalSelection
from jaxrisk.solvers.linear_programming import solve_expected_costs
from jaxrisk.solvers.multistart import MultistartSolver, uses_multistart
from jaxrisk.solvers.population import MAX_RETRY_STATES, PopulationSolver
from jaxrisk.solvers.preparation import Preparation, Restriction, compute_logits, prepare_table
from jaxrisk.solvers.selection import Candidate, is_candidate_feasible
from jaxrisk.solvers.size_limits import check_tail_problem_size
from jaxrisk.solvers.solution import Solution
from jaxrisk.solvers.upper_bound import DEFAULT_WORK, THOROUGH_WORK, OptimumBounds, attains_bound

NEGLIGIBLE_HORIZON_WEIGHT = 1e-4
"""A model-free search ignores a horizon H if `discount ** H` is below this value."""
NEUTRAL_SEED_FRACTION = 1 / 6
"""The size of the search for the risk-neutral policy, relative to that for the objective."""
UNBOUNDED_MESSAGE = (
    "under some policy the return never ends and its mean has no bound; use a lower discount, a "
    "horizon, or a constraint on the variance alone"
)


class Session:
    """The state that `solve` and `frontier` share across the objectives on one model.

    Attributes:
      reads_model: Whether the solvers may read the transition probabilities.
      preparation: The reduced model and its risk-neutral optimum.
      population_solver: The solver for objectives of the moments, and for the model-free learners
        that `MultistartSolver` does not handle.
      algorithm_name: The registered name of the learner, or None if the user passed an instance.
    """

    def __init__(
        self,
        model: Model,
        objective: Objective,
        options: SearchOptions,
        restriction: Restriction = Restriction.DEFAULT,
    ) -> None:
        """Prepare `model` for objectives with the structure of `objective`."""
        options = dataclasses.replace(options, seed=validate_value("seed", Seed, options.seed))
        self._seed = options.seed
        self._original_model = model
        self._is_thorough = options.policy_class == "history"
        self._is_approximate = options.is_approximate
        self._restriction = restriction
        self._level = objective.settings.get("level")
        learner = options.learner
        has_policy_features = getattr(learner and learner.policy, "features", None) is not None
        is_table = model.is_known and model.problem.features is None and not has_policy_features
        self._is_table = is_table
        self.reads_model = model.is_known if learner is None else not learner.model_free
        if objective.augments_state and not (
            is_table and _has_model_based_solver(model, objective)
        ):
            self.reads_model = False
        if objective.augments_state and self.reads_model and not objective.is_linear_program:
            check_tail_problem_size(model, objective)
        self.preparation = Preparation(model)
        if is_table:
            # A reduction considers only the rewards.
            is_reduced = self.reads_model and not objective.cost_constraints
            self.preparation = prepare_table(model, objective, restriction if is_reduced else None)
        self._model = self.preparation.model

        problem = self._model.problem
        is_default = learner is None or options.algorithm_name == "exact"
        uses_default_solvers = is_table and is_default and self.reads_model
        if uses_default_solvers:
            # Tail measures, costs and a bound of 0 have their own solvers, so the population search
            # is configured for a plain variance objective.
            if objective.augments_state or objective.has_zero_bound:
                objective = VarianceLimit()
        elif is_table and options.algorithm_name and not self.reads_model and problem.horizon:
            is_negligible = problem.discount**problem.horizon < NEGLIGIBLE_HORIZON_WEIGHT
            problem = model.mdp if is_negligible else problem
        optimum = self.preparation.optimum if self.reads_model else None
        selection = FinalSelection(self._model, problem, options.seed, options.initial_policy)
        self._selection = selection
        self.population_solver = PopulationSolver(
            self._model, problem, objective, options, optimum, selection
        )
        self._search: PopulationSolver | MultistartSolver = self.population_solver
        has_budget_options = options.seeds is not None or options.transitions is not None
        self.algorithm_name: str | None = "exact"
        if uses_multistart(problem, objective, options):
            self._search = MultistartSolver(problem, objective, options, selection)
            self.algorithm_name = options.algorithm_name
        elif has_budget_options or not uses_default_solvers:
            # Choosing the budget validates the options, but dynamic programming may not need one.
            self.algorithm_name = self.population_solver.budget.name

    def solve(
        self, objectives: Sequence[Objective], seed_count: int | None = None
    ) -> list[Candidate]:
        """Return the best policy found for each objective. They may differ only in their bounds."""
        objective = objectives[0]
        population_solver = self.population_solver
        if not self.reads_model:
            neutral = self.neutral if objective.augments_state else None
            return self._search.solve_from_samples(objectives, seed_count, neutral)
        if objective.cost_constraints:
            return list(map(self._solve_with_costs, objectives))
        if _requires_constant_return(objective):
            return [population_solver.solve_riskless(seed_count)]
        if objective.augments_state:
            return [
                self._markov_solver.solve(objective)
                or self._column_solver.solve(
                    objective, self._bounds.find_variance_target(objective)
                )
                for objective in objectives
            ]
        if optimum := self.preparation.optimum:
            action_mask = self._model.action_mask
            if action_mask.sum(axis=1).max() == 1:
                return [optimum] * len(objectives)
            # An action with a penalty can lower the variance only if its loss is deterministic, and
            # the archive already holds the best policies with deterministic rewards.
            if self._restriction is Restriction.PENALIZED and len(action_mask) > MAX_RETRY_STATES:
                return list(map(population_solver.select_from_archive, objectives))
        return population_solver.solve_from_model(objectives, seed_count)

    @functools.cached_property
    def neutral(self) -> Candidate:
        """The risk-neutral policy, which is learned from samples unless `reads_model`."""
        if self.preparation.is_unbounded:
            raise InputError(UNBOUNDED_MESSAGE)
        if self.reads_model and self.preparation.optimum:
            return self.preparation.optimum
        return self.solve([VarianceLimit()], self.scale_seed_count(NEUTRAL_SEED_FRACTION))[0]

    def scale_seed_count(self, fraction: float) -> int:
        """Return the number of runs for a search that is `fraction` of a full one."""
        seed_count = self._search.seed_count
        return max(min(seed_count, MIN_SEED_COUNT), round(fraction * seed_count))

    def evaluate(self, objective: Objective, candidate: Candidate) -> PolicyEvaluation:
        """Return the final evaluation of `candidate`, which uses the model if that is known."""
        distribution = candidate.distribution
        budget = EvaluationBudget()
        if not self._model.is_known:  # Any costs are sampled as precisely as the return was.
            budget = budget._replace(transitions=self._selection.final_transitions)
        if distribution is not None and distribution.episodes and self._model.is_known:
            distribution = None
            if self.reads_model:  # The solver has sampled only because bounding failed.
                budget = budget._replace(bounding_work=0)
        return PolicyEvaluation(
            self._model,
            candidate.policy,
            objective,
            self._seed,
            budget=budget,
            known_distribution=distribution,
        )

    def build_solution(
        self,
        objective: Objective,
        candidate: Candidate,
        measure_settings: Mapping[str, Any],
        neutral: Candidate | None = None,
    ) -> Solution:
        """Evaluate `candidate`, and express it as a policy of the user's model.

        Args:
          measure_settings: Settings, such as `tail`, whose measures should be reported.
          neutral: The risk-neutral policy, or None if it has not been found yet.
        """
        neutral_policy, neutral_statistics = self._evaluate_neutral(candidate, neutral)
        evaluation = self.evaluate(objective, candidate)
        statistics = (
            evaluation.statistics if objective.augments_state else self._evaluate_moments(candidate)
        )
        distribution, measures = compute_reported_measures(evaluation, measure_settings)
        multipliers = np.full(len(objective.constraints), np.nan)
        if objective.is_feasible(statistics.low, statistics.high):
            if candidate is self.preparation.optimum:
                multipliers[:] = 0
            elif candidate.multipliers is not None:
                multipliers = candidate.multipliers
        upper_bound = None
        if self._model.is_known and not self._is_approximate:
            upper_bound = self._bounds.bound_objective(objective, statistics, multipliers)
        policy: Any = candidate.policy
        params = candidate.params
        if self.preparation.lift is not None:
            policy = self.preparation.lift(policy)
            neutral_policy = neutral_policy and self.preparation.lift(neutral_policy)
            params = None if params is None else compute_logits(policy.probabilities)
            evaluation = PolicyEvaluation(self._original_model, policy, seed=self._seed)
        cost_tail = get_cost_tail(objective, measure_settings)
        costs, cost_episodes = (
            ({}, 0) if self._is_approximate else estimate_costs(evaluation, cost_tail)
        )
        bounds = zip(objective.bound_keys, objective.constraints, multipliers.tolist(), strict=True)
        return Solution(
            policy=policy,
            params=params,
            risk=objective,
            statistics=statistics,
            neutral_policy=neutral_policy,
            neutral_statistics=neutral_statistics,
            optimal=attains_bound(objective, statistics, upper_bound),
            stats=self._search.stats,
            returns=distribution,
            measures=measures,
            upper_bound=upper_bound,
            costs=costs,
            cost_episodes=cost_episodes,
            multipliers={key: value for key, constraint, value in bounds if constraint.is_active},
        )

    def _solve_with_costs(self, objective: Objective) -> Candidate:
        """Solve the linear program, and start any constraints on the return from its optimum."""
        program = self._bounds.get_cost_program(objective)
        if objective.is_linear_program:
            return solve_expected_costs(self._model, objective, program)
        linear_objective = Objective(Mean(), objective.cost_constraints)
        optimum = solve_expected_costs(self._model, linear_objective, program)
        policy: Any = optimum.policy
        if not is_candidate_feasible(linear_objective, optimum):
            return Candidate(policy, PolicyEvaluation(self._model, policy, objective).statistics)
        if not isinstance(policy, TabularPolicy):
            policy = self.neutral.policy
        solver = DynamicProgrammingSolver(self._model, policy, self._level, self._is_approximate)
        if candidate := solver.solve(objective):
            assert optimum.multipliers is not None
            multipliers = np.pad(optimum.multipliers, (len(objective.return_constraints), 0))
            return candidate._replace(multipliers=multipliers)
        return ColumnGenerationSolver(solver, self._level, self._is_thorough).solve(objective)

    @functools.cached_property
    def _bounds(self) -> OptimumBounds:
        model = self._original_model
        preparation = self.preparation
        if not self._is_table:
            preparation = prepare_table(model, VarianceLimit(), None)
        optimum = preparation.optimum
        variance = math.inf if optimum is None else float(optimum.statistics.value.variance)
        work = THOROUGH_WORK if self._is_thorough else DEFAULT_WORK
        return OptimumBounds(model.problem, preparation.max_mean, variance, work)

    @functools.cached_property
    def _markov_solver(self) -> DynamicProgrammingSolver:
        neutral_policy: Any = self.neutral.policy
        return DynamicProgrammingSolver(
            self._model, neutral_policy, self._level, self._is_approximate
        )

    @functools.cached_property
    def _column_solver(self) -> ColumnGenerationSolver:
        return ColumnGenerationSolver(self._markov_solver, self._level, self._is_thorough)

    def _evaluate_neutral(
        self, candidate: Candidate, neutral: Candidate | None
    ) -> tuple[Any, StatisticsWithBounds]:
        """Return the policy with the highest mean that is known, or None, and its moments."""
        if self.preparation.is_unbounded:
            return None, StatisticsWithBounds.from_exact(Moments(*np.full(2, np.inf)))
        if optimum := self.preparation.optimum:
            return optimum.policy, optimum.statistics
        # A learned risk-neutral policy may have a lower mean than the solution itself.
        candidates = neutral or self.neutral, candidate
        results = [(entry.policy, self._evaluate_moments(entry)) for entry in candidates]
        return max(results, key=lambda result: result[1].value.mean)

    def _evaluate_moments(self, candidate: Candidate) -> StatisticsWithBounds:
        if self._model.is_known and candidate.statistics.episodes:
            return self.evaluate(VarianceLimit(), candidate).statistics
        return candidate.statistics


def compute_reported_measures(
    evaluation: PolicyEvaluation, measure_settings: Mapping[str, Any]
) -> tuple[ReturnDistribution | None, dict[str, IntervalEstimate]]:
    """Return a solution's `returns` and `measures`, for its objective and `measure_settings`."""
    objective = evaluation.objective
    measures: dict[str, IntervalEstimate] = {}
    if (
        any(type(measure) not in (Mean, Variance) for measure in objective.measures)
        and objective.augments_state
    ):
        owners = map_setting_owners()
        shared = select_measure_settings(objective.settings)
        built_in = {name: shared[name] for name in shared if owners[name].is_built_in()}
        measure_settings = {**built_in, **measure_settings}
        optimized = map(evaluation.distribution.measure, objective.measures)
        measures = dict(zip(objective.labels, optimized, strict=True))
    if not measure_settings:
        return None, measures
    return evaluation.distribution, evaluation.distribution.measures(**measure_settings) | measures


def get_cost_tail(objective: Objective, measure_settings: Mapping[str, Any]) -> float | None:
    """Return the tail at which a solution reports the CVaR of its costs, or None for no CVaR."""
    measures = (constraint.measure for constraint in objective.cost_constraints)
    tails = (measure.tail for measure in measures if isinstance(measure, CVaR))
    return next(tails, measure_settings.get("tail"))


def _has_model_based_solver(model: Model, objective: Objective) -> bool:
    """Return whether a linear or dynamic program handles an objective with `augments_state`."""
    return objective.is_linear_program or not (objective.has_cost_cvar or model.problem.average)


def _requires_constant_return(objective: Objective) -> bool:
    return any(objective.settings.get(key) == 0 for key in ("max_variance", "max_semivariance"))
