"""Vectorized concatenation of index ranges."""

import numpy as np


def expand_ranges(starts: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Concatenate `range(start, start + count)` for every start and count.

    Returns:
      The index of the range that produced each element, and the elements. Both have the shape
      [counts.sum()].
    """
    range_index = np.repeat(np.arange(len(counts)), counts)
    output_offsets = counts.cumsum() - counts
    return range_index, np.arange(len(range_index)) + (starts - output_offsets)[range_index]
