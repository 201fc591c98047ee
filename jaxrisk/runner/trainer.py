"""Trains many runs of any learner through one compiled program, on every core or device."""

import functools
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxrisk.algorithms.learner import Learner, LearnerState
from jaxrisk.algorithms.metrics import MetricsReporter
from jaxrisk.algorithms.training import RunState, list_record_points, run_iterations, start_run
from jaxrisk.backends.gpu.primitive import describe_loops
from jaxrisk.core.precision import make_array_views
from jaxrisk.core.settings import replace_fields
from jaxrisk.core.types import ArrayTree, Numeric, Params
from jaxrisk.envs.protocol import Problem, has_discrete_observations
from jaxrisk.runner.batching import count_runs, map_blocks, take_block, take_runs
from jaxrisk.runner.blocks import BlockLayout
from jaxrisk.runner.placement import needs_float64
from jaxrisk.runner.sharding import REPLICATED, SHARDED, build_mesh, shard_runs

DISCOUNT = "problem.discount"
"""The only per-run setting that belongs to the problem rather than the learner."""
PRNG_IMPL = "threefry2x32"
"""Named explicitly, so that a run's random stream does not depend on JAX's default."""

Progress = Callable[[int, int], None]
"""Called with the work done and the total. A call without new work marks a finished compilation."""


class Runs(NamedTuple):
    """The per-run inputs of a batch of runs. Every array has a leading axis over runs.

    Attributes:
      seed: The seed of each run's PRNG key.
      settings: Values, by dotted name, that replace those of the shared learner.
      model: Indices into a stacked batch of problems, or None if there is a single problem.
      params: The initial policy parameters, or None for the learner's default.
    """

    seed: np.ndarray
    settings: Mapping[str, ArrayTree]
    model: np.ndarray | None = None
    params: Params = None


class KeyData(NamedTuple):
    """Replaces a PRNG key in a state on the host, since NumPy cannot hold a typed key."""

    data: Numeric


class Trainer:
    """Starts and advances any number of runs, in blocks of one shape that compile once.

    Between calls, the runs are a `RunState` of plain arrays with a leading axis over runs, so they
    can be saved, dropped or copied. The state of a single block stays on the devices.

    Attributes:
      shapes: The `RunState` of one block, with a `jax.ShapeDtypeStruct` for each array.
      backend: How and where the inner loops run, and why.
    """

    def __init__(
        self,
        learner: Learner,
        problem: Problem,
        example_runs: Runs,
        iterations: int,
        blocks: BlockLayout,
        metrics: MetricsReporter | None = None,
    ) -> None:
        """Compile for runs with the structure of `example_runs`.

        `learner` must have its problem-dependent defaults resolved, as by `learner.on(problem)`.
        """
        self._learner = learner
        self._blocks = blocks
        self._metrics = metrics
        self._uses_float64 = needs_float64(learner)
        self._record_points = np.array(list_record_points(iterations), np.int32)
        profile = blocks.placement.profile
        self._mesh = build_mesh(profile.devices)
        layout = self._mesh, blocks.vmap_size
        options = _get_cpu_options(learner, problem, len(example_runs.seed) >= blocks.thread_count)
        # Integer leaves become floats, so that settings such as 2 and 2.5 share a compilation.
        learner = jax.tree.map(lambda leaf: np.asarray(leaf, float), learner)
        with (
            blocks.placement.activate(),
            jax.enable_x64(self._uses_float64),
            ThreadPoolExecutor(1) as pool,
        ):
            self._shared = self._put(make_array_views((learner, problem)), REPLICATED)
            runs = self._put(take_block(example_runs, 0, blocks.size), SHARDED)
            start = _start.lower(self._shared, runs, len(self._record_points), layout)
            compiled_start = pool.submit(start.compile)
            sharding = NamedSharding(self._mesh, SHARDED)
            self.shapes = jax.tree.map(
                lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding),
                start.out_info,
            )
            segment = np.int32(0), self._record_points
            advance = _advance.lower(self._shared, (runs, self.shapes), segment, layout)
            self._advance = advance.compile(options if profile.is_cpu else {})
            self._start = compiled_start.result()
        loops = "CPU loops" if profile.is_cpu else describe_loops(advance.as_text())
        self.backend = f"{loops} on {profile.name}, because {blocks.placement.reason}"

    def start(self, runs: Runs) -> RunState:
        """Return the state of `runs` before their first iteration."""
        return self._map_blocks(lambda block: self._start(self._shared, block), runs)

    def advance(self, runs: Runs, state: RunState, count: int) -> RunState:
        """Return the state of `runs` after `count` more iterations."""
        segment = np.int32(count), self._record_points
        state = self._map_blocks(
            lambda block: self._advance(self._shared, block, segment), (runs, state)
        )
        if self._metrics is not None and self._metrics.has_callback:
            end = int(np.asarray(state.iteration)[0])
            self._metrics.report_segment(
                self._learner, state.history, self._record_points, end - int(count), end
            )
        return state

    def _map_blocks(self, program: Callable[[ArrayTree], RunState], inputs: ArrayTree) -> RunState:
        def run_block(block: ArrayTree) -> RunState:
            with jax.enable_x64(self._uses_float64):
                return program(self._put(block, SHARDED))

        if count_runs(inputs) == self._blocks.size:
            return jax.block_until_ready(run_block(inputs))
        return map_blocks(run_block, inputs, self._blocks.size, self._blocks.thread_count)

    def _put(self, tree: ArrayTree, spec: PartitionSpec) -> ArrayTree:
        return jax.device_put(tree, NamedSharding(self._mesh, spec))


def specialize(learner: Learner, problem: Any, run: Runs) -> tuple[Learner, Problem]:
    """Return the learner and the problem of one `run`, whose arrays have no run axis."""
    settings = dict(run.settings)
    if run.model is not None:
        problem = take_runs(problem, run.model)
    if DISCOUNT in settings:
        problem = problem.with_discount(settings.pop(DISCOUNT))
    return replace_fields(learner, settings), problem


def _get_cpu_options(
    learner: Learner, problem: Problem, are_all_cores_busy: bool
) -> dict[str, Any]:
    # On a processor with AVX-512, this nearly halves the cost of random numbers.
    options: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
    if are_all_cores_busy:  # Intra-op parallelism then only adds overhead.
        options["xla_cpu_scheduler_type"] = "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
        options["xla_disable_hlo_passes"] = "cpu-parallel-task-assigner"
    if not (learner.model_free and has_discrete_observations(problem)):
        # YNNPACK is slow on small matrices and dot products, and holds memory until a call ends.
        options["xla_cpu_experimental_ynn_fusion_type"] = ""
    return options


@functools.partial(jax.jit, static_argnames=("history_length", "layout"))
def _start(
    shared: tuple[Learner, Problem], runs: Runs, history_length: int, layout: tuple[Mesh, int]
) -> RunState:
    def start(shared: tuple[Learner, Problem], run: Runs) -> RunState:
        learner, problem = specialize(*shared, run)
        key = jax.random.key(run.seed, impl=PRNG_IMPL)
        return _unwrap_keys(start_run(learner, problem, key, run.params, history_length))

    return shard_runs(start, *layout)(shared, runs)


@functools.partial(jax.jit, static_argnames="layout")
def _advance(
    shared: tuple[Learner, Problem],
    block: tuple[Runs, RunState],
    segment: tuple[jax.Array, jax.Array],
    layout: tuple[Mesh, int],
) -> RunState:
    def advance(
        replicated: tuple[tuple[Learner, Problem], ArrayTree], inputs: tuple[Runs, RunState]
    ) -> RunState:
        shared, (count, record_points) = replicated
        run, state = inputs
        learner, problem = specialize(*shared, run)
        return _unwrap_keys(
            run_iterations(learner, problem, _wrap_keys(state), count, record_points)
        )

    return shard_runs(advance, *layout)((shared, segment), block)


def _unwrap_keys(state: LearnerState) -> LearnerState:
    def unwrap(leaf: jax.Array) -> jax.Array | KeyData:
        is_key = jax.dtypes.issubdtype(jax.typeof(leaf).dtype, jax.dtypes.prng_key)
        return KeyData(jax.random.key_data(leaf)) if is_key else leaf

    return jax.tree.map(unwrap, state)


def _wrap_keys(state: LearnerState) -> LearnerState:
    def wrap(node: jax.Array | KeyData) -> jax.Array:
        if isinstance(node, KeyData):
            return jax.random.wrap_key_data(node.data, impl=PRNG_IMPL)
        return node

    return jax.tree.map(wrap, state, is_leaf=lambda node: isinstance(node, KeyData))
