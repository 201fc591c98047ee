"""Runs a sweep, either in memory or in an output directory from which it can resume."""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr

from jaxrisk.algorithms.metrics import Callback, MetricsReporter
from jaxrisk.core.csv_writer import write_csv
from jaxrisk.core.devices import prefer_host
from jaxrisk.core.errors import InputError
from jaxrisk.core.memory import get_host_memory
from jaxrisk.io.outputs import OutputSet
from jaxrisk.runner.cluster import get_process_count, get_process_index, run_and_all_gather
from jaxrisk.runner.trainer import Progress
from jaxrisk.sweeps import stored
from jaxrisk.sweeps.checkpoints import SUMMARY_FILE_NAME, CheckpointDirectory, RunRange
from jaxrisk.sweeps.examples import build_examples
from jaxrisk.sweeps.fingerprint import hash_experiment
from jaxrisk.sweeps.grid import Grid
from jaxrisk.sweeps.results import ResultsBuilder
from jaxrisk.sweeps.scheduling import (
    Monitor,
    choose_block_layout,
    compute_max_range_size,
    list_pending_ranges,
    train_ranges,
)
from jaxrisk.sweeps.summary import build_summary
from jaxrisk.sweeps.variables import RESERVED_NAMES

MAX_RESULTS_MEMORY_FRACTION = 0.5
"""The fraction of the host's memory that the results may use when they are gathered."""


def estimate_resources(grid: Grid) -> dict[str, int]:
    """Return the size, the work and the memory of a sweep, without compiling it.

    Raises:
      InputError: If an axis has a reserved name, or a run or the results do not fit in memory.
    """
    for name in grid.axes:
        if name in RESERVED_NAMES:
            raise InputError(
                f"the axis name '{name}' is reserved by the results; give the axis another name"
            )
    results_bytes = ResultsBuilder(grid).estimate_bytes()
    available_bytes = MAX_RESULTS_MEMORY_FRACTION * get_host_memory()
    if results_bytes > available_bytes:
        raise InputError(
            f"the results would need {results_bytes / 2**30:.1f} GiB of memory, but only "
            f"{available_bytes / 2**30:.1f} GiB is available; use fewer seeds or values"
        )
    transitions = 0
    block_size = 0
    working_bytes = 0
    for group in grid.groups:
        run_count = len(group.cells) * grid.seed_count
        layout = choose_block_layout(group, grid.seed_count)
        range_size = min(run_count, compute_max_range_size(layout))
        transitions += run_count * group.run_transitions
        block_size = max(block_size, layout.size)
        working_bytes = max(working_bytes, range_size * group.workload.run_bytes)
    return {
        "runs": grid.cell_count * grid.seed_count,
        "cells": grid.cell_count,
        "compilations": len(grid.groups),
        "transitions": transitions,
        "block": block_size,
        "working_bytes": working_bytes,
        "results_bytes": results_bytes,
    }


@prefer_host()
def run_sweep(
    grid: Grid,
    out: Path | None,
    progress: Progress | None,
    config: Mapping[str, Any] | None = None,
    callback: Callback | None = None,
) -> xr.Dataset:
    """Train and evaluate the runs of `grid` that `out` does not already hold.

    Args:
      out: The output directory, or None to write nothing.
      progress: Called with the completed and the total transitions of this process.
      config: The config of `grid`, to store as an attribute of the results.
      callback: As for `sweep`.

    Returns:
      The results on process 0, and an empty dataset on the other processes of a job.
    """
    estimate_resources(grid)  # This raises before any work if the sweep does not fit.
    monitor = Monitor(progress or (lambda completed, total: None), MetricsReporter(callback))
    attributes = {}
    if config is not None:
        attributes["config"] = json.dumps(config, default=lambda array: array.tolist())
    attributes["experiment"] = hash_experiment(grid)
    if out is None:
        return _run_in_memory(grid, monitor).assign_attrs(attributes)
    return _run_in_directory(grid, out, monitor, attributes)


def _run_in_memory(grid: Grid, monitor: Monitor) -> xr.Dataset:
    if get_process_count() > 1:
        raise InputError(
            f"a sweep over {get_process_count()} processes needs an output directory; pass one "
            "that all of them can access as out (--out on the command line)"
        )
    builder = ResultsBuilder(grid)
    for run_range, columns in train_ranges(grid, list_pending_ranges(grid), None, monitor):
        builder.add_runs(run_range, columns)
    return builder.build_dataset()


def _run_in_directory(
    grid: Grid, out: Path, monitor: Monitor, attributes: Mapping[str, str]
) -> xr.Dataset:
    """Prepare the directory on process 0, train on all processes, and finish on process 0.

    Every phase runs in `run_and_all_gather`, which is a barrier and propagates errors.
    """
    directory = CheckpointDirectory(out, attributes["experiment"], grid.seed_count)
    process_index = get_process_index()
    experiments = run_and_all_gather(lambda: [attributes["experiment"], grid.seed_count])
    if len(set(map(tuple, experiments))) > 1:
        raise InputError(
            "the processes of this job run different experiments; start all of them with the same "
            "settings, seeds and data"
        )
    results = xr.Dataset()
    with contextlib.ExitStack() as locks:

        def prepare() -> list[RunRange]:
            if process_index > 0:
                return []
            # These checks precede the lock, so that a rejected directory is left unchanged.
            if directory.count_finished_seeds() < grid.seed_count:
                _check_disk_space(grid, directory)
            locks.enter_context(directory.hold_lock(process_index))
            return _prepare_directory(grid, directory)

        def train() -> None:
            if process_index > 0:
                locks.enter_context(directory.hold_lock(process_index))
            local_ranges = pending_ranges[process_index :: get_process_count()]
            for run_range, columns in train_ranges(grid, local_ranges, directory, monitor):
                directory.save_columns(run_range, columns)

        def finish() -> None:
            nonlocal results
            if process_index == 0:
                results = _finish_sweep(grid, directory, attributes)

        pending_ranges = [RunRange(*fields) for fields in run_and_all_gather(prepare)[0]]
        run_and_all_gather(train)
        run_and_all_gather(finish)
    return results


def _check_disk_space(grid: Grid, directory: CheckpointDirectory) -> None:
    """Check that a new sweep's checkpoints and results fit, since they briefly coexist."""
    if directory.list_run_ranges():
        return
    required_bytes = 2 * ResultsBuilder(grid).estimate_bytes()
    path = directory.path.absolute()
    existing_path = next(ancestor for ancestor in (path, *path.parents) if ancestor.exists())
    free_bytes = shutil.disk_usage(existing_path).free
    if free_bytes < required_bytes:
        raise InputError(
            f"the sweep needs {required_bytes / 2**20:,.1f} MiB in {directory.path}, but only "
            f"{free_bytes / 2**20:,.1f} MiB is free; free disk space, or use fewer seeds or values"
        )


def _prepare_directory(grid: Grid, directory: CheckpointDirectory) -> list[RunRange]:
    """Make the locked `directory` ready for checkpoints, and return the run ranges to train."""
    # Another process may have changed the directory between the earlier check and the lock.
    finished_seed_count = directory.count_finished_seeds()
    if finished_seed_count == grid.seed_count:
        return []
    if finished_seed_count > 0 and not directory.outputs.is_recorded:
        _adopt_unrecorded_results(directory)
    directory.outputs.check_writable()
    directory.write_manifest()
    completed = directory.list_run_ranges("done")
    started = directory.list_run_ranges("state")
    return list_pending_ranges(grid, finished_seed_count, completed, started)


def _adopt_unrecorded_results(directory: CheckpointDirectory) -> None:
    """Record this experiment's results.nc as an output, and its summary.csv if it is unedited."""
    file_names = [stored.FILE_NAME]
    summary_path = directory.path / SUMMARY_FILE_NAME
    if summary_path.is_file():
        with (
            tempfile.TemporaryDirectory() as temporary_directory,
            stored.open_results(directory.path) as results,
        ):
            _write_summary(build_summary(results), Path(temporary_directory))
            expected_bytes = Path(temporary_directory, SUMMARY_FILE_NAME).read_bytes()
        if summary_path.read_bytes() == expected_bytes:
            file_names.append(SUMMARY_FILE_NAME)
    directory.outputs.adopt_files(file_names)


def _finish_sweep(
    grid: Grid, directory: CheckpointDirectory, attributes: Mapping[str, str]
) -> xr.Dataset:
    """Write results.nc and summary.csv if necessary, delete the checkpoints, and return results."""
    finished_seed_count = directory.count_finished_seeds()
    if finished_seed_count == grid.seed_count:
        path = directory.path / stored.FILE_NAME
        with stored.open_results(path) as lazy_results, stored.wrap_results_errors(path):
            results = lazy_results.load()
        _restore_missing_summary(results, directory)
    else:
        results = _gather_results(grid, directory, finished_seed_count).assign_attrs(attributes)
        summary = build_summary(results)
        results.update(build_examples(grid, results, summary))
        with directory.outputs.replace_files() as staging_directory:
            stored.save_results(results, staging_directory)
            _write_summary(summary, staging_directory)
            if finished_seed_count > 0:
                OutputSet(directory.path, "report", file_names=[]).remove_if_unedited()
    directory.remove_checkpoints()
    return results


def _gather_results(
    grid: Grid, directory: CheckpointDirectory, finished_seed_count: int
) -> xr.Dataset:
    """Combine the seeds in results.nc with those in the checkpoints."""
    builder = ResultsBuilder(grid)
    if finished_seed_count > 0:
        path = directory.path / stored.FILE_NAME
        with stored.open_results(path) as earlier_results, stored.wrap_results_errors(path):
            builder.add_earlier_results(earlier_results)
    completed = directory.list_run_ranges("done")
    if list_pending_ranges(grid, finished_seed_count, completed):
        raise InputError(
            f"some runs are missing from output directory {directory.path}; it must be on a file "
            "system that all processes of the job can access"
        )
    for run_range in completed:
        builder.add_runs(run_range, directory.load_columns(run_range))
    return builder.build_dataset()


def _restore_missing_summary(results: xr.Dataset, directory: CheckpointDirectory) -> None:
    if os.path.lexists(directory.path / SUMMARY_FILE_NAME):
        return
    _write_summary(build_summary(results), directory.path)
    file_names = [SUMMARY_FILE_NAME]
    if not directory.outputs.is_recorded:
        file_names.append(stored.FILE_NAME)
    directory.outputs.adopt_files(file_names)


def _write_summary(summary: pd.DataFrame, directory: Path) -> None:
    write_csv(directory / SUMMARY_FILE_NAME, list(summary.columns), summary.itertuples(index=False))
