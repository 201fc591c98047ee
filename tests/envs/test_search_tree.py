"""Inverse-CDF sampling from search trees."""

import jax
import numpy as np
import pytest

from jaxrisk.envs import search_tree


def sample_indices(tree, rows, words):
    sample = jax.jit(jax.vmap(search_tree.sample_index, in_axes=(None, 0, 0)))
    return np.asarray(sample(tree, np.uint32(rows), np.uint32(words)))


@pytest.mark.parametrize("max_count", [1, 4, 5, 16, 17, 300])
def test_sample_index_inverts_the_cdf(max_count):
    rng = np.random.default_rng(max_count)
    counts = np.array([0, max_count, *rng.integers(0, max_count + 1, 30), 0])
    distributions = [rng.dirichlet(np.ones(count)) if count else [] for count in counts]
    tree = search_tree.build_tree(np.concatenate(distributions), counts)
    rows = rng.choice(np.flatnonzero(counts), 2000)
    words = np.append(rng.integers(2**32, size=1998), [0, 2**32 - 1])
    expected = [
        counts[:row].sum() + np.searchsorted(np.cumsum(distributions[row]), (word + 0.5) / 2**32)
        for row, word in zip(rows, words, strict=True)
    ]
    np.testing.assert_array_equal(sample_indices(tree, rows, words), expected)
    padded_tree = search_tree.pad_to_depth(tree, 7)
    np.testing.assert_array_equal(sample_indices(padded_tree, rows, words), expected)


def test_build_tree_resolves_tiny_probability_in_last_row_of_large_table():
    row_count = 200_000
    tree = search_tree.build_tree(np.tile([1 - 1e-9, 1e-9], row_count), np.full(row_count, 2))
    largest_words = 2**32 - 1 - np.arange(20)
    is_rare_outcome = sample_indices(tree, np.full(20, row_count - 1), largest_words) % 2
    assert is_rare_outcome.sum() == round(1e-9 * 2**32)


def test_build_tree_does_not_pad_narrow_rows_to_the_widest():
    counts = np.array([10_000] + [1] * 1000)
    tree = search_tree.build_tree(np.repeat(1 / counts, counts), counts)
    assert sum(len(level) for level in tree) < counts.sum()
