"""Checks verdicts from logs against the known models that produced them, which rarely fail."""

import argparse
import collections
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from processes import print_header, print_row, run_sections

import jaxrisk

ROW_COUNTS = 400, 4_000, 40_000, 400_000
TAIL = 0.1


def sample_model(rng, state_count):
    """Return a table whose faster actions earn more, and fail with a probability of up to 2%."""
    shape = state_count, 3, 3
    state, action, outcome = np.indices(shape)
    failure = rng.uniform(0.3, 1, shape[:2]) * [0.001, 0.008, 0.02]
    split = rng.uniform(0.2, 0.8, shape[:2])
    probability = np.stack([(1 - failure) * split, (1 - failure) * (1 - split), failure], axis=-1)
    is_failure = outcome == 2
    gain = 1 + action * rng.uniform(0.6, 1, (state_count, 1, 1))
    next_state = np.where(
        outcome == 0, (state + 1) % state_count, rng.integers(state_count, size=shape)
    )
    reward = np.where(is_failure, -30.0, gain.round(1))
    return jaxrisk.from_outcomes(
        state, action, next_state, probability, reward, discount=0.8, costs={"failures": is_failure}
    )


def sample_log(rng, mdp, row_count, reward_noise=0.0):
    """Return rows from state-action pairs that are drawn with unequal probabilities."""
    weights = rng.dirichlet(np.full(mdp.action_mask.size, 2))[mdp.pair] * mdp.probability
    outcomes = rng.choice(len(weights), row_count, p=weights / weights.sum())
    state, action = np.divmod(mdp.pair[outcomes], mdp.action_mask.shape[1])
    return pd.DataFrame(
        {
            "state": state,
            "action": action,
            "reward": mdp.reward[outcomes] + reward_noise * rng.normal(size=row_count),
            "next_state": mdp.next_state[outcomes],
            "cost_failures": mdp.costs["failures"][outcomes],
        }
    )


def measure_truth(mdp, policy, kind):
    """Return the true mean, and the true value of the constrained measure."""
    returns = jaxrisk.distribution(mdp, policy)
    mean = returns.measure(jaxrisk.measures.Mean()).value
    if kind == "cost_failures":
        return mean, jaxrisk.evaluate_costs(mdp, policy)["failures"]["mean"].value
    measure = jaxrisk.measures.CVaR(TAIL) if kind == "cvar" else jaxrisk.measures.Variance()
    return mean, returns.measure(measure).value


def choose_constraint(mdp, kind):
    """Return a bound halfway between the slowest policy's risk and the risk-neutral policy's."""
    policies = np.eye(3)[np.zeros(len(mdp.action_mask), int)], jaxrisk.solve(mdp).policy
    risks = [measure_truth(mdp, policy, kind)[1] for policy in policies]
    bound = float(np.mean(risks))
    key = {"cost_failures": "max_cost", "variance": "max_variance", "cvar": "min_cvar"}[kind]
    return bound, {key: bound} | ({"tail": TAIL} if kind == "cvar" else {})


def measure_verdicts(args):
    print_header(
        "constraint",
        "rows",
        "logs",
        "feasible",
        "false",
        "mean covered",
        "risk covered",
        "regret if feasible, %",
    )
    for kind, model_count in zip(("cost_failures", "variance", "cvar"), args.models, strict=True):
        results = collections.defaultdict(list)
        for seed in range(args.seed, args.seed + model_count):
            rng = np.random.default_rng(seed)
            mdp = sample_model(rng, 3 + seed % 3)
            bound, settings = choose_constraint(mdp, kind)
            budget = {"seeds": 8} if kind == "variance" else {}
            optimum = jaxrisk.solve(mdp, **settings, **budget).mean
            for row_count in args.rows:
                log = jaxrisk.from_log(sample_log(rng, mdp, row_count), discount=mdp.discount)
                solution = jaxrisk.solve(log, **settings, **budget)
                mean, risk = measure_truth(mdp, solution.policy, kind)
                is_violated = risk < bound if kind == "cvar" else risk > bound
                intervals = map(solution.get_estimate, ("mean", kind))
                covers = [
                    low <= truth <= high
                    for (_, low, high), truth in zip(intervals, (mean, risk), strict=True)
                ]
                verdicts = solution.feasible, solution.feasible and is_violated
                results[row_count].append(
                    [*verdicts, *covers, solution.feasible * (1 - mean / optimum)]
                )
        for row_count, rows in results.items():
            *counts, regret = np.sum(rows, axis=0)
            print_row(
                kind,
                f"{row_count:,}",
                len(rows),
                *map(int, counts),
                f"{100 * regret / counts[0]:.1f}" if counts[0] else "-",
            )


def measure_speed(args):
    rng = np.random.default_rng(args.seed)
    mdp = sample_model(rng, 50)
    print_header("constraint", "feasible", "read, s", "solve, s")
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "log.csv")
        sample_log(rng, mdp, 1_000_000, reward_noise=0.3).to_csv(path, index=False)
        for kind in ("variance", "cost_failures", "cvar"):
            _, settings = choose_constraint(mdp, kind)
            start_time = time.perf_counter()
            log = jaxrisk.from_log(path, discount=mdp.discount)
            read_time = time.perf_counter()
            is_feasible = jaxrisk.solve(log, **settings).feasible
            seconds = read_time - start_time, time.perf_counter() - read_time
            print_row(kind, is_feasible, *(f"{value:.1f}" for value in seconds))


SECTIONS = {"verdicts": measure_verdicts, "speed": measure_speed}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--models", type=int, nargs=3, default=[30, 12, 8], help="for each kind of constraint"
    )
    parser.add_argument("--rows", type=int, nargs="+", default=ROW_COUNTS)
    parser.add_argument("--seed", type=int, default=0, help="the seed of the first model")
    run_sections(parser, SECTIONS)


if __name__ == "__main__":
    main()
