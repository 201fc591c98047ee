"""Tests that the built-in algorithms converge to known optima with their default settings."""

import jax
import numpy as np
import pytest
from example_models import GAMBLE_OPTIMAL_PROBABILITY

import jaxrisk
from jaxrisk.algorithms.registry import ALGORITHMS, make_algorithm

pytestmark = pytest.mark.trains

GAMBLE = jaxrisk.load("gamble").problem
CORRIDOR_OPTIMAL_PROBABILITY = 2 - 2**0.5
ACCESS_CONTROL_OPTIMAL_GAIN = 2.747642
FIRST_PRESET_BY_ESTIMATOR = {
    type(algorithm.gradient): name
    for name in reversed(ALGORITHMS)
    if isinstance(algorithm := make_algorithm(name), jaxrisk.Algorithm)
}
MODEL_FREE_RETURN_PRESETS = [
    name for cls, name in FIRST_PRESET_BY_ESTIMATOR.items() if cls.model_free and not cls.average
]
"""One preset per estimator, to keep the suite short. scripts/gamble.py runs all of them."""


@pytest.mark.parametrize("name", MODEL_FREE_RETURN_PRESETS)
def test_preset_solves_gamble(name):
    results = jaxrisk.sweep(ALGORITHMS[name](max_variance=2), GAMBLE, seeds=16)
    risky_probabilities = jax.nn.softmax(results["policy"].to_numpy()[:, 0])[:, 1]
    # A feasible run is below the optimal probability, by the margin for its sampling error.
    shortfalls = GAMBLE_OPTIMAL_PROBABILITY - risky_probabilities
    failure_count = np.sum((shortfalls < 0) | (shortfalls > 0.03))
    # With a success rate of 98%, more than 2 failures in 16 runs have a probability of 0.4%.
    assert failure_count <= 2


@pytest.mark.parametrize("name", ["score", "mvp"])
def test_preset_solves_corridor(name):
    results = jaxrisk.sweep(make_algorithm(name), jaxrisk.load("corridor").problem, seeds=4)
    probabilities = jax.nn.softmax(results["policy"].values)[:, 1]
    np.testing.assert_allclose(probabilities, CORRIDOR_OPTIMAL_PROBABILITY, atol=0.01)


@pytest.mark.parametrize("name", ["rs-ac", "natural-ac", "compatible-ac", "pifa"])
def test_preset_solves_access_control_within_one_percent(name):
    problem = jaxrisk.load("access-control").problem
    results = jaxrisk.sweep(make_algorithm(name, average=True), problem, seeds=2)
    assert (results["mean"] > 0.99 * ACCESS_CONTROL_OPTIMAL_GAIN).all()
    assert "per-step reward" in results["variance"].attrs["description"]


@pytest.mark.parametrize("name", ["spsa", "tamar", "rs-ac"])
def test_preset_maximizes_sharpe_ratio(name):
    # Action 0 pays 2 ± 1 and has the higher Sharpe ratio. Action 1 pays 3 ± 6.
    is_average = name == "rs-ac"
    next_state = 0 if is_average else 1
    problem = jaxrisk.from_outcomes(0, [0, 0, 1, 1], next_state, 0.5, [1, 3, -3, 9], discount=1)
    if is_average:
        problem = jaxrisk.with_average_reward(problem)
    results = jaxrisk.sweep(make_algorithm(name, risk=jaxrisk.SharpeRatio()), problem, seeds=2)
    np.testing.assert_allclose(results["sharpe"], 2, atol=0.02)
    assert not results["on_floor"].any()


@pytest.mark.parametrize(("name", "horizon"), [("score", 10), ("mvpi", 10), ("pifa", None)])
def test_preset_tolerates_large_reward_offset(name, horizon):
    rewards = 1e5 + np.array([1, 0, 4])
    discount = 1 if horizon else 0.99
    problem = jaxrisk.from_outcomes(0, [0, 1, 1], 0, [1, 0.5, 0.5], rewards, discount=discount)
    if horizon:
        problem = jaxrisk.with_horizon(problem, horizon)
    max_variance = jaxrisk.evaluate(problem).variance / 2
    results = jaxrisk.sweep(ALGORITHMS[name](max_variance), problem, seeds=2)
    np.testing.assert_allclose(results["variance"], max_variance, rtol=0.1)
