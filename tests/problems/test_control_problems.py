"""The built-in problems `hedging`, `execution` and `leqg`, against closed forms."""

import jax
import numpy as np
import pandas as pd
import pytest
from assertions import assert_mean_close
from scipy import stats

import jaxrisk
from jaxrisk.io.prices import read_price_paths
from jaxrisk.problems.markets import Heston

pytestmark = pytest.mark.trains

KEY = jax.random.key(0)


def assert_estimate_close(estimate, expected):
    assert estimate.value == pytest.approx(expected, abs=estimate.high - estimate.low)


def measure_policy(model, policy):
    return jaxrisk.distribution(model, policy).measures()


def test_hedging_costs_exactly_its_trades_on_average():
    # The premium is fair and the price is a martingale, so only the initial purchase is a loss.
    model = jaxrisk.load("hedging", steps=3, time_step=0.1, strike=95.0, cost_rate=0.01)
    assert_estimate_close(measure_policy(model, lambda state, key: 0.5)["mean"], -0.5)


def test_heston_variance_is_noncentral_chi_square_and_instruments_are_martingales():
    market = Heston(0.04, 1.0, 2.0, -0.7, 1 / 365)
    step = jax.vmap(lambda noise: market.step(100.0, 0.03, 3, 30, noise))
    move = jax.jit(lambda: step(market.sample_noise(KEY, 100_000)))()
    scale = 1 - np.exp(-1 / 365)
    law = stats.ncx2(0.04, 0.03 * np.exp(-1 / 365) / scale, scale=scale)
    for variance in (1e-6, 0.01, 0.03, 0.08):
        assert_mean_close(move.next_state < variance, law.cdf(variance))
    assert_mean_close(move.gains[:, 0], 0)
    assert_mean_close(move.gains[:, 1], 0)
    assert np.corrcoef(move.gains.T)[0, 1] == pytest.approx(-0.7, abs=0.05)


def test_execution_matches_almgren_chriss_moments_of_uniform_schedule():
    measures = measure_policy(jaxrisk.load("execution"), lambda state, key, time: 1 / (10 - time))
    holdings = 1e5 * np.arange(1, 10)
    expected_cost = 2.5e-7 * 1e5 * holdings.sum() + 1e6 * (0.0625 + 2.5e-6 * 1e5 / 0.5)
    assert_estimate_close(measures["mean"], -expected_cost)
    assert_estimate_close(measures["variance"], 0.95**2 * 0.5 * np.sum(holdings**2))


def test_leqg_matches_lyapunov_recursion():
    gains = np.array([[0.8, 1.2, 0, 0], [0, 0, 0.8, 1.2]])
    coupling = np.array([[0, 1, 0, 0], [-0.5, 0, 0.5, 0], [0, 0, 0, 1], [0.5, 0, -0.5, 0]])
    dynamics = np.eye(4) + 0.2 * (coupling - np.eye(4)[:, 1::2] @ gains)
    cost_matrix = 0.2 * (np.diag([1, 0.1, 1, 0.1]) + gains.T @ gains)
    second_moment = np.outer([1, 0, -0.5, 0], [1, 0, -0.5, 0])
    expected_cost = 0
    for _ in range(20):
        expected_cost += np.trace(cost_matrix @ second_moment)
        second_moment = dynamics @ second_moment @ dynamics.T + np.diag([0.05, 0.25] * 2) ** 2
    measures = measure_policy(jaxrisk.load("leqg"), lambda state, key: -gains @ state.ravel())
    assert_estimate_close(measures["mean"], -expected_cost)


def test_recorded_paths_are_trained_selected_and_reported_on_separate_parts():
    # The price rises by 10% in the training and validation paths, and falls in the test paths.
    final_prices = np.concatenate([np.full(240, 110.0), np.linspace(80, 90, 60)])
    frame = pd.DataFrame({"path": np.arange(600) // 2, "price": 100.0})
    frame.loc[1::2, "price"] = final_prices
    model = jaxrisk.load("hedging", paths=frame, steps=1, cost_rate=0.0, premium=0.0)
    assert model.problem.reset(KEY, 5000).state.market.max() == 179

    solution = jaxrisk.solve(model, algorithm="pathwise", seeds=1, transitions=2e4)
    position = float(
        solution.policy(jax.tree.map(lambda x: x[0], model.problem.held_out.test), KEY)
    )
    assert position > 0.95
    assert solution.statistics.episodes == 60
    assert solution.mean == pytest.approx(-15 * position, rel=1e-4)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Date,Open,Close\n2026-01-06,1,12\n2026-01-05,1,11\n2025-12-31,1,10\n", [10, 11, 12]),
        ("path;step;price\na;10;2,5\nb;9;3\na;9;1\nb;10;4\n", [[1, 2.5], [3, 4]]),
        ("Timestamp,price\n2026/01/06 09:00,2\n2026/01/05 17:00,1\n", [1, 2]),
        ("price\n3\n1\n2\n", [3, 1, 2]),
    ],
)
def test_read_price_paths_orders_rows_by_time(write, text, expected):
    np.testing.assert_array_equal(read_price_paths(write(text)), expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("date,price\n01/02/2026,1\n", "line 2: time '01/02/2026' is neither"),
        ("time,price\n1,1\n1,2\n", "line 3: an earlier row"),
        ("price\n1\n0\n", "line 3: price must be positive"),
        ("path,price\na,1\na,2\nb,1\n", "path 'b' has 1 prices"),
        ("path,price\na,1\na,2\nb,1\nb,2\n", r"steps \+ 1 = 31 prices"),
        ("price\n1\n2\n", "at least 250 paths"),
    ],
)
def test_hedging_rejects_malformed_paths(write, text, message):
    with pytest.raises(jaxrisk.InputError, match=message):
        jaxrisk.load("hedging", paths=write(text))
