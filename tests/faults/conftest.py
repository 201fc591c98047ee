"""Fixtures for the tests that run commands on the files in `models/`."""

from pathlib import Path

import pytest


@pytest.fixture
def run(cli, monkeypatch):
    """Return a function that runs a command line with --json, in the `models` directory."""
    monkeypatch.chdir(Path(__file__).parent / "models")

    def run_command(command, *extra_arguments):
        return cli(*command.split(), *extra_arguments, "--json")

    return run_command
