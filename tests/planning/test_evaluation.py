"""Tests of `evaluate` on discounted, undiscounted and finite-horizon models."""

import jax
import numpy as np
import pandas as pd
import pytest
from example_models import make_random_mdp, make_random_outcomes
from reference import softmax, solve_raw_moments

import jaxrisk
from jaxrisk.planning.markov_chain import MAX_DENSE_STATES


@pytest.mark.parametrize("discount", [0.0, 0.95, 1.0])
@pytest.mark.parametrize("states", [5, MAX_DENSE_STATES + 1])
def test_evaluate_matches_direct_solve(states, discount):
    rng = np.random.default_rng(states)
    columns = make_random_outcomes(0, states=states)
    start = rng.dirichlet(np.ones(states))
    mdp = jaxrisk.from_outcomes(**columns, discount=discount, start=start)
    policies = softmax(rng.normal(size=(3, states, 3)), mdp.action_mask)
    for policy, *moments in zip(policies, *jaxrisk.evaluate(mdp, policies), strict=True):
        means, second_moments = solve_raw_moments(columns, policy, discount)
        mean = start @ means
        assert moments == pytest.approx([mean, start @ second_moments - mean**2], rel=1e-11)
    assert not jax.config.jax_enable_x64


def test_evaluate_solves_long_cycle_where_krylov_iteration_stalls():
    states = 2000
    discount = 0.995
    ring = np.arange(states)
    mdp = jaxrisk.from_outcomes(ring, 0, (ring + 1) % states, 1, ring == 700, discount=discount)
    assert jaxrisk.evaluate(mdp).mean == pytest.approx(discount**700 / (1 - discount**states), 1e-9)


def test_evaluate_by_state_sums_reward_noise_over_horizon():
    noisy = jaxrisk.from_outcomes(0, 0, 0, 1, 1, reward_noise=1, discount=1)
    moments = jaxrisk.evaluate(jaxrisk.with_horizon(noisy, 4), by_state=True)
    np.testing.assert_allclose(moments, [[4, 3, 2, 1]] * 2)


def test_evaluate_with_long_horizon_matches_infinite_horizon():
    mdp = make_random_mdp(2, discount=0.7)
    finite_horizon = jaxrisk.with_horizon(mdp, 100)
    assert jaxrisk.evaluate(finite_horizon) == pytest.approx(jaxrisk.evaluate(mdp), rel=1e-12)


@pytest.mark.parametrize(
    ("probability", "mean", "variance"), [(0.5, -12, 92), (2 - 2**0.5, -11.656854, 87.840620)]
)
def test_evaluate_matches_short_corridor_moments(probability, mean, variance):
    mdp = jaxrisk.load("corridor").problem
    policy = [[1 - probability, probability]] * 3 + [[1, 0]]
    assert jaxrisk.evaluate(mdp, policy) == pytest.approx((mean, variance), abs=1e-6)


def test_evaluate_matches_random_walk_moments():
    state = np.arange(30)[:, None]
    next_state = np.maximum(state + np.array([1, -1]), 0)
    chain = jaxrisk.from_outcomes(state, 0, next_state, [0.7, 0.3], -1, discount=1)
    assert jaxrisk.evaluate(chain) == pytest.approx((-73.125, 359.296875), abs=1e-6)


def test_evaluate_resolves_small_variance_despite_large_mean():
    coin = jaxrisk.from_outcomes(0, 0, 0, [0.5, 0.5], [1e9 - 1, 1e9 + 1], discount=0.9)
    assert jaxrisk.evaluate(coin).variance == pytest.approx(1 / (1 - 0.81), rel=1e-9)


@pytest.mark.parametrize(
    ("start_policy", "expected"),
    [([1, 0, 0], (0, 0)), ([0.5, 0.5, 0], (3, 0)), ([0, 0.9, 0.1], (np.nan, np.nan))],
)
def test_evaluate_undiscounted_is_nan_only_for_reachable_reward_cycle(start_policy, expected):
    # State 0 can loop with reward 0, terminate with reward 3, or enter a cycle with reward 1.
    mdp = jaxrisk.from_outcomes(
        [0, 0, 0, 1], [0, 1, 2, 0], [0, 2, 1, 1], 1, [0, 3, 0, 1], discount=1
    )
    moments = jaxrisk.evaluate(mdp, [start_policy, [1, 0, 0], [1, 0, 0]])
    np.testing.assert_allclose(moments, expected, atol=1e-12)


@pytest.mark.parametrize("policy", [[[0.5, 0.6], [1, 0]], [[0.5, 0.5], [0, 1]], [[1, 0]]])
def test_evaluate_rejects_invalid_probabilities(policy):
    with pytest.raises(jaxrisk.InputError, match="policy"):
        jaxrisk.evaluate(jaxrisk.load("gamble").problem, policy)


def test_evaluate_matches_direct_solve_on_published_tables(tables):
    for case in pd.read_csv(tables / "variance-cases.csv").itertuples():
        rows = pd.read_csv(tables / case.file)
        min_state = rows.idstatefrom.min()
        min_action = rows.idaction.min()
        columns = {
            "state": rows.idstatefrom.to_numpy() - min_state,
            "action": rows.idaction.to_numpy() - min_action,
            "next_state": rows.idstateto.to_numpy() - min_state,
            "probability": rows.probability.to_numpy(),
            "reward": rows.reward.to_numpy(),
        }
        action_mask = pd.crosstab(rows.idstatefrom, rows.idaction).to_numpy() > 0
        means, second_moments = solve_raw_moments(columns, softmax(0, action_mask), case.discount)
        model = jaxrisk.load(tables / case.file, discount=case.discount, start=case.start)
        start = case.start - min_state
        expected = means[start], second_moments[start] - means[start] ** 2
        assert jaxrisk.evaluate(model.problem) == pytest.approx(expected, rel=1e-8)


def test_evaluate_keeps_float64_after_jit_closes_over_model():
    problem = jaxrisk.from_outcomes(0, 0, 1, 1, 0.1, discount=1)
    read_reward = jax.jit(lambda: jax.numpy.asarray(problem.reward))
    read_reward()
    assert jaxrisk.evaluate(problem).mean == 0.1
