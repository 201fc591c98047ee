"""Writes results.nc, and opens every format version of it."""

import contextlib
import io
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import xarray as xr

from jaxrisk.core.errors import InputError
from jaxrisk.core.files import write_atomically

FORMAT_VERSION = 2
FILE_NAME = "results.nc"
CHECKPOINT_DIRECTORY = "unfinished"
"""The subdirectory of an output directory that exists until the results are complete."""


def save_results(results: xr.Dataset, directory: Path) -> None:
    """Write `results` to `directory`/results.nc atomically."""
    # With checksums, corrupt data raises an error instead of yielding wrong numbers.
    encoding = {
        name: {"fletcher32": True}
        for name, variable in results.items()
        if variable.ndim and variable.size
    }
    with (
        write_atomically(directory / FILE_NAME) as temporary_path,
        temporary_path.open("w+b", buffering=0) as file,
    ):
        deferred_file: Any = _DeferredErrorFile(file)
        results.to_netcdf(deferred_file, engine="h5netcdf", encoding=encoding)
        if deferred_file.error is not None:
            raise deferred_file.error


def open_results(source: Path) -> xr.Dataset:
    """Open results lazily, and upgrade them to the current format in memory.

    Args:
      source: A results file, or an output directory that contains results.nc.

    Raises:
      InputError: If the file is missing, damaged or in an unsupported format.
    """
    path = source if source.is_file() else source / FILE_NAME
    if not path.is_file():
        is_unfinished = (source / CHECKPOINT_DIRECTORY).is_dir()
        hint = "; run the sweep again to finish it" if is_unfinished else ""
        raise InputError(f"there is no {FILE_NAME} in {source}{hint}")
    with wrap_results_errors(path):
        results = xr.open_dataset(path, engine="h5netcdf", cache=False)
    version = results.attrs.get("format_version")
    if version not in range(1, FORMAT_VERSION + 1):
        results.close()
        if version is None:
            raise InputError(f"{path} is not a results file: it has no format_version attribute")
        raise InputError(f"{path} has format {version}, which needs a newer jaxrisk")
    if version == 1:
        with wrap_results_errors(path):
            _upgrade_format_1(results)
    return results


@contextlib.contextmanager
def wrap_results_errors(path: Path) -> Iterator[None]:
    """Turn the errors that HDF5 and xarray raise for a damaged file into an InputError."""
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, LookupError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(
            f"{path} is not a results file, or is damaged ({cause}); restore it from a copy, or "
            "run the sweep again in a new output directory"
        ) from None


class _DeferredErrorFile(io.RawIOBase):
    """A file that switches to a memory buffer if a write fails. The error would crash HDF5.

    Attributes:
      error: The error of the failed write, for the caller to raise once HDF5 has finished.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file: Any = file
        self.error: OSError | None = None

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        written_count = 0
        while written_count < len(view):
            try:
                written_count += self._file.write(view[written_count:])
            except OSError as error:
                self.error = error
                self._copy_to_memory()
        return written_count

    def readinto(self, buffer: Any) -> int:
        return self._file.readinto(buffer)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def truncate(self, size: int | None = None) -> int:
        return self._file.truncate(size)

    def _copy_to_memory(self) -> None:
        position = self._file.tell()
        self._file.seek(0)
        self._file = io.BytesIO(self._file.read())
        self._file.seek(position)


def _upgrade_format_1(results: xr.Dataset) -> None:
    """Add the variables and attributes that format 1 lacks."""
    fixed_bound = json.loads(results.attrs["settings"]).get("risk.max_variance", math.inf)
    bound = results.coords.get("risk.max_variance", fixed_bound)
    cell_template = results["mean"].isel(seed=0, drop=True)
    objective_name = "sharpe" if "sharpe" in results else "mean"
    results["objective"] = results[objective_name]
    results["max_variance"] = xr.zeros_like(cell_template) + bound
    results.attrs.setdefault("quantity", "return")
    results.attrs["objective"] = objective_name
