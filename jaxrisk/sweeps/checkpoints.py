"""A sweep's output directory: its locks, the experiment that it belongs to, and its checkpoints.

Every file is written atomically. Until results.nc holds all the runs, `unfinished/` holds the
results of every completed run range, and the last saved state of any range that is in progress.
"""

import contextlib
import json
import re
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

import filelock
import jax
import numpy as np

from jaxrisk.algorithms.training import RunState
from jaxrisk.core.errors import InputError
from jaxrisk.core.files import (
    list_temporary_files,
    make_directory,
    wrap_write_errors,
    write_atomically,
)
from jaxrisk.core.types import ArrayTree
from jaxrisk.io.outputs import OutputSet
from jaxrisk.sweeps import stored
from jaxrisk.sweeps.variables import Columns

SUMMARY_FILE_NAME = "summary.csv"

CheckpointType: TypeAlias = Literal["done", "state"]
"""The results of a completed run range, or the training state of one that is in progress."""

_NEW_DIRECTORY_HINT = "pass a new directory as out (--out on the command line)"


class RunRange(NamedTuple):
    """The runs `range(start, stop)` of one group, which are trained and saved together."""

    group_index: int
    start: int
    stop: int


class CheckpointDirectory:
    """The output directory of one experiment.

    Attributes:
      path: The directory.
      outputs: Its results.nc and summary.csv, which are replaced together.
    """

    def __init__(self, path: Path, experiment_hash: str, seed_count: int) -> None:
        self.path = path
        self.outputs = OutputSet(path, "sweep", [SUMMARY_FILE_NAME, stored.FILE_NAME])
        self._experiment_hash = experiment_hash
        self._seed_count = seed_count
        self._checkpoint_directory = path / stored.CHECKPOINT_DIRECTORY
        self._manifest_path = self._checkpoint_directory / "experiment.json"

    def count_finished_seeds(self) -> int:
        """Return the number of seeds in results.nc, or 0 if there is no such file.

        Raises:
          InputError: If the directory holds another experiment, more seeds or unrelated files.
        """
        self.outputs.finish_pending_replacement()
        has_results = (self.path / stored.FILE_NAME).exists()
        finished_seed_count = self._validate_results() if has_results else 0
        started_seed_count = 0
        if self._manifest_path.exists():
            started_seed_count = self._validate_manifest()
        elif checkpoint_paths := self._list_checkpoint_paths():
            raise self._build_unrelated_file_error(checkpoint_paths[0])
        elif not has_results and (self.path / SUMMARY_FILE_NAME).exists():
            raise self._build_unrelated_file_error(self.path / SUMMARY_FILE_NAME)
        stored_seed_count = max(finished_seed_count, started_seed_count)
        if stored_seed_count > self._seed_count:
            raise InputError(
                f"output directory {self.path} holds this experiment with {stored_seed_count:,} "
                f"seeds, but seeds is {self._seed_count:,}; set seeds to at least "
                f"{stored_seed_count:,}, or {_NEW_DIRECTORY_HINT}"
            )
        return finished_seed_count

    @contextlib.contextmanager
    def hold_lock(self, process_index: int) -> Iterator[None]:
        """Lock the directory for one process of a job, until the block or the process exits."""
        make_directory(self.path)
        lock_path = self.path / f".lock-{process_index}"
        with self._hold_file_lock(lock_path):
            if process_index == 0:
                # The other processes of an earlier job can outlive its process 0.
                for other_path in set(self.path.glob(".lock-*")) - {lock_path}:
                    with self._hold_file_lock(other_path):
                        pass
            yield

    def write_manifest(self) -> None:
        """Record the experiment that the checkpoints belong to, before any is saved."""
        make_directory(self._checkpoint_directory)
        self._remove_temporary_files()
        manifest = {"experiment": self._experiment_hash, "seeds": self._seed_count}
        with write_atomically(self._manifest_path) as temporary_path:
            temporary_path.write_text(json.dumps(manifest))

    def list_run_ranges(self, checkpoint_type: CheckpointType | None = None) -> list[RunRange]:
        """Return the run ranges that have a checkpoint of `checkpoint_type`, or of any type."""
        stems = [path.name.split(".")[0] for path in self._list_checkpoint_paths(checkpoint_type)]
        return sorted(RunRange(*map(int, stem.split("-"))) for stem in stems)

    def save_columns(self, run_range: RunRange, columns: Columns) -> None:
        """Save the results of a completed range, and delete its training state."""
        _save_arrays(self._get_checkpoint_path(run_range, "done"), columns)
        self._get_checkpoint_path(run_range, "state").unlink(missing_ok=True)

    def load_columns(self, run_range: RunRange) -> Columns:
        """Load the results of a completed range."""
        return _load_arrays(self._get_checkpoint_path(run_range, "done"))

    def save_state(self, run_range: RunRange, state: RunState) -> None:
        """Save the training state of a range that is in progress."""
        _save_arrays(self._get_checkpoint_path(run_range, "state"), _flatten_by_path(state))

    def load_state(self, run_range: RunRange, template: RunState) -> RunState | None:
        """Load a training state, or return None if none with the structure of `template` exists.

        The length of the leading axis, which is over runs, may differ from that of `template`.
        """
        path = self._get_checkpoint_path(run_range, "state")
        if not path.exists():
            return None
        saved = _load_arrays(path)
        expected = _flatten_by_path(template)
        if _describe_run_arrays(saved) != _describe_run_arrays(expected):
            return None
        return jax.tree.unflatten(jax.tree.structure(template), [saved[name] for name in expected])

    def remove_checkpoints(self) -> None:
        """Delete the checkpoints and their manifest, once results.nc holds their results."""
        self._remove_temporary_files()
        for path in [*self._list_checkpoint_paths(), self._manifest_path]:
            path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # Any other file in it is the user's.
            self._checkpoint_directory.rmdir()

    def _validate_results(self) -> int:
        """Check that results.nc belongs to this experiment, and return its seed count."""
        try:
            with stored.open_results(self.path) as results:
                stored_hash = results.attrs["experiment"]
                seed_count = results.sizes["seed"]
        except (InputError, KeyError):
            raise self._build_unrelated_file_error(self.path / stored.FILE_NAME) from None
        self._check_hash(stored_hash)
        return seed_count

    def _validate_manifest(self) -> int:
        """Check that the checkpoints belong to this experiment, and return their seed count."""
        try:
            manifest = json.loads(self._manifest_path.read_bytes())
            stored_hash = manifest["experiment"]
            seed_count = manifest["seeds"]
        except (OSError, ValueError, LookupError, TypeError):
            raise self._build_unrelated_file_error(self._manifest_path) from None
        self._check_hash(stored_hash)
        return seed_count

    def _check_hash(self, stored_hash: str) -> None:
        if stored_hash != self._experiment_hash:
            raise InputError(
                f"output directory {self.path} belongs to a different experiment (stored hash "
                f"{stored_hash!s:.12}, expected {self._experiment_hash:.12}); {_NEW_DIRECTORY_HINT}"
            )

    def _build_unrelated_file_error(self, path: Path) -> InputError:
        return InputError(
            f"output directory {self.path} contains {path.relative_to(self.path)}, which is not "
            f"recognized as an output of this experiment; move the file, or {_NEW_DIRECTORY_HINT}"
        )

    @contextlib.contextmanager
    def _hold_file_lock(self, path: Path) -> Iterator[None]:
        lock = filelock.FileLock(path, timeout=0)
        with wrap_write_errors(path):
            try:
                lock.acquire()
            except filelock.Timeout:
                raise InputError(
                    f"another process is writing to output directory {self.path}; wait for it to "
                    f"exit, or {_NEW_DIRECTORY_HINT}"
                ) from None
        try:
            yield
        finally:
            lock.release()

    def _remove_temporary_files(self) -> None:
        paths = [
            *list_temporary_files(self.path, SUMMARY_FILE_NAME),
            *list_temporary_files(self._checkpoint_directory, "*"),
        ]
        for path in paths:
            path.unlink()

    def _get_checkpoint_path(self, run_range: RunRange, checkpoint_type: CheckpointType) -> Path:
        stem = "-".join(map(str, run_range))
        return self._checkpoint_directory / f"{stem}.{checkpoint_type}.npz"

    def _list_checkpoint_paths(self, checkpoint_type: CheckpointType | None = None) -> list[Path]:
        paths = self._checkpoint_directory.glob(f"*.{checkpoint_type or '*'}.npz")
        return [
            path for path in paths if re.fullmatch(r"\d+-\d+-\d+\.(done|state)\.npz", path.name)
        ]


def _save_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, **arrays)


def _load_arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        with path.open("rb") as file, np.load(file) as arrays:
            return dict(arrays)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(
            f"cannot read checkpoint {path} ({error}); delete it to train its runs again"
        ) from None


def _flatten_by_path(tree: ArrayTree) -> dict[str, np.ndarray]:
    return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def _describe_run_arrays(arrays: Columns) -> dict[str, tuple[tuple[int, ...], np.dtype]]:
    """Return the per-run shape and the dtype of every array."""
    return {name: (array.shape[1:], array.dtype) for name, array in arrays.items()}
