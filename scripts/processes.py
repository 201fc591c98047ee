"""Helpers for the scripts: timing a Python subprocess, and printing Markdown tables."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

INFEASIBLE_EXIT_CODE = 3
"""The exit code of `jaxrisk` when its policy violates a constraint. Its output is still valid."""
MAXRSS_UNITS_PER_MIB = 2**20 if sys.platform == "darwin" else 2**10
"""`ru_maxrss` is in bytes on macOS, and in KiB on Linux."""


class ProcessResult(NamedTuple):
    """The standard output, wall time and peak resident memory of a subprocess."""

    output: bytes
    seconds: float
    peak_mib: float

    @property
    def json(self):
        """The standard output, parsed as JSON."""
        return json.loads(self.output)


def build_environment(**overrides):
    """Return an environment that can import the scripts, and has no compilation cache."""
    import_paths = filter(
        None, [os.environ.get("PYTHONPATH"), str(Path(__file__).resolve().parent)]
    )
    return {
        **os.environ,
        "JAX_ENABLE_COMPILATION_CACHE": "false",
        "PYTHONPATH": os.pathsep.join(import_paths),
        **overrides,
    }


def run_module(*arguments, python=sys.executable, **environment_overrides):
    """Run `python -m ARGUMENTS` and return its `ProcessResult`, or exit if it fails."""
    environment = build_environment(**environment_overrides)
    command = [python, "-m", *map(str, arguments)]
    start_time = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        assert process.stdout is not None
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start_time
    exit_code = os.waitstatus_to_exitcode(status)
    if exit_code not in (0, INFEASIBLE_EXIT_CODE):
        sys.exit(f"`{' '.join(command)}` failed with exit code {exit_code}")
    return ProcessResult(output, seconds, usage.ru_maxrss / MAXRSS_UNITS_PER_MIB)


def run_sections(parser, sections):
    """Parse the command line, and call each of the `sections` that it names with the arguments."""
    import jaxrisk

    parser.add_argument("sections", nargs="+", choices=sections)
    args = parser.parse_args()
    jaxrisk.fuse_larger_loops()
    for name in args.sections:
        sections[name](args)


def print_row(*cells):
    """Print one row of a Markdown table."""
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*cells):
    """Print the header of a Markdown table."""
    print_row(*cells)
    print("|---" * len(cells) + "|")
