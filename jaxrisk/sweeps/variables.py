"""The names and descriptions of the variables in a sweep's results."""

from collections.abc import Mapping
from typing import TypeAlias

import numpy as np

from jaxrisk.measures.registry import list_tail_measures

Columns: TypeAlias = Mapping[str, np.ndarray]
"""The results of a batch of runs by variable name, with a leading axis over runs."""

MOMENT_VARIABLES = ("mean", "variance")
HISTORY_VARIABLES = ("history_mean", "history_variance", "history_multiplier")
THRESHOLD_VARIABLES = ("threshold", "spread")

DESCRIPTIONS = {
    "policy": "the learned policy parameters",
    "mean": "the mean of the {}",
    "variance": "the variance of the {}",
    "objective": "the value of the objective, negated if it is minimized",
    "feasible": "whether the policy is shown to satisfy every constraint",
    "sharpe": "the Sharpe ratio of the {}",
    "on_floor": "whether the variance has reached the Sharpe ratio's variance floor",
    "utility": "the mean minus the variance penalty",
    "mean_error": "the half-width of the mean's 95% interval, or of its model-based bounds",
    "variance_error": "the half-width of the variance's 95% interval, or of its model-based bounds",
    "episodes": "the number of evaluation episodes, or 0 if the run was evaluated from the model",
    "episode_return": "the mean undiscounted return of an episode, up to its time limit",
    "threshold": "the threshold with which the policy compares the accumulated return",
    "spread": "the scale that normalizes the accumulated return's distance from the threshold",
    "critic_mean": "the critic's estimate of the mean",
    "critic_variance": "the critic's estimate of the variance",
    "multiplier": "the final Lagrange multiplier, or the sum of the multipliers",
    "diverged": "whether the run's state became non-finite",
    "history_mean": "the estimated mean during training",
    "history_variance": "the estimated variance during training",
    "history_multiplier": "the Lagrange multiplier during training",
}
"""The `description` attribute of every variable. `{}` stands for the quantity, such as "return"."""

RESERVED_NAMES = {
    *DESCRIPTIONS,
    *list_tail_measures(),
    "max_variance",
    "seed",
    "transitions",
    "record",
    "parameter",
    "state",
    "action",
    "time",
    "lead",
}
"""The variables, dimensions and coordinates of the results, which cannot name an axis."""
BACKEND = "backend"
"""The entry of a range's `Columns` that is one string, and becomes an attribute."""
