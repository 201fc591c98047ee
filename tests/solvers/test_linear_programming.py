import math

import numpy as np
import pytest
from cost_cases import sample_cost_case

import jaxrisk

FUEL = {
    "state": 0,
    "action": [0, 1, 1],
    "next_state": 1,
    "probability": [1, 0.5, 0.5],
    "reward": [1, 0, 6],
    "discount": 1,
    "costs": {"fuel": [1, 2, 8], "wear": [3, 0, 0]},
}
"""With the probability p of action 1, the mean is 1 + 2p, the fuel 1 + 4p and the wear 3 − 3p."""


@pytest.mark.parametrize("criterion", ["discounted", "horizon", "total", "average"])
def test_expected_costs_match_undecomposed_program(criterion):
    outcomes = set()
    for seed in range(6):
        case = sample_cost_case(seed, 8, criterion, tightness=(0.3, 1.0))
        expected = case.solve_directly()
        solution = jaxrisk.solve(case.problem, max_cost=case.bounds)
        outcomes.add(expected.success)
        assert solution.feasible == solution.optimal == expected.success
        assert solution.proved_infeasible != expected.success
        if expected.success:
            assert solution.exact
            assert solution.mean == pytest.approx(-expected.fun, rel=1e-8)
            multipliers = list(solution.multipliers.values())
            assert multipliers == pytest.approx(-expected.ineqlin.marginals, rel=1e-5, abs=1e-9)
    assert True in outcomes


def test_multiplier_is_mean_gained_per_unit_of_bound():
    solution = jaxrisk.solve(jaxrisk.from_outcomes(**FUEL), max_cost={"Fuel": 2, "wear": 9})
    assert solution.mean == pytest.approx(1.5)
    assert solution.multipliers == pytest.approx({"max_cost.fuel": 0.5, "max_cost.wear": 0})
    assert solution.costs["wear"]["mean"].value == pytest.approx(2.25)


@pytest.mark.parametrize(("wear", "is_feasible"), [(2.25, True), (2.25 - 1e-7, False)])
def test_verdict_resolves_boundary_of_feasibility(wear, is_feasible):
    solution = jaxrisk.solve(jaxrisk.from_outcomes(**FUEL), max_cost={"fuel": 2, "wear": wear})
    assert solution.feasible == is_feasible
    assert solution.proved_infeasible != is_feasible


def test_zero_bound_excludes_rare_cost():
    problem = jaxrisk.from_outcomes(
        **FUEL | {"probability": [1, 1 - 1e-13, 1e-13], "reward": [1, 5, 5], "costs": [0, 0, 1]}
    )
    solution = jaxrisk.solve(problem, max_cost=0)
    assert (solution.mean, solution.feasible) == (1, True)


def test_cost_after_last_reward_is_counted():
    problem = jaxrisk.from_outcomes(
        [0, 0, 1], [0, 1, 0], [2, 1, 1], 1, [1, 2, 0], discount=0.5, costs=[0, 0, 4]
    )
    assert jaxrisk.solve(problem).costs["cost"]["mean"].value == 4
    assert jaxrisk.solve(problem, max_cost=1).mean == pytest.approx(1.25)


def test_cost_limits_reward_cycle_at_discount_one():
    problem = jaxrisk.from_outcomes(0, [0, 1], [0, 1], 1, [3, 0], discount=1, costs=[2, 0])
    solution = jaxrisk.solve(problem, max_cost=10)
    assert solution.feasible
    assert solution.mean == pytest.approx(15) == solution.upper_bound
    assert solution.neutral_mean == math.inf


def test_mixture_is_returned_if_no_stationary_policy_is_optimal(tmp_path):
    # Waiting is free, so any stationary policy either never goes or goes with probability 1.
    problem = jaxrisk.from_outcomes(0, [0, 1], [0, 1], 1, [0, 1], discount=1, costs=[0, 1])
    solution = jaxrisk.solve(problem, max_cost=0.25)
    assert solution.feasible
    assert solution.mean == pytest.approx(0.25)
    solution.policy.save(tmp_path / "policy.npz")
    costs = jaxrisk.evaluate_costs(problem, jaxrisk.load_policy(tmp_path / "policy.npz", problem))
    assert costs["cost"]["mean"].value == pytest.approx(0.25)


def test_return_constraint_combines_with_cost_constraint():
    # The variance is 13p − 4p², so the bound 3 needs p ≤ 1/4, and the wear needs p ≥ 1/6.
    problem = jaxrisk.from_outcomes(**FUEL)
    solution = jaxrisk.solve(problem, max_cost={"wear": 2.5}, max_variance=3)
    assert solution.feasible
    assert solution.mean == pytest.approx(1.5, abs=1e-3)
    assert 1.5 <= solution.upper_bound < 1.501
    assert solution.multipliers["max_cost.wear"] == 0 < solution.multipliers["max_variance"]


def test_frontier_against_cost_spans_attainable_costs():
    points = jaxrisk.frontier(jaxrisk.from_outcomes(**FUEL), against="fuel", points=3)
    table = [(point.costs["fuel"]["mean"].value, point.mean) for point in points]
    np.testing.assert_allclose(table, [(1, 1), (3, 2), (5, 3)])
    assert all(point.optimal for point in points)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_cost": 2}, "several costs, so name one of: fuel, wear"),
        ({"max_cost": {"fule": 2}}, "did you mean 'fuel'"),
        ({"max_cost": {"fuel": math.nan}}, "max_cost.fuel"),
        ({"max_cost_cvar": {"fuel": 2}, "algorithm": "score"}, "use ppo"),
        ({"max_cost_cvar": {"fuel": 2}, "algorithm": "exact"}, "use ppo"),
        ({"max_cost": {"fuel": 2}, "algorithm": "pifa"}, "use ppo"),
        ({"max_cost": {"fuel": 2}, "maximize": "sharpe"}, "max_variance instead"),
        ({"min_cvar": 0, "policy_class": "stationary"}, "use policy_class='history'"),
    ],
)
def test_unsupported_request_names_alternative(settings, message):
    with pytest.raises(jaxrisk.InputError, match=message):
        jaxrisk.solve(jaxrisk.from_outcomes(**FUEL), **settings)
