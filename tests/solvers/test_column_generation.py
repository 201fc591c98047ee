"""`ColumnGenerationSolver`, which solves objectives with tail measures, through `solve`."""

import numpy as np
import pytest
from assertions import MAX_STANDARD_ERRORS
from example_models import GAMBLE_OPTIMAL_PROBABILITY, make_random_outcomes
from reference import enumerate_returns
from tails import estimate_cvar, simulate_returns

import jaxrisk
from jaxrisk.measures import Distribution, EVaR

pytestmark = pytest.mark.trains

GAMBLE = jaxrisk.load("gamble")


def compute_min_shortfall(columns, discount, horizon, threshold):
    """Return the minimum of E (threshold − G)₊, by trying every action after every history."""

    def minimize_shortfall(state, time, accumulated_return):
        rows = columns["state"] == state
        if time == horizon or not rows.any():
            return max(threshold - accumulated_return, 0)
        outcomes = zip(columns["next_state"][rows], columns["reward"][rows], strict=True)
        shortfalls = [
            minimize_shortfall(next_state, time + 1, accumulated_return + discount**time * reward)
            for next_state, reward in outcomes
        ]
        by_action = np.bincount(columns["action"][rows], columns["probability"][rows] * shortfalls)
        return by_action[np.unique(columns["action"][rows])].min()

    return minimize_shortfall(0, 0, 0.0)


@pytest.mark.parametrize("seed", [1, 4])
def test_solve_matches_best_history_dependent_cvar(seed):
    columns = make_random_outcomes(seed, states=3, actions=2, max_outcomes=3)
    del columns["reward_noise"]
    problem = jaxrisk.with_horizon(jaxrisk.from_outcomes(**columns, discount=0.9), 3)
    thresholds = enumerate_returns(columns, lambda *_: [1, 1], 0.9, 3).values
    expected = max(
        threshold - compute_min_shortfall(columns, 0.9, 3, threshold) / 0.3
        for threshold in thresholds
    )
    solution = jaxrisk.solve(problem, maximize="cvar", tail=0.3)
    assert solution.measures["cvar"].value == pytest.approx(expected, abs=1e-9)


def compute_gamble_evar(risky_probability, tail):
    probabilities = np.array([risky_probability / 2, 1 - risky_probability, risky_probability / 2])
    return EVaR(tail)(Distribution(np.array([0.0, 1, 4]), probabilities))


@pytest.mark.parametrize(
    ("settings", "risky_probability"),
    [
        ({"min_cvar": 0.4, "tail": 0.5}, 0.6),
        ({"min_cvar": 1, "tail": 0.5}, 0),
        ({"min_cvar": -5}, 1),
        ({"max_chance": 0.1, "level": 1}, 0.2),
        (
            {"min_entropic": 0.8, "aversion": 1},
            (np.exp(-0.8) - 1 / np.e) / (0.5 + np.exp(-4) / 2 - 1 / np.e),
        ),
        ({"min_evar": compute_gamble_evar(0.3, tail=0.5), "tail": 0.5}, 0.3),
        ({"max_semivariance": 0.6875}, 0.5),
        ({"min_cvar": 0.4, "tail": 0.5, "max_variance": 2}, GAMBLE_OPTIMAL_PROBABILITY),
        ({"min_cvar": 0.7, "tail": 0.5, "max_variance": 2, "max_chance": 0.2, "level": 1}, 0.3),
        ({"maximize": "cvar", "tail": 0.5, "min_mean": 1.25}, 0.25),
        ({"minimize": "chance", "level": 1}, 0),
        ({"minimize": "chance", "level": 2}, 1),
        ({"minimize": "semivariance", "min_mean": 1.1}, 0.1),
    ],
)
def test_solve_matches_closed_form_of_tail_objectives_on_gamble(settings, risky_probability):
    solution = jaxrisk.solve(GAMBLE, **settings)
    assert solution.feasible
    assert solution.mean == pytest.approx(1 + risky_probability, abs=1e-3)


@pytest.mark.parametrize(
    ("rewards", "settings", "expected_mean"),
    [
        ([1, -1, 6], {"min_cvar": 0, "tail": 0.5}, 1.75),
        ([3, 0, 4], {"max_chance": 0.6, "level": 3.5}, 2.2),
        ([1 / 3, 0, 4], {"minimize": "chance", "level": 1 / 3}, 1 / 3),
    ],
)
def test_solve_handles_zero_bound_and_level_not_below_safe_reward(rewards, settings, expected_mean):
    problem = jaxrisk.from_outcomes(0, [0, 1, 1], 1, [1, 0.5, 0.5], rewards, discount=1)
    solution = jaxrisk.solve(problem, **settings)
    assert solution.feasible
    assert solution.mean == pytest.approx(expected_mean)


def test_solve_keeps_safe_reward_exact_when_another_reward_is_noisy():
    problem = jaxrisk.from_outcomes(
        0, [0, 1, 1], 1, [1, 0.5, 0.5], [1, 0, 4], reward_noise=[0, 0, 0.1], discount=1
    )
    assert jaxrisk.solve(problem, max_chance=0.2, level=1).mean == pytest.approx(1.4, abs=1e-3)


def test_solve_satisfies_constraint_that_requires_safe_action_indefinitely():
    problem = jaxrisk.from_outcomes(0, [0, 1, 1], 0, [1, 0.5, 0.5], [0, -1, 3], discount=0.5)
    solution = jaxrisk.solve(problem, max_chance=0.01, level=0)
    assert solution.feasible
    assert solution.mean > 0.03


def test_solve_minimizes_violation_of_infeasible_constraint():
    solution = jaxrisk.solve(GAMBLE, min_cvar=1.5)
    assert not solution.feasible
    assert solution.measures["cvar"].value == 1


@pytest.mark.parametrize("name", ["cvar", "evar"])
def test_solve_does_not_postpone_undiscounted_risk_indefinitely(name):
    # Waiting costs almost nothing, and the episode ends only by a gamble or a deterministic loss.
    problem = jaxrisk.from_outcomes(
        0, [0, 1, 1, 2], [0, 1, 1, 1], [1, 0.5, 0.5, 1], [-1e-9, -4, 10, -1], discount=1
    )
    solution = jaxrisk.solve(problem, maximize=name)
    assert solution.measures[name].value == pytest.approx(-1, abs=1e-5)


def test_solve_reaches_published_cvar_on_ruin_and_simulation_agrees(tables, tmp_path):
    published_cvar = 9.027
    model = jaxrisk.load(tables / "dra-q-la-2024/ruin.csv", discount=0.95, horizon=200, start=8)
    solution = jaxrisk.solve(model, maximize="cvar", tail=0.1)
    assert solution.measures["cvar"].value == pytest.approx(published_cvar, rel=1e-3)

    solution.policy.save(tmp_path / "policy.npz")
    policy = jaxrisk.load_policy(tmp_path / "policy.npz", model)
    cvar, standard_error = estimate_cvar(simulate_returns(model, policy, 16_384))
    assert abs(cvar - published_cvar) < MAX_STANDARD_ERRORS * standard_error < 0.75
