"""Runs any learner on one problem: a single iteration, a segment of iterations, or a whole run."""

import functools
import itertools
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from annotated_types import Gt
from jax import lax
from jaxtyping import Array, ArrayLike

from jaxrisk.algorithms.learner import (
    Info,
    Learner,
    LearnerState,
    check_is_learner,
    count_iterations,
)
from jaxrisk.algorithms.metrics import Callback, MetricsReporter
from jaxrisk.backends.indexing import write_row
from jaxrisk.core.errors import InputError
from jaxrisk.core.settings import validate_value
from jaxrisk.core.tracers import is_traced
from jaxrisk.core.types import Params
from jaxrisk.envs.protocol import Problem, check_is_problem
from jaxrisk.evaluation.sampling import check_episodes_end
from jaxrisk.planning.learnability import check_learnable

DEFAULT_TRANSITIONS = 4_000_000
MAX_ITERATIONS = 2**31 - 1
MAX_HISTORY_LENGTH = 64
"""Caps the history, so that memory does not grow with the length of a run."""
SEGMENT_COUNT = 16


class TrainResult(NamedTuple):
    """The result of `train`.

    Attributes:
      state: The learner's final state.
      history: The `Info` of up to 64 evenly spaced iterations, ending with the last.
    """

    state: LearnerState
    history: Info


class RunState(NamedTuple):
    """A run in progress: a `TrainResult` so far, and the number of completed iterations."""

    state: LearnerState
    history: Info
    iteration: Array


def init(algorithm: Learner, problem: Problem, key: Array, params: Params = None) -> LearnerState:
    """Return an algorithm's state before its first iteration. It works under `jit` and `vmap`.

    Args:
      algorithm: A built-in algorithm, such as `spsa()`, or any other `Learner`.
      problem: The problem to learn on.
      key: The PRNG key from which all of the run's randomness derives.
      params: The initial policy parameters, with the structure of `policy.init(problem)`. A table
        has shape [states, actions]. If None, the algorithm chooses them.

    Returns:
      The initial state, which is a `State` for the built-in algorithms.

    Raises:
      InputError: If the algorithm cannot run on `problem`, or `params` has the wrong shape.
    """
    algorithm = algorithm.on(problem)
    algorithm.check(problem)
    return algorithm.init(problem, key, params)


def step(algorithm: Learner, problem: Problem, state: LearnerState) -> tuple[LearnerState, Info]:
    """Run one iteration. It works under `jit`, `vmap`, `lax.scan` and `grad`.

    The randomness of a built-in algorithm depends only on the run's key and the iteration index.

    Args:
      algorithm: The algorithm. Its real-valued settings may differ from those passed to `init`.
      problem: The problem to learn on.
      state: The result of `init` or of the previous `step`.

    Returns:
      The next state, and the iteration's `Info` of scalars.
    """
    return algorithm.on(problem).step(problem, state)


def train(
    algorithm: Learner,
    problem: Problem,
    key: Array,
    transitions: int = DEFAULT_TRANSITIONS,
    params: Params = None,
    callback: Callback | None = None,
) -> TrainResult:
    """Train one run as a single compiled program. It works under `jit` and `vmap`.

    Args:
      algorithm: A built-in algorithm, such as `spsa()`, or any other `Learner`.
      problem: The problem to learn on.
      key: The PRNG key from which all of the run's randomness derives.
      transitions: The maximum number of transitions to simulate, including perturbed rollouts. It
        is static: another value recompiles.
      params: The initial policy parameters, as for `init`.
      callback: Called after each of up to 16 equal segments with a dict of scalars: `iteration`,
        `transitions`, `seconds`, `runs`, and the fields of `Info`. An exception from it ends the
        run. It does not change the result, and cannot be used under `jit` or `vmap`.

    Returns:
      The final state, and a history whose arrays have shape [min(iterations, 64)].

    Raises:
      InputError: If a setting is invalid, the algorithm cannot run on `problem`, or `transitions`
        does not cover one iteration.
    """
    check_is_learner(algorithm)
    check_is_problem(problem)
    algorithm = algorithm.on(problem).validate()
    algorithm.check(problem)
    check_learnable(problem)
    check_episodes_end(problem)
    algorithm, iterations = plan_run(algorithm, problem, transitions)
    if callback is None:
        return _train(algorithm, problem, key, iterations, params)
    return _train_in_segments(algorithm, problem, key, iterations, params, callback)


def start_run(
    learner: Learner, problem: Problem, key: Array, params: Params, history_length: int
) -> RunState:
    """Return a new run of a resolved `learner`, with a zeroed history."""
    history = Info(*jnp.zeros((len(Info._fields), history_length)))
    return RunState(learner.init(problem, key, params), history, jnp.int32(0))


def run_iterations(
    learner: Learner, problem: Problem, run: RunState, count: ArrayLike, record_points: Array
) -> RunState:
    """Advance `run` by `count` iterations. Splitting a run into segments does not change it.

    Args:
      record_points: The result of `list_record_points` for the whole run.
    """

    def iterate(_: int, run: RunState) -> RunState:
        # Write to the first entry whose record point has not been reached. The last write to an
        # entry is then the one from its record point.
        index = jnp.sum(record_points <= run.iteration)
        result = learner.step(problem, run.state)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Info)):
            raise InputError(
                f"{type(learner).__name__}.step must return (state, jaxrisk.Info(...)); got "
                f"{type(result).__name__}"
            )
        state, info = result
        history = Info._make(
            write_row(column, index, jnp.asarray(value, column.dtype))
            for column, value in zip(run.history, info, strict=True)
        )
        return RunState(state, history, run.iteration + 1)

    return lax.fori_loop(0, count, iterate, run)


def list_record_points(iterations: int) -> list[int]:
    """Return the number of completed iterations at each entry of a run's history."""
    length = min(MAX_HISTORY_LENGTH, iterations)
    return [iterations * (index + 1) // length for index in range(length)]


def plan_run(learner: Learner, problem: Problem, transitions: float) -> tuple[Learner, int]:
    """Return `learner` planned for a budget of `transitions`, and how many iterations fit in it."""
    budget = validate_value("transitions", Annotated[int, Gt(0)], transitions)
    learner = learner.plan(problem, budget)
    minimum = learner.count_transitions(1)
    maximum = learner.count_transitions(MAX_ITERATIONS)
    if not minimum <= budget <= maximum:
        raise InputError(
            f"transitions must be from {minimum:,} (one iteration) to {maximum:,} with these "
            f"settings; got {budget:,}"
        )
    return learner, count_iterations(learner, budget)


def _train_in_segments(
    learner: Learner,
    problem: Problem,
    key: Array,
    iterations: int,
    params: Params,
    callback: Callback,
) -> TrainResult:
    metrics = MetricsReporter(callback)
    record_points = np.array(list_record_points(iterations), np.int32)
    shared = jax.device_put((learner, problem))
    run = _start_compiled_run(*shared, key, params, len(record_points))
    if is_traced(run):
        raise InputError("train cannot call a callback under jit or vmap; use sweep for many runs")
    ends = np.unique(np.linspace(0, iterations, SEGMENT_COUNT + 1).astype(int)).tolist()
    unreported = run.history, record_points, 0, 0
    for start, end in itertools.pairwise(ends):
        # Dispatch is asynchronous, so this segment runs while the previous one is reported.
        run = _run_compiled_iterations(*shared, run, end - start, record_points)
        metrics.report_segment(learner, *unreported)
        unreported = run.history, record_points, start, end
    metrics.report_segment(learner, *unreported)
    return TrainResult(run.state, run.history)


_start_compiled_run = jax.jit(start_run, static_argnums=4)
_run_compiled_iterations = jax.jit(run_iterations)


@functools.partial(jax.jit, static_argnames="iterations")
def _train(
    learner: Learner, problem: Problem, key: Array, iterations: int, params: Params
) -> TrainResult:
    record_points = jnp.array(list_record_points(iterations))
    run = start_run(learner, problem, key, params, len(record_points))
    run = run_iterations(learner, problem, run, iterations, record_points)
    return TrainResult(run.state, run.history)
