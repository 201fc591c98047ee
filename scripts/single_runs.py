"""Measures how often single runs with default settings are feasible, and how good they are."""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from cases import TABLES_HELP, Case, load_case, read_case_rows
from processes import print_header, print_row

import jaxrisk

HELD_OUT_CASES = {
    "machine": {"discount": 0.95, "start": "3"},
    "ruin": {"discount": 0.98, "start": "6"},
    "riverswim": {"discount": 0.99, "start": "5"},
    "inventory1": {"discount": 0.97, "start": "10"},
    "population": {"discount": 0.8, "start": "20"},
    "riverswim2_mdp": {"discount": 0.99, "start": "0"},
}
"""Discounts and initial states that no default was tuned on."""
HELD_OUT_BOUND_FRACTION = 0.7
"""The bound of a held-out case, as a fraction of the risk-neutral optimum's variance."""
GARNET_DISCOUNTS = [0.9, 0.99, 0.999]
GARNET_BOUND_FRACTION = 0.6


def solve_case(name, problem, bound_fraction):
    """Return the `Case` whose bound is a fraction of the risk-neutral variance, by `solve`."""
    neutral = jaxrisk.solve(problem)
    max_variance = bound_fraction * neutral.variance
    best = jaxrisk.solve(problem, max_variance=max_variance, seeds=32)
    return Case(
        name, problem, max_variance, best.mean if best.feasible else np.nan, neutral.variance
    )


def run_sweep(args, algorithm, problem, settings):
    return jaxrisk.sweep(
        algorithm, problem, seeds=args.seeds, transitions=args.transitions, settings=settings
    )


def describe_runs(case, algorithm, args):
    """Format the percentage of feasible runs on `case`, and their median regret."""
    results = run_sweep(args, algorithm, case.problem, {"risk.max_variance": [case.max_variance]})
    feasible = float(case.is_feasible(results).mean())
    return f"{feasible:.0%}, {float(case.compute_regret(results).median()):.2f}"


def measure_published(args):
    print_header("problem", *args.algorithms)
    for name in args.only or read_case_rows(args.tables):
        case = load_case(args.tables, name)
        print_row(name, *(describe_runs(case, algorithm, args) for algorithm in args.algorithms))


def measure_neutral(args):
    """Print the median regret of unconstrained runs against the risk-neutral optimum."""
    print_header("problem", *args.algorithms)
    for name, row in read_case_rows(args.tables).items():
        case = load_case(args.tables, name)._replace(
            max_variance=np.inf, best_mean=row.neutral_mean
        )
        print_row(name, *(describe_runs(case, algorithm, args) for algorithm in args.algorithms))


def measure_held_out(args):
    print_header("problem", "discount", "start", *args.algorithms)
    rows = read_case_rows(args.tables)
    for name, options in HELD_OUT_CASES.items():
        problem = jaxrisk.load(args.tables / rows[name].file, **options).problem
        case = solve_case(name, problem, HELD_OUT_BOUND_FRACTION)
        cells = [describe_runs(case, algorithm, args) for algorithm in args.algorithms]
        print_row(name, *options.values(), *cells)


def measure_garnet(args):
    """Print the feasible runs, and their median gain over the uniform policy against `solve`'s."""
    problems = [jaxrisk.load("garnet", discount=value).problem for value in GARNET_DISCOUNTS]
    cases = [solve_case("garnet", problem, GARNET_BOUND_FRACTION) for problem in problems]
    bounds = [case.max_variance for case in cases]
    axis = {"problem.discount": GARNET_DISCOUNTS, "risk.max_variance": bounds}
    print_header("algorithm", *GARNET_DISCOUNTS)
    for algorithm in args.algorithms:
        results = run_sweep(args, algorithm, problems[0], {"case": axis})
        cells = []
        for index, case in enumerate(cases):
            runs = results.isel(case=index)
            uniform_mean = jaxrisk.evaluate(case.problem).mean
            gain = (runs["mean"].median() - uniform_mean) / (case.best_mean - uniform_mean)
            cells.append(f"{float(case.is_feasible(runs).mean()):.0%}, {float(gain):.0%}")
        print_row(algorithm, *cells)


def measure_cvar(args):
    """Print the quartiles of the CVaR that `cvar-ac` reaches on ruin."""
    rows = pd.read_csv(args.tables / "cvar-cases.csv", dtype={"start": str})
    (row,) = rows[rows.file.str.endswith("ruin.csv")].itertuples()
    model = jaxrisk.load(args.tables / row.file, discount=row.discount, start=row.start)
    results = run_sweep(args, "cvar-ac", model, {"risk.tail": 0.1})
    print_header("optimal", "25%", "median", "75%")
    quartiles = np.quantile(results["cvar"], [0.25, 0.5, 0.75])
    print_row(row.optimal_cvar, *(f"{value:.2f}" for value in quartiles))


def main():
    checks = {
        "published": measure_published,
        "neutral": measure_neutral,
        "held-out": measure_held_out,
        "garnet": measure_garnet,
        "cvar": measure_cvar,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=checks)
    parser.add_argument("tables", type=Path, help=TABLES_HELP)
    parser.add_argument("--algorithms", nargs="*", default=["score", "spsa", "sf"])
    parser.add_argument("--only", nargs="*", help="the names of the published cases to run")
    parser.add_argument("--seeds", type=int, default=32)
    parser.add_argument("--transitions", type=int, default=16_000_000)
    args = parser.parse_args()
    jaxrisk.fuse_larger_loops()
    checks[args.check](args)


if __name__ == "__main__":
    main()
