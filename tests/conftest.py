import gc
import json
import os
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
import pytest

from jaxrisk.algorithms.registry import ALGORITHMS
from jaxrisk.backends.cpu_fusion import fuse_larger_loops
from jaxrisk.cli.app import main
from jaxrisk.measures import MEASURES

gc.set_threshold(200_000)  # As the command line does.
fuse_larger_loops()
# Compilation dominates the tests' time, and each core already has a worker.
FAST_COMPILE_FLAGS = (
    "--xla_backend_optimization_level=1",
    "--xla_cpu_parallel_codegen_split_count=1",
    "--xla_backend_extra_options=xla_cpu_disable_loop_unrolling=1,xla_cpu_disable_slp_vectorizer=1,"
    "-fast-isel,-enable-misched=false",
)
os.environ["XLA_FLAGS"] = " ".join([os.environ.get("XLA_FLAGS", ""), *FAST_COMPILE_FLAGS])
if jax.__version_info__ < (0, 11):
    # The older emitters compile a quarter faster. The multi-process test uses the newer ones.
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
# Source locations make up a twentieth of the time to lower and compile.
jax.config.update("jax_traceback_in_locations_limit", 0)
# The command line would fill the user's cache, and a warm cache would hide a slow compilation.
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
jax.config.update("jax_enable_compilation_cache", False)


@pytest.fixture(autouse=True)
def optimize_only_training_tests(request):
    """Disable LLVM's optimizer for tests that would spend longer in it than in running."""
    trains = request.node.get_closest_marker("trains")
    jax.config.update("jax_disable_most_optimizations", trains is None)


@pytest.fixture(autouse=True)
def restore_registries():
    """Remove the measures and algorithms that a test registers."""
    with mock.patch.dict(MEASURES), mock.patch.dict(ALGORITHMS):
        yield


@pytest.fixture
def tables():
    """Return the directory of published transition tables, which is outside the repository."""
    directory = Path(__file__).parents[2] / "shared" / "tables"
    if not directory.is_dir():
        pytest.skip("the published tables are not at ../shared/tables")
    return directory


class CommandResult(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(monkeypatch, capsys):
    """Return a function that runs a command in this process."""

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["jaxrisk", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return CommandResult(exit_info.value.code, *capsys.readouterr())

    return run_command


@pytest.fixture
def write(tmp_path):
    """Return a function that writes text or bytes to a temporary file and returns its path."""

    def write_file(text, name="table.csv"):
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return tmp_path / name

    return write_file
