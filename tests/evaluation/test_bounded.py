"""Guaranteed bounds on the built-in measures of a known model's return."""

from pathlib import Path

import numpy as np
import pytest
from example_models import make_random_outcomes
from reference import enumerate_returns
from scipy import stats

import jaxrisk
from jaxrisk.evaluation import atoms, bounded
from jaxrisk.measures import MEASURES, Entropic
from jaxrisk.measures.registry import make_measure

SETTINGS = {"tail": 0.1, "aversion": 0.4, "level": 0.0}
MIXTURE_POLICY_PATH = Path(__file__).parents[1] / "data/adaptive-format-1.npz"


@pytest.mark.parametrize(("work", "max_width"), [(6e7, 0.02), (1e3, 3)])
@pytest.mark.parametrize("seed", [0, 1])
def test_bounds_contain_measures_of_enumerated_paths(monkeypatch, seed, work, max_width):
    monkeypatch.setattr(bounded, "DEFAULT_WORK", work)
    columns = make_random_outcomes(seed, max_outcomes=3)
    del columns["reward_noise"]
    problem = jaxrisk.with_horizon(jaxrisk.from_outcomes(**columns, discount=0.9), 6)
    mask = problem.action_mask
    probabilities = np.random.default_rng(seed).random(mask.shape) * mask
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    returns = enumerate_returns(
        columns, lambda state, time, _: probabilities[4 * time + state], 0.9, 6
    )
    expected = {name: make_measure(name, SETTINGS)(returns) for name in MEASURES}
    expected["var"] = returns.quantile(SETTINGS["tail"])

    estimates = jaxrisk.distribution(problem, probabilities).measures(**SETTINGS)
    for name, (_, low, high) in estimates.items():
        assert low - 1e-9 <= expected[name] <= high + 1e-9, name
        assert high - low < max_width, name


def test_measures_match_closed_forms_for_sum_of_gaussian_rewards():
    problem = jaxrisk.from_outcomes([0, 1, 2, 3], 0, [1, 2, 3, 4], 1, 1, reward_noise=1, discount=1)
    actual = jaxrisk.distribution(problem).measures(**SETTINGS)
    z = stats.norm.ppf(0.1)
    expected = {
        "var": 4 + 2 * z,
        "cvar": 4 - 20 * stats.norm.pdf(z),
        "evar": 4 - 2 * np.sqrt(2 * np.log(10)),
        "entropic": 4 - 0.4 * 2,
        "semivariance": 2,
        "chance": stats.norm.cdf(-2),
    }
    for name, value in expected.items():
        assert actual[name].low - 1e-9 <= value <= actual[name].high + 1e-9, name
        assert actual[name].value == pytest.approx(value, abs=0.02 if name == "var" else 2e-3)


def test_chance_excludes_return_equal_to_level_up_to_rounding():
    rewards = [0.1, 0.2, -0.3, -1]
    problem = jaxrisk.from_outcomes(
        [0, 1, 2, 2], 0, [1, 2, 3, 3], [1, 1, 0.7, 0.3], rewards, discount=1
    )
    assert jaxrisk.distribution(problem).measures(level=0)["chance"] == pytest.approx((0.3,) * 3)


def test_distribution_follows_undiscounted_episodes_to_termination_or_raises():
    problem = jaxrisk.from_outcomes(0, [0, 1], [0, 1], 1, [-1, 0], discount=1)
    actual = jaxrisk.distribution(problem).measures(tail=0.125, level=-3)
    assert (actual["cvar"].value, actual["chance"].value) == pytest.approx((-4, 1 / 16), abs=1e-6)
    with pytest.raises(jaxrisk.InputError, match="never ends"):
        jaxrisk.distribution(problem, [[1, 0], [1, 0]])


def test_entropic_risk_includes_returns_too_rare_to_propagate():
    geometric_loss = jaxrisk.from_outcomes(0, 0, [0, 1], 0.5, -1, discount=1)
    returns = jaxrisk.distribution(geometric_loss)
    ratio = np.exp(0.6) / 2
    assert returns.measure(Entropic(0.6)).value == pytest.approx(-np.log(ratio / (1 - ratio)) / 0.6)
    assert returns.measure(Entropic(1.0)).high == -np.inf
    gaussian = jaxrisk.from_outcomes(0, 0, 1, 1, 0, reward_noise=10, discount=1)
    assert jaxrisk.distribution(gaussian).measure(Entropic(2.0)) == pytest.approx((-100,) * 3)


def test_distribution_falls_back_to_sampling_for_model_too_large_to_bound(monkeypatch):
    monkeypatch.setattr(bounded, "DEFAULT_WORK", 1)
    monkeypatch.setattr(atoms, "MAX_STEP_WORK", 0)
    gamble = jaxrisk.load("gamble")
    returns = jaxrisk.distribution(gamble, jaxrisk.load_policy(MIXTURE_POLICY_PATH, gamble))
    actual = returns.measures(tail=0.5, level=1)
    assert returns.episodes
    assert actual["cvar"].value == pytest.approx(0.4, abs=0.002)
    assert actual["chance"].value == pytest.approx(0.3, abs=0.001)
