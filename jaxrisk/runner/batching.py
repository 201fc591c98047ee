"""Operations on pytrees whose arrays have a leading axis over runs."""

from collections.abc import Callable, Sequence

import jax
import numpy as np

from jaxrisk.core.concurrency import map_in_threads
from jaxrisk.core.types import ArrayTree, Numeric


def take_runs(tree: ArrayTree, index: Numeric) -> ArrayTree:
    """Index the leading axis of every array in `tree`."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def stack_runs(trees: Sequence[ArrayTree]) -> ArrayTree:
    """Stack pytrees of the same structure along a new leading axis, on the host."""
    return jax.tree.map(lambda *leaves: np.array(leaves), *trees)


def count_runs(tree: ArrayTree) -> int:
    """Return the length of the leading axis of the arrays in `tree`."""
    return len(jax.tree.leaves(tree)[0])


def take_block(tree: ArrayTree, start: int, size: int) -> ArrayTree:
    """Return `size` runs from `start`, padded with copies of the last run."""
    indices = np.arange(start, start + size)
    return jax.tree.map(lambda leaf: leaf.take(indices, axis=0, mode="clip"), tree)


def map_blocks(
    function: Callable[[ArrayTree], ArrayTree], inputs: ArrayTree, size: int, thread_count: int
) -> ArrayTree:
    """Apply `function` to blocks of exactly `size` runs, and join the results on the host."""
    run_count = count_runs(inputs)
    results = map_in_threads(
        lambda start: jax.device_get(function(take_block(inputs, start, size))),
        range(0, run_count, size),
        thread_count,
    )
    return jax.tree.map(lambda *leaves: np.concatenate(leaves)[:run_count], *results)
