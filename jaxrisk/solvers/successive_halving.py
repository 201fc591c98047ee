"""Population-based training: rounds of training, between which poor runs are replaced."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import jax
import numpy as np

from jaxrisk.algorithms.learner import ThresholdParams
from jaxrisk.algorithms.training import RunState
from jaxrisk.core.concurrency import get_cpu_count
from jaxrisk.core.moments import Moments
from jaxrisk.core.types import Numeric, Params
from jaxrisk.envs.protocol import Problem
from jaxrisk.evaluation.sampling import MonteCarloSample
from jaxrisk.objectives import Objective, Statistics
from jaxrisk.planning.evaluation import evaluate
from jaxrisk.planning.gradients import probabilities_of
from jaxrisk.policies.gibbs import Gibbs
from jaxrisk.runner.batching import stack_runs, take_runs
from jaxrisk.runner.blocks import BlockLayout
from jaxrisk.runner.placement import Workload
from jaxrisk.runner.trainer import Runs, Trainer
from jaxrisk.solvers.budget import SearchBudget, SearchOptions
from jaxrisk.solvers.mutation import build_mutator, get_penalty_schedules
from jaxrisk.solvers.selection import select_by_statistics


class Round(NamedTuple):
    """One round of training.

    Attributes:
      end_fraction: When the round ends, as a fraction of the longest run.
      size_fraction: The number of runs, as a fraction of the initial population.
      mutant_fraction: The fraction of those runs that are mutated copies of others.
    """

    end_fraction: float
    size_fraction: float
    mutant_fraction: float = 0.0


ROUNDS = (
    Round(0.18, 1),
    Round(0.36, 1 / 2, mutant_fraction=2 / 3),
    Round(0.54, 1 / 3, mutant_fraction=1 / 2),
    Round(0.7, 1 / 8),
    Round(1.0, 1 / 3),
)
"""An empirical schedule. The last round trains the finalists: copies of the best few runs, each
with its bounds tightened by a different margin."""
MIN_RUNS = 6
MAX_FINALISTS = 24
EXACT_MARGINS = (1e-4, 1e-3, 1e-2, 1e-5, 1e-6, 3e-3, 0.1, -1e-3)
SAMPLED_MARGINS = (0.05, 0.2, 0.015, 0.1, 0.45, 0.0, 0.03, 0.07, -0.02, 0.14, 0.3, -0.06)
"""The finalists' margins for `Objective.tighten`; a negative one relaxes the bounds. A run does not
converge exactly to its bound, and a sample can show feasibility only for a policy with slack."""
STAGE_MARGINS = (0.8, 0.4, 0.0, 0.0)
"""A round has four stages. In the first round, runs that start feasible use these margins."""
FINAL_STEP_DECAY = 0.5
"""With exact gradients, step sizes shrink by this factor at each stage of the last round."""
MIN_PROBABILITY = 1e-7
"""A tabular policy's actions that are less likely than this get probability 0."""
EXACT_TOLERANCES = (0.1, 0.01)
SAMPLED_TOLERANCES = (0.5, 0.01)
"""A run whose relative violation exceeds the tolerance ranks below all others. A lenient and a
strict ranking are interleaved, since a slightly infeasible run may or may not recover."""


class Population(NamedTuple):
    """Policies, with a leading axis over them.

    Attributes:
      params: Their parameters.
      statistics: Exact if the learner reads the model, and otherwise the runs' own estimates.
      multiplier: The Lagrange multipliers of their runs, or NaN where there are none.
      threshold_params: Their thresholds under state augmentation, and otherwise None.
    """

    params: Params
    statistics: Statistics
    multiplier: Numeric
    threshold_params: ThresholdParams | None = None


def concatenate_populations(populations: Sequence[Population]) -> Population:
    """Return one population with the members of all of `populations`."""
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *populations)


class SuccessiveHalving:
    """Searches one problem for objectives of one structure, with a single compilation.

    Attributes:
      backend: The `Trainer.backend`, or None before the first search.
      run_count: The number of runs started so far.
      diverged_count: The number of those that diverged.
      transitions: The number of transitions simulated so far.
    """

    def __init__(self, problem: Problem, budget: SearchBudget, options: SearchOptions) -> None:
        self._problem = problem
        self._learner = budget.learner
        self._iterations = budget.iterations
        self._placement = budget.placement
        self._progress = options.progress or (lambda done, total: None)
        self._metrics = options.metrics
        self._is_exact = not budget.learner.model_free
        self._mutator = build_mutator(budget.learner, problem, options.seed)
        self._rng = np.random.default_rng([options.seed, 1])
        self._trainer: Trainer | None = None
        self.backend: str | None = None
        self.run_count = 0
        self.diverged_count = 0
        self.transitions = 0

    def search(
        self,
        objectives: Sequence[Objective],
        seed_count: int,
        warm_start: np.ndarray | None,
        trains_finalists: bool = True,
    ) -> list[Population]:
        """Return each objective's finalists, preceded by its best policy of each earlier round.

        Args:
          objectives: In order of their bounds, since neighbors exchange their best runs.
          seed_count: The number of initial runs for each objective.
          warm_start: A tabular policy's probabilities, near which some runs start, or None.
          trains_finalists: If false, the last round is omitted.
        """
        sizes, iteration_counts = self._schedule_rounds(seed_count)
        if not trains_finalists:
            sizes, iteration_counts = sizes[:-1], iteration_counts[:-1]
        indices = np.arange(seed_count)
        units = _repeat_units(objectives, seed_count)
        runs = self._mutator.sample_runs(np.tile(indices, len(objectives)), warm_start, units)
        runs = _set_objectives(runs, objectives, np.zeros(seed_count))
        trainer = self._trainer = self._trainer or self._build_trainer(runs)
        self.backend = trainer.backend
        state = jax.device_get(trainer.start(runs))
        done = 0
        total = int(iteration_counts @ sizes)
        self._progress(done, total)
        start_cost = self._learner.count_transitions(0)
        training_cost = self._learner.count_transitions(total) - start_cost
        self.run_count += len(runs.seed)
        self.transitions += len(objectives) * (seed_count * start_cost + training_cost)
        results: list[list[Population]] = [[] for _ in objectives]
        for round_index, (size, count) in enumerate(zip(sizes, iteration_counts, strict=True)):
            is_last = round_index == len(ROUNDS) - 1
            self.diverged_count -= self._count_diverged(state)
            stage_lengths = np.diff(np.linspace(0, count, len(STAGE_MARGINS) + 1, dtype=int))
            for margin, length in zip(STAGE_MARGINS, stage_lengths, strict=True):
                if round_index == 0:
                    margins = margin * get_penalty_schedules(indices).starts_feasible
                    runs = _set_objectives(runs, objectives, margins)
                elif is_last and self._is_exact:
                    runs = _decay_step_sizes(runs)
                state = trainer.advance(runs, state, length)
                done += size * int(length)
                self._progress(done, total)
            state = jax.device_get(state)
            self.diverged_count += self._count_diverged(state)
            with self._placement.activate():
                population = self._evaluate(state)
            groups = np.arange(len(runs.seed)).reshape(len(objectives), size)
            for objective, members, result in zip(objectives, groups, results, strict=True):
                if not is_last:
                    statistics = take_runs(population.statistics, members)
                    members = members[[select_by_statistics(objective, statistics)]]
                result.append(take_runs(population, members))
            if round_index + 1 < len(sizes):
                runs, state = self._select_next_round(
                    runs, state, population.statistics, objectives, round_index + 1, sizes
                )
        return [concatenate_populations(result) for result in results]

    def _schedule_rounds(self, seed_count: int) -> tuple[list[int], np.ndarray]:
        """Return each round's number of runs per objective, and its number of iterations."""
        min_size = min(seed_count, MIN_RUNS)
        sizes = [max(min_size, round(fraction * seed_count)) for _, fraction, _ in ROUNDS]
        sizes[-1] = min(sizes[-1], MAX_FINALISTS)
        ends = [round(fraction * self._iterations) for fraction, _, _ in ROUNDS]
        return sizes, np.diff([0, *ends])

    def _build_trainer(self, example_runs: Runs) -> Trainer:
        learner = self._learner
        run_count = len(example_runs.seed)
        if self._placement.profile.is_cpu:
            # A CPU processes runs sequentially, so a small block is efficient for every round.
            run_count = (4 if self._is_exact else 2) * get_cpu_count()
        workload = Workload.from_learner(learner, self._problem, self._iterations, run_count)
        blocks = BlockLayout.from_workload(workload, self._placement)
        return Trainer(
            learner, self._problem, example_runs, self._iterations, blocks, self._metrics
        )

    def _count_diverged(self, state: RunState) -> int:
        return int(self._learner.summarize(state.state, state.history).diverged.sum())

    def _evaluate(self, state: RunState) -> Population:
        """Return the runs' policies, with exact statistics only if the learner reads the model."""
        summary = self._learner.summarize(state.state, state.history)
        problem, policy, params = self._learner.get_policy(self._problem, summary.params)
        if isinstance(policy, Gibbs) and params.ndim == 3:
            is_unused = probabilities_of(problem, params, family=policy) < MIN_PROBABILITY
            params = np.where(is_unused, -np.inf, params)
        if self._is_exact:
            probabilities = probabilities_of(problem, params, family=cast(Gibbs, policy))
            return Population(params, evaluate(problem, probabilities), summary.multiplier)
        population = Population(
            params, summary.statistics, summary.multiplier, summary.threshold_params
        )
        if self._learner.risk.augments_state and isinstance(summary.statistics, Moments):
            return self._sample_statistics(population)
        nan_if_diverged = np.where(summary.diverged, np.nan, 0.0)
        statistics = jax.tree.map(lambda leaf: (leaf.T + nan_if_diverged).T, summary.statistics)
        return population._replace(statistics=statistics)

    def _sample_statistics(self, population: Population) -> Population:
        """Estimate tail measures by simulation, for a learner that reports only the moments."""
        key = jax.random.key(self._rng.integers(2**31))
        estimates = []
        for index in range(len(population.statistics.mean)):
            params, _, _, threshold_params = take_runs(population, index)
            spec = self._learner.get_policy(self._problem, params, threshold_params)
            sample = MonteCarloSample(spec, key, True).ensure_batches(1)
            self.transitions += sample.transitions
            estimates.append(sample.estimate_statistics(self._learner.risk).value)
        statistics = stack_runs(estimates)
        return population._replace(statistics=statistics)

    def _select_next_round(
        self,
        runs: Runs,
        state: RunState,
        statistics: Statistics,
        objectives: Sequence[Objective],
        round_index: int,
        sizes: list[int],
    ) -> tuple[Runs, RunState]:
        """Return the runs of the round `round_index`: survivors, mutants or finalists."""
        size = sizes[round_index]
        multipliers = self._learner.summarize(state.state, state.history).multiplier
        groups = np.arange(len(runs.seed)).reshape(len(objectives), -1)
        rankings = [
            members[
                self._rank_runs(objective, take_runs(statistics, members), multipliers[members])
            ]
            for objective, members in zip(objectives, groups, strict=True)
        ]
        mutant_count = int(ROUNDS[round_index].mutant_fraction * size)
        margins = np.zeros(size)
        selected = []
        if round_index == len(ROUNDS) - 1:
            finalist_margins = EXACT_MARGINS if self._is_exact else SAMPLED_MARGINS
            margins = np.resize(finalist_margins, size)
            # Without a constraint, margins would not distinguish copies of one run.
            copy_count = len(finalist_margins) if objectives[0].is_constrained else 1
            ranks = np.arange(size) // copy_count
            selected = [ranking.take(ranks, mode="wrap") for ranking in rankings]
        else:
            for index, (objective, ranking) in enumerate(zip(objectives, rankings, strict=True)):
                survivors = _list_survivors(rankings, index)[: size - mutant_count]
                parents = self._sample_parents(objective, statistics, ranking, mutant_count)
                selected.append(np.append(survivors, parents))
        runs, state = take_runs((runs, state), np.concatenate(selected))
        is_mutant = np.tile(np.arange(size) >= size - mutant_count, len(objectives))
        units = _repeat_units(objectives, mutant_count)
        self._mutator.mutate(runs, state.state, np.flatnonzero(is_mutant), units)
        return _set_objectives(runs, objectives, margins), state

    def _rank_runs(
        self, objective: Objective, statistics: Statistics, multipliers: np.ndarray
    ) -> np.ndarray:
        """Return the indices of unfinished runs, from the best penalized value to the worst."""
        violations = np.maximum(objective.compute_max_excess(statistics), 0)
        losses = -objective.compute_penalized_value(statistics, multipliers)
        orders = [
            np.lexsort((losses, np.where(violations <= tolerance, 0, violations)))
            for tolerance in (EXACT_TOLERANCES if self._is_exact else SAMPLED_TOLERANCES)
        ]
        return np.array(list(dict.fromkeys(np.column_stack(orders).ravel())))

    def _sample_parents(
        self, objective: Objective, statistics: Statistics, ranking: np.ndarray, count: int
    ) -> np.ndarray:
        """Sample `count` runs, alternately by their rank in `ranking` and by unpenalized value."""
        values = objective.compute_value(take_runs(statistics, ranking))
        value_ranking = ranking[np.argsort(-values)]
        # Cubing a uniform variable favors the best ranks.
        ranks = (len(ranking) * self._rng.random(count) ** 3).astype(int)
        return np.where(np.arange(count) % 2, value_ranking[ranks], ranking[ranks])


def _list_survivors(rankings: Sequence[np.ndarray], index: int) -> list[int]:
    """Return an objective's best run, the best runs of its neighbors, and then its other runs."""
    neighbors = [other for other in (index + 1, index - 1) if 0 <= other < len(rankings)]
    return [rankings[index][0], *(rankings[other][0] for other in neighbors), *rankings[index][1:]]


def _repeat_units(objectives: Sequence[Objective], count: int) -> np.ndarray:
    """Return the multiplier unit of each objective in turn, `count` times."""
    return np.repeat([objective.multiplier_unit for objective in objectives], count, axis=0)


def _set_objectives(runs: Runs, objectives: Sequence[Objective], margins: np.ndarray) -> Runs:
    """Assign to the runs each objective in turn, tightened by each of `margins`."""
    tightened = [objective.tighten(margin) for objective in objectives for margin in margins]
    stacked = jax.tree.map(lambda *leaves: np.array(leaves, float), *tightened)
    return runs._replace(settings={**runs.settings, "risk": stacked})


def _decay_step_sizes(runs: Runs) -> Runs:
    settings = {
        name: FINAL_STEP_DECAY * values if name.endswith("step.scale") else values
        for name, values in runs.settings.items()
    }
    return runs._replace(settings=settings)
