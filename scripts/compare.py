"""Compares the regret and the feasibility rate of all algorithms, with equal transition budgets.

Every algorithm gets the same grid search on two seeds: 1/3, 1 and 3 times its default actor and
multiplier step sizes. Its best settings then run on held-out seeds.
"""

import argparse
from operator import attrgetter

import numpy as np
from cases import TABLES_HELP, Case, load_case
from processes import print_header, print_row

import jaxrisk
from jaxrisk.algorithms.registry import ALGORITHMS, make_algorithm
from jaxrisk.algorithms.training import DEFAULT_TRANSITIONS

TUNING_SEEDS = 2
STEP_SIZE_FACTORS = np.array([1 / 3, 1, 3])


def build_access_control_case(max_variance=8.0):
    """Return the access-control `Case`. Its best mean comes from multistart exact ascent."""
    problem = jaxrisk.load("access-control").problem
    algorithm = jaxrisk.configure(jaxrisk.algorithms.pifa(), {"actor.spread": 1.0})
    grid = {"risk.max_variance": [np.inf, max_variance * 0.999, max_variance * 0.99]}
    results = jaxrisk.sweep(algorithm, problem, seeds=16, settings=grid)
    best_mean = float(results["mean"].where(results["variance"] <= max_variance).max())
    neutral_variance = float(results["variance"].isel({"risk.max_variance": 0}).median())
    return Case("access-control", problem, max_variance, best_mean, neutral_variance)


def evaluate_algorithm(name, case, seed_count, transitions):
    """Tune an algorithm on `case`, and format its median regret and its feasibility rate."""
    algorithm = make_algorithm(name, average=case.problem.average)
    algorithm = jaxrisk.configure(algorithm, {"risk.max_variance": case.max_variance})
    rate_name = "actor.step.scale" if isinstance(algorithm, jaxrisk.Algorithm) else "learning_rate"
    rate = attrgetter(rate_name)(algorithm.plan(case.problem, transitions))
    grid = {
        rate_name: list(rate * STEP_SIZE_FACTORS),
        "multiplier.step.scale": list(algorithm.multiplier.step.scale * STEP_SIZE_FACTORS),
    }
    try:
        _, results = case.tune_settings(algorithm, grid, transitions, TUNING_SEEDS, seed_count)
    except jaxrisk.InputError:
        return "-"  # The algorithm does not support this problem.
    median_regret = float(case.compute_regret(results).median())
    feasible_fraction = float(case.is_feasible(results).mean())
    return f"{median_regret:.3f}, {feasible_fraction:.0%}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", help=TABLES_HELP)
    parser.add_argument("--cases", nargs="+", default=["ruin", "inventory1"])
    parser.add_argument("--seeds", type=int, default=16, help="the number of held-out seeds")
    parser.add_argument("--transitions", type=int, default=DEFAULT_TRANSITIONS, help="per run")
    args = parser.parse_args()
    cases = [load_case(args.tables, name) for name in args.cases]
    cases.append(build_access_control_case())
    print("Median regret, and the fraction of seeds that are feasible.\n")
    print_header("algorithm", *(f"{case.name} (bound {case.max_variance:g})" for case in cases))
    for name in ALGORITHMS:
        cells = [evaluate_algorithm(name, case, args.seeds, args.transitions) for case in cases]
        print_row(f"`{name}`", *cells)


if __name__ == "__main__":
    main()
