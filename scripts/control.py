"""Solves the simulators of control_cases.py, and checks each policy by a separate simulation.

Every solve runs in a new process, without a compilation cache. Its time includes the imports.
"""

import argparse
import json
import math
import os
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from cases import TABLES_HELP
from control_cases import CASES
from processes import print_header, print_row, run_module

import jaxrisk

CHECK_TRANSITIONS = 20_000_000
BATCH_SIZE = 4096


def simulate_returns(problem, policy):
    """Sample returns by calling `policy` and the problem's own functions, without `rollout`."""
    step_count = problem.horizon or math.ceil(math.log(1e-6) / math.log(problem.discount))
    reset, step, _, sample_noise = problem.dynamics

    def run_episode(key):
        reset_key, noise_key, action_key = jax.random.split(key, 3)

        def take_step(carry, inputs):
            state, earned, weight = carry
            time, noise, key = inputs
            state, reward, done = step(state, policy(state, key, time, earned), noise)
            return (
                state,
                earned + weight * reward,
                jnp.where(done, 0, weight * problem.discount),
            ), None

        noise = (sample_noise or jax.random.split)(noise_key, step_count)
        inputs = jnp.arange(step_count), noise, jax.random.split(action_key, step_count)
        initial_state = problem.wrap_state(reset(reset_key), 0).state
        return jax.lax.scan(take_step, (initial_state, 0.0, 1.0), inputs)[0][1]

    shape = math.ceil(CHECK_TRANSITIONS / step_count / BATCH_SIZE), BATCH_SIZE
    keys = jax.random.split(jax.random.key(12345), shape)
    return np.asarray(jax.lax.map(jax.vmap(run_episode), keys), float).ravel()


def solve_case(args):
    """Solve one case with the seed `args.worker`, and print the result as JSON."""
    case = CASES[args.cases[0]]
    problem = case.build_problem(args.tables)
    options = {"algorithm": args.algorithm, "seeds": args.runs, "transitions": args.transitions}
    solution = jaxrisk.solve(problem, seed=args.worker, **options, **case.objective)
    result = {
        "seconds": time.time() - psutil.Process().create_time(),
        "cpu_seconds": sum(os.times()[:2]),
        "algorithm": solution.stats.algorithm,
    }
    returns = simulate_returns(problem, solution.policy)
    bound = solution.risk.settings.get("max_variance") or math.inf
    is_feasible = solution.feasible and bool(returns.var() <= bound)
    print(
        json.dumps(
            result
            | {"value": case.measure(returns), "mean": returns.mean(), "feasible": is_feasible}
        )
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path, help=TABLES_HELP)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--seeds", type=int, default=3, help="the number of independent solves")
    parser.add_argument("--algorithm")
    parser.add_argument("--runs", type=int, help="the argument `seeds` of solve")
    parser.add_argument("--transitions", type=float)
    parser.add_argument("--worker", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker is not None:
        solve_case(args)
        return
    names = "algorithm", "runs", "transitions"
    options = [f"--{name}={value}" for name in names if (value := getattr(args, name))]
    print_header("case", "value, by seed", "mean", "feasible", "leader", "most s", "most CPU s")
    for name in args.cases:
        results = [
            run_module("control", args.tables, name, f"--worker={seed}", *options).json
            for seed in range(args.seeds)
        ]
        print_row(
            name,
            ", ".join(f"{result['value']:.6g}" for result in results),
            f"{results[0]['mean']:.4g}",
            all(result["feasible"] for result in results),
            ", ".join(sorted({result["algorithm"] for result in results})),
            *(
                f"{max(result[key] for result in results):.0f}"
                for key in ("seconds", "cpu_seconds")
            ),
        )


if __name__ == "__main__":
    main()
