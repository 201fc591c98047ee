"""Atomic file writes, with write failures reported as `InputError`."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from jaxrisk.core.errors import InputError

PATH_KEYS = ("problem.name", "problem.start", "problem.paths")
"""The config keys whose values may be file paths."""
_TEMPORARY_SUFFIX = ".draft"


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write, which atomically replaces `path` if the block succeeds."""
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}{_TEMPORARY_SUFFIX}")
    with wrap_write_errors(path):
        try:
            yield temporary_path
            # Without fsync, a power failure could leave an empty file under the new name.
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)


def list_temporary_files(directory: Path, pattern: str) -> list[Path]:
    """List the temporary files of interrupted writes to names that match the glob `pattern`."""
    return list(directory.glob(f".{pattern}.*{_TEMPORARY_SUFFIX}"))


def make_directory(directory: Path) -> None:
    """Create `directory` and check that it is writable, so that a long job cannot fail late."""
    with wrap_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()


@contextlib.contextmanager
def wrap_write_errors(path: Path) -> Iterator[None]:
    """Convert an `OSError` in the block to an `InputError` that names `path`."""
    try:
        yield
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else error
        raise InputError(f"cannot write {path}: {reason}") from None
