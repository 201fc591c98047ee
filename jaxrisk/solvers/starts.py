"""Trains the runs of one batched learner from diverse starts, for a multistart search."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxrisk.algorithms.batched.base import BatchedLearner
from jaxrisk.algorithms.learner import RunSummary
from jaxrisk.algorithms.metrics import MetricsReporter
from jaxrisk.algorithms.training import RunState
from jaxrisk.core.concurrency import get_cpu_count
from jaxrisk.core.types import Numeric, Params
from jaxrisk.envs.protocol import Problem
from jaxrisk.envs.spaces import Box
from jaxrisk.objectives import Objective
from jaxrisk.policies.normalized import NormalizedPolicy
from jaxrisk.policies.spec import PolicySpec
from jaxrisk.policies.trained import TrainedPolicy
from jaxrisk.runner.batching import stack_runs, take_runs
from jaxrisk.runner.blocks import BlockLayout
from jaxrisk.runner.placement import Placement, Workload, choose_placement
from jaxrisk.runner.trainer import KeyData, Runs, Trainer
from jaxrisk.solvers.cloning import clone_policy


class Start(NamedTuple):
    """How a run begins.

    Attributes:
      bias_sign: The factor on a random preference for some actions, which is the same in all
        states. Two starts have opposite signs, so one explores far in each direction.
      warm_up_factor: The factor on the learner's `warm_up`. A long warm-up keeps the run from
        settling for a safe but poor policy, and a short one from committing to a risky route.
    """

    bias_sign: float
    warm_up_factor: float


STARTS = Start(0, 1), Start(1, 0.1), Start(-1, 1), Start(0, 1)
LOGIT_BIAS = 1.5
CONTINUOUS_BIAS = 0.7
"""The root mean square of a start's preference, for discrete and for continuous actions."""
CLONE_RATE_FACTOR = 0.5
"""The factor on the learning rate of a run that starts from the user's policy."""
RESTART_FRACTION = 0.25
CHECKPOINT_FRACTIONS = 1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 1.0


class Task(NamedTuple):
    """What a batch of runs learns.

    Attributes:
      objective: The objective.
      risk_weight: A factor on the learner's `risk_weight`, which is 0 for a risk-neutral baseline.
      length_factor: A factor on the learner's number of iterations.
    """

    objective: Objective
    risk_weight: float = 1.0
    length_factor: float = 1.0


class Run(NamedTuple):
    """A finished run. Its arrays have no run axis.

    Attributes:
      trainer: The trainer that produced it.
      start_index: The index of its start.
      inputs: Its seed, settings and initial parameters.
      checkpoints: Its state after each of `CHECKPOINT_FRACTIONS` of its iterations.
    """

    trainer: "StartTrainer"
    start_index: int
    inputs: Runs
    checkpoints: list[RunState]

    def summarize(self, checkpoint_index: int = -1) -> RunSummary:
        """Return the results at a checkpoint, by default the last one."""
        state, history, _ = self.checkpoints[checkpoint_index]
        return self.trainer.learner.summarize(state, history)

    def list_policies(self, checkpoint_index: int = -1) -> list[PolicySpec]:
        """Return the policy at a checkpoint, followed by any deterministic version of it."""
        params, threshold_params, *_ = self.summarize(checkpoint_index)
        learner = self.trainer.learner
        return [
            learner.get_policy(self.trainer.problem, variant, threshold_params)
            for variant in (params, learner.remove_noise(params))
            if variant is not None
        ]


@dataclasses.dataclass
class StartTrainer:
    """Trains one learner on objectives of one structure, with a single compilation.

    Attributes:
      name: The learner's registered name, or None if the user passed an instance.
      learner: The planned learner.
      problem: The problem to train on.
      iterations: The length of a full run.
      seed: The seed of the search.
      initial_policy: The user's policy, which the first start imitates, or None.
      metrics: Reports to the user's callback, or None.
      run_count: The number of runs started so far.
      diverged_count: The number of those that diverged.
      transitions: The number of transitions simulated so far.
    """

    name: str | None
    learner: BatchedLearner
    problem: Problem
    iterations: int
    seed: int
    initial_policy: TrainedPolicy | None
    metrics: MetricsReporter | None
    run_count: int = 0
    diverged_count: int = 0
    transitions: int = 0

    def train(self, task: Task, start_indices: Sequence[int]) -> list[Run]:
        """Train a run from each of the starts."""
        inputs = [self._build_inputs(task, index) for index in start_indices]
        runs = stack_runs(inputs)
        state = jax.device_get(self._trainer.start(runs))
        checkpoints = []
        for fraction in CHECKPOINT_FRACTIONS:
            state = self._advance(runs, state, fraction)
            checkpoints.append(state)
        self.run_count += len(inputs)
        self.diverged_count += int(state.state.diverged.sum())
        return [
            Run(self, start_index, inputs[row], take_runs(checkpoints, row))
            for row, start_index in enumerate(start_indices)
        ]

    def retrain(self, run: Run, margin: float) -> Run:
        """Repeat the second half of `run` with another `margin` inside the bounds."""
        inputs = run.inputs._replace(settings={**run.inputs.settings, "margin": margin})
        state = self._advance(stack_runs([inputs]), stack_runs([run.checkpoints[-2]]), 1.0)
        return run._replace(inputs=inputs, checkpoints=[*run.checkpoints[:-1], take_runs(state, 0)])

    def restart(self, runs: Sequence[Run]) -> list[Run]:
        """Continue finished `runs` from `RESTART_FRACTION` of their schedules, with new noise."""
        inputs = stack_runs([run.inputs for run in runs])
        final = stack_runs([run.checkpoints[-1] for run in runs])
        iteration = (RESTART_FRACTION * final.iteration).astype(np.int32)
        state = final.state
        # The recorded returns keep their age.
        ages = final.iteration[:, None].astype(np.float32) - state.returns.iterations
        returns = state.returns._replace(iterations=iteration[:, None].astype(np.float32) - ages)
        key = KeyData(state.key.data + 1)
        state = state._replace(iteration=iteration, returns=returns, key=key)
        final = self._advance(inputs, final._replace(state=state, iteration=iteration), 1.0)
        return [
            run._replace(checkpoints=[*run.checkpoints[:-1], take_runs(final, row)])
            for row, run in enumerate(runs)
        ]

    @property
    def backend(self) -> str | None:
        """The `Trainer.backend`, or None before the first run."""
        return self._trainer.backend if self.run_count else None

    @functools.cached_property
    def placement(self) -> Placement:
        """The devices that train the runs."""
        return choose_placement(self._build_workload(len(STARTS)))

    def _build_workload(self, run_count: int) -> Workload:
        return Workload.from_learner(self.learner, self.problem, self.iterations, run_count)

    @functools.cached_property
    def _trainer(self) -> Trainer:
        learner = self.learner
        run_count = get_cpu_count() if self.placement.profile.is_cpu else len(STARTS)
        blocks = BlockLayout.from_workload(self._build_workload(run_count), self.placement)
        if blocks.thread_count > 1:  # Three runs on two cores then end together.
            blocks = blocks._replace(thread_count=max(blocks.thread_count, len(STARTS)))
        example_runs = stack_runs([self._build_inputs(Task(learner.risk), 0)] * len(STARTS))
        return Trainer(learner, self.problem, example_runs, self.iterations, blocks, self.metrics)

    def _advance(self, runs: Runs, state: RunState, end_fraction: float) -> RunState:
        end = round(end_fraction * runs.settings["planned_iterations"][0])
        count = end - int(state.iteration[0])
        self.transitions += len(runs.seed) * self.learner.count_transitions(count)
        return jax.device_get(self._trainer.advance(runs, state, count))

    def _build_inputs(self, task: Task, start_index: int) -> Runs:
        learner = self.learner
        cycle, position = divmod(start_index, len(STARTS))
        start = STARTS[position]
        seed = np.random.default_rng([self.seed, start_index]).integers(2**32, dtype=np.uint32)
        learning_rate: Numeric = learner.learning_rate
        is_network = isinstance(learner.policy, NormalizedPolicy)
        if start_index == 0 and is_network and self.initial_policy is not None:
            params = self._clone_params
            start = Start(0, 0)
            learning_rate *= CLONE_RATE_FACTOR
        else:
            params = jax.device_get(_sample_params(learner, self.problem, seed))
            params = self._add_bias(params, start.bias_sign, cycle)
        settings = {
            "risk": task.objective,
            "risk_weight": task.risk_weight * learner.risk_weight,
            "planned_iterations": max(1, round(task.length_factor * self.iterations)),
            "warm_up": start.warm_up_factor * learner.warm_up,
            "learning_rate": learning_rate,
            "margin": 0.0,
        }
        return Runs(np.array(seed), jax.tree.map(np.float64, settings), params=params)

    @functools.cached_property
    def _clone_params(self) -> Params:
        key = jax.random.key(self.seed)
        return jax.device_get(clone_policy(self.learner, self.problem, self.initial_policy, key))

    def _add_bias(self, params: Params, sign: float, cycle: int) -> Params:
        is_network = isinstance(self.learner.policy, NormalizedPolicy)
        outputs = params.bias if is_network else params
        shape = outputs.shape if is_network else outputs.shape[-1:]
        direction = np.random.default_rng([self.seed, cycle, 1]).normal(size=shape)
        if isinstance(getattr(self.problem, "actions", None), Box):
            bias = CONTINUOUS_BIAS * np.sign(direction)
        else:
            direction -= direction.mean(axis=-1, keepdims=True)
            bias = LOGIT_BIAS * direction / (direction.std(axis=-1, keepdims=True) + 1e-12)
        outputs = np.asarray(outputs + sign * bias, outputs.dtype)
        return params._replace(bias=outputs) if is_network else outputs


@jax.jit
def _sample_params(learner: BatchedLearner, problem: Problem, seed: Numeric) -> Params:
    return learner.sample_params(problem, jax.random.key(seed))
