"""Branchless sampling from many discrete distributions with supports of different sizes.

Every distribution is a tree of 16-byte nodes. A node holds three thresholds and the index of the
first of its up to four children. All trees have the same depth, so a sample takes a fixed number
of loads. Small supports are padded to the maximum depth, not to the maximum support size. Sampling
inverts the CDF, which keeps rollouts with common random numbers correlated; an alias table would
not.
"""

import numpy as np
from jaxtyping import Array, Float, Int, UInt32

from jaxrisk.backends.indexing import read_row
from jaxrisk.backends.random import MAX_THRESHOLD, count_thresholds_below

BRANCHING_FACTOR = 4

SearchTree = tuple[UInt32[np.ndarray, "nodes 4"], ...]
"""The nodes of every level, from the roots down. Root i belongs to distribution i."""


def build_tree(
    probability: Float[np.ndarray, " items"], counts: Int[np.ndarray, " rows"]
) -> SearchTree:
    """Build the search trees of concatenated distributions, from the leaves up.

    Args:
      probability: The probabilities of all distributions, concatenated, shape [items].
      counts: The number of items in every distribution, shape [rows].
    """
    upper_thresholds = _compute_upper_thresholds(probability, counts)
    levels: list[np.ndarray] = []
    while not levels or counts.max() > 1:
        parent_counts = np.maximum(1, -(-counts // BRANCHING_FACTOR))
        row = np.repeat(np.arange(len(counts)), parent_counts)
        row_end = np.cumsum(counts)[row]
        row_start = row_end - counts[row]
        first_child = row_start + BRANCHING_FACTOR * _compute_row_offsets(parent_counts)
        last_child = np.minimum(first_child + BRANCHING_FACTOR, row_end) - 1
        children = first_child[:, None] + np.arange(BRANCHING_FACTOR - 1)
        thresholds = np.where(
            children < last_child[:, None],
            upper_thresholds.take(children, mode="clip"),
            MAX_THRESHOLD,
        )
        levels.append(np.column_stack([thresholds, first_child]).astype(np.uint32))
        upper_thresholds = upper_thresholds[last_child]
        counts = parent_counts
    return tuple(reversed(levels))


def pad_to_depth(tree: SearchTree, depth: int) -> SearchTree:
    """Prepend identity levels to `tree` until it has `depth` levels. Samples do not change."""
    identity_level = np.full_like(tree[0], MAX_THRESHOLD)
    identity_level[:, -1] = np.arange(len(identity_level))
    return (identity_level,) * (depth - len(tree)) + tree


def sample_index(tree: SearchTree, row: Array, word: UInt32[Array, ""]) -> UInt32[Array, ""]:
    """Sample distribution `row` with 32 random bits, and return an index into all items."""
    index = row
    for level in tree:
        node = read_row(level, index)
        index = node[-1] + count_thresholds_below(node[:-1], word)
    return index


def _compute_row_offsets(counts: np.ndarray) -> np.ndarray:
    """Compute the index of every item within its row."""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)


def _compute_upper_thresholds(probability: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Compute, for every item, the largest random word that selects it."""
    # An integer cumulative sum wraps around exactly, so earlier rows add no rounding error.
    # The masses have 62 fractional bits. Dividing by 2**30 rescales them to 32-bit words.
    mass = np.round(probability * 2.0**62).astype(np.uint64)
    total = np.cumsum(mass)
    row_start = np.arange(len(mass)) - _compute_row_offsets(counts)
    cumulative = (total - (total - mass)[row_start]) / 2.0**30
    return np.clip(np.round(cumulative) - 1, 0, MAX_THRESHOLD).astype(np.int64)
