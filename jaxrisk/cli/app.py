"""The entry point of the `jaxrisk` command."""

import atexit
import gc
import io
import sys

import jaxrisk.cli.commands  # noqa: F401 (importing the package registers the commands)
from jaxrisk.cli.console import print_error
from jaxrisk.cli.exit_codes import EXIT_INVALID_INPUT
from jaxrisk.cli.registry import app
from jaxrisk.core.errors import InputError

GC_ALLOCATION_THRESHOLD = 200_000
"""Imports and tracing create many long-lived objects, so frequent collection only costs time."""


def main() -> None:
    """Run the command in `sys.argv`, and exit with its status."""
    gc.set_threshold(GC_ALLOCATION_THRESHOLD)
    # Freezing excludes all objects from the garbage collection at exit.
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # The encoding of a pipe may be unable to represent a state or action label.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="jaxrisk")
    except InputError as error:
        print_error(str(error))
        sys.exit(EXIT_INVALID_INPUT)
    except (RuntimeError, ValueError) as error:
        # JAX reports an exception from a callback, such as a Gymnasium step, only as text.
        _, is_input_error, message = str(error).rpartition(f"{InputError.__name__}: ")
        if not is_input_error:
            raise
        print_error(message.partition("\n")[0])
        sys.exit(EXIT_INVALID_INPUT)
