"""Times training through the command line, against baselines that do the same work.

Each implementation runs in a separate process with the same settings. They alternate for several
rounds, and the fastest round of each is reported, since other load can only slow a run down.
Throughput excludes compilation. The exact mean and variance of the learned policies show that the
implementations are equivalent. The baselines omit validation, so they aim at the bound itself.
"""

import argparse
import pickle
import platform
import tempfile
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import xarray as xr
from baselines import Settings, TrainingJob
from processes import print_header, print_row, run_module

import jaxrisk
from jaxrisk.algorithms.actor import ADAM_MOMENTUM
from jaxrisk.algorithms.registry import make_algorithm
from jaxrisk.algorithms.training import DEFAULT_TRANSITIONS, plan_run
from jaxrisk.rollout import compute_restart_probability

TABLES_HELP = "the directory of published tables, which adds the problem inventory2"
EVALUATED_RUN_COUNT = 16
"""The number of runs per implementation whose policies are evaluated exactly."""


class BenchmarkCase(NamedTuple):
    """A problem, as the arguments of `jaxrisk.load`, and the bound on its variance."""

    source: str
    problem_settings: dict
    max_variance: float

    def load_problem(self):
        """Return the problem as a `TabularMDP`."""
        return jaxrisk.load(self.source, **self.problem_settings).problem

    def build_problem_config(self):
        """Return the config entries that select the problem."""
        settings = {"name": self.source} | self.problem_settings
        return {f"problem.{name}": value for name, value in settings.items()}


class Timing(NamedTuple):
    """The learned parameters [seeds, states, actions] of one implementation, and their cost."""

    params: np.ndarray
    compile_seconds: float
    train_seconds: float
    process_seconds: float
    peak_mib: float


def make_garnet_case(state_count):
    """Return a Garnet problem with 4 actions, 4 outcomes per action and no reward noise."""
    settings = {"states": state_count, "outcomes": 4, "reward_noise": 0.0}
    return BenchmarkCase("garnet", settings, max_variance=3.0)


def make_inventory_case(tables_directory):
    """Return the published problem inventory2, which has 101 states and 51 actions."""
    path = tables_directory.resolve() / "dra-q-la-2024" / "inventory2.csv"
    return BenchmarkCase(str(path), {"discount": 0.8}, max_variance=1500.0)


def write_config(directory, config):
    """Write a dict of dotted keys and scalar values as a TOML file, and return its path."""
    lines = []
    for key, value in config.items():
        literal = str(value).lower() if isinstance(value, bool) else repr(value)
        lines.append(f"{key} = {literal}")
    path = Path(directory) / "benchmark.toml"
    path.write_text("\n".join(lines))
    return path


def time_jaxrisk(algorithm_name, case, seed_count, transitions):
    """Return the `Timing` of `jaxrisk run` in a subprocess."""
    config = {
        "algorithm": algorithm_name,
        "seeds": seed_count,
        "transitions": transitions,
        "risk.max_variance": case.max_variance,
        **case.build_problem_config(),
    }
    with tempfile.TemporaryDirectory() as directory:
        path = write_config(directory, config)
        result = run_module("jaxrisk", "run", path, "--json", "--out", directory)
        params = xr.load_dataset(Path(directory) / "results.nc")["policy"].to_numpy()
    report = result.json
    seconds = report["compile_seconds"], report["train_seconds"], result.seconds
    return Timing(params, *seconds, result.peak_mib)


def time_baseline(module_name, job):
    """Return the `Timing` of a module of `baselines` in a subprocess."""
    with tempfile.TemporaryDirectory() as directory:
        job_path = Path(directory) / "job.pickle"
        result_path = Path(directory) / "result.npz"
        job_path.write_bytes(pickle.dumps(job))
        result = run_module("baselines", module_name, job_path, result_path)
        with np.load(result_path) as saved:
            seconds = saved["compile_seconds"], saved["train_seconds"], result.seconds
            return Timing(saved["params"], *seconds, result.peak_mib)


def build_baseline_settings(mdp, algorithm, iteration_count):
    """Return the `Settings` with which a baseline matches `algorithm` on `mdp`."""
    gradient = algorithm.gradient
    actor = algorithm.actor
    multiplier = algorithm.multiplier
    perturbation = jaxrisk.Perturbation()
    exploring = jaxrisk.ExploringEstimator()
    iterations = np.arange(iteration_count)
    real_settings = {
        "discount": mdp.discount,
        "max_variance": algorithm.risk.max_variance,
        "restart_probability": compute_restart_probability(mdp, 1, gradient.step_count),
        "perturbation_size": perturbation.size,
        "error_decays": 1 - exploring.step(iterations),
        "critic_step_sizes": algorithm.critic.step(iterations),
        "actor_step_sizes": actor.step(iterations / (actor.time_scale or 1)),
        "weight_decays": (actor.decay or 0)
        * np.clip(1 - iterations / actor.decay_iterations, 0, 1),
        "radii": np.minimum(actor.reach + actor.reach_growth * iterations, actor.upper),
        "multiplier_step_sizes": multiplier.step(iterations),
        "penalty": multiplier.penalty,
        "warm_up": multiplier.warm_up,
        "band": multiplier.band,
        "multiplier_offset": multiplier.offset * algorithm.risk.multiplier_unit,
        "adam_b1": ADAM_MOMENTUM,
        "adam_b2": actor.memory,
        "average_fraction": actor.average,
    }
    return Settings(
        iteration_count=iteration_count,
        rollout_length=gradient.step_count,
        direction_count=perturbation.directions,
        exploration_length=round(exploring.exploration * gradient.step_count),
        **{name: np.array(value, np.float32)[()] for name, value in real_settings.items()},
    )


def pad_outcomes(mdp, column):
    """Convert one value per outcome to a zero-padded array [states, actions, outcomes]."""
    outcome_index = np.arange(len(mdp.pair)) - np.searchsorted(mdp.pair, mdp.pair)
    padded = np.zeros((mdp.action_mask.size, outcome_index.max() + 1), column.dtype)
    padded[mdp.pair, outcome_index] = column
    return padded.reshape(*mdp.action_mask.shape, -1)


def compare_implementations(case_name, case, algorithm_name, args):
    """Print one row for jaxrisk and one for each baseline in `args.peers`."""
    mdp = case.load_problem()
    algorithm = make_algorithm(algorithm_name)
    algorithm = jaxrisk.configure(algorithm, {"risk.max_variance": case.max_variance})
    algorithm, iteration_count = plan_run(algorithm, mdp, args.transitions)
    total_transitions = args.seeds * algorithm.count_transitions(iteration_count)
    job = TrainingJob(
        algorithm_name,
        probability=pad_outcomes(mdp, mdp.probability),
        next_state=pad_outcomes(mdp, mdp.next_state.astype(int)),
        reward=pad_outcomes(mdp, mdp.reward),
        settings=build_baseline_settings(mdp, algorithm, iteration_count),
        seed_count=args.seeds,
    )
    timers = {
        "jaxrisk": lambda: time_jaxrisk(algorithm_name, case, args.seeds, args.transitions),
        "numba": lambda: time_baseline("numba_loops", job),
        "rlax": lambda: time_baseline("rlax_scan", job),
    }
    names = ["jaxrisk", *args.peers]
    rounds = [{name: timers[name]() for name in names} for _ in range(args.rounds)]
    jaxrisk_seconds = min(timings["jaxrisk"].train_seconds for timings in rounds)
    for name in names:
        fastest = min((timings[name] for timings in rounds), key=lambda run: run.train_seconds)
        min_speedup = min(
            timings[name].train_seconds / timings["jaxrisk"].train_seconds for timings in rounds
        )
        policies = jaxrisk.probabilities_of(mdp, fastest.params[:EVALUATED_RUN_COUNT])
        moments = jaxrisk.evaluate(mdp, policies)
        print_row(
            case_name,
            f"`{algorithm_name}`",
            args.seeds,
            name,
            f"{total_transitions / fastest.train_seconds / 1e6:.3g}",
            f"{fastest.train_seconds / jaxrisk_seconds:.2g}×",
            f"{min_speedup:.2g}×",
            f"{fastest.compile_seconds:.1f}",
            f"{fastest.process_seconds:.1f}",
            f"{fastest.peak_mib:.0f}",
            f"{np.mean(moments.mean):.4g}",
            f"{np.mean(moments.variance):.4g}",
        )


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path, nargs="?", help=TABLES_HELP)
    parser.add_argument("--seeds", type=int, default=64)
    parser.add_argument("--transitions", type=int, default=DEFAULT_TRANSITIONS, help="per run")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cases", nargs="*", help="prefixes of the names of the problems to run")
    parser.add_argument("--algorithms", nargs="*", default=["spsa", "score"])
    parser.add_argument(
        "--peers",
        nargs="*",
        default=["numba", "rlax"],
        choices=["numba", "rlax"],
        help="the baselines to run",
    )
    args = parser.parse_args(arguments)
    cases = {"64 states": make_garnet_case(64), "2,000 states": make_garnet_case(2000)}
    if args.tables:
        cases["inventory2"] = make_inventory_case(args.tables)
    device_name = jax.devices()[0].device_kind
    print(f"Python {platform.python_version()}, JAX {jax.__version__}, {device_name}")
    print_header(
        "problem",
        "algorithm",
        "seeds",
        "implementation",
        "M transitions/s",
        "jaxrisk's speedup",
        "minimum over rounds",
        "compile s",
        "process s",
        "peak MiB",
        "mean",
        "variance",
    )
    for case_name, case in cases.items():
        if args.cases and not case_name.startswith(tuple(args.cases)):
            continue
        for algorithm_name in args.algorithms:
            compare_implementations(case_name, case, algorithm_name, args)


if __name__ == "__main__":
    main()
