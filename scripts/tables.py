"""Checks exact evaluation and solution of tabular MDPs: against other libraries, and at scale."""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from baselines.exact import LIBRARIES, build_matrices, build_quantecon_model
from processes import print_header, print_row, run_module

import jaxrisk
from jaxrisk.io.load import open_source

DISCOUNT = 0.9
TIMEOUT_SECONDS = 30


def compute_dense_moments(rows):
    """Return the uniform policy's mean and variance by dense solves on a CSV file's `rows`.

    The initial state is the one with the lowest label that has an action.
    """
    labels = np.union1d(rows.idstatefrom, rows.idstateto)
    state_count = len(labels)
    state, next_state = np.searchsorted(labels, [rows.idstatefrom, rows.idstateto])
    pair_total = rows.groupby(["idstatefrom", "idaction"]).probability.transform("sum")
    action_count = rows.groupby("idstatefrom").idaction.transform("nunique")
    probability = rows.probability / pair_total / action_count
    transitions = np.zeros((state_count, state_count))
    np.add.at(transitions, (state, next_state), probability)

    def solve_values(outcome_reward, discount):
        state_reward = np.bincount(state, probability * outcome_reward, state_count)
        return np.linalg.solve(np.eye(state_count) - discount * transitions, state_reward)

    means = solve_values(rows.reward, DISCOUNT)
    moment_reward = rows.reward * (rows.reward + 2 * DISCOUNT * means[next_state])
    second_moments = solve_values(moment_reward, DISCOUNT**2)
    start = state.min()
    return means[start], second_moments[start] - means[start] ** 2


def solve_with_pymdptoolbox(mdp):
    """Return the optimal state values from pymdptoolbox's policy iteration."""
    from mdptoolbox.mdp import PolicyIteration

    state_count, action_count = mdp.action_mask.shape
    transitions, rewards = build_matrices(mdp)
    transitions = transitions.toarray().reshape(state_count, action_count, state_count)
    # pymdptoolbox has no action mask, so an unavailable action gets a prohibitive reward.
    transitions[~mdp.action_mask, 0] = 1
    rewards = np.where(mdp.action_mask, rewards.reshape(state_count, -1), -1e12)
    transitions /= transitions.sum(axis=2, keepdims=True)
    solver = PolicyIteration(transitions.swapaxes(0, 1), rewards, mdp.discount, max_iter=100)
    solver.run()
    return np.array(solver.V)


def compute_relative_errors(mdp, rows):
    """Compare the uniform policy's moments with dense solves, and the optimum with libraries."""
    start = mdp.start_state[0]
    optimal_mean = jaxrisk.solve(mdp).mean
    actual = np.array([*jaxrisk.evaluate(mdp), optimal_mean, optimal_mean])
    quantecon_mean = build_quantecon_model(mdp).solve("policy_iteration").v[start]
    pymdptoolbox_mean = solve_with_pymdptoolbox(mdp)[start]
    expected = np.array([*compute_dense_moments(rows), quantecon_mean, pymdptoolbox_mean])
    return np.abs(actual - expected) / np.maximum(np.abs(expected), 1)


def check_agreement(args):
    """Print the largest relative errors over the models of each published table."""
    print_header("table", "models", "mean", "variance", "QuantEcon", "pymdptoolbox")
    for path in sorted(args.tables.glob("*/**/*.csv")):
        rows = pd.read_csv(path, skipinitialspace=True).rename(columns=str.strip)
        if "idstatefrom" not in rows:
            continue
        source = open_source(path)
        errors = []
        for name in source.model_names:
            mdp = source.load(discount=DISCOUNT, model=name).problem
            model_rows = rows[rows.idoutcome == int(name)] if "idoutcome" in rows else rows
            errors.append(compute_relative_errors(mdp, model_rows))
        cells = [f"{error:.0e}" for error in np.max(errors, axis=0)]
        print_row(path.relative_to(args.tables), len(errors), *cells)


def time_large_tables(args):
    """Time `evaluate` and `solve` on 1.6 million rows, with and without one very wide action."""
    mdp = jaxrisk.load("garnet", states=100_000, outcomes=4).problem
    state, action = np.divmod(mdp.pair, mdp.action_mask.shape[1])
    rows = pd.DataFrame(
        {
            "state": state,
            "action": action,
            "next_state": mdp.next_state,
            "probability": mdp.probability,
            "reward": mdp.reward,
        }
    )
    wide_action = pd.DataFrame(
        {"state": 0, "action": 4, "next_state": range(10_000), "probability": 1e-4, "reward": 1}
    )
    tables = {"plain": rows, "with an action of 10,000 outcomes": pd.concat([rows, wide_action])}
    print_header("table", "command", "s", "peak MiB")
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "large.csv"
        for name, table in tables.items():
            table.to_csv(path, index=False)
            for command in ("evaluate", "solve"):
                process = run_module("jaxrisk", command, path, "--discount", 0.99, "--json")
                print_row(name, command, f"{process.seconds:.1f}", f"{process.peak_mib:.0f}")


def time_library(library, task, state_count):
    """Run `baselines.exact`, and format its fastest call, its first call and its error bound."""
    command = [sys.executable, "-m", "baselines.exact", library, task, str(state_count), "0.99"]
    try:
        process = subprocess.run(
            command,
            cwd=Path(__file__).parent,
            capture_output=True,
            timeout=TIMEOUT_SECONDS,
            check=True,
        )
    except subprocess.TimeoutExpired:
        return f"over {TIMEOUT_SECONDS}"
    except subprocess.CalledProcessError as error:
        last_line = error.stderr.decode().strip().rpartition("\n")[2]
        return f"failed: {last_line[:70]}"
    return "{fastest:.3g} ({first:.2g}), error {error:.0e}".format(**json.loads(process.stdout))


def time_libraries(args):
    """Print each library's seconds to compute the values of Garnet problems to within 10⁻⁸."""
    print_header("task", "states", *args.libraries)
    for task, state_count in itertools.product(("solve", "evaluate"), (10_000, 100_000)):
        cells = [time_library(library, task, state_count) for library in args.libraries]
        print_row(task, f"{state_count:,}", *cells)


def main():
    checks = {"agree": check_agreement, "large": time_large_tables, "peers": time_libraries}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=checks)
    parser.add_argument("tables", type=Path, nargs="?", help="the directory of published tables")
    parser.add_argument("--libraries", nargs="*", default=list(LIBRARIES))
    args = parser.parse_args()
    if args.check == "agree" and args.tables is None:
        parser.error("the check 'agree' requires the argument tables")
    warnings.simplefilter("ignore")
    checks[args.check](args)


if __name__ == "__main__":
    main()
