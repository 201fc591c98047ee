"""Solves an objective with `ppo` and `pathwise`: a few long runs, compared on new episodes."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrisk.algorithms.batched.base import BatchedLearner
from jaxrisk.algorithms.batched.pathwise import Pathwise
from jaxrisk.algorithms.registry import make_algorithm
from jaxrisk.algorithms.training import plan_run
from jaxrisk.core.concurrency import map_after_first, map_in_threads
from jaxrisk.core.errors import InputError
from jaxrisk.core.settings import validate_value
from jaxrisk.envs.host import get_budget_fraction
from jaxrisk.envs.protocol import Problem, has_discrete_observations
from jaxrisk.envs.spaces import Box
from jaxrisk.evaluation.held_out import has_held_out_states
from jaxrisk.evaluation.sampling import (
    MIN_EVALUATION_TRANSITIONS,
    MonteCarloSample,
    check_episodes_end,
)
from jaxrisk.objectives import Objective, Statistics
from jaxrisk.planning.learnability import check_learnable
from jaxrisk.policies.spec import PolicySpec
from jaxrisk.solvers.budget import SearchOptions, SeedCount
from jaxrisk.solvers.finalists import FinalSelection
from jaxrisk.solvers.selection import Candidate
from jaxrisk.solvers.solution import SolverStats
from jaxrisk.solvers.starts import CHECKPOINT_FRACTIONS, Run, StartTrainer, Task


class LearnerBudget(NamedTuple):
    """A learner's default runs in the first round and in total, and its transitions per run."""

    first_run_count: int
    run_count: int
    transitions: int


PPO_BUDGET = LearnerBudget(1, 4, 4_000_000)
PATHWISE_BUDGET = LearnerBudget(2, 2, 8_000_000)
FULL_BUDGET_PARAMS = 8192
"""A policy with more parameters gets fewer transitions, by the square root of the ratio."""
BASELINE_LENGTH_FACTOR = 0.12
"""The length of the runs for the risk-neutral baseline, relative to those for the objective."""
CONSTRAINED_EVALUATION_FACTOR = 4
UNCONSTRAINED_EVALUATION_FACTOR = 1.5
"""The final evaluation's transitions, relative to a `ppo` run's. Under a constraint, a narrower
interval lets the policy come closer to its bound."""
MIN_CONSTRAINED_EPISODES = 20_000
"""Under a constraint, a default evaluation has enough episodes for the tests for heavy tails."""
SCREENING_FRACTION = 1 / 24
"""The sample that ranks a run, relative to the final evaluation."""
MAX_SCREENED_EXCESS = 0.5
"""A run that violates a constraint by more than this ranks below all others."""
MAX_SLACK = 0.1
"""The relative slack in a constraint up to which a run is credited for it."""
PATHWISE_PREFERENCE = 0.01
"""`pathwise` is cheaper to retrain, so it leads unless it trails by this many units."""
RESTARTED_RUNS = 2
MARGIN_STEP = 0.05
MAX_RETRAININGS = 3
TARGET_EXCESS = -0.015
"""The relative excess around which the interpolated finalists are the densest."""
INTERPOLATION_OFFSETS = np.array([-0.3, -0.15, -0.07, 0, 0.07, 0.15, 0.3, 0.6])


class _ScreenedRun(NamedTuple):
    """A run, with the policy that represents it and that policy's sampled statistics."""

    run: Run
    spec: PolicySpec
    statistics: Statistics
    episode_length: int


def uses_multistart(problem: Problem, objective: Objective, options: SearchOptions) -> bool:
    """Return whether `MultistartSolver` handles these arguments."""
    if options.algorithm is None:
        return objective.has_cost_cvar or not (
            has_discrete_observations(problem) or problem.average
        )
    return isinstance(options.learner, BatchedLearner)


class MultistartSolver:
    """Trains every applicable learner from several starts, and selects on new episodes.

    No learner's own estimate takes part in the selection, so a biased gradient cannot win by it.

    Args:
      objective: The objective that the session was opened for. The risk-neutral baseline reuses
        its compiled program.

    Attributes:
      seed_count: The largest number of runs of one learner.
    """

    def __init__(
        self,
        problem: Problem,
        objective: Objective,
        options: SearchOptions,
        selection: FinalSelection,
    ) -> None:
        self._problem = problem
        self._objective = objective
        self._options = options
        self._selection = selection
        self._trainers: dict[jax.tree_util.PyTreeDef, list[StartTrainer]] = {}
        self._leader: Run | None = None
        self._is_continuous = isinstance(getattr(problem, "actions", None), Box)
        self._progress = options.progress or (lambda done, total: None)
        self.seed_count = validate_value("seeds", SeedCount | None, options.seeds)
        self.seed_count = self.seed_count or PPO_BUDGET.run_count
        self._get_trainers(objective)  # Validates the options.
        check_learnable(problem)
        check_episodes_end(problem)

    @property
    def stats(self) -> SolverStats:
        """The work so far, and the learner of the latest search's best run."""
        trainers = [trainer for group in self._trainers.values() for trainer in group]
        leading_trainer = trainers[0] if self._leader is None else self._leader.trainer
        return SolverStats(
            algorithm=leading_trainer.name,
            runs=sum(trainer.run_count for trainer in trainers),
            diverged=sum(trainer.diverged_count for trainer in trainers),
            transitions=self._selection.transitions + sum(one.transitions for one in trainers),
            backend=leading_trainer.backend,
        )

    def solve_from_samples(
        self, objectives: Sequence[Objective], seed_count: int | None, neutral: Candidate | None
    ) -> list[Candidate]:
        """Return the best policy found for each objective.

        Args:
          objectives: Several objectives are the bounds of a frontier. Each then gets one run, with
            the learner and the start that led the previous search.
          seed_count: Unused.
          neutral: Unused.
        """
        factor = UNCONSTRAINED_EVALUATION_FACTOR
        if objectives[0].is_constrained:
            factor = CONSTRAINED_EVALUATION_FACTOR
        transitions = factor * (self._options.transitions or PPO_BUDGET.transitions)
        transitions = max(transitions, MIN_EVALUATION_TRANSITIONS)
        if len(objectives) == 1:
            return [self._solve(objectives[0], transitions)]
        candidates: list[Candidate] = []
        for objective in objectives:
            self._progress(len(candidates), len(objectives))
            candidates.append(self._solve_from_leader(objective, transitions / 4))
        return candidates

    def _solve(self, objective: Objective, transitions: float) -> Candidate:
        task = Task(objective)
        is_baseline = objective.is_risk_neutral and not self._objective.is_risk_neutral
        if is_baseline:
            task = Task(self._objective, risk_weight=0.0, length_factor=BASELINE_LENGTH_FACTOR)
            transitions = MIN_EVALUATION_TRANSITIONS
        trainers = self._get_trainers(task.objective)
        self._progress(0, 3)
        key = self._selection.split_key()
        screened = []
        trainer = trainers[0]
        if len(trainers) > 1:
            # Only the learner of the best run of this round trains its other runs.
            batches = map_in_threads(
                lambda trainer: trainer.train(task, range(self._count_runs(trainer)[0])), trainers
            )
            screened = self._screen(objective, list(itertools.chain(*batches)), key, transitions)
            trainer = _select_leader(objective, screened).run.trainer
        self._progress(1, 3)
        first_run_count, run_count = self._count_runs(trainer)
        if start_indices := range(first_run_count if screened else 0, run_count):
            runs = trainer.train(task, start_indices)
            screened += self._screen(objective, runs, key, transitions)
        if not (is_baseline or objective.is_constrained or self._is_continuous):
            # A warm restart reopens the choices on which a softmax has saturated too early.
            best = sorted(screened, key=functools.partial(_get_rank, objective))[:RESTARTED_RUNS]
            runs = trainer.restart([entry.run for entry in best])
            screened += self._screen(objective, runs, key, transitions)
        self._progress(2, 3)
        if not is_baseline:
            self._leader = _select_leader(objective, screened).run
        candidate = self._select(objective, screened, key, transitions)
        self._progress(3, 3)
        return candidate

    def _count_runs(self, trainer: StartTrainer) -> tuple[int, int]:
        """Return the number of runs of a learner in the first round, and in total."""
        budget = _get_budget(trainer.learner)
        run_count = self.seed_count if self._options.seeds else budget.run_count
        return min(budget.first_run_count, run_count), run_count

    def _solve_from_leader(self, objective: Objective, transitions: float) -> Candidate:
        assert self._leader is not None
        trainers = {trainer.name: trainer for trainer in self._get_trainers(objective)}
        runs = trainers[self._leader.trainer.name].train(
            Task(objective), [self._leader.start_index]
        )
        key = self._selection.split_key()
        return self._select(
            objective, self._screen(objective, runs, key, transitions), key, transitions
        )

    def _select(
        self, objective: Objective, screened: list[_ScreenedRun], key: jax.Array, transitions: float
    ) -> Candidate:
        # On recorded data, an earlier checkpoint may generalize better.
        is_recorded = has_held_out_states(self._problem)
        checkpoint_indices = range(len(CHECKPOINT_FRACTIONS)) if is_recorded else [-1]
        finalists = [
            spec
            for run, *_ in screened
            for index in checkpoint_indices
            for spec in run.list_policies(index)
        ]
        multipliers = None
        if objective.is_constrained:
            leader = _select_leader(objective, screened)
            summary = leader.run.summarize()
            multipliers = objective.convert_multipliers(summary.multiplier, summary.statistics)
            if self._options.transitions is None and math.isfinite(leader.statistics.mean):
                transitions = max(transitions, MIN_CONSTRAINED_EPISODES * leader.episode_length)
            finalists += self._calibrate(objective, leader, key, transitions)
        with screened[0].run.trainer.placement.activate():
            candidate = self._selection.select(objective, finalists, transitions)
        return candidate._replace(multipliers=multipliers)

    def _calibrate(
        self, objective: Objective, leader: _ScreenedRun, key: jax.Array, transitions: float
    ) -> list[PolicySpec]:
        """Return policies just inside the bounds, which a run hits only within a few percent.

        The leader's second half is repeated with other margins, until two of its policies are on
        opposite sides of the target. They have a common ancestor, so their weights interpolate.
        """
        previous = current = leader
        error = objective.compute_max_excess(leader.statistics) - TARGET_EXCESS
        is_slack = error < 0 and not np.any(leader.run.summarize().multiplier > 0)
        if is_slack or not math.isfinite(error):
            return []
        margin = 0.0
        specs = []
        for attempt in range(MAX_RETRAININGS):
            margin += np.clip(error, -0.5, 0.5) + np.sign(error) * MARGIN_STEP * 2**attempt
            previous = current
            previous_error = error
            run = leader.run.trainer.retrain(leader.run, margin)
            (current,) = self._screen(objective, [run], key, transitions)
            specs.append(current.spec)
            error = objective.compute_max_excess(current.statistics) - TARGET_EXCESS
            if not error * previous_error > 0:
                break
        if not error * previous_error < 0:
            return specs
        # The offsets point toward the feasible end.
        weights = previous_error / (previous_error - error) - np.sign(error) * INTERPOLATION_OFFSETS
        weights = weights[(weights > 0) & (weights < 1)].tolist()
        return specs + [_interpolate(previous.spec, current.spec, weight) for weight in weights]

    def _screen(
        self, objective: Objective, runs: list[Run], key: jax.Array, transitions: float
    ) -> list[_ScreenedRun]:
        """Estimate the statistics of `runs` from small samples with common random numbers."""
        # Under a constraint, the best discrete policy may have to randomize.
        specs = [run.list_policies()[-1 if self._is_continuous else 0] for run in runs]

        def sample_returns(spec: PolicySpec) -> MonteCarloSample:
            sample = MonteCarloSample(spec, key, objective.augments_state)
            return sample.ensure_batches(
                sample.count_batches_within(SCREENING_FRACTION * transitions)
            )

        with runs[0].trainer.placement.activate():
            samples = map_after_first(sample_returns, specs)
        self._selection.transitions += sum(sample.transitions for sample in samples)
        statistics = [sample.estimate_statistics(objective).value for sample in samples]
        lengths = [sample.episode_length for sample in samples]
        return list(map(_ScreenedRun, runs, specs, statistics, lengths))

    def _get_trainers(self, objective: Objective) -> list[StartTrainer]:
        structure = jax.tree.structure(objective)
        if structure not in self._trainers:
            options = self._options
            if options.algorithm is None:
                trainers = [self._build_trainer("ppo", make_algorithm("ppo"), objective)]
                with contextlib.suppress(InputError):  # The simulator is not differentiable.
                    trainers += [
                        self._build_trainer("pathwise", make_algorithm("pathwise"), objective)
                    ]
            else:
                trainers = [self._build_trainer(options.algorithm_name, options.learner, objective)]
            self._trainers[structure] = trainers
        return self._trainers[structure]

    def _build_trainer(self, name: str | None, learner: Any, objective: Objective) -> StartTrainer:
        problem = self._problem
        options = self._options
        learner = dataclasses.replace(learner, risk=objective).on(problem).validate()
        learner.check(problem)
        transitions = options.transitions
        if transitions is None:
            size_factor = min(1, FULL_BUDGET_PARAMS / learner.count_params(problem)) ** 0.5
            size_factor *= get_budget_fraction(problem)
            is_table = has_discrete_observations(problem)
            transitions = round(_get_budget(learner).transitions * (1 if is_table else size_factor))
        learner, iterations = plan_run(learner, problem, transitions)
        return StartTrainer(
            name,
            learner,
            problem,
            iterations,
            options.seed,
            options.initial_policy,
            options.metrics,
        )


def _get_budget(learner: BatchedLearner) -> LearnerBudget:
    return PATHWISE_BUDGET if isinstance(learner, Pathwise) else PPO_BUDGET


def _select_leader(objective: Objective, screened: Sequence[_ScreenedRun]) -> _ScreenedRun:
    return min(screened, key=functools.partial(_get_rank, objective))


def _get_rank(objective: Objective, entry: _ScreenedRun) -> tuple[float, float]:
    """Return a key that sorts the best run first. Violations are valued at its own multipliers."""
    excess = float(objective.compute_max_excess(entry.statistics))
    value = objective.compute_value(entry.statistics)
    if objective.is_constrained:
        multiplier = entry.run.summarize().multiplier
        value = objective.compute_penalized_value(entry.statistics, multiplier, MAX_SLACK)
    if isinstance(entry.run.trainer.learner, Pathwise):
        unit = objective.compute_units(entry.statistics.variance**0.5)[0]
        value = value + PATHWISE_PREFERENCE * unit
    if math.isnan(excess + value):
        return math.inf, math.inf
    return excess if excess > MAX_SCREENED_EXCESS else 0.0, -float(value)


def _interpolate(start: PolicySpec, end: PolicySpec, weight: float) -> PolicySpec:
    """Interpolate the parameters, and the normalization of the accumulated return."""

    def interpolate(start_leaf: Any, end_leaf: Any) -> Any:
        return (
            start_leaf if start_leaf is end_leaf else start_leaf + weight * (end_leaf - start_leaf)
        )

    return jax.tree.map(interpolate, start, end)
