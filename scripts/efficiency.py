"""Compares the sample efficiency of `score` and RS-SPSA-G (Prashanth and Ghavamzadeh, 2016).

A run succeeds if its policy is feasible with a regret of at most 0.1, and an algorithm succeeds if
at least half of its runs do. `score` uses its defaults. RS-SPSA-G is tuned by a grid search for
every budget, and its best settings then run on held-out seeds.
"""

import argparse

import numpy as np
from cases import TABLES_HELP, load_case
from processes import print_header, print_row

import jaxrisk
from jaxrisk import Actor, Multiplier, Perturbation, Schedule, VarianceCritic

TRAINING_BOUND_FRACTION = 0.95
"""RS-SPSA-G has no margin of its own, so it trains with this fraction of the bound."""
MAX_REGRET = 0.1
MIN_SUCCESS_RATE = 0.5
SCORE_BUDGETS = [500_000 * 2**power for power in range(6)]
SPSA_BUDGET_FACTORS = (100, 50, 25, 10)
"""The budgets of RS-SPSA-G, as multiples of the one with which `score` succeeded."""


def is_successful(case, results):
    """Return whether each run of a sweep is feasible with a regret of at most `MAX_REGRET`."""
    return case.is_feasible(results) & (case.compute_regret(results) <= MAX_REGRET)


def build_published_spsa(max_variance):
    """Return RS-SPSA-G and the grid of settings to tune it over.

    As in the paper, it has one one-sided perturbation, the plain Lagrangian and the published step
    size exponents. It also gets the additions that can only help it: long rollouts, restarts,
    reward centering and iterate averaging.
    """
    algorithm = jaxrisk.spsa(
        TRAINING_BOUND_FRACTION * max_variance,
        gradient=Perturbation(directions=1, two_sided=False, rollout_length=4096, branch=False),
        critic=VarianceCritic(step=Schedule(1.0, 0.66, 1000.0)),
        actor=Actor(Schedule(1.0, 0.75, 1000.0), "sgd", reach=np.inf),
        multiplier=Multiplier(Schedule(1.0, 1.0, 1000.0), penalty=0.0, relative=False),
    )
    grid = {
        "gradient.size": [0.2, 1.0],
        "critic.step.scale": [0.05, 0.3],
        "actor.step.scale": [scale / max_variance**0.5 for scale in (0.1, 0.5, 2.5)],
        "multiplier.step.scale": [scale / max_variance**1.5 for scale in (3e-4, 3e-3, 3e-2)],
    }
    return algorithm, grid


def print_results(case, label, transitions, results):
    """Print the number of successful runs in a sweep, and the lowest regret of a feasible one."""
    min_regret = float(case.compute_regret(results).where(case.is_feasible(results)).min())
    successes = is_successful(case, results)
    success_count = f"{int(successes.sum())} of {successes.size}"
    print_row(case.name, label, f"{transitions / 1e6:g} M", success_count, f"{min_regret:.3f}")


def find_score_budget(case):
    """Return the first of `SCORE_BUDGETS` with which `score` succeeds, or else the largest."""
    algorithm = jaxrisk.score(case.max_variance)
    for budget in SCORE_BUDGETS:
        results = jaxrisk.sweep(algorithm, case.problem, seeds=16, transitions=budget)
        print_results(case, "`score`", budget, results)
        if is_successful(case, results).mean() >= MIN_SUCCESS_RATE:
            break
    return budget


def run_spsa_budgets(case, score_budget):
    """Tune and run RS-SPSA-G with decreasing budgets, until it fails."""
    algorithm, grid = build_published_spsa(case.max_variance)
    for factor in SPSA_BUDGET_FACTORS:
        budget = factor * score_budget
        grid_results, test_results = case.tune_settings(
            algorithm, grid, budget, tuning_seeds=1, test_seeds=15
        )
        print_results(case, "RS-SPSA-G, whole grid", budget, grid_results)
        print_results(case, "RS-SPSA-G, best settings", budget, test_results)
        if is_successful(case, test_results).mean() < MIN_SUCCESS_RATE:
            break


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", help=TABLES_HELP)
    parser.add_argument("--cases", nargs="+", default=["inventory1", "inventory2"])
    args = parser.parse_args()
    print_header(
        "problem", "algorithm", "transitions per run", "successful runs", "minimum feasible regret"
    )
    for name in args.cases:
        case = load_case(args.tables, name)
        run_spsa_budgets(case, find_score_budget(case))


if __name__ == "__main__":
    main()
