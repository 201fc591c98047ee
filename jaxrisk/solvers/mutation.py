"""Diversifies the runs of a population: their initial parameters, settings and mutations."""

from typing import NamedTuple

import jax
import numpy as np

from jaxrisk.algorithms.learner import Learner, LearnerState
from jaxrisk.algorithms.primal_dual import Algorithm
from jaxrisk.envs.protocol import Problem
from jaxrisk.policies.gibbs import Gibbs
from jaxrisk.policies.neural import NetworkPolicy
from jaxrisk.runner.batching import take_runs
from jaxrisk.runner.trainer import KeyData, Runs


class PenaltySchedule(NamedTuple):
    """How runs approach the constraint, with an entry per run. Each suits different problems.

    Attributes:
      starts_feasible: Whether the run starts with a large multiplier and a tightened bound, rather
        than maximizing the mean first.
      penalty: The augmented Lagrangian's coefficient. Where the efficient frontier is convex, a run
        converges to the bound only if this coefficient is large.
      step_factor: A factor on the actor's step size.
    """

    starts_feasible: np.ndarray
    penalty: np.ndarray
    step_factor: np.ndarray


PENALTY_SCHEDULES = PenaltySchedule(
    starts_feasible=np.array([False, True, False, True, False, True, False]),
    penalty=np.array([3.0, 10, 3, 40, 10, 3, 30]),
    step_factor=np.array([1, 0.25, 1, 0.5, 1, 1, 0.4]),
)
# A run's initial parameters add noise for each parameter, noise for each action that all states
# share, and a multiple of the warm start's probabilities. Runs cycle through these empirical
# scales. The lengths are coprime, so that all combinations occur.
PARAMETER_STDS = 0, 1, 0.3, 2, 1
ACTION_BIAS_STDS = 0, 0, 2
WARM_START_WEIGHTS = 0, 0, 5, 0, 0, 0, 0, 0
TAIL_WARM_START_WEIGHTS = 4, 6, 2, 0, 3, 8, 5, 0
"""Few episodes fall in the tail, so most runs for a tail objective use the warm start."""
MUTATION_STD = 1.5
"""The standard deviation of a resampled parameter around its initial value."""


def get_penalty_schedules(indices: np.ndarray) -> PenaltySchedule:
    """Return the schedule of the run with each index, cycling through `PENALTY_SCHEDULES`."""
    return take_runs(PENALTY_SCHEDULES, indices % len(PENALTY_SCHEDULES.penalty))


class Mutator:
    """Diversifies the runs of any learner, through their random streams alone."""

    def __init__(self, seed: int) -> None:
        self._rng = np.random.default_rng(seed)

    def sample_runs(
        self, indices: np.ndarray, warm_start: np.ndarray | None, multiplier_units: np.ndarray
    ) -> Runs:
        """Return the initial population.

        Args:
          indices: Each run's index among the runs of its objective.
          warm_start: A tabular policy's probabilities, near which some runs may start, or None.
          multiplier_units: The `multiplier_unit` of each run's objective.
        """
        return Runs(self._rng.integers(2**32, size=len(indices), dtype=np.uint32), {})

    def mutate(
        self, runs: Runs, state: LearnerState, indices: np.ndarray, multiplier_units: np.ndarray
    ) -> None:
        """Alter the runs at `indices` in place. `multiplier_units` has a row for each of them."""
        for node in jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, KeyData)):
            if isinstance(node, KeyData):
                node.data[indices] = self._rng.integers(2**32, size=node.data[indices].shape)


class ActorCriticMutator(Mutator):
    """Also varies an `Algorithm`'s policy parameters, step sizes and multipliers."""

    def __init__(self, algorithm: Algorithm, problem: Problem, seed: int) -> None:
        super().__init__(seed)
        self._algorithm = algorithm
        shape = algorithm.describe_params(problem).shape
        self._is_tabular = len(shape) == 2
        # The rows for the levels of one state's accumulated return are varied together.
        self._level_count = shape[0] // len(problem.action_mask) if self._is_tabular else 1
        self._shape = shape[0] // self._level_count, *shape[1:]
        if self._is_tabular:
            self._initial_state = int(_sample_initial_state(problem, np.uint32(seed)))

    def sample_runs(
        self, indices: np.ndarray, warm_start: np.ndarray | None, multiplier_units: np.ndarray
    ) -> Runs:
        rng = self._rng
        actor = self._algorithm.actor
        count = len(indices)

        def cycle(values: tuple[float, ...]) -> np.ndarray:
            return np.array(values)[indices % len(values)].reshape(-1, *[1] * len(self._shape))

        params = cycle(PARAMETER_STDS) * rng.normal(size=(count, *self._shape))
        if self._is_tabular:
            params += cycle(ACTION_BIAS_STDS) * rng.normal(size=(count, 1, self._shape[1]))
            if warm_start is not None:
                is_tail = self._algorithm.risk.augments_state
                params += (
                    cycle(TAIL_WARM_START_WEIGHTS if is_tail else WARM_START_WEIGHTS) * warm_start
                )
        params = np.clip(actor.initial + params, actor.lower, actor.upper)
        # Log-uniform over an empirical range.
        multipliers = np.exp(rng.uniform(-4, 3, count))
        schedules = get_penalty_schedules(indices)
        settings = self._build_settings(schedules)
        if self._algorithm.multiplier.relative:
            multipliers *= schedules.starts_feasible
            settings["multiplier.initial"] = (multipliers * multiplier_units.T).T
        runs = super().sample_runs(indices, warm_start, multiplier_units)
        return runs._replace(settings=settings, params=params.repeat(self._level_count, axis=1))

    def mutate(
        self, runs: Runs, state: LearnerState, indices: np.ndarray, multiplier_units: np.ndarray
    ) -> None:
        """Resample the parameters of a few states, and the penalty schedule.

        A constrained optimum often differs from a good policy in only a few states.
        """
        rng = self._rng
        count = len(indices)
        row_count = self._shape[0]
        # The probability of mutating a row is log-uniform from 1 / (2 · row_count) to 1 / 2.
        mutation_rate = np.exp(rng.uniform(-np.log(2 * row_count), -np.log(2), (count, 1)))
        is_mutated = rng.random((count, row_count)) < mutation_rate
        if self._is_tabular:
            is_mutated[:, self._initial_state] |= rng.random(count) < 0.5
        is_mutated = is_mutated.repeat(self._level_count, axis=1)
        params = state.actor.params[indices]
        noise = rng.normal(size=params[is_mutated].shape)
        params[is_mutated] = self._algorithm.actor.initial + MUTATION_STD * noise
        state.actor.params[indices] = params
        state.actor.average[indices] = params
        super().mutate(runs, state.key, indices, multiplier_units)
        multipliers = np.exp(rng.uniform(-2, 2, count))  # Log-uniform over an empirical range.
        schedules = get_penalty_schedules(rng.integers(2**16, size=count))
        for name, values in self._build_settings(schedules).items():
            runs.settings[name][indices] = values
        if self._algorithm.multiplier.relative:
            state.multiplier[indices] = (multipliers * multiplier_units.T).T

    def _build_settings(self, schedules: PenaltySchedule) -> dict[str, np.ndarray]:
        multiplier = self._algorithm.multiplier
        settings = {
            "actor.step.scale": self._algorithm.actor.step.scale * schedules.step_factor,
            "multiplier.step.scale": np.full(len(schedules.penalty), multiplier.step.scale),
        }
        if multiplier.relative:
            settings["multiplier.penalty"] = schedules.penalty
        return settings


@jax.jit
def _sample_initial_state(problem: Problem, seed: np.uint32) -> jax.Array:
    return problem.reset(jax.random.key(seed), 1)[0]


def build_mutator(learner: Learner, problem: Problem, seed: int) -> Mutator:
    """Return an `ActorCriticMutator` if it supports `learner`, and otherwise a `Mutator`."""
    if isinstance(learner, Algorithm) and isinstance(learner.policy, Gibbs | NetworkPolicy):
        return ActorCriticMutator(learner, problem, seed)
    return Mutator(seed)
