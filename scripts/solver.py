"""Measures the regret of `solve` and `frontier` with their defaults, by exact evaluation."""

import argparse
import dataclasses
from pathlib import Path

import numpy as np
from cases import TABLES_HELP, compute_regret, load_case, read_case_rows
from processes import print_header, print_row, run_module

import jaxrisk

ALGORITHMS = ("exact", "score")
DISCOUNTS = (0.7, 0.85, 0.93, 0.97, 0.99)
GARNET_SIZES = ((8, 3, 2), (20, 2, 3), (30, 4, 2), (60, 5, 3))
"""The numbers of states, actions and outcomes of the random cases' Garnet problems."""
REFERENCE_ITERATIONS = 3000


def run_command(name, tables_directory, row, *options):
    """Run `jaxrisk NAME` on the problem in a row of variance-cases.csv."""
    model = [Path(tables_directory) / row.file, "--discount", row.discount, "--start", row.start]
    return run_module("jaxrisk", name, *model, *options, "--json")


def format_regret(regret, feasible):
    return f"{regret:.4f}" if feasible else f"{regret:.4f} (infeasible)"


def check_listed_cases(args):
    """Solve the cases of variance-cases.csv through the command line."""
    columns = [f"{name}: {column}" for name in args.algorithms for column in ("regret", "s")]
    print_header("case", "variance bound", *columns)
    for name, row in read_case_rows(args.tables).items():
        cells = []
        for algorithm in args.algorithms:
            options = ["--max-variance", row.max_variance, "--algorithm", algorithm]
            process = run_command("solve", args.tables, row, *options)
            report = process.json
            regret = compute_regret(row.best_known_mean, report["mean"], row.neutral_variance)
            cells += [format_regret(regret, report["feasible"]), f"{process.seconds:.0f}"]
        print_row(name, f"{row.max_variance:g}", *cells)


def check_random_case(name, source, settings, rng):
    """Sample a feasible case of one problem, and print the regret of `ALGORITHMS` on it."""
    states = jaxrisk.load(source, discount=0.9, **settings).labels.states
    while True:
        discount = float(rng.choice(DISCOUNTS))
        start = rng.choice(states)
        variance_fraction = round(rng.uniform(0.15, 0.9), 2)
        model = jaxrisk.load(source, discount=discount, start=start, **settings)
        neutral_variance = jaxrisk.solve(model).variance
        if neutral_variance < 1e-9:
            continue
        max_variance = variance_fraction * neutral_variance
        exact_solution = jaxrisk.solve(model, max_variance=max_variance)
        reference = jaxrisk.solve(
            model,
            max_variance=max_variance,
            seeds=3 * exact_solution.stats.runs,
            transitions=jaxrisk.algorithms.exact().count_transitions(REFERENCE_ITERATIONS),
            seed=1,
        )
        if reference.feasible or exact_solution.feasible:
            break
    score_solution = jaxrisk.solve(model, max_variance=max_variance, algorithm="score")
    cells = []
    for solution in (exact_solution, score_solution):
        regret = compute_regret(reference.mean, solution.mean, neutral_variance)
        cells.append(format_regret(regret, solution.feasible))
    print_row(name, discount, start, variance_fraction, *cells)


def check_unseen_cases(args):
    """Solve random discounts, initial states and bounds, against a search six times as large."""
    rng = np.random.default_rng(args.seed)
    print_header("problem", "discount", "start", "bound / risk-neutral variance", *ALGORITHMS)
    for name, row in read_case_rows(args.tables).items():
        check_random_case(name, Path(args.tables) / row.file, {}, rng)
    for sizes in GARNET_SIZES:
        settings = dict(zip(("states", "actions", "outcomes"), sizes, strict=True))
        check_random_case(f"garnet{sizes}", "garnet", settings | {"seed": args.seed}, rng)


def check_shifted_rewards(args):
    """Solve the listed cases that have no terminal state, with rewards 1,000 r + 10⁷."""
    print_header("case", *ALGORITHMS)
    for name in read_case_rows(args.tables):
        case = load_case(args.tables, name)
        if case.problem.terminal is not None:
            continue
        shifted_problem = dataclasses.replace(case.problem, reward=1e3 * case.problem.reward + 1e7)
        cells = []
        for algorithm in ALGORITHMS:
            solution = jaxrisk.solve(
                shifted_problem, max_variance=1e6 * case.max_variance, algorithm=algorithm
            )
            mean = jaxrisk.evaluate(case.problem, solution.policy.probabilities).mean
            regret = compute_regret(case.best_mean, mean, case.neutral_variance)
            cells.append(format_regret(regret, solution.feasible))
        print_row(name, *cells)


def check_frontier(args):
    """Compare each of 32 frontier points of inventory1 with `solve` under the same bound."""
    row = read_case_rows(args.tables)["inventory1"]
    case = load_case(args.tables, "inventory1")
    process = run_command("frontier", args.tables, row, "--points", 32)
    print_header("variance", "mean", "regret", "`solve` is feasible")
    regrets = []
    for point in process.json["points"]:
        reference = jaxrisk.solve(case.problem, max_variance=point["max_variance"] or np.inf)
        regret = compute_regret(reference.mean, point["mean"], case.neutral_variance)
        regrets.append(regret)
        print_row(
            f"{point['variance']:.4f}", f"{point['mean']:.4f}", f"{regret:.4f}", reference.feasible
        )
    print(f"\n{len(regrets)} points in {process.seconds:.0f} s; maximum regret {max(regrets):.4f}")


def main():
    checks = {
        "listed": check_listed_cases,
        "unseen": check_unseen_cases,
        "shifted": check_shifted_rewards,
        "frontier": check_frontier,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=checks)
    parser.add_argument("tables", help=TABLES_HELP)
    parser.add_argument("--seed", type=int, default=0, help="the random seed of the unseen cases")
    parser.add_argument("--algorithms", nargs="+", default=ALGORITHMS, help="for the listed cases")
    args = parser.parse_args()
    jaxrisk.fuse_larger_loops()
    checks[args.check](args)


if __name__ == "__main__":
    main()
