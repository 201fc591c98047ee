import math

import pytest
from cost_cases import BETTING_OPTIMA, make_betting_game
from differential import Case
from differential_bounds import build_bounds, check_upper_bounds
from example_models import GAMBLE_OPTIMAL_PROBABILITY, RECOVERY_OUTCOMES

import jaxrisk
from jaxrisk.planning import utility_bounds

SEEDS = 0, 2, 3, 4, 7, 15, 19


def run_differential_case(seed):
    case = Case(seed)
    check_upper_bounds(case)
    return case


def test_no_enumerated_policy_beats_upper_bound():
    cases = list(map(run_differential_case, SEEDS))
    assert [claim for case in cases for claim in case.false_claims] == []
    assert sum(case.counts["upper bounds"] for case in cases) > 400


def test_differential_comparison_detects_omitted_curvature(monkeypatch):
    original = utility_bounds.SquaredError.interpolate
    monkeypatch.setattr(
        utility_bounds.SquaredError, "interpolate", lambda *args: original(*args) - 0.25
    )
    assert any(run_differential_case(seed).false_claims for seed in SEEDS)


@pytest.mark.parametrize(("settings", "optimum"), [BETTING_OPTIMA[0], BETTING_OPTIMA[-1]])
def test_betting_game_optimum_is_certified(settings, optimum):
    solution = jaxrisk.solve(make_betting_game(), policy_class="history", **settings)
    assert solution.feasible
    assert solution.upper_bound == pytest.approx(optimum, rel=3e-4)
    assert solution.gap < 1e-3 * optimum


def test_infeasible_cvar_is_proved_only_beyond_its_maximum():
    problem = jaxrisk.from_outcomes(**RECOVERY_OUTCOMES, discount=1)
    assert jaxrisk.solve(problem, maximize="cvar", tail=0.5).optimal
    assert not jaxrisk.solve(problem, min_cvar=7.5, tail=0.5).proved_infeasible
    assert jaxrisk.solve(problem, min_cvar=7.5001, tail=0.5).proved_infeasible


@pytest.mark.parametrize(("noise", "max_variance"), [(0, 2), (1, 3)])
def test_variance_bound_is_tight_on_gamble(noise, max_variance):
    problem = jaxrisk.from_outcomes(
        0, [0, 1, 1], 1, [1, 0.5, 0.5], [1, 0, 4], reward_noise=noise, discount=1
    )
    objective = jaxrisk.VarianceLimit(max_variance)
    statistics = jaxrisk.distribution(problem).estimate_statistics()
    bound = build_bounds(problem).bound_objective(objective, statistics, [math.nan])
    optimum = 1 + GAMBLE_OPTIMAL_PROBABILITY
    assert optimum <= bound < optimum + 2e-3


def test_history_policy_discards_reward_to_lower_variance():
    # After 0 or 2, a stationary policy cannot tell whether adding 2 makes the return 2.
    problem = jaxrisk.from_outcomes(
        [0, 0, 1, 1], [0, 0, 0, 1], [1, 1, 2, 2], [0.5, 0.5, 1, 1], [0, 2, 0, 2], discount=1
    )
    solution = jaxrisk.solve(problem, max_variance=0.01, policy_class="history")
    assert solution.feasible
    assert 2 < solution.mean <= solution.upper_bound < solution.mean + 1e-3


def test_entropic_bound_closes_on_finite_horizon():
    problem = jaxrisk.from_outcomes(**RECOVERY_OUTCOMES, discount=1)
    solution = jaxrisk.solve(problem, maximize="entropic", aversion=0.1)
    assert solution.optimal
    above_optimum = {"min_entropic": solution.objective + 1e-6, "aversion": 0.1}
    assert jaxrisk.solve(problem, **above_optimum).proved_infeasible
