"""Tests and times jaxrisk on this machine's accelerator, in at most ten minutes.

Each measurement is a subprocess with a timeout, and is appended to a JSON Lines file as soon as it
ends. One that fails, for example because a baseline is not installed, does not stop the others.
Without an accelerator, the sizes shrink to suit a CPU.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import jax
from benchmark import make_garnet_case, write_config
from processes import build_environment, print_header, print_row

TOTAL_SECONDS = 585
MAX_OUTPUT_CHARACTERS = 20_000
SECTIONS = ["tests", "sweeps", "solve", "networks", "baselines"]
SOLVE_COMMANDS = [
    "gridworld --max-variance 2",
    "gridworld --max-variance 2 --algorithm score",
    "leqg --maximize entropic --aversion 0.5",
]


class Measurement(NamedTuple):
    """The arguments of `python -m`, their timeout in seconds, and any value of JAX_PLATFORMS."""

    name: str
    arguments: list
    timeout: float
    platforms: str | None = None


def build_sweep(directory, name, config):
    """Return the measurement of a whole `jaxrisk run` command."""
    config_directory = tempfile.mkdtemp(dir=directory)
    return Measurement(
        name, ["jaxrisk", "run", write_config(config_directory, config), "--json"], 75
    )


def list_measurements(directory, is_cpu, rejax_python):
    """Return the measurements by section. Their configs are written to `directory`."""
    case = make_garnet_case(64)
    table = {"risk.max_variance": case.max_variance, **case.build_problem_config()}
    table |= {"seeds": 16 if is_cpu else 16_384, "transitions": 8_000_000}
    simulator = {"problem.name": "leqg", "seeds": 2 if is_cpu else 64, "transitions": 2_000_000}
    rlax_options = f"--cases 64 --rounds 1 --transitions 500000 --seeds {8 if is_cpu else 8192}"
    return {
        "tests": [Measurement("tests", ["pytest", "-q", "-n", "auto", "--tb=short"], 200)],
        "sweeps": [
            build_sweep(directory, f"run {name}", table | {"algorithm": name})
            for name in ("spsa", "score")
        ],
        "solve": [
            Measurement(
                f"solve {command}" + (" on the CPU" if platforms else ""),
                ["jaxrisk", "solve", *command.split(), "--json"],
                60,
                platforms,
            )
            for command in SOLVE_COMMANDS
            for platforms in ([None] if is_cpu else [None, "cpu"])
        ],
        "networks": [
            build_sweep(directory, f"run {name}", simulator | {"algorithm": name})
            for name in ("ppo", "pathwise")
        ],
        "baselines": [
            Measurement("CUDA C", ["baselines.cuda_loop"], 20),
            Measurement("rlax", ["benchmark", *rlax_options.split(), "--peers", "rlax"], 120),
            Measurement("Rejax", ["classic_control", rejax_python], 150),
        ],
    }


def run_measurement(measurement, timeout):
    """Return a record with the exit code, the wall time and the output of `measurement`."""
    overrides = {"JAX_PLATFORMS": measurement.platforms} if measurement.platforms else {}
    start_time = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-m", *map(str, measurement.arguments)],
        cwd=Path(__file__).parents[1],
        env=build_environment(PYTHONUNBUFFERED="1", **overrides),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)  # Its workers would keep the device busy.
            output, _ = process.communicate()
    return {
        "name": measurement.name,
        "exit_code": process.returncode,
        "seconds": time.perf_counter() - start_time,
        "output": output[-MAX_OUTPUT_CHARACTERS:],
    }


def summarize_output(record):
    """Return a command's back end and rates, or else the last line of the output."""
    last_line = record["output"].strip().rpartition("\n")[-1]
    if not last_line.startswith('{"'):
        return last_line.replace("|", " ")
    report = json.loads(last_line)
    if "train_seconds" not in report:
        return report["backend"]
    millions = report["trained_transitions"] / 1e6
    return (
        f"{millions / report['train_seconds']:.3g} M transitions/s in training, and "
        f"{millions / record['seconds']:.3g} from start to exit; {report['backend']}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("accelerator.jsonl"))
    parser.add_argument("--skip", nargs="*", default=[], choices=SECTIONS)
    parser.add_argument("--rejax-python", default=sys.executable, help="see classic_control.py")
    args = parser.parse_args()
    deadline = time.monotonic() + TOTAL_SECONDS
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Processes share the device.
    device = jax.devices()[0]
    machine = {"device": device.device_kind, "jax": jax.__version__}
    print(machine)
    print_header("measurement", "exit code", "s", "result")
    with tempfile.TemporaryDirectory() as directory:
        sections = list_measurements(directory, device.platform == "cpu", args.rejax_python)
        for section in (name for name in SECTIONS if name not in args.skip):
            for measurement in sections[section]:
                timeout = min(measurement.timeout, deadline - time.monotonic())
                record = run_measurement(measurement, max(timeout, 0))
                with args.out.open("a", encoding="utf-8") as results:
                    print(json.dumps(machine | record), file=results)
                seconds = f"{record['seconds']:.1f}"
                print_row(record["name"], record["exit_code"], seconds, summarize_output(record))


if __name__ == "__main__":
    main()
