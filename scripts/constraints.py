"""Measures constraints on costs and the certified gap, against independent answers."""

import argparse
import itertools
import time
from unittest import mock

import jax
import numpy as np
from cases import TABLES_HELP, load_case, read_case_rows
from cost_cases import (
    BETTING_OPTIMA,
    LQ_OPTIMA,
    make_betting_game,
    make_lq_problem,
    sample_cost_case,
)
from processes import print_header, print_row, run_sections

import jaxrisk
from jaxrisk.solvers.upper_bound import OptimumBounds

CRITERIA = "discounted", "horizon", "total", "average"


def time_solve(problem, **settings):
    """Return a solution, its seconds, and the seconds of those that its upper bound took."""
    bound_seconds = []
    bound_objective = OptimumBounds.bound_objective

    def time_bound(*arguments):
        start_time = time.perf_counter()
        bound = bound_objective(*arguments)
        bound_seconds.append(time.perf_counter() - start_time)
        return bound

    start_time = time.perf_counter()
    with mock.patch.object(OptimumBounds, "bound_objective", time_bound):
        solution = jaxrisk.solve(problem, **settings)
    return solution, time.perf_counter() - start_time, sum(bound_seconds)


def measure_linear_programs(args):
    print_header(
        "criterion", "feasible", "optimal", "infeasible", "proved", "error", "multiplier error"
    )
    for criterion in CRITERIA:
        counts = np.zeros(4, int)
        errors = np.zeros(2)
        for seed in range(args.seed, args.seed + 100):
            case = sample_cost_case(seed, 5 + seed % 50, criterion)
            expected = case.solve_directly()
            solution = jaxrisk.solve(case.problem, max_cost=case.bounds)
            assert solution.feasible == expected.success, (criterion, seed)
            counts += (
                solution.feasible,
                solution.optimal,
                not solution.feasible,
                solution.proved_infeasible,
            )
            if solution.feasible:
                duals = -expected.ineqlin.marginals
                dual_error = abs(list(solution.multipliers.values()) - duals).max() / (
                    duals.max() or 1
                )
                error = abs(solution.mean + expected.fun) / max(abs(expected.fun), 1)
                errors = np.maximum(errors, [error, dual_error])
        print_row(criterion, *counts, *(f"{error:.0e}" for error in errors))
    print_header("states", "costs", "feasible", "gap", "s")
    for seed in range(args.seed, args.seed + 3):
        case = sample_cost_case(seed, 10_000, tightness=(0.6, 0.7))
        solution, seconds, _ = time_solve(case.problem, max_cost=case.bounds)
        gap = f"{solution.gap:.0e}"
        print_row("10,000", len(case.bounds), solution.feasible, gap, f"{seconds:.1f}")


def measure_sampled_tables(args):
    cases = (
        sample_cost_case(seed, 20, tightness=(0.6, 0.9)) for seed in itertools.count(args.seed)
    )
    cases = list(
        itertools.islice((case for case in cases if case.solve_directly().success), args.cases)
    )
    print_header("algorithm", "feasible", "within 3%", "regrets, %", "median s")
    for algorithm in args.algorithms or ["score", "spsa", "ppo"]:
        rows = []
        for case in cases:
            solution, seconds, _ = time_solve(
                case.problem, max_cost=case.bounds, algorithm=algorithm
            )
            rows.append((solution.feasible, 1 + solution.mean / case.solve_directly().fun, seconds))
        feasible, regrets, seconds = np.transpose(rows)
        close_count = np.sum((feasible > 0) & (regrets <= 0.03))
        listed = ", ".join(f"{100 * regret:.1f}" for regret in regrets)
        print_row(algorithm, int(feasible.sum()), close_count, listed, f"{np.median(seconds):.0f}")


def simulate_lq(policy, episode_count=2**20):
    """Return the efforts of episodes that share no code with the library's own simulation."""
    rng = np.random.default_rng(1)
    act = jax.jit(jax.vmap(policy, in_axes=(0, 0, None)))
    position = np.ones(episode_count)
    effort = np.zeros(episode_count)
    for step in range(10):
        force = np.asarray(
            act(position, jax.random.split(jax.random.key(step), episode_count), step)
        )[:, 0]
        position = position + force + 0.5 * rng.normal(size=episode_count)
        effort += force**2
    return effort


def measure_lq(args):
    problem = make_lq_problem()
    print_header(
        "algorithm", "constraint", "feasible", "mean", "regret, %", "simulated", "multiplier", "s"
    )
    for algorithm in args.algorithms or ["pathwise", "ppo"]:
        for settings in ({"max_cost": 0.5}, {"max_cost": 1.0}, {"max_cost_cvar": 1.5}):
            solution, seconds, _ = time_solve(
                problem, algorithm=algorithm, seed=args.seed, **settings
            )
            efforts = np.sort(simulate_lq(solution.policy))
            optimum = LQ_OPTIMA.get(settings.get("max_cost"))
            regret = f"{100 * (solution.mean / optimum - 1):.2f}" if optimum else "-"
            simulated = efforts.mean() if optimum else efforts[-len(efforts) // 10 :].mean()
            (multiplier,) = solution.multipliers.values()
            figures = f"{solution.mean:.4f}", regret, f"{simulated:.4f}", f"{multiplier:.2f}"
            print_row(algorithm, settings, solution.feasible, *figures, f"{seconds:.0f}")


def measure_betting(args):
    problem = make_betting_game()
    print_header("constraint", "class", "optimum", "mean", "upper bound", "gap, %", "s", "bound, s")
    for settings, optimum in [*BETTING_OPTIMA, ({"min_cvar": 3, "tail": 0.2}, None)]:
        for policy_class in [None, "history"] if "max_variance" in settings else [None]:
            solution, *seconds = time_solve(problem, policy_class=policy_class, **settings)
            gap = f"{100 * solution.gap / solution.mean:.4f}" if solution.feasible else "-"
            figures = f"{solution.mean:.4f}", f"{solution.upper_bound:.4f}", gap
            print_row(
                settings,
                policy_class or "default",
                optimum,
                *figures,
                *(f"{value:.2f}" for value in seconds),
            )


def measure_variance_cases(args):
    print_header("case", "class", "feasible", "mean", "upper bound", "gap, std", "s", "bound, s")
    for name in args.names or read_case_rows(args.tables):
        case = load_case(args.tables, name)
        for policy_class in args.classes:
            solution, *seconds = time_solve(
                case.problem, max_variance=case.max_variance, policy_class=policy_class
            )
            gap = (solution.upper_bound - solution.mean_interval[0]) / case.neutral_variance**0.5
            figures = f"{solution.mean:.6g}", f"{solution.upper_bound:.6g}", f"{gap:.4f}"
            print_row(
                name,
                policy_class,
                solution.feasible,
                *figures,
                *(f"{value:.1f}" for value in seconds),
            )


SECTIONS = {
    "linear": measure_linear_programs,
    "sampled": measure_sampled_tables,
    "lq": measure_lq,
    "betting": measure_betting,
    "variance": measure_variance_cases,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", help=TABLES_HELP)
    parser.add_argument("--names", nargs="*", help="the variance cases; by default, all")
    parser.add_argument("--classes", nargs="*", default=["stationary", "history"])
    parser.add_argument("--algorithms", nargs="*")
    parser.add_argument("--cases", type=int, default=10, help="the number of sampled tables")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the first case")
    run_sections(parser, SECTIONS)


if __name__ == "__main__":
    main()
