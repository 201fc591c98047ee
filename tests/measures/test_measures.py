"""Tests of the risk measures against closed forms and their invariances."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax_helpers import jit_unoptimized
from scipy import optimize, special, stats

from jaxrisk.measures import (
    MEASURES,
    Chance,
    CVaR,
    Distribution,
    Entropic,
    EVaR,
    Mean,
    Semivariance,
)
from jaxrisk.measures.registry import make_measure

SETTINGS = {"tail": 0.17, "aversion": 0.6, "level": 0.25}
ALL_MEASURES = [make_measure(name, SETTINGS) for name in MEASURES]


def make_distribution(values, probabilities):
    return Distribution(np.array(values, float), np.array(probabilities, float))


def make_random_distribution(seed):
    rng = np.random.default_rng(seed)
    atom_count = rng.integers(2, 40)
    return make_distribution(rng.standard_t(3, atom_count), rng.dirichlet(np.ones(atom_count)))


@pytest.mark.parametrize(("tail", "expected"), [(0.01, -10), (0.04, -10), (0.1, -2.8), (1, 1.52)])
def test_cvar_splits_atom_that_contains_quantile(tail, expected):
    returns = make_distribution([2, -10], [0.96, 0.04])
    assert CVaR(tail)(returns) == pytest.approx(expected, abs=1e-12)


def test_measures_match_two_point_closed_forms():
    returns = make_distribution([4, 0], [0.75, 0.25])
    assert Entropic(0.5)(returns) == pytest.approx(-2 * np.log(0.25 + 0.75 * np.exp(-2)))
    assert Semivariance()(returns) == pytest.approx(0.25 * 3**2)
    assert [Chance(level)(returns) for level in (0, 1e-9, 4, 5)] == [0, 0.25, 0.25, 1]
    assert [returns.quantile(probability) for probability in (0.1, 0.25, 0.26)] == [0, 0, 4]

    # EVaR is the minimum mean over the distributions within a KL divergence of −log(tail).
    def compute_divergence_excess(zero_probability):
        divergence = special.rel_entr([zero_probability, 1 - zero_probability], [0.25, 0.75]).sum()
        return divergence + np.log(0.6)

    worst_zero_probability = optimize.brentq(compute_divergence_excess, 0.25, 1)
    assert EVaR(0.6)(returns) == pytest.approx(4 * (1 - worst_zero_probability), abs=1e-6)
    assert [EVaR(0.2)(returns), EVaR(1.0)(returns)] == pytest.approx([0, 3], abs=1e-7)


def test_measures_match_gaussian_closed_forms():
    z_scores = np.linspace(-12, 12, 48_000)
    returns = make_distribution(3 + 2 * z_scores, special.softmax(-(z_scores**2) / 2))
    cases = [
        (CVaR(0.1), 3 - 2 * stats.norm.pdf(stats.norm.ppf(0.1)) / 0.1),
        (EVaR(0.1), 3 - 2 * np.sqrt(-2 * np.log(0.1))),
        (Entropic(1.5), 3 - 1.5 * 4 / 2),
        (Entropic(1e-13), 3),
        (Semivariance(), 2),
        (Chance(3), 0.5),
    ]
    for measure, expected in cases:
        assert measure(returns) == pytest.approx(expected, abs=1e-5), measure


@pytest.mark.parametrize("seed", range(20))
def test_measures_are_affine_equivariant_and_ordered(seed):
    returns = make_random_distribution(seed)
    tail = np.random.default_rng(seed).uniform(0.01, 1)
    transformed = returns._replace(values=7 * returns.values - 100)
    for measure in (CVaR(tail), EVaR(tail)):
        assert measure(transformed) == pytest.approx(7 * measure(returns) - 100, abs=1e-5)
    assert Entropic(1.0)(transformed) == pytest.approx(7 * Entropic(7.0)(returns) - 100, abs=1e-5)
    assert Semivariance()(transformed) == pytest.approx(49 * Semivariance()(returns))
    assert Chance(-100)(transformed) == Chance(0)(returns)
    ascending = [returns.minimum, EVaR(tail)(returns), CVaR(tail)(returns), Mean()(returns)]
    assert (np.diff(ascending) >= -1e-12).all()


@pytest.mark.parametrize("measure", ALL_MEASURES, ids=list(MEASURES))
def test_utility_matches_value_and_gradient_of_measure(measure):
    returns = make_random_distribution(3)
    utility = measure.utility(returns.values, measure.anchor(returns))
    assert returns.compute_expectation(utility) == pytest.approx(measure(returns))
    perturbation = 1e-4 * (returns.probabilities[::-1] - returns.probabilities)
    forward = measure(make_distribution(returns.values, returns.probabilities + perturbation))
    backward = measure(make_distribution(returns.values, returns.probabilities - perturbation))
    assert (forward - backward) / 2 == pytest.approx(perturbation @ utility, rel=0.01)


def test_measures_do_not_overflow_on_large_returns():
    returns = make_distribution([1e6, -1e6, -3e6], [0.5, 0.5, 0])
    assert Entropic(2.0)(returns) == pytest.approx(-1e6 + np.log(2) / 2, abs=1e-9)

    @jit_unoptimized
    def evaluate_in_float32(returns):
        values = [measure(returns) for measure in ALL_MEASURES]
        utilities = [
            measure.utility(returns.values, measure.anchor(returns)) for measure in ALL_MEASURES
        ]
        return jnp.stack(values), jnp.stack(utilities)

    values, utilities = evaluate_in_float32(returns)
    expected = [measure(returns) for measure in ALL_MEASURES]
    np.testing.assert_allclose(values, expected, rtol=1e-4, atol=1)
    assert np.isfinite(utilities**2).all()
