"""Prints the fraction of seeds that end within 0.02 of the gamble's constrained optimum.

Every algorithm uses its default settings. "paper" selects the published settings of SPSA.
"""

import argparse

import numpy as np

from jaxrisk.algorithms.registry import ALGORITHMS, make_algorithm
from jaxrisk.io.config import read_config
from jaxrisk.sweeps.config import build_grid
from jaxrisk.sweeps.job import run_sweep

OPTIMAL_MEAN = 1 + (5 - 17**0.5) / 2
"""Gambling with probability p has the mean 1 + p, and the variance 5p − p², whose bound is 2."""
TOLERANCE = 0.02


def constrains_return_variance(name):
    """Return whether the algorithm's default objective bounds the variance of a table's return."""
    algorithm = make_algorithm(name)
    return not (algorithm.average or algorithm.risk.augments_state or name == "pathwise")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    default_methods = [*filter(constrains_return_variance, ALGORITHMS), "paper"]
    parser.add_argument("methods", nargs="*", default=default_methods)
    parser.add_argument("--seeds", type=int, default=1024)
    args = parser.parse_args()
    for name in args.methods:
        if name == "paper":
            config = read_config("paper")
        else:
            config = read_config("gamble") | {"algorithm": name}
        results = run_sweep(build_grid(config | {"seeds": args.seeds}), None, None)
        success_rate = np.mean(np.abs(results["mean"].values - OPTIMAL_MEAN) <= TOLERANCE)
        print(f"{name}: {success_rate:.1%} of {args.seeds}", flush=True)


if __name__ == "__main__":
    main()
