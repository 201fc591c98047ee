"""Statistical tests of whether a sample's tail is light enough for its confidence intervals.

The tests use the spacings x₍₂ₖ₎ − x₍ₖ₎, where x₍ₖ₎ is the k-th lowest value. These are constant in
k for an exponential tail, and proportional to k^(−ξ) for a power tail of index ξ. The ranks k and
the tests' margins are empirical choices.
"""

import math

import numpy as np

MIN_SAMPLE_SIZE = 2**14
"""Smaller samples have too few extreme values to test, and pass every test."""
MAX_INDEX_FOR_VARIANCE = 1 / 3
MAX_INDEX_FOR_MEAN = 0.55
"""At or above these tail indices, the normal approximation fails for the statistic's interval."""
EXTREME_INDEX_MARGIN = 0.15
"""About two standard errors of the estimate from the most extreme values."""


def estimate_tail_index(sorted_values: np.ndarray) -> float:
    """Estimate ξ of the lower tail. Moments of order 1 / ξ and above are infinite.

    The result is the minimum of two estimates from disjoint ranks, since a gap before a cluster of
    rare losses raises only one of them.
    """
    if len(sorted_values) < MIN_SAMPLE_SIZE:
        return 0.0
    ranks = min(len(sorted_values) // 2048, 32) * np.array([1, 8, 16, 128])
    spacings = sorted_values[2 * ranks] - sorted_values[ranks]
    if not spacings.all():
        return 0.0
    # The two ranks of each pair differ by a factor of 2³, so their spacings differ by 2^(3ξ).
    extreme_index, moderate_index = np.log2(spacings[::2] / spacings[1::2]) / 3
    return float(min(extreme_index + EXTREME_INDEX_MARGIN, moderate_index))


def has_exponential_moment(sorted_values: np.ndarray, aversion: float) -> bool:
    """Return whether the lower tail decays fast enough to estimate E exp(−aversion · value)."""
    if len(sorted_values) < MIN_SAMPLE_SIZE:
        return True
    rank = min(len(sorted_values) // 512, 256)
    ranks = np.array([rank, 2 * rank, len(sorted_values) // 32])
    # Interpolating between distinct values smooths the steps of integer-valued returns.
    is_last_duplicate = np.diff(sorted_values[: 2 * ranks[-1] + 1], append=np.inf) > 0
    distinct = np.flatnonzero(is_last_duplicate)
    counts = sorted_values.searchsorted(sorted_values[distinct], side="right")
    smoothed = np.interp(np.log([ranks, 2 * ranks]), np.log(counts), sorted_values[distinct])
    # In an exponential tail, every spacing is about log 2 times the tail's scale.
    *extreme_scales, moderate_scale = (smoothed[1] - smoothed[0]) / math.log(2)
    unsmoothed_scale = (sorted_values[4 * rank] - sorted_values[rank]) / math.log(2)
    scale = min(*extreme_scales, unsmoothed_scale)
    if scale > moderate_scale * (1 + 3 / math.sqrt(rank)):
        return False  # The tail is heavier than any exponential.
    # Under an exponential tail, exp(−aversion · value) has a finite mean only if
    # aversion · scale < 1, and a finite variance only if aversion · scale < 1 / 2.
    is_lighter_than_exponential = scale < 0.8 * moderate_scale
    return bool(aversion * scale < (1 if is_lighter_than_exponential else 0.5))
