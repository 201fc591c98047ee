"""Runs `solve --maximize cvar --tail 0.1` on every row of TABLES/cvar-cases.csv.

The reported CVaR is checked by simulating the saved policy, independently of jaxrisk's rollouts.
Unrecognized options are passed on to `jaxrisk solve`.
"""

import argparse
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from processes import print_header, print_row, run_module

import jaxrisk

TAIL = 0.1
TRUNCATION_WEIGHT = 1e-6
"""Episodes are truncated once `discount ** time` falls below this value."""


@jax.jit
def sample_actions(policy, episode_keys, time, states, returns):
    """Sample one action per episode, given its state and its discounted return so far."""

    def sample_action(inputs):
        key, state, earned = inputs
        return policy.for_episode(key)(state, jax.random.fold_in(key, time), time, earned)

    return jax.lax.map(sample_action, (episode_keys, states, returns), batch_size=4096)


def simulate_returns(model, policy, episode_count):
    """Return the discounted returns of `episode_count` episodes of `policy`."""
    mdp = model.mdp
    rng = np.random.default_rng(0)
    action_count = mdp.action_mask.shape[1]
    # One cumulative sum serves all pairs: the outcomes of a pair span an interval of length 1.
    cumulative_probability = mdp.probability.cumsum()
    row_offsets = np.searchsorted(mdp.pair, np.arange(mdp.action_mask.size + 1))
    probability_offsets = np.append(0, cumulative_probability)[row_offsets]

    episode_keys = jax.random.split(jax.random.key(0), episode_count)
    policy = jax.device_put(policy)
    states = rng.choice(mdp.start_state, episode_count, p=mdp.start_probability)
    returns = np.zeros(episode_count)
    for time in range(model.problem.horizon):
        weight = mdp.discount**time
        if weight < TRUNCATION_WEIGHT:
            break
        actions = sample_actions(policy, episode_keys, time, states, jnp.float32(returns))
        pairs = states * action_count + np.asarray(actions)
        samples = probability_offsets[pairs] + rng.random(episode_count)
        rows = np.searchsorted(cumulative_probability, samples)
        rows = rows.clip(row_offsets[pairs], row_offsets[pairs + 1] - 1)
        states = mdp.next_state[rows]
        returns = returns + weight * mdp.reward[rows]
    return returns


def estimate_cvar(returns):
    """Return the mean of the lowest fraction `TAIL` of `returns`, and its standard error."""
    quantile = np.quantile(returns, TAIL)
    terms = quantile - np.maximum(quantile - returns, 0) / TAIL
    return terms.mean(), terms.std() / len(returns) ** 0.5


def check_case(path, row, episode_count, solve_options):
    """Solve the table in `path` with the settings in `row`, and print its CVaR."""
    settings = {"discount": row.discount, "horizon": row.horizon, "start": row.start}
    command = ["jaxrisk", "solve", path, "--maximize", "cvar", "--tail", TAIL, "--json"]
    command += [f"--{name}={value}" for name, value in settings.items()]
    model = jaxrisk.load(path, **settings)
    with tempfile.TemporaryDirectory() as output_directory:
        process = run_module(*command, "--out", output_directory, *solve_options)
        report = process.json
        policy = jaxrisk.load_policy(report["policy"], model)
    simulated = "-"
    if episode_count:
        cvar, standard_error = estimate_cvar(simulate_returns(model, policy, episode_count))
        simulated = f"{cvar:.5g} ± {standard_error:.2g}"
    relative_gap = (row.optimal_cvar - report["cvar"]) / abs(row.optimal_cvar)
    print_row(
        path.stem,
        row.optimal_cvar,
        row.best_published_cvar,
        f"{report['cvar']:.5g}",
        f"{relative_gap:.2%}",
        simulated,
        f"{process.seconds:.0f}",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path, help="the directory that contains cvar-cases.csv")
    parser.add_argument("--only", nargs="*", help="the names of the tables to run")
    parser.add_argument("--episodes", type=int, default=1_000_000, help="0 skips the simulation")
    args, solve_options = parser.parse_known_args()
    print_header("problem", "optimal", "published", "CVaR", "gap", "simulated", "s")
    for row in pd.read_csv(args.tables / "cvar-cases.csv", dtype={"start": str}).itertuples():
        path = (args.tables / row.file).resolve()
        if not args.only or path.stem in args.only:
            check_case(path, row, args.episodes, solve_options)


if __name__ == "__main__":
    main()
