"""Variance-constrained problems with a best known solution, and the regret of runs on them."""

import functools
from pathlib import Path
from typing import NamedTuple

import pandas as pd

import jaxrisk

TABLES_HELP = "the directory that contains variance-cases.csv"


class Case(NamedTuple):
    """A variance-constrained problem.

    Attributes:
      name: The name in printed tables.
      problem: The MDP.
      max_variance: The bound on the variance.
      best_mean: The highest known mean of a feasible policy.
      neutral_variance: The variance of the risk-neutral optimum.
    """

    name: str
    problem: jaxrisk.TabularMDP
    max_variance: float
    best_mean: float
    neutral_variance: float

    def compute_regret(self, results):
        """Return the regret of every run of a sweep."""
        return compute_regret(self.best_mean, results["mean"], self.neutral_variance)

    def is_feasible(self, results):
        """Return whether each run of a sweep satisfies the constraint."""
        return results["variance"] <= self.max_variance

    def tune_settings(self, algorithm, grid, transitions, tuning_seeds, test_seeds):
        """Search `grid` for the settings that minimize regret plus relative constraint violation.

        Returns:
          The results of the whole grid on `tuning_seeds` seeds, and those of the best settings on
          `test_seeds` held-out seeds.
        """
        sweep = functools.partial(jaxrisk.sweep, algorithm, self.problem, transitions=transitions)
        grid_results = sweep(seeds=tuning_seeds, settings=grid)
        violation = (grid_results["variance"] / self.max_variance - 1).clip(0)
        loss = (self.compute_regret(grid_results) + violation).mean("seed")
        best_settings = {name: [grid[name][int(index)]] for name, index in loss.argmin(...).items()}
        best_results = sweep(seeds=tuning_seeds + test_seeds, settings=best_settings)
        return grid_results, best_results.isel(seed=slice(tuning_seeds, None))


def compute_regret(best_mean, mean, neutral_variance):
    """Return `best_mean` minus `mean`, in standard deviations of the risk-neutral optimum."""
    return (best_mean - mean) / neutral_variance**0.5


def read_case_rows(tables_directory):
    """Return the rows of variance-cases.csv, keyed by the stem of the file that each names."""
    rows = pd.read_csv(Path(tables_directory) / "variance-cases.csv", dtype={"start": str})
    return {Path(str(row.file)).stem: row for row in rows.itertuples()}


def load_case(tables_directory, name):
    """Return the `Case` in variance-cases.csv whose file has the stem `name`."""
    row = read_case_rows(tables_directory)[name]
    model = jaxrisk.load(Path(tables_directory) / row.file, discount=row.discount, start=row.start)
    return Case(name, model.problem, row.max_variance, row.best_known_mean, row.neutral_variance)
