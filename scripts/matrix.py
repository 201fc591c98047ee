"""Times training while one factor at a time varies from a base case.

The base case is `spsa` with 32 seeds on a Garnet problem of 64 states, through the command line.
Each variant runs in a separate process with no compilation cache. Throughput excludes compilation
and the final evaluation.
"""

import argparse
import functools
import itertools
import json
import math
import tempfile
import time
from pathlib import Path

import jax
from benchmark import TABLES_HELP, make_garnet_case, make_inventory_case, write_config
from processes import print_header, print_row, run_module

import jaxrisk
from jaxrisk.algorithms.registry import ALGORITHMS, make_algorithm
from jaxrisk.algorithms.training import DEFAULT_TRANSITIONS, plan_run
from jaxrisk.core.concurrency import get_cpu_count

AXES = ["algorithm", "problem", "seeds", "steps", "interface", "startup", "large"]
BASE_CASE = make_garnet_case(64)
BASE_SEED_COUNT = 32
ALGORITHM_TRANSITIONS = {
    "spsa": 4_000_000,
    "sf": 4_000_000,
    "spsa-newton": 200_000,
    "sf-newton": 200_000,
}
"""The transitions per run of the fastest and the slowest algorithms. The others get a million."""
LARGE_SOLVE_OPTIONS = [
    "--set states=10000 --discount 0.9 --max-variance 1.5",
    "--set states=10000 --discount 0.9 --maximize cvar",
    "--set states=1000 --discount 0.999 --maximize cvar",
]
STARTUP_COMMANDS = [
    "jaxrisk --help",
    "jaxrisk solve gridworld",
    "jaxrisk solve gridworld --maximize cvar",
    "jaxrisk solve gamble --max-variance 2",
    "jaxrisk solve gridworld --max-variance 2",
]


def build_algorithm_variants():
    """Return the config overrides for each algorithm, by label."""
    variants = {}
    for name in ALGORITHMS:
        overrides = {"algorithm": name, "transitions": ALGORITHM_TRANSITIONS.get(name, 1_000_000)}
        if make_algorithm(name).average:
            overrides["problem.average"] = True
        if name != "pathwise":  # It needs continuous actions.
            variants[f"`{name}`"] = overrides
    for name in ("score", "ppo", "pathwise"):
        overrides = {"algorithm": name, "problem.name": "leqg", "transitions": 1_000_000}
        variants[f"`{name}` on `leqg`"] = overrides | {"seeds": 4}
    return variants


def build_problem_variants(tables_directory):
    """Return the config overrides for each problem, by label. Slow ones get fewer transitions."""
    variants: dict[str, dict] = {"10 states": {"problem.states": 10}}
    for name, state_count in itertools.product(("spsa", "score"), (2000, 20_000, 100_000)):
        variants[f"{state_count:,} states, `{name}`"] = {
            "algorithm": name,
            "problem.states": state_count,
            "seeds": 8,
        }
    variants["linear features"] = {"problem.bits": 8, "problem.ones": 4, "transitions": 1_000_000}
    variants["traffic"] = {"problem.name": "traffic", "transitions": 400_000, "seeds": 8}
    variants["portfolio, `score` with networks"] = {
        "problem.name": "portfolio",
        "algorithm": "score",
        "transitions": 400_000,
        "seeds": 8,
    }
    if tables_directory:
        problem_config = make_inventory_case(tables_directory).build_problem_config()
        variants["inventory2 (101 × 51)"] = problem_config | {"transitions": 1_000_000}
    return variants


def build_variants(tables_directory):
    """Return the config overrides of every command-line variant, by axis and then by label."""
    return {
        "algorithm": build_algorithm_variants(),
        "problem": build_problem_variants(tables_directory),
        "seeds": {
            "1": {"seeds": 1, "transitions": 200_000_000},
            "640": {"seeds": 640},
            "16,384": {"seeds": 16_384, "transitions": 200_000},
        },
        "steps": {"40 million": {"transitions": 40_000_000}},
    }


def time_command(overrides):
    """Return the transitions per second, compile seconds and peak MiB of `jaxrisk run`."""
    config = {
        "seeds": BASE_SEED_COUNT,
        "transitions": 4_000_000,
        "risk.max_variance": BASE_CASE.max_variance,
    }
    if "problem.name" not in overrides:
        config |= BASE_CASE.build_problem_config()
    with tempfile.TemporaryDirectory() as directory:
        result = run_module("jaxrisk", "run", write_config(directory, config | overrides), "--json")
    report = result.json
    throughput = report["trained_transitions"] / report["train_seconds"]
    return throughput, report["compile_seconds"], result.peak_mib


def time_interface(interface):
    """Return the transitions per second and compile seconds of the base case in a user's `jit`.

    Args:
      interface: "train" for `jaxrisk.train`, or "step" for a `lax.scan` over `jaxrisk.step`.
    """
    jaxrisk.fuse_larger_loops()
    jax.config.update("jax_num_cpu_devices", get_cpu_count())
    mdp = BASE_CASE.load_problem()
    algorithm = jaxrisk.spsa(BASE_CASE.max_variance)
    algorithm, iteration_count = plan_run(algorithm, mdp, DEFAULT_TRANSITIONS)

    def train_run(key):
        if interface == "train":
            return jaxrisk.train(algorithm, mdp, key)
        initial_state = jaxrisk.init(algorithm, mdp, key)
        return jax.lax.scan(
            lambda state, _: jaxrisk.step(algorithm, mdp, state),
            initial_state,
            length=iteration_count,
        )

    keys = jax.random.split(jax.random.key(0), BASE_SEED_COUNT)
    start_time = time.perf_counter()
    program = jax.jit(functools.partial(jaxrisk.map_runs, train_run)).lower(keys).compile()
    compiled_time = time.perf_counter()
    jax.block_until_ready(program(keys))
    train_seconds = time.perf_counter() - compiled_time
    total_transitions = BASE_SEED_COUNT * algorithm.count_transitions(iteration_count)
    return total_transitions / train_seconds, compiled_time - start_time


def print_startup_times():
    """Print the wall time of short commands, with an empty and with a warm compilation cache."""
    print_header("command", "cold s", "warm s")
    commands = {"import jax": ["timeit", "-n1", "-r1", "import jax"]}
    commands |= {command: command.split() for command in STARTUP_COMMANDS}
    for label, command in commands.items():
        with tempfile.TemporaryDirectory() as cache_directory:
            environment = {
                "JAX_ENABLE_COMPILATION_CACHE": "true",
                "JAX_COMPILATION_CACHE_DIR": cache_directory,
            }
            cold = run_module(*command, **environment)
            warm = run_module(*command, **environment)
        print_row(f"`{label}`", f"{cold.seconds:.1f}", f"{warm.seconds:.1f}")


def print_large_solves():
    """Print the result, the wall time and the peak memory of `solve` on large models."""
    print_header("options", "mean", "variance", "CVaR", "s", "peak MiB")
    for options in LARGE_SOLVE_OPTIONS:
        result = run_module("jaxrisk", "solve", "garnet", *options.split(), "--json")
        statistics = [result.json.get(name, math.nan) for name in ("mean", "variance", "cvar")]
        cells = [f"{value:.5g}" for value in statistics]
        print_row(f"`{options}`", *cells, f"{result.seconds:.0f}", f"{result.peak_mib:.0f}")


def print_timing(axis, label, throughput, compile_seconds, peak_mib):
    print_row(axis, label, f"{throughput / 1e6:.3g}", f"{compile_seconds:.1f}", f"{peak_mib:.0f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path, nargs="?", help=TABLES_HELP)
    parser.add_argument("--axes", nargs="*", default=AXES, choices=AXES)
    # The script passes this option to a subprocess of itself, to time one Python interface.
    parser.add_argument("--inside", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.inside:
        print(json.dumps(time_interface(args.inside)))
        return
    print_header("axis", "variant", "M transitions/s", "compile s", "peak MiB")
    for axis, variants in build_variants(args.tables).items():
        if axis in args.axes:
            for label, overrides in variants.items():
                print_timing(axis, label, *time_command(overrides))
    if "interface" in args.axes:
        for interface in ("train", "step"):
            result = run_module("matrix", "--inside", interface)
            throughput, compile_seconds = result.json
            print_timing(
                "interface",
                f"`map_runs` of `{interface}`",
                throughput,
                compile_seconds,
                result.peak_mib,
            )
    if "startup" in args.axes:
        print_startup_times()
    if "large" in args.axes:
        print_large_solves()


if __name__ == "__main__":
    main()
