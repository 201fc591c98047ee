"""Tests that one run with default settings ends feasible and close to the optimum."""

import numpy as np
import pytest
from cases import load_case

import jaxrisk

pytestmark = pytest.mark.trains


@pytest.mark.parametrize("name", ["score", "spsa"])
def test_run_is_feasible_at_any_discount(name):
    # The variance is (5p − p²) / (1 − γ²) if the risky action has probability p in every step.
    discounts = np.array([0.5, 0.99, 0.999])
    problem = jaxrisk.from_outcomes(0, [0, 1, 1], 0, [1, 0.5, 0.5], [1, 0, 4], discount=0.5)
    axis = {"problem.discount": discounts, "risk.max_variance": 2 / (1 - discounts**2)}
    results = jaxrisk.sweep(name, problem, seeds=4, settings={"case": axis}, transitions=8e6)
    relative_variances = results["variance"] / results["risk.max_variance"]
    assert relative_variances.median("seed").min() > 0.85
    assert (relative_variances > 1).sum() <= 1


def test_score_explores_combination_lock_with_ordinary_episodes():
    # One action per state advances, and the other returns to the start with a small reward. The
    # uniform policy reaches the large reward with probability 2⁻²⁴ per attempt.
    state_count = 25
    states = np.arange(state_count)
    advancing_actions = np.random.default_rng(0).integers(2, size=state_count)
    problem = jaxrisk.from_outcomes(
        np.tile(states, 2),
        np.append(advancing_actions, 1 - advancing_actions),
        np.append(np.minimum(states + 1, state_count - 1), 0 * states),
        1,
        np.append(states == state_count - 1, np.full(state_count, 0.05)),
        discount=0.95,
    )
    results = jaxrisk.sweep("score", problem, seeds=2)
    np.testing.assert_allclose(results["mean"], 0.95**24 / 0.05, rtol=0.01)


def test_restart_escapes_infeasible_local_minimum(tables):
    # The risk-neutral optimum of this problem is a local minimum of the variance.
    case = load_case(tables, "machine")
    settings = {"risk.max_variance": case.max_variance, "validation.stall": [1000, np.inf]}
    results = jaxrisk.sweep("score", case.problem, seeds=2, settings=settings, transitions=16e6)
    assert case.is_feasible(results).values.tolist() == [[True, True], [False, False]]
