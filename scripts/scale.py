"""Checks sweeps at scale through the command line: a million runs, kills, and several devices."""

import argparse
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import xarray as xr
from processes import run_module

from jaxrisk.core.files import list_temporary_files

BASE_SETTINGS = [
    "problem.name=garnet",
    "problem.states=64",
    "problem.outcomes=4",
    "problem.reward_noise=0",
    "risk.max_variance=3",
]
CHECKPOINT_DIRECTORY_NAME = "unfinished"
MAX_KILLS = 20
KILL_DELAY_SECONDS = (0.5, 14)
POLL_INTERVAL_SECONDS = 0.0005


def build_command(settings, output_directory=None):
    """Return the arguments of `python -m` that run `spsa` on the benchmark's Garnet problem."""
    command = ["jaxrisk", "run", "gamble", "--json"]
    for setting in [*BASE_SETTINGS, *settings]:
        command += ["--set", setting]
    if output_directory:
        command += ["--out", str(output_directory)]
    return command


def start_process(command, device_count=1):
    """Start `python -m COMMAND` with `device_count` CPU devices."""
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(device_count)}
    arguments = [sys.executable, "-m", *command]
    return subprocess.Popen(arguments, stdout=subprocess.DEVNULL, env=environment)


def start_two_processes(command):
    """Start `command` as a distributed job on this machine, and return the leader and follower."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    options = ["--coordinator", address, "--bind", address, "--processes", "2"]
    return [start_process([*command, *options, "--process", str(index)]) for index in range(2)]


def wait_for_success(*processes):
    """Wait for `processes`, and exit if any of them fails."""
    exit_codes = [process.wait() for process in processes]
    if any(exit_codes):
        sys.exit(f"a sweep failed with exit codes {exit_codes}")


def wait_until(process, condition):
    """Wait until `condition()` is true or `process` exits."""
    while process.poll() is None and not condition():
        time.sleep(POLL_INTERVAL_SECONDS)


def kill_after_checkpoint(process, output_directory):
    """Kill `process` as soon as `output_directory` contains a checkpoint."""
    checkpoint_directory = output_directory / CHECKPOINT_DIRECTORY_NAME
    wait_until(process, lambda: any(checkpoint_directory.glob("*.npz")))
    if process.poll() is not None:
        sys.exit("the sweep exited before it could be killed")
    process.kill()
    process.wait()


def list_partial_files(output_directory):
    """Return the temporary files of unfinished writes of results and checkpoints."""
    paths = list_temporary_files(output_directory, "*")
    paths += list_temporary_files(output_directory / CHECKPOINT_DIRECTORY_NAME, "*.npz")
    return set(paths)


def compare_results(label, output_directory, reference_directory):
    """Print how the results in `output_directory` differ from those in `reference_directory`."""
    actual = xr.load_dataset(output_directory / "results.nc")
    expected = xr.load_dataset(reference_directory / "results.nc")
    is_identical = all(
        actual[name].to_numpy().tobytes() == expected[name].to_numpy().tobytes()
        for name in expected
    )
    differences = (actual["mean"] - expected["mean"]).to_numpy()
    standard_error = expected["mean"].std().item() / differences.size**0.5
    print(
        f"{label}: bitwise identical: {is_identical}; "
        f"{np.mean(np.abs(differences) < 1e-3):.1%} of runs agree within 0.001; "
        f"the means differ by {abs(differences.mean()) / standard_error:.2f} standard errors",
        flush=True,
    )


def time_sweep(label, settings, output_directory=None):
    """Print the throughput and the peak memory of one sweep."""
    result = run_module(*build_command(settings, output_directory))
    report = result.json
    millions = report["transitions"] / 1e6
    if output_directory:
        label += ", with checkpoints"
    print(
        f"{label}: {millions / report['train_seconds']:.0f} M/s training, "
        f"{millions / result.seconds:.0f} M/s end to end ({result.seconds:.0f} s), "
        f"{result.peak_mib:,.0f} MiB",
        flush=True,
    )


def check_million_runs(args, directory):
    """Time the benchmark's sweep with and without checkpoints, and then a million short runs."""
    time_sweep("warm-up", ["seeds=1024"])
    for output_directory in (None, directory / "wide-1", None, directory / "wide-2"):
        time_sweep("1,024 runs of 4 M", ["seeds=1024"], output_directory)
    for output_directory in (None, directory / "long"):
        time_sweep("64 runs of 200 M", ["seeds=64", "transitions=2e8"], output_directory)
    settings = ["seeds=1000000", f"transitions={args.transitions}"]
    time_sweep("a million runs", settings, directory / "million")


def check_kills(args, directory):
    """Kill and resume a sweep repeatedly, alternately after a random delay and during a write."""
    rng = np.random.default_rng(0)
    settings = ["seeds=64", "transitions=4e8"]
    reference_directory = directory / "reference"
    output_directory = directory / "interrupted"
    wait_for_success(start_process(build_command(settings, reference_directory)))

    kill_count = 0
    interrupted_write_count = 0
    while True:
        stale_files = list_partial_files(output_directory)
        process = start_process(build_command(settings, output_directory))
        if kill_count == MAX_KILLS:
            process.wait()
        elif kill_count % 2:
            wait_until(
                process, lambda stale=stale_files: list_partial_files(output_directory) - stale
            )
        else:
            deadline = time.monotonic() + rng.uniform(*KILL_DELAY_SECONDS)
            wait_until(process, lambda deadline=deadline: time.monotonic() > deadline)
        if process.poll() is not None:
            break
        process.kill()
        process.wait()
        kill_count += 1
        if list_partial_files(output_directory) - stale_files:
            interrupted_write_count += 1
    label = f"killed {kill_count} times, {interrupted_write_count} of them during a write"
    compare_results(label, output_directory, reference_directory)


def check_devices(args, directory):
    """Run one sweep on several devices and processes, and resume it on a different topology."""
    settings = ["seeds=1024", "transitions=6e6"]
    reference_directory = directory / "reference"
    wait_for_success(start_process(build_command(settings, reference_directory)))

    for device_count in (2, 8):
        output_directory = directory / f"{device_count}-devices"
        wait_for_success(start_process(build_command(settings, output_directory), device_count))
        compare_results(f"{device_count} devices", output_directory, reference_directory)

    output_directory = directory / "two-processes"
    wait_for_success(*start_two_processes(build_command(settings, output_directory)))
    compare_results("two processes", output_directory, reference_directory)

    output_directory = directory / "fewer-devices"
    command = build_command(settings, output_directory)
    kill_after_checkpoint(start_process(command, device_count=8), output_directory)
    wait_for_success(start_process(command, device_count=2))
    compare_results("started on 8 devices, resumed on 2", output_directory, reference_directory)

    output_directory = directory / "fewer-processes"
    command = build_command(settings, output_directory)
    leader, follower = start_two_processes(command)
    kill_after_checkpoint(follower, output_directory)
    print(f"after its follower is killed, the leader exits with code {leader.wait()}", flush=True)
    wait_for_success(start_process(command))
    compare_results("started by 2 processes, resumed by 1", output_directory, reference_directory)


def main():
    checks = {"million": check_million_runs, "kills": check_kills, "devices": check_devices}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=checks)
    parser.add_argument(
        "--transitions", type=int, default=200_000, help="per run, in the sweep of a million runs"
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        checks[args.check](args, Path(directory))


if __name__ == "__main__":
    main()
