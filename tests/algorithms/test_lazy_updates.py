"""Tests of iterations that touch only the visited rows of a large table."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from example_models import GAMBLE_OPTIMAL_PROBABILITY
from jax_helpers import jit_unoptimized

import jaxrisk
from jaxrisk.algorithms.registry import make_algorithm
from jaxrisk.backends.rows import VisitedRows, map_rows, read_table_rows
from jaxrisk.backends.scan import select_rarely

STATE_COUNT = 9000


def make_padded_gamble():
    """Return the gamble, with many further states that are never visited."""
    padding = np.arange(2, STATE_COUNT)
    return jaxrisk.from_outcomes(
        state=np.r_[0, 0, 0, padding],
        action=np.r_[0, 1, 1, 0 * padding],
        next_state=np.r_[1, 1, 1, padding],
        probability=np.r_[1, 0.5, 0.5, 0 * padding + 1],
        reward=np.r_[1, 0, 4, 0 * padding + 1],
        discount=0.9,
    )


@pytest.mark.parametrize("seed", range(5))
def test_visited_rows_match_dense_indexing(seed):
    rng = np.random.default_rng(seed)
    states = rng.integers(30, size=20, dtype=np.uint32)
    table = rng.normal(size=(30, 3)).astype(np.float32)
    offsets = rng.normal(size=(21, 3)).astype(np.float32)
    rows = VisitedRows.from_visits(states, 30)
    is_visited = np.isin(np.arange(30), states)[:, None]

    np.testing.assert_array_equal(rows.take(table)[rows.locate(states)], table[states])
    doubled = rows.put(jnp.asarray(table), rows.take(map_rows(jnp.add, table, table, lazy=True)))
    np.testing.assert_array_equal(doubled, np.where(is_visited, 2 * table, table))
    shifted = read_table_rows(rows.add(table, jnp.asarray(offsets)), np.arange(30))
    np.testing.assert_array_equal(shifted, table + is_visited * offsets[rows.slots])


def test_select_rarely_selects_large_arrays_for_each_run():
    on_true = np.arange(2 * 20_000.0).reshape(2, -1)
    actual = jit_unoptimized(jax.vmap(select_rarely))(np.array([False, True]), on_true, -on_true)
    np.testing.assert_array_equal(actual, [-on_true[0], on_true[1]])


def test_lazy_score_gradient_equals_dense_gradient_in_visited_rows():
    problem = jaxrisk.load("garnet", states=200, actions=3).problem
    params = np.random.default_rng(0).normal(size=(200, 3)).astype(np.float32)
    estimator = jaxrisk.ExploringEstimator(rollout_length=40)
    components = problem, jaxrisk.Gibbs(), jaxrisk.VarianceCritic(direct=True)

    @jit_unoptimized
    def estimate_both(key):
        state = estimator.init(*components, params, key)
        lazy_params = map_rows(jnp.asarray, params, lazy=True)
        return [estimator.estimate(*components, x, state, key, 0) for x in (params, lazy_params)]

    (dense_state, dense), (lazy_state, lazy) = estimate_both(jax.random.key(0))
    chex.assert_trees_all_close(lazy_state, dense_state, atol=1e-4)
    scattered = lazy.auxiliary.put(jnp.zeros((200, 3)), lazy.jacobian.mean)
    # The uniform occupancy is divided over the selected rows instead of over all states.
    np.testing.assert_allclose(scattered, dense.jacobian.mean, atol=1e-3)
    assert np.abs(dense.jacobian.mean).max() > 0.05


@pytest.mark.trains
@pytest.mark.parametrize("name", ["spsa", "score"])
def test_lazy_run_solves_gamble(name):
    algorithm = make_algorithm(name)
    gradient = dataclasses.replace(algorithm.gradient, rollout_length=1024)
    algorithm = dataclasses.replace(algorithm, risk=jaxrisk.VarianceLimit(2), gradient=gradient)
    state, _ = jaxrisk.train(algorithm, make_padded_gamble(), jax.random.key(0))
    assert np.flatnonzero(state.actor.update_counts).tolist() == [0]
    shortfall = GAMBLE_OPTIMAL_PROBABILITY - jax.nn.softmax(state.params[0])[1]
    assert 0 < shortfall < 0.03
