"""Confidence intervals of a sample mean, corrected for skewness."""

import numpy as np

Z_95 = 1.96
"""The half-width of a 95% confidence interval, in standard errors."""
BOUND_DIRECTIONS = np.array([0, -1, 1])
"""Multiplied by a margin and added to (value, low, high), this widens the interval."""
MIN_EFFECTIVE_SAMPLE_SIZE = 100
"""A mean of exponential utilities that has a smaller effective sample size is unreliable."""


def compute_interval_offsets(
    variance: float, third_moment: float, sample_size: float, z: float
) -> np.ndarray:
    """Return (0, low − mean, high − mean) for the confidence interval of a sample mean.

    A rare loss skews a sample: one with too few losses also underestimates its standard error. The
    variance is therefore modeled as linear in the mean, with the slope `third_moment / variance`.
    For a proportion, this gives Wilson's score interval.

    Args:
      variance: The sample's second central moment.
      third_moment: The sample's third central moment.
      sample_size: The number of independent values.
      z: The half-width of the interval in standard errors.
    """
    shift = z**2 * third_moment / (2 * variance * sample_size) if variance > 0 else 0.0
    # A sample's skewness cannot exceed √sample_size, except through rounding error.
    max_shift = z**2 / 2 * np.sqrt(variance / sample_size)
    shift = np.clip(shift, -max_shift, max_shift)
    half_width = np.sqrt(z**2 * variance / sample_size + shift**2)
    return np.array([0, shift - half_width, shift + half_width])


def estimate_mean(values: np.ndarray, z: float) -> np.ndarray:
    """Return the mean of independent `values` and its interval of ± `z` standard errors."""
    mean = values.mean()
    deviations = values - mean
    variance = np.mean(deviations**2)
    third_moment = np.mean(deviations**2 * deviations)
    return mean + compute_interval_offsets(variance, third_moment, len(values), z)


def is_dominated_by_few_values(values: np.ndarray) -> bool:
    """Return whether the deviations from the mean have too small an effective sample size."""
    deviations = np.abs(values - values.mean())
    min_weight = MIN_EFFECTIVE_SAMPLE_SIZE * np.mean(deviations**2)
    return bool(len(values) * deviations.mean() ** 2 < min_weight)
