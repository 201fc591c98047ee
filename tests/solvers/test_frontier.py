"""The trade-off between the mean and a risk measure that `frontier` traces."""

import itertools

import numpy as np
import pytest
from reference import solve_raw_moments

import jaxrisk

pytestmark = pytest.mark.trains


def test_frontier_is_not_dominated_by_any_policy_on_grid():
    state, action, next_state = np.indices((2, 2, 3)).reshape(3, -1)
    rng = np.random.default_rng(1)
    columns = {
        "state": state,
        "action": action,
        "next_state": next_state,
        "probability": rng.dirichlet(np.ones(3), 4).ravel(),
        "reward": action * (1 + 3 * rng.normal(size=12)) + 0.3 * rng.normal(size=12),
    }
    points = jaxrisk.frontier(jaxrisk.from_outcomes(**columns, discount=0.9), points=8, seeds=12)
    means, variances = np.transpose([(point.mean, point.variance) for point in points])
    assert len(points) > 2
    assert (np.diff(means) > 0).all()
    assert (np.diff(variances) > 0).all()
    for p, q in itertools.product(np.linspace(0, 1, 41), repeat=2):
        probabilities = np.array([[p, 1 - p], [q, 1 - q], [1, 0]])
        state_means, second_moments = solve_raw_moments(columns, probabilities, 0.9)
        mean = state_means[0]
        variance = second_moments[0] - mean**2
        assert (mean <= means[variance <= variances] + 1e-3).all()


def test_frontier_against_cvar_is_linear_on_gamble():
    points = jaxrisk.frontier(jaxrisk.load("gamble"), against="cvar", tail=0.5, points=5)
    actual = [(point.measures["cvar"].value, point.mean) for point in points]
    expected = [(1 - probability, 1 + probability) for probability in np.linspace(0, 1, 5)]
    np.testing.assert_allclose(actual, expected, atol=1e-6)
