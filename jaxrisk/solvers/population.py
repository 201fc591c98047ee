"""Solves an objective by training a population of runs and selecting the best policy."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxrisk.algorithms.learner import Learner
from jaxrisk.algorithms.policy_extraction import policy_of
from jaxrisk.core.concurrency import map_in_threads
from jaxrisk.core.settings import replace_fields
from jaxrisk.core.types import Numeric
from jaxrisk.envs.model import Model
from jaxrisk.envs.protocol import Problem
from jaxrisk.envs.tabular import TabularMDP
from jaxrisk.evaluation.evaluate import PolicyEvaluation
from jaxrisk.evaluation.sampling import MIN_EVALUATION_TRANSITIONS
from jaxrisk.objectives import Objective, VarianceLimit
from jaxrisk.planning.evaluation import evaluate
from jaxrisk.planning.gradients import probabilities_of
from jaxrisk.policies.tabular import TabularPolicy
from jaxrisk.runner.batching import count_runs, stack_runs, take_runs
from jaxrisk.solvers.budget import SearchBudget, SearchOptions, choose_budget
from jaxrisk.solvers.finalists import FinalSelection
from jaxrisk.solvers.preparation import compute_logits, list_riskless_optima
from jaxrisk.solvers.refinement import can_refine, refine_policy
from jaxrisk.solvers.selection import Candidate, select_by_statistics
from jaxrisk.solvers.solution import SolverStats
from jaxrisk.solvers.successive_halving import (
    Population,
    SuccessiveHalving,
    concatenate_populations,
)

NEARLY_RISKLESS_FRACTION = 1e-6
"""The variance bound that replaces 0 in a search, as a fraction of the risk-neutral variance."""
MAX_RETRY_STATES = 128
"""With more states than this, searches that rarely improve on the riskless optima (the best
policies with deterministic rewards) are skipped."""
EVALUATION_FRACTION = 0.4
"""The final evaluation of a sampled policy takes this fraction of its search's transitions."""
LONG_EPISODE_LENGTH = 700
"""Beyond this episode length, `EVALUATION_FRACTION` grows in proportion, by a factor of at most
2.5, so that the evaluation has enough episodes."""


class PopulationSolver:
    """Runs population searches on one problem, and archives their policies for later objectives."""

    def __init__(
        self,
        model: Model,
        problem: Problem,
        objective: Objective,
        options: SearchOptions,
        optimum: Candidate | None,
        selection: FinalSelection,
    ) -> None:
        """Store the arguments. Nothing is simulated or compiled until it is needed.

        Args:
          problem: The training problem: `model.problem`, possibly without its horizon.
          objective: The objective that the budget is chosen for.
          optimum: The risk-neutral optimum, or None if it is unknown or the learner is model-free.
        """
        self._model = model
        self._problem = problem
        self._objective = objective
        self._options = options
        self._optimum = optimum
        self._selection = selection
        self._searches: dict[jax.tree_util.PyTreeDef, SuccessiveHalving] = {}
        self._archive: list[Population] | None = None

    @functools.cached_property
    def budget(self) -> SearchBudget:
        """The learner and the size of a search."""
        budget = choose_budget(
            self._problem, self._objective, self._options, self._selection.split_key
        )
        self._selection.transitions += budget.pilot_transitions
        return budget

    @property
    def seed_count(self) -> int:
        """The number of initial runs of a full search."""
        return self.budget.seed_count

    @property
    def stats(self) -> SolverStats:
        """The work so far. Without a search, the budget is not chosen for the learner's name."""
        searches = self._searches.values()
        is_model_free = bool(searches) and self.budget.learner.model_free
        training = sum(search.transitions for search in searches) if is_model_free else 0
        return SolverStats(
            algorithm=self.budget.name if "budget" in vars(self) else "exact",
            runs=sum(search.run_count for search in searches),
            diverged=sum(search.diverged_count for search in searches),
            transitions=self._selection.transitions + training,
            backend=next((search.backend for search in searches), None),
        )

    def solve_from_model(
        self, objectives: Sequence[Objective], seed_count: int | None
    ) -> list[Candidate]:
        """Search with exact gradients, and return the best policy so far for each objective."""
        optimum: Any = self._optimum
        warm_start = None if optimum is None else optimum.policy.probabilities
        search = self._get_search(objectives[0])
        seed_count = seed_count or self.budget.seed_count
        problem = self._problem
        if self._is_tabular and can_refine(problem, objectives[0]):
            populations = search.search(objectives, seed_count, warm_start, trains_finalists=False)
            refine = functools.partial(self._refine, problem)
            populations += list(map(refine, objectives, populations))
        else:
            populations = search.search(objectives, seed_count, warm_start)
        self._get_archive().extend(populations)
        return list(map(self.select_from_archive, objectives))

    def solve_from_samples(
        self, objectives: Sequence[Objective], seed_count: int | None, neutral: Candidate | None
    ) -> list[Candidate]:
        """Search with a model-free learner, and race each objective's finalists.

        Args:
          neutral: A risk-neutral policy that was learned earlier, or None. It is added to the
            finalists, and some tabular runs start near it.
        """
        warm_start = None
        extra_finalists = []
        if neutral is not None and neutral.params is not None:
            neutral_learner = self._build_learner(VarianceLimit())
            extra_finalists = [neutral_learner.get_policy(self._problem, neutral.params)]
            if isinstance(neutral.policy, TabularPolicy):
                warm_start = neutral.policy.probabilities[: len(self._problem.action_mask)]
        learner = self._build_learner(objectives[0])
        search = self._get_search(objectives[0])
        previous_transitions = search.transitions
        populations = search.search(objectives, seed_count or self.budget.seed_count, warm_start)
        fraction = EVALUATION_FRACTION / len(objectives)
        if not self._problem.average:
            fraction *= np.clip(self.budget.episode_length / LONG_EPISODE_LENGTH, 1, 2.5)
        transitions = fraction * (search.transitions - previous_transitions)
        transitions = max(transitions, MIN_EVALUATION_TRANSITIONS)
        candidates = []
        for objective, population in zip(objectives, populations, strict=True):
            members = [take_runs(population, index) for index in range(count_runs(population))]
            finalists = [
                learner.get_policy(self._problem, member.params, member.threshold_params)
                for member in members
            ]
            candidate = self._selection.select(objective, finalists + extra_finalists, transitions)
            # A single run's multipliers oscillate, so the median over the finalists is reported.
            multipliers = [
                objective.convert_multipliers(member.multiplier, member.statistics)
                for member in members
            ]
            multipliers = [row for row in multipliers if np.isfinite(row).all()] or multipliers
            candidates.append(candidate._replace(multipliers=np.median(multipliers, axis=0)))
        return candidates

    def solve_riskless(self, seed_count: int | None) -> Candidate:
        """Return the best policy found whose return is constant, from the model."""
        objective = VarianceLimit(0.0)
        variance = 1.0 if self._optimum is None else float(self._optimum.statistics.high.variance)
        archive = self._get_archive()
        is_solved = any(objective.is_feasible(members.statistics).any() for members in archive)
        if variance > 0 and not (is_solved and len(self._model.action_mask) > MAX_RETRY_STATES):
            self.solve_from_model([VarianceLimit(NEARLY_RISKLESS_FRACTION * variance)], seed_count)
        logits = concatenate_populations(archive).params
        if logits.ndim == 3:
            # A softmax only approaches a deterministic policy, so also try the greedy ones.
            greedy = np.eye(logits.shape[-1])[np.unique(logits.argmax(-1), axis=0)]
            archive.append(self._build_population(greedy, np.full(len(greedy), np.nan)))
        return self.select_from_archive(objective)

    def select_from_archive(self, objective: Objective) -> Candidate:
        """Return the best policy for `objective` of all that have been found from the model."""
        population = concatenate_populations(self._get_archive())
        best = take_runs(population, select_by_statistics(objective, population.statistics))
        policy = policy_of(self.budget.learner, self._model, best.params)
        statistics = PolicyEvaluation(self._model, policy).statistics
        return Candidate(policy, statistics, best.params, multipliers=np.ravel(best.multiplier))

    @functools.cached_property
    def _is_tabular(self) -> bool:
        shape = self.budget.learner.describe_params(self._problem).shape
        return shape == np.shape(self._problem.action_mask)

    def _refine(self, mdp: TabularMDP, objective: Objective, population: Population) -> Population:
        """Refine the best member and the risk-neutral optimum, which reach other local optima."""
        params = population.params[select_by_statistics(objective, population.statistics)]
        starts = [probabilities_of(mdp, params)]
        if self._optimum is not None:
            starts.append(probabilities_of(mdp, self._optimum.params))
        refine = functools.partial(refine_policy, mdp, objective.settings["max_variance"])
        return self._build_population(*stack_runs(map_in_threads(refine, starts)))

    def _build_population(self, probabilities: np.ndarray, multiplier: Numeric) -> Population:
        statistics = evaluate(self._problem, probabilities)
        return Population(compute_logits(probabilities), statistics, multiplier)

    def _get_archive(self) -> list[Population]:
        """Return the policies found so far, initially the risk-neutral and the riskless optima."""
        if self._archive is not None:
            return self._archive
        self._archive = []
        if self._is_tabular:
            members = [
                self._build_population(probabilities, np.array(np.nan))
                for probabilities in list_riskless_optima(self._model)
            ]
            if self._optimum is not None:
                members.insert(
                    0,
                    Population(self._optimum.params, self._optimum.statistics.value, np.zeros(())),
                )
            self._archive += [take_runs(member, np.newaxis) for member in members]
        return self._archive

    def _build_learner(self, objective: Objective) -> Learner:
        return replace_fields(self.budget.learner, {"risk": objective}).on(self._problem)

    def _get_search(self, objective: Objective) -> SuccessiveHalving:
        structure = jax.tree.structure(objective)
        if structure not in self._searches:
            budget = self.budget._replace(learner=self._build_learner(objective))
            self._searches[structure] = SuccessiveHalving(self._problem, budget, self._options)
        return self._searches[structure]
