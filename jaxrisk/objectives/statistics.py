"""The statistics of a return that an objective is a function of."""

from types import ModuleType
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxrisk.core.moments import Moments
from jaxrisk.core.types import ArrayTree, Numeric


class ReturnStatistics(NamedTuple):
    """The statistics that an objective with `augments_state` needs.

    Attributes:
      mean: The mean of the return, shape [...].
      variance: The variance of the return, shape [...].
      signed_measures: The optimized measure and then each constrained one, multiplied by its sign
        so that higher is better, shape [..., 1 + constraints].
      cost_stds: The standard deviation of the cost of each cost constraint, shape
        [..., cost constraints], or None if there is none.
    """

    mean: Numeric
    variance: Numeric
    signed_measures: Numeric
    cost_stds: Numeric | None = None


Statistics: TypeAlias = Moments | ReturnStatistics


def compute_positive_std(statistics: Statistics) -> Numeric:
    """Return the standard deviation, increased slightly so that it is safe to divide by."""
    # The added terms are safety margins: one relative to the mean, and one for a mean of 0.
    return statistics.variance**0.5 + 1e-5 * abs(statistics.mean) + 1e-12


def get_namespace(*trees: ArrayTree) -> ModuleType:
    """Return `jax.numpy` if any leaf is a JAX array, and otherwise NumPy, which keeps float64."""
    return jnp if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(trees)) else np


def stack_last_axis(entries: list[Numeric]) -> Numeric:
    """Broadcast `entries` against each other and stack them along a new last axis."""
    xp = get_namespace(entries)
    arrays = [xp.asarray(entry, dtype=float) for entry in entries]
    return xp.stack(xp.broadcast_arrays(*arrays), axis=-1)
