"""Tests of interrupting, resuming and extending sweeps, and of their output directories."""

import errno
import itertools
import json
import os
import socket
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import xarray as xr

import jaxrisk
from jaxrisk.core import devices
from jaxrisk.runner.blocks import BlockLayout
from jaxrisk.sweeps import job, scheduling
from jaxrisk.sweeps.checkpoints import CheckpointDirectory

CONFIG = """
seeds = 6
transitions = 1200
problem.name = "gamble"
gradient.rollout_length = 32
risk.max_variance = [1, 2]
"""
NEW_DIRECTORY_HINT = "pass a new directory as out (--out on the command line)"


@pytest.fixture
def run_config(cli, write, monkeypatch):
    """Return a function that runs CONFIG in three run ranges, with a checkpoint per iteration."""
    monkeypatch.setattr(
        BlockLayout, "from_workload", lambda _, placement: BlockLayout(2, 1, 1, placement)
    )
    monkeypatch.setattr(scheduling, "CPU_BLOCKS_PER_THREAD", 2)
    monkeypatch.setattr(scheduling, "SEGMENT_SECONDS", 0)
    monkeypatch.setattr(scheduling, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(scheduling, "MAX_CHECKPOINT_TIME_FRACTION", 1e9)
    config_path = write(CONFIG, "sweep.toml")

    def run_command(directory_name, *options):
        output_directory = config_path.parent / directory_name
        return cli("run", config_path, "--json", "--out", output_directory, *options)

    return run_command


def inject_write_error(monkeypatch, write_index, error):
    """Make one atomic write raise `error` between filling its temporary file and renaming it."""
    counter = itertools.count()

    def fsync(_):
        if next(counter) == write_index:
            raise error

    monkeypatch.setattr(os, "fsync", fsync)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def load_results(directory):
    return xr.load_dataset(directory / "results.nc")


def test_sweep_resumes_bitwise_after_failure_of_any_write(run_config, monkeypatch, tmp_path):
    assert run_config("uninterrupted").json["trained_transitions"] > 0
    failures = [
        (KeyboardInterrupt, 130, "resumes"),
        (OSError(errno.ENOSPC, ""), 2, "No space left"),
    ]
    directory = tmp_path / "interrupted"
    for attempt in range(30):
        error, expected_status, expected_message = failures[attempt % 2]
        # Write 0 is the manifest, so every attempt saves one more checkpoint. The last three files
        # are written together.
        inject_write_error(monkeypatch, 2 + max(attempt - 20, 0), error)
        outcome = run_config("interrupted")
        if outcome.status == 0:
            break
        assert outcome.status == expected_status
        assert expected_message in outcome.err
        assert not list(directory.rglob("*.draft"))
        assert not (directory / "results.nc").exists()
    assert attempt > 20
    assert outcome.json["trained_transitions"] == 0
    xr.testing.assert_identical(load_results(directory), load_results(tmp_path / "uninterrupted"))
    assert {path.name for path in directory.glob("[!.]*")} == {"results.nc", "summary.csv"}


def test_resumed_sweep_excludes_restored_transitions_from_count(run_config, monkeypatch):
    inject_write_error(monkeypatch, 3, KeyboardInterrupt)  # This is within run range 0.
    assert run_config("out").status == 130
    report = run_config("out").json
    assert 0.5 < report["trained_transitions"] / report["transitions"] < 0.95


def test_save_results_raises_input_error_if_disk_fills_inside_hdf5(tmp_path):
    script = """
import resource, signal, sys, pathlib, numpy, xarray
from jaxrisk.core.errors import InputError
from jaxrisk.sweeps.stored import save_results
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))
try:
    save_results(xarray.Dataset({"x": ("seed", numpy.ones(10_000))}), pathlib.Path(sys.argv[1]))
except InputError as error:
    print(error)
"""
    output = subprocess.check_output([sys.executable, "-B", "-c", script, tmp_path], text=True)
    assert "cannot write" in output
    assert not list(tmp_path.iterdir())


def test_sweep_extends_with_more_seeds_and_rejects_fewer(run_config, tmp_path):
    initial_transitions = run_config("extended", "--set", "seeds=2").json["trained_transitions"]
    added_transitions = run_config("extended").json["trained_transitions"]
    total_transitions = run_config("direct").json["trained_transitions"]
    assert initial_transitions + added_transitions == total_transitions
    directory = tmp_path / "extended"
    xr.testing.assert_identical(load_results(directory), load_results(tmp_path / "direct"))
    files_before = read_files(directory)
    assert "with 6 seeds" in run_config("extended", "--set", "seeds=5").err
    assert read_files(directory) == files_before


def test_sweep_rejects_directory_of_different_experiment(run_config, monkeypatch, tmp_path):
    run_config("finished")
    inject_write_error(monkeypatch, 8, KeyboardInterrupt)
    run_config("unfinished")
    stored_hash = load_results(tmp_path / "finished").attrs["experiment"]
    for name in ("finished", "unfinished"):
        files_before = read_files(tmp_path / name)
        outcome = run_config(name, "--set", "gradient.size=.5")
        assert outcome.status == 2
        assert (
            f"output directory {tmp_path / name} belongs to a different experiment (stored hash "
            f"{stored_hash[:12]}, expected "
        ) in outcome.err
        assert NEW_DIRECTORY_HINT in outcome.err
        assert read_files(tmp_path / name) == files_before


@pytest.mark.parametrize(
    "file_name",
    ["summary.csv", "results.nc", "unfinished/experiment.json", "unfinished/0-0-4.done.npz"],
)
def test_sweep_rejects_directory_with_unrelated_file(run_config, tmp_path, file_name):
    path = tmp_path / "out" / file_name
    path.parent.mkdir(parents=True)
    path.write_text("user data")
    outcome = run_config("out")
    assert outcome.status == 2
    assert f"contains {path.relative_to(tmp_path / 'out')}, which is not" in outcome.err
    assert NEW_DIRECTORY_HINT in outcome.err
    assert read_files(tmp_path / "out") == {path: b"user data"}


@pytest.mark.parametrize("process_index", [0, 1])
def test_sweep_rejects_locked_directory(run_config, tmp_path, process_index):
    with CheckpointDirectory(tmp_path / "locked", "", 1).hold_lock(process_index):
        assert "another process is writing" in run_config("locked").err
    assert not list((tmp_path / "locked").glob("[!.]*"))


def test_sweep_checks_memory_and_disk_space_before_starting(cli, monkeypatch, tmp_path):
    command = ["run", "quickstart", "--set", "seeds=250000", "--out", tmp_path / "out"]
    resources = cli(*command, "--dry-run", "--json").json
    assert resources["runs"] == 10**6
    assert resources["compilations"] == 1
    assert resources["results_bytes"] == pytest.approx(1e6 * 4 * (18 * 3 + 3 * 64), rel=0.1)
    long_run_resources = cli(*command, "--set", "transitions=1e9", "--dry-run", "--json").json
    assert long_run_resources["working_bytes"] <= resources["working_bytes"]
    assert long_run_resources["results_bytes"] == resources["results_bytes"]

    monkeypatch.setattr(job.shutil, "disk_usage", lambda _: SimpleNamespace(free=10**9))
    assert "only 953.7 MiB is free" in cli(*command).err
    monkeypatch.setattr(job, "get_host_memory", lambda: 2**30)
    assert "only 0.5 GiB is available" in cli(*command).err
    assert not (tmp_path / "out").exists()
    monkeypatch.setattr(devices, "get_host_memory", lambda: 1000)
    with pytest.raises(jaxrisk.InputError, match="one run would need"):
        jaxrisk.sweep("spsa", jaxrisk.load("gamble"), seeds=1)


def test_sweep_resumes_on_two_processes_with_different_device_counts(
    run_config, monkeypatch, tmp_path
):
    run_config("single")
    inject_write_error(monkeypatch, 8, KeyboardInterrupt)
    assert run_config("distributed").status == 130
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    command = [sys.executable, "-m", "jaxrisk", "run", tmp_path / "sweep.toml", "--json"]
    command += ["--out", tmp_path / "distributed", "--coordinator", address, "--bind", address]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": ""}
    processes = [
        subprocess.Popen(
            [*command, "--processes", "2", "--process", str(process_index)],
            env=environment | {"JAX_NUM_CPU_DEVICES": device_count},
            stdout=subprocess.PIPE,
        )
        for process_index, device_count in enumerate(["3", "2"])
    ]
    try:
        outputs = [process.communicate(timeout=120)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    report = json.loads(outputs[0])
    assert 0 < report["trained_transitions"] < report["transitions"] / 2
    assert outputs[1] == b""
    expected = load_results(tmp_path / "single")
    actual = load_results(tmp_path / "distributed")
    for name in ("policy", "history_mean", "history_variance"):
        np.testing.assert_allclose(actual[name], expected[name], rtol=1e-3, atol=1e-4)
