"""`PopulationSolver`, which solves objectives of the mean and variance, through `solve`."""

import dataclasses

import numpy as np
import pytest
from cases import load_case
from example_models import GAMBLE_OPTIMAL_PROBABILITY
from verdicts import BlackBoxProblem

import jaxrisk

pytestmark = pytest.mark.trains

GAMBLE = jaxrisk.load("gamble")


def build_river_swim(reward_offset=0.0, reward_scale=1.0):
    """Return a chain of ten states whose action 1 moves upstream with probability 0.6.

    Staying in state 0 yields a reward of 1. Action 1 in the last state yields 0 or 12.
    """
    states = np.arange(10)
    upstream = np.minimum(states + 1, 9)
    downstream = np.maximum(states - 1, 0)
    rewards = np.concatenate([states == 0, 12.0 * (states == 9), np.zeros(10)])
    return jaxrisk.from_outcomes(
        np.tile(states, 3),
        np.repeat([0, 1, 1], 10),
        np.concatenate([downstream, upstream, states]),
        np.repeat([1, 0.6, 0.4], 10),
        reward_offset + reward_scale * rewards,
        discount=0.95,
    )


@pytest.mark.parametrize(
    ("settings", "risky_probability"),
    [
        ({"max_variance": 2}, GAMBLE_OPTIMAL_PROBABILITY),
        ({"max_std": 1.5}, 0.5),
        ({"min_mean": 1.25}, 0.25),
        ({"variance_penalty": 0.2}, 1),
        ({"variance_penalty": 0.3}, 0),
    ],
)
def test_solve_matches_closed_form_of_moment_objectives_on_gamble(settings, risky_probability):
    solution = jaxrisk.solve(GAMBLE, seeds=24, **settings)
    assert solution.policy.probabilities[0, 1] == pytest.approx(risky_probability, abs=2e-4)
    assert (solution.feasible, solution.exact) == (True, True)
    assert solution.optimal == ("variance_penalty" in settings)  # The others lose by their margin.
    assert solution.mean_gap == pytest.approx(1 - risky_probability, abs=2e-4)


def test_solve_reports_only_feasible_risk_neutral_optimum_as_optimal():
    for settings in ({}, {"max_variance": 4}):
        solution = jaxrisk.solve(GAMBLE, **settings)
        assert (solution.optimal, solution.mean, solution.stats.runs) == (True, 2, 0)
    infeasible = jaxrisk.solve(GAMBLE, min_mean=3, seeds=24)
    assert (infeasible.feasible, infeasible.optimal, infeasible.mean) == (False, False, 2)


def test_solve_with_variance_constraint_handles_unbounded_risk_neutral_mean():
    # Continuing with probability p has the mean p / (1 − p) and the variance p / (1 − p)².
    problem = jaxrisk.from_outcomes(0, [0, 1], [0, 1], 1, [1, 0], discount=1)
    solution = jaxrisk.solve(problem, max_variance=12, seeds=12)
    assert solution.mean == pytest.approx(3, abs=0.01)
    assert solution.mean_gap == np.inf


@pytest.mark.parametrize("name", ["machine", "cliff"])
def test_solve_has_low_regret_on_hardest_published_cases(tables, name):
    case = load_case(tables, name)
    solution = jaxrisk.solve(case.problem, max_variance=case.max_variance, seeds=48)
    assert solution.variance <= case.max_variance
    assert case.compute_regret({"mean": solution.mean}) <= 0.01


def test_solve_from_samples_handles_large_reward_offset():
    reference = jaxrisk.solve(build_river_swim(), max_variance=100, seeds=24)
    assert reference.mean > 32  # Staying in state 0 has the mean 20.
    shifted = build_river_swim(reward_offset=1e7, reward_scale=1e3)
    solution = jaxrisk.solve(BlackBoxProblem(shifted), max_variance=1e8, seeds=12, transitions=8e6)
    assert (solution.feasible, solution.exact) == (True, False)
    assert solution.stats.algorithm == "score-probing"

    exact = jaxrisk.evaluate(shifted, solution.policy.probabilities)
    assert solution.variance_interval[0] < exact.variance < solution.variance_interval[1] <= 1e8
    assert solution.mean_interval[0] < exact.mean < solution.mean_interval[1]
    neutral_std = reference.neutral_variance**0.5
    unshifted = jaxrisk.evaluate(build_river_swim(), solution.policy.probabilities)
    assert unshifted.mean > reference.mean - 0.1 * neutral_std
    assert solution.mean_gap == pytest.approx(1e3 * reference.mean_gap, abs=150 * neutral_std)


def test_solve_with_model_free_learner_ignores_transition_probabilities():
    # Simulation uses precomputed search trees, so this change affects only exact evaluation.
    altered = dataclasses.replace(GAMBLE.problem, probability=np.array([1, 0.99, 0.01, 1]))
    options = {"algorithm": "score", "max_variance": 2, "seeds": 4, "transitions": 1e6}
    original_solution = jaxrisk.solve(GAMBLE.problem, **options)
    altered_solution = jaxrisk.solve(altered, **options)
    np.testing.assert_array_equal(original_solution.params, altered_solution.params)
    assert altered_solution.mean < 1 < original_solution.mean
