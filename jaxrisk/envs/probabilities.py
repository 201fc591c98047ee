"""Validation and normalization of user-supplied probability distributions."""

from collections.abc import Callable

import numpy as np

from jaxrisk.core.errors import InputError

MAX_CANCELLATION_ERROR = 1e-12
"""A probability computed as 1 minus the others can be negative by this much, and counts as 0."""
SUM_TOLERANCE = 2e-3
"""The sum of a distribution may always differ from 1 by this much."""
MAX_ROUNDED_SUM_TOLERANCE = 0.045
"""The maximum distance from 1 that is attributed to rounding to a few decimals."""


def normalize_probabilities(
    probability: np.ndarray, group: np.ndarray, describe_group: Callable[[int], str]
) -> np.ndarray:
    """Rescale the probabilities of every group to sum to 1, if they do so up to rounding.

    Args:
      probability: The probabilities, shape [items].
      group: The index of the distribution that every item belongs to, shape [items].
      describe_group: Maps a group index to its name in error messages.

    Raises:
      InputError: If a probability is negative or NaN, or a group's sum is too far from 1.
    """
    is_cancellation_error = (probability < 0) & (probability >= -MAX_CANCELLATION_ERROR)
    probability = np.where(is_cancellation_error, 0, probability)
    is_nonnegative = probability >= 0
    if not is_nonnegative.all():
        index = np.argmin(is_nonnegative)
        raise InputError(
            f"{describe_group(group[index])} has the probability {probability[index]:g}; "
            "probabilities must be between 0 and 1"
        )
    total = np.bincount(group, probability)[group]
    sums_to_one = np.abs(total - 1) <= _compute_sum_tolerance(probability, group)
    if not sums_to_one.all():
        index = np.argmin(sums_to_one)
        raise InputError(
            f"the probabilities of {describe_group(group[index])} sum to {total[index]:.6g}, not 1"
        )
    return probability / total


def _compute_sum_tolerance(probability: np.ndarray, group: np.ndarray) -> np.ndarray | float:
    """Return how far from 1 the sum of every item's group may be.

    If all probabilities have at most four decimals, they may have been rounded, so every item adds
    half a unit in the last decimal place.
    """
    for decimals in (2, 3, 4):
        if (probability.round(decimals) == probability).all():
            rounding_error = np.bincount(group)[group] * 0.5 * 10.0**-decimals
            # The factor just below 1 rejects a sum that is off by exactly `rounding_error`.
            return np.clip(rounding_error * (1 - 1e-6), SUM_TOLERANCE, MAX_ROUNDED_SUM_TOLERANCE)
    return SUM_TOLERANCE
