"""Branch-free inverse-CDF sampling from the rows of a table of weights.

Every row becomes a search tree whose nodes hold the cumulative thresholds of up to eight children,
so a sample takes few memory loads. These trees are built on the device for every rollout, whereas
`envs.search_tree` builds its trees once, on the host, for rows of unequal width.

A word is a uniform random 32-bit integer, and a threshold is a cumulative probability times 2³².
"""

import itertools

import jax.numpy as jnp
from jaxtyping import Array, Float, UInt32

from jaxrisk.backends.barrier import materialize
from jaxrisk.backends.indexing import INDEX_DTYPE, read_row
from jaxrisk.backends.random import MAX_THRESHOLD, count_thresholds_below, quantize_probability

BRANCHING_FACTOR = 8

SamplingTree = list[UInt32[Array, "rows nodes children"]]
"""The thresholds of every tree level, from the roots to the leaves."""


def build_sampling_tree(weights: Float[Array, "rows choices"]) -> SamplingTree:
    """Build a search tree for every row of the unnormalized probabilities `weights`.

    A choice whose weight is 0 is never sampled, unless the random word is 0.
    """
    row_count = len(weights)

    # From the leaves to the roots: the cumulative weights of every node's children.
    cumulative_by_level: list[list[Array]] = []
    while not cumulative_by_level or weights.shape[1] > 1:
        width = weights.shape[1]
        if width > BRANCHING_FACTOR:
            weights = _materialize_flat(jnp.pad(weights, [(0, 0), (0, -width % BRANCHING_FACTOR)]))
        children = jnp.unstack(weights.reshape(-1, min(BRANCHING_FACTOR, width)), axis=1)
        # The sum is strictly sequential, so that a weight of 0 leaves it exactly unchanged.
        cumulative = materialize(list(itertools.accumulate(children)))
        cumulative_by_level.append(cumulative)
        weights = cumulative[-1].reshape(row_count, -1)

    # From the roots to the leaves: `offset` is the total weight of the choices before a node.
    tree = []
    offset = jnp.zeros(weights.shape)
    for cumulative in reversed(cumulative_by_level):
        node_count = len(cumulative[0]) // row_count
        offset = _materialize_flat(offset.reshape(row_count, -1)[:, :node_count])
        total = _materialize_flat(jnp.broadcast_to(weights, (row_count, node_count)))
        thresholds = []
        for partial_sum in cumulative:
            threshold = jnp.where(
                partial_sum > 0, quantize_probability((offset + partial_sum) / total), 0
            )
            thresholds.append(
                jnp.where(partial_sum < cumulative[-1], threshold, INDEX_DTYPE(MAX_THRESHOLD))
            )
        tree.append(stack_columns(thresholds).reshape(row_count, node_count, -1))
        offset = stack_columns([offset, *(offset + partial_sum for partial_sum in cumulative[:-1])])
    return tree


def sample_from_tree(tree: SamplingTree, row: Array, word: UInt32[Array, ""]) -> UInt32[Array, ""]:
    """Return the index of the choice in `row` that the uniform random `word` selects."""
    index = INDEX_DTYPE(0)
    for level in tree:
        _, node_count, child_count = level.shape
        thresholds = read_row(level.reshape(-1, child_count), row * node_count + index)
        index = index * child_count + count_thresholds_below(thresholds, word)
    return index


def sample_from_logits(
    logits: Float[Array, " choices"], word: UInt32[Array, ""]
) -> UInt32[Array, ""]:
    """Return the choice that the nonzero `word` selects from the softmax of `logits`."""
    weights = jnp.exp(logits - logits.max())
    *partial_sums, total = itertools.accumulate(jnp.unstack(weights))
    target = total * (word * 2.0**-32)
    index = INDEX_DTYPE(0)
    for choice, partial_sum in enumerate(partial_sums, 1):
        # The test of the logit excludes a masked choice even if the sums round inconsistently.
        is_reached = (partial_sum < target) & (logits[choice] > -jnp.inf)
        index = jnp.maximum(index, choice * is_reached.astype(INDEX_DTYPE))
    return index


def stack_columns(columns: list[Array]) -> Array:
    """Stack columns that are computed separately, because XLA is slow along a short last axis."""
    return jnp.stack(materialize(columns), axis=1)


def _materialize_flat(array: Array) -> Array:
    """Return a flat copy in memory. XLA vectorizes poorly across padding or over three axes."""
    return materialize(materialize(array).ravel())
