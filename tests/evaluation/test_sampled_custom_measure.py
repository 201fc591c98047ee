"""Confidence intervals of user-defined measures of sampled returns."""

import math

import jax.numpy as jnp
import numpy as np
import pytest

from jaxrisk.evaluation.empirical import EmpiricalReturnDistribution
from jaxrisk.measures import Chance, CVaR, Entropic, Mean, Measure

SAMPLE_SIZE = 2**16
RNG = np.random.default_rng(0)
NORMAL = RNG.normal(size=SAMPLE_SIZE)
PARETO_WITHOUT_VARIANCE = RNG.pareto(1.1, SAMPLE_SIZE)
PARETO_WITH_VARIANCE = RNG.pareto(2.5, SAMPLE_SIZE)


def build_measure(utility, **attributes):
    """Return a measure that is the expectation of `utility(return)`."""
    members = {"utility": lambda self, value, anchor: utility(value), **attributes}
    return type("ExpectedUtility", (Measure,), members)()


def estimate_measure(measure, returns, value_error=0.0):
    return EmpiricalReturnDistribution(returns, value_error).measure(measure)


def test_custom_measure_with_negative_sign_may_be_negative():
    _, low, high = estimate_measure(build_measure(np.negative, sign=-1), 5 + NORMAL)
    assert -5.02 < low < -5 < high < -4.98


@pytest.mark.parametrize(
    ("utility", "power"),
    [
        (lambda value: value >= 10, 0),
        (jnp.sqrt, 0.5),
        (lambda value: 100 * value, 1),
        (np.square, 2),
        (lambda value: value**3, 3),
    ],
)
def test_custom_measure_interval_includes_rounding_error(utility, power):
    rounded_returns = np.full(1000, 9.99)
    _, low, high = estimate_measure(build_measure(utility, power=power), rounded_returns, 0.02)
    expected = float(utility(10.0))
    assert low <= expected <= high <= 1.01 * expected


@pytest.mark.parametrize("returns", [NORMAL, 0 * NORMAL, -PARETO_WITHOUT_VARIANCE])
def test_custom_probability_of_unobserved_event_has_wilson_bound(returns):
    measure = build_measure(lambda value: value < -1e9, sign=-1, power=0)
    assert estimate_measure(measure, returns) == pytest.approx((0, 0, 1.96**2 / SAMPLE_SIZE))


@pytest.mark.parametrize(
    ("utility", "returns", "expected_is_finite"),
    [
        pytest.param(np.negative, -PARETO_WITHOUT_VARIANCE, [True, False], id="cost"),
        pytest.param(np.tanh, PARETO_WITHOUT_VARIANCE, [True, True], id="bounded"),
        pytest.param(lambda x: -(x**2), PARETO_WITH_VARIANCE, [False, True], id="square"),
        pytest.param(lambda x: x**4, NORMAL, [True, True], id="light-tail"),
        pytest.param(lambda x: np.exp(0.5 * x), NORMAL, [True, True], id="mild-exponential"),
        pytest.param(lambda x: np.exp(5 * x), NORMAL, [True, False], id="steep-exponential"),
        pytest.param(
            lambda x: (x - 100).clip(min=0), PARETO_WITHOUT_VARIANCE, [True, False], id="excess"
        ),
        pytest.param(np.log, NORMAL, [False, False], id="undefined"),
    ],
)
def test_custom_measure_bounds_follow_tails_of_utility(utility, returns, expected_is_finite):
    _, low, high = estimate_measure(build_measure(utility), returns)
    assert [math.isfinite(low), math.isfinite(high)] == expected_is_finite


def test_subclass_of_built_in_measure_uses_overridden_utility():
    class ProbabilityAbove(Chance):
        def utility(self, value, anchor):
            return value > self.level

    _, low, high = estimate_measure(ProbabilityAbove(1.0), NORMAL)
    assert 0.15 < low < 0.1587 < high < 0.17


@pytest.mark.parametrize("returns", [NORMAL, -PARETO_WITHOUT_VARIANCE], ids=["normal", "pareto"])
@pytest.mark.parametrize("measure", [Mean(), CVaR(0.01), Entropic(0.5), Chance(-1.0)], ids=repr)
def test_subclass_without_overrides_matches_built_in_measure(measure, returns):
    subclass = type("Subclass", (type(measure),), {})
    actual = estimate_measure(subclass(**vars(measure)), returns)
    assert actual == pytest.approx(estimate_measure(measure, returns), rel=1e-4)


def test_custom_measure_may_differ_from_its_mean_utility_by_constant():
    measure = build_measure(lambda value: value, __call__=lambda self, returns: returns.mean + 7)
    _, low, high = estimate_measure(measure, NORMAL)
    assert 6.98 < low < 7 < high < 7.02
