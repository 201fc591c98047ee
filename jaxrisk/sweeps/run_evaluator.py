"""Evaluates a group's finished runs, and returns the columns that the results store."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxrisk.algorithms.learner import Learner, RunSummary, flatten_params
from jaxrisk.algorithms.training import RunState
from jaxrisk.backends.scan import serialize_vmap_on_cpu
from jaxrisk.core.concurrency import get_cpu_count, map_after_first
from jaxrisk.core.moments import Moments
from jaxrisk.core.precision import make_array_views, use_float64
from jaxrisk.core.settings import replace_fields
from jaxrisk.core.types import Numeric, Params
from jaxrisk.envs.model import Model
from jaxrisk.envs.protocol import Problem, has_discrete_observations
from jaxrisk.estimators.exact import estimate_solver_bytes
from jaxrisk.evaluation.bounded import DEFAULT_WORK
from jaxrisk.evaluation.episode_batches import get_batch_size
from jaxrisk.evaluation.evaluate import (
    SCREENING_BATCHES,
    EvaluationBudget,
    PolicyEvaluation,
    evaluate_policies,
    has_exact_method,
    make_key,
)
from jaxrisk.evaluation.sampling import MIN_EVALUATION_TRANSITIONS
from jaxrisk.planning.evaluation import estimate_host_work
from jaxrisk.planning.screening import compute_screened_moments
from jaxrisk.policies.spec import PolicySpec
from jaxrisk.runner.batching import map_blocks, stack_runs, take_runs
from jaxrisk.runner.placement import Placement
from jaxrisk.runner.trainer import DISCOUNT, Runs, specialize
from jaxrisk.sweeps.final_policy import estimate_episode_return, select_policy
from jaxrisk.sweeps.group import Group
from jaxrisk.sweeps.variables import (
    HISTORY_VARIABLES,
    MOMENT_VARIABLES,
    THRESHOLD_VARIABLES,
    Columns,
)

CPU_BLOCK_SIZE = 256
"""The number of policies that a CPU core evaluates exactly in one call."""
ACCELERATOR_BLOCK_BYTES = 2**31
"""The memory budget of one exact evaluation call on an accelerator."""
MIN_COMPILED_WORK = 3e6
"""With less work than this, which is about 90 small policies, the host is faster than compiling."""
RUN_BUDGET = EvaluationBudget(
    MIN_EVALUATION_TRANSITIONS, bounding_work=DEFAULT_WORK / 16, screens=True
)
"""The evaluation budget of one run, which is reduced because a sweep evaluates many runs."""
EVALUATION_STREAM = 1
"""The random stream of a run's seed that evaluation uses. Training uses stream 0."""
SELECTION_STREAM = 3
"""The stream for the choice of a deterministic policy. Screening uses stream 2."""


def count_min_episodes(group: Group) -> int:
    """Return the minimum number of evaluation episodes per run, or 0 if the model is known."""
    model = group.models[0]
    return 0 if model.is_known else SCREENING_BATCHES * get_batch_size(model.problem)


def _is_worth_compiling(group: Group, seed_count: int) -> bool:
    problem: Any = group.example_problem
    return estimate_host_work(problem, len(group.cells) * seed_count) >= MIN_COMPILED_WORK


class RunEvaluator:
    """Evaluates the runs of one group, with one compilation."""

    def __init__(
        self, group: Group, example_runs: Runs, seed_count: int, placement: Placement
    ) -> None:
        """Compile the exact evaluation, if it applies, for the structure of `example_runs`."""
        self._group = group
        self._placement = placement
        self._is_exact = has_exact_method(group.models[0], group.learner.risk)
        self._is_compiled = self._is_exact and _is_worth_compiling(group, seed_count)
        if not self._is_compiled:
            return
        run_count = len(example_runs.seed)
        self._thread_count = get_cpu_count()
        self._block_size = min(CPU_BLOCK_SIZE, math.ceil(run_count / self._thread_count))
        if placement.profile.has_float64 and not placement.profile.is_cpu:
            capacity = ACCELERATOR_BLOCK_BYTES // estimate_solver_bytes(group.models[0].problem)
            self._block_size = max(1, min(run_count, capacity))
            self._thread_count = 1
        size = self._block_size
        runs = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((size,), leaf.dtype), example_runs)
        params = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct((size, *leaf.shape), np.float64),
            group.params_template,
        )
        is_undiscounted = bool(np.any(np.equal(self._get_discounts(), 1)))
        with placement.activate(), use_float64():
            self._shared = jax.device_put(make_array_views((group.learner, group.problem)))
            lowered = _compute_moments.lower(self._shared, (runs, params), is_undiscounted)
            self._compiled = lowered.compile()

    def evaluate(self, runs: Runs, state: RunState) -> Columns:
        """Return every stored variable, with a leading axis over `runs`."""
        with self._placement.activate():
            return self._compute_columns(runs, state)

    def _compute_columns(self, runs: Runs, state: RunState) -> Columns:
        summary = self._group.learner.summarize(state.state, state.history)
        is_simulator = not has_discrete_observations(self._group.example_problem)
        if is_simulator:
            selected = self._map_policies(runs, summary, select_policy)
            summary = summary._replace(params=stack_runs([spec.params for spec in selected]))
        estimate, low, high, episodes = evaluate_policies(
            functools.partial(self._build_evaluation, runs, summary),
            len(runs.seed),
            functools.partial(self._compute_moments, runs, summary.params)
            if self._is_compiled
            else None,
        )
        settings = {name: values for name, values in runs.settings.items() if name != DISCOUNT}
        objective = replace_fields(self._group.learner, settings).risk
        columns = {
            "policy": flatten_params(summary.params),
            "objective": np.asarray(objective.compute_value(estimate)),
            "feasible": objective.is_feasible(low, high) & ~np.isnan(estimate.mean),
            "multiplier": state.history.multiplier[:, -1],
            "diverged": summary.diverged,
            **objective.report(estimate),
            **dict(zip(HISTORY_VARIABLES, state.history, strict=True)),
        }
        if summary.threshold_params is not None:
            columns.update(zip(THRESHOLD_VARIABLES, summary.threshold_params, strict=True))
        for name in MOMENT_VARIABLES:
            columns[name] = getattr(estimate, name)
            columns[f"critic_{name}"] = getattr(summary.statistics, name)
            if not self._is_exact:
                columns[f"{name}_error"] = (getattr(high, name) - getattr(low, name)) / 2
        if not self._is_exact:
            columns["episodes"] = np.asarray(episodes)
        if is_simulator and np.any(np.less(self._get_discounts(), 1)):
            columns["episode_return"] = np.array(
                self._map_policies(runs, summary, lambda _, *args: estimate_episode_return(*args))
            )
        return columns

    def _get_discounts(self) -> Numeric:
        return self._group.cell_runs.settings.get(DISCOUNT, self._group.problem.discount)

    def _get_policy(
        self, runs: Runs, summary: RunSummary, index: int
    ) -> tuple[Learner, Model, PolicySpec]:
        learner, model = self._group.specialize_run(take_runs(runs, index))
        params, threshold_params = take_runs((summary.params, summary.threshold_params), index)
        return learner, model, learner.get_policy(model.problem, params, threshold_params)

    def _map_policies(
        self, runs: Runs, summary: RunSummary, function: Callable[..., Any]
    ) -> list[Any]:
        """Return `function(learner, spec, key)` for every run."""

        def apply(index: int) -> Any:
            learner, _, spec = self._get_policy(runs, summary, index)
            return function(learner, spec, make_key(int(runs.seed[index]), SELECTION_STREAM))

        return map_after_first(apply, range(len(runs.seed)))

    def _build_evaluation(self, runs: Runs, summary: RunSummary, index: int) -> PolicyEvaluation:
        learner, model, spec = self._get_policy(runs, summary, index)
        seed = int(runs.seed[index])
        return PolicyEvaluation(model, spec, learner.risk, seed, EVALUATION_STREAM, RUN_BUDGET)

    def _compute_moments(self, runs: Runs, params: Params) -> Moments:
        def compute_block(block: tuple[Runs, Params]) -> Moments:
            runs, params = block
            params = jax.tree.map(lambda leaf: leaf.astype(np.float64), params)
            with use_float64():
                return self._compiled(self._shared, (runs, params))

        return map_blocks(compute_block, (runs, params), self._block_size, self._thread_count)


@functools.partial(jax.jit, static_argnames="is_undiscounted")
def _compute_moments(
    shared: tuple[Learner, Problem], block: tuple[Runs, Params], is_undiscounted: bool
) -> Moments:
    def compute_run_moments(inputs: tuple[Runs, Params]) -> Moments:
        run, params = inputs
        learner, problem = specialize(*shared, run)
        spec: Any = learner.get_policy(problem, params)
        probabilities = spec.policy.compute_probabilities(spec.params, spec.problem)
        return compute_screened_moments(spec.problem, probabilities, is_undiscounted)

    return jax.vmap(serialize_vmap_on_cpu(compute_run_moments))(block)
