"""Measures the interval coverage and the false feasibility rate of model-free `solve`.

The solver sees only a simulator of each problem. Its results are compared with exact evaluation.
"""

import argparse
from typing import NamedTuple

import jax
import numpy as np

import jaxrisk

RARE_LOSS = jaxrisk.from_outcomes(0, [0, 1, 1], 1, [1, 0.999, 0.001], [1, 2, -300], discount=1)
CASES = {
    "rare loss": (RARE_LOSS, 70.0),
    "gridworld": (jaxrisk.load("gridworld").problem, 2.0),
    "garnet": (jaxrisk.load("garnet", states=10, discount=0.8).problem, 0.3),
}
"""Each problem and the bound on its variance, by name."""


@jax.tree_util.register_pytree_node_class
class BlackBoxProblem:
    """A wrapper that exposes only the members of the `Problem` protocol, and hides the model."""

    def __init__(self, problem):
        self._problem = problem

    def __getattr__(self, name):
        if not hasattr(jaxrisk.Problem, name) or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._problem, name)

    def tree_flatten(self):
        return (self._problem,), None

    @classmethod
    def tree_unflatten(cls, _, leaves):
        return cls(*leaves)


class TrialResult(NamedTuple):
    """The comparison of one model-free solution with the exact moments of its policy."""

    mean_covered: bool
    variance_covered: bool
    reported_feasible: bool
    falsely_feasible: bool
    episode_count: int


def run_trial(problem, max_variance, seed, budget):
    """Solve `problem` without its model, passing the dict `budget` on to `solve`."""
    solution = jaxrisk.solve(
        BlackBoxProblem(problem), max_variance=max_variance, seed=seed, **budget
    )
    exact = jaxrisk.evaluate(problem, solution.policy.probabilities)
    mean_low, mean_high = solution.mean_interval
    variance_low, variance_high = solution.variance_interval
    return TrialResult(
        mean_covered=bool(mean_low <= exact.mean <= mean_high),
        variance_covered=bool(variance_low <= exact.variance <= variance_high),
        reported_feasible=solution.feasible,
        falsely_feasible=solution.feasible and exact.variance > max_variance,
        episode_count=solution.statistics.episodes,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=200)
    parser.add_argument(
        "--full", action="store_true", help="use the default budget instead of 8 runs of 2 million"
    )
    args = parser.parse_args()
    jaxrisk.fuse_larger_loops()
    budget = {} if args.full else {"seeds": 8, "transitions": 2_000_000}
    for name, (problem, max_variance) in CASES.items():
        reference = jaxrisk.solve(problem, max_variance=max_variance, seeds=16)
        assert reference.feasible, f"{name}: max_variance={max_variance} must be feasible"
        assert reference.mean_gap > 0, f"{name}: max_variance={max_variance} must be active"
        trials = [run_trial(problem, max_variance, seed, budget) for seed in range(args.repeats)]
        means = TrialResult(*np.mean(trials, axis=0))
        print(
            f"{name}: mean covered {means.mean_covered:.1%}, "
            f"variance covered {means.variance_covered:.1%}, "
            f"reported feasible {means.reported_feasible:.1%}, "
            f"of which infeasible {means.falsely_feasible / means.reported_feasible:.1%}; "
            f"{means.episode_count:,.0f} episodes",
            flush=True,
        )


if __name__ == "__main__":
    main()
