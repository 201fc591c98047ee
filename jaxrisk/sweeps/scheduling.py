"""Splits a sweep into run ranges, and trains them in segments with checkpoints in between.

A run range is a set of consecutive runs that are saved together, a block is the runs of one
compiled call, and a segment is the iterations of one such call.
"""

import math
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxrisk.algorithms.metrics import MetricsReporter
from jaxrisk.algorithms.training import RunState
from jaxrisk.runner.blocks import BlockLayout
from jaxrisk.runner.cluster import get_process_count
from jaxrisk.runner.placement import choose_placement
from jaxrisk.runner.trainer import Progress, Runs, Trainer
from jaxrisk.sweeps.checkpoints import CheckpointDirectory, RunRange
from jaxrisk.sweeps.grid import Grid
from jaxrisk.sweeps.group import Group
from jaxrisk.sweeps.run_evaluator import RunEvaluator
from jaxrisk.sweeps.variables import BACKEND, Columns

CPU_BLOCKS_PER_THREAD = 8
"""The blocks per thread in a run range on a CPU. One block fills an accelerator's memory."""
SEGMENT_SECONDS = 2.0
"""The target duration of a segment, which is the interval between progress updates."""
CHECKPOINT_SECONDS = 5.0
"""The minimum interval between checkpoints of a run range that is in progress."""
MAX_CHECKPOINT_TIME_FRACTION = 0.02
"""The interval grows if writing checkpoints would take more than this fraction of the time."""


class Monitor(NamedTuple):
    """The observers of a sweep.

    Attributes:
      progress: Called with the completed and the total transitions of this process.
      metrics: Reports to the user's callback.
    """

    progress: Progress
    metrics: MetricsReporter


def choose_block_layout(group: Group, seed_count: int) -> BlockLayout:
    """Return the layout for the runs of `group` that one process trains."""
    run_count = math.ceil(len(group.cells) * seed_count / get_process_count())
    workload = group.workload._replace(run_count=run_count)
    return BlockLayout.from_workload(workload, choose_placement(workload))


def compute_max_range_size(layout: BlockLayout) -> int:
    """Return the maximum number of runs in a run range."""
    blocks_per_thread = CPU_BLOCKS_PER_THREAD if layout.placement.profile.is_cpu else 1
    return layout.size * layout.thread_count * blocks_per_thread


def list_pending_ranges(
    grid: Grid,
    finished_seed_count: int = 0,
    completed: Sequence[RunRange] = (),
    started: Sequence[RunRange] = (),
) -> list[RunRange]:
    """Return the started but incomplete run ranges, and new ranges for all other missing runs.

    Args:
      finished_seed_count: The number of seeds that results.nc already holds.
      completed: The ranges whose results are checkpointed.
      started: The ranges whose training state is checkpointed.
    """
    pending = [run_range for run_range in started if run_range not in completed]
    for group_index, group in enumerate(grid.groups):
        run_count = len(group.cells) * grid.seed_count
        range_size = min(
            compute_max_range_size(choose_block_layout(group, grid.seed_count)),
            math.ceil(run_count / get_process_count()),
        )
        existing = sorted(
            run_range
            for run_range in (*completed, *started)
            if run_range.group_index == group_index
        )
        # Fill the gap before every existing range, and before an empty range after the last run.
        gap_start = len(group.cells) * finished_seed_count
        for next_range in [*existing, RunRange(group_index, run_count, run_count)]:
            pending += [
                RunRange(group_index, start, min(start + range_size, next_range.start))
                for start in range(gap_start, next_range.start, range_size)
            ]
            gap_start = max(gap_start, next_range.stop)
    return sorted(pending)


def train_ranges(
    grid: Grid,
    run_ranges: Sequence[RunRange],
    directory: CheckpointDirectory | None,
    monitor: Monitor,
) -> Iterator[tuple[RunRange, Columns]]:
    """Train and evaluate `run_ranges`, and yield every range with its results.

    Args:
      run_ranges: Sorted by group, so that every group compiles once.
      directory: Where training states are saved and restored, or None for no checkpoints.
    """
    progress, metrics = monitor
    transitions_by_range = [
        (stop - start) * grid.groups[group_index].run_transitions
        for group_index, start, stop in run_ranges
    ]
    total_transitions = sum(transitions_by_range)
    completed_transitions = 0
    compiled_group_index = None
    for run_range, range_transitions in zip(run_ranges, transitions_by_range, strict=True):
        group = grid.groups[run_range.group_index]
        runs = group.build_runs(run_range.start, run_range.stop)
        if run_range.group_index != compiled_group_index:
            compiled_group_index = run_range.group_index
            scheduler = _SegmentScheduler(directory)
            layout = choose_block_layout(group, grid.seed_count)
            trainer = Trainer(group.learner, group.problem, runs, group.iterations, layout, metrics)
            evaluator = RunEvaluator(group, runs, grid.seed_count, layout.placement)
            progress(completed_transitions, total_transitions)
        state = None if directory is None else directory.load_state(run_range, trainer.shapes)
        if state is None:
            state = trainer.start(runs)

        # The iterations in a checkpoint were trained by an earlier call, so they are not counted.
        iteration = _get_iteration(state)
        restored_transitions = range_transitions * iteration // group.iterations
        total_transitions -= restored_transitions
        completed_transitions -= restored_transitions
        while iteration < group.iterations:
            state = scheduler.run_segment(trainer, runs, state, group.iterations - iteration)
            iteration = _get_iteration(state)
            if iteration < group.iterations:
                scheduler.save_if_due(run_range, state)
                partial_transitions = range_transitions * iteration // group.iterations
                progress(completed_transitions + partial_transitions, total_transitions)
        completed_transitions += range_transitions
        progress(completed_transitions, total_transitions)
        columns = evaluator.evaluate(runs, jax.device_get(state))
        yield run_range, {**columns, BACKEND: np.array(trainer.backend)}


def _get_iteration(state: RunState) -> int:
    return int(jax.device_get(state.iteration)[0])


class _SegmentScheduler:
    """Schedules segments and checkpoints by wall-clock time. Neither affects the results."""

    def __init__(self, directory: CheckpointDirectory | None) -> None:
        self._directory = directory
        self._segment_length = 1
        self._next_checkpoint_time = time.monotonic() + CHECKPOINT_SECONDS

    def run_segment(
        self, trainer: Trainer, runs: Runs, state: RunState, remaining_iterations: int
    ) -> RunState:
        """Train for about `SEGMENT_SECONDS`, or to the end if fewer than two segments remain."""
        is_last = remaining_iterations < 2 * self._segment_length
        iterations = remaining_iterations if is_last else self._segment_length
        start_time = time.monotonic()
        state = trainer.advance(runs, state, iterations)
        # The lower bound of 1 ms prevents a division by zero.
        seconds = max(time.monotonic() - start_time, 1e-3)
        self._segment_length = max(1, int(iterations * SEGMENT_SECONDS / seconds))
        return state

    def save_if_due(self, run_range: RunRange, state: RunState) -> None:
        """Save `state` if the checkpoint interval has elapsed."""
        start_time = time.monotonic()
        if self._directory is None or start_time < self._next_checkpoint_time:
            return
        self._directory.save_state(run_range, jax.device_get(state))
        end_time = time.monotonic()
        interval = max(CHECKPOINT_SECONDS, (end_time - start_time) / MAX_CHECKPOINT_TIME_FRACTION)
        self._next_checkpoint_time = end_time + interval
