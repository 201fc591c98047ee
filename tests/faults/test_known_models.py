"""Known models on which a tolerance, a truncation or a trap could give a false claim."""

import dataclasses
import math

import numpy as np
import oracle
import pandas as pd
import pytest
from differential import make_oracle_policy
from example_models import make_random_outcomes

import jaxrisk
from jaxrisk.measures import CVaR, Entropic
from jaxrisk.planning import evaluation

pytestmark = pytest.mark.trains


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("big_m_state.csv --discount 1", {"mean": 1, "optimal": True, "exact": True}),
        ("rare_exit.csv --discount 1", {"mean": 1, "optimal": True, "exact": True}),
        ("big_m_action.csv --discount 0.9 --max-variance 3 --seeds 16", {"mean": 12.567}),
        ("sharpe_units.csv --discount 1 --maximize sharpe --seeds 8", {"sharpe": 2}),
        (
            "geometric_loss_or_replace.csv --discount 1 --aversion 0.5 --min-entropic -400",
            {"mean": -300, "entropic": -300},
        ),
        (
            "entropic_noise.csv --discount 1 --min-entropic 0 --aversion 30",
            {"mean": 1, "entropic": 1},
        ),
        ("evar_two_peaks.csv --discount 1 --maximize evar --tail 0.8", {"evar": 1.790853}),
        ("avoidable_trap.csv --discount 1", {"mean": -5, "optimal": True}),
        ("two_recurrent_classes.csv --average", {"mean": 2, "optimal": True, "exact": True}),
        ("gamble --max-variance 0 --seeds 8", {"mean": 1, "variance": 0}),
        ("gamble --max-chance 0 --level 1", {"mean": 1, "chance": 0}),
        (
            "gym/FrozenLake-v1 --discount 0.9 --set is_slippery=false",
            {"mean": 0.59049, "optimal": True},
        ),
    ],
)
def test_solve_returns_the_known_optimum(run, command, expected):
    result = run(f"solve {command}")
    assert (result.status, result.json["feasible"]) == (0, True)
    assert {key: result.json[key] for key in expected} == pytest.approx(expected, rel=5e-5)


def test_solve_reports_exact_variance_despite_an_avoided_large_loss(run):
    result = run("solve ring_with_hazard.csv --discount 0.99 --max-variance 2")
    assert (result.status, result.json["feasible"], result.json["optimal"]) == (3, False, False)
    assert result.json["variance"] == pytest.approx(1 / (1 - 0.99**2), rel=1e-9)


def test_compiled_evaluation_is_accurate_despite_an_avoided_large_loss(run, monkeypatch):
    monkeypatch.setattr(evaluation, "MIN_COMPILED_WORK", 0)
    ring = jaxrisk.load("ring_with_hazard.csv", discount=0.99).problem
    probabilities = np.eye(2)[np.zeros(len(ring.action_mask), int)]
    assert jaxrisk.evaluate(ring, probabilities).variance == pytest.approx(
        1 / (1 - 0.99**2), rel=1e-9
    )
    shifted = dataclasses.replace(ring, reward=ring.reward + 1)
    assert jaxrisk.action_values(shifted, probabilities).q[0, 0] == pytest.approx(100, rel=1e-9)


def test_solve_resolves_the_lower_tail_despite_a_rare_large_gain(run, tmp_path):
    command = "solve jackpot.csv --discount 1 --min-cvar -1 --max-chance 0.01 --level -10"
    report = run(command, "--out", tmp_path).json
    model = jaxrisk.load("jackpot.csv", discount=1)
    policy = jaxrisk.load_policy(report["policy"], model)
    state = model.labels.states.index("later")
    action = model.labels.actions.index("bet")
    components = [
        make_oracle_policy(policy.get_component(index))
        for index in range(len(policy.mixture_weights))
    ]
    bet_probability = policy.mixture_weights @ [
        component(state, 1, 0)[action] for component in components
    ]
    true_cvar = -20 * (0.999 * bet_probability / 2) / 0.1
    assert report["feasible"]
    assert -1 - 1e-9 <= true_cvar == pytest.approx(report["cvar"], abs=1e-6)


@pytest.mark.parametrize("aversion", [0.22, 0.2232, 5.0])
def test_entropic_risk_of_geometric_loss_matches_closed_form(run, aversion):
    growth = math.exp(aversion)
    expected = -math.inf
    if 0.8 * growth < 1:
        expected = -math.log(0.2 * growth / (1 - 0.8 * growth)) / aversion
    returns = jaxrisk.distribution(jaxrisk.load("geometric_loss.csv", discount=1))
    assert returns.measure(Entropic(aversion)) == pytest.approx((expected,) * 3, rel=1e-9)


def test_entropic_risk_includes_a_loss_too_rare_to_affect_the_variance():
    # The return is 5, unless four attempts in a row fail.
    attempts = jaxrisk.from_outcomes(0, 0, [0, 1], [1e-9, 1 - 1e-9], [0, 5], discount=1)
    estimates = jaxrisk.distribution(jaxrisk.with_horizon(attempts, 4)).measures(
        aversion=100, level=1
    )
    assert estimates["entropic"].value == pytest.approx(-math.log(1e-36) / 100)
    assert estimates["chance"].low <= 1e-36 * (1 + 1e-9)
    assert estimates["chance"].high >= 1e-36 * (1 - 1e-9)


def test_evar_bound_uses_the_range_of_the_return(run):
    result = run("solve fault_cases.py:long_cohort --min-evar 0 --tail 0.1 --set state_count=20")
    assert (result.status, result.json["feasible"]) == (0, True)
    assert result.json["evar_interval"][0] >= 1


def test_entropic_optimum_does_not_postpone_a_decision_when_waiting_is_free(run, tmp_path):
    for horizon in ([], ["--horizon", 5]):
        command = "solve free_waiting.csv --discount 1 --maximize entropic --aversion 1"
        table = pd.read_csv(run(command, *horizon, "--out", tmp_path).json["policy"])
        assert table[table["probability"] > 0].iloc[0]["action"] == "sell"


@pytest.mark.parametrize("seed", range(3))
def test_cvar_constraint_holds_on_every_path_of_a_long_horizon(seed):
    rng = np.random.default_rng(seed)
    state, action, branch = np.indices((3, 2, 2)).reshape(3, -1)
    columns = state, action, (state + action + branch) % 3, rng.dirichlet([3, 3], 6).ravel()
    reward = action * rng.normal(1, 3, 12) + rng.normal(0, 0.3, 12)
    problem = jaxrisk.with_horizon(jaxrisk.from_outcomes(*columns, reward, discount=0.9), 9)
    optimal_cvar = jaxrisk.solve(problem, maximize="cvar").measures["cvar"].value
    risk_neutral_cvar = jaxrisk.solve(problem, tail=0.1).measures["cvar"].value
    bound = (optimal_cvar + risk_neutral_cvar) / 2
    solution = jaxrisk.solve(problem, min_cvar=bound)
    mdp = oracle.Mdp.from_rows(zip(*columns, reward, 0 * reward, strict=True), 3, 0.9, 9, False)
    atoms = []
    for index, weight in enumerate(solution.policy.mixture_weights):
        policy = make_oracle_policy(solution.policy.get_component(index))
        component_atoms, _ = oracle.enumerate_returns(mdp, policy)
        atoms += [(float(value), weight * float(mass)) for value, mass in component_atoms]
    assert solution.feasible
    assert oracle.compute_cvar(sorted(atoms), 0.1) >= bound - 1e-9


def test_adaptive_bounds_hold_under_reward_noise():
    # The first reward is N(0, 1). Then a fair ±1 is taken only if that was negative.
    problem = jaxrisk.from_outcomes(
        [0, 1, 1, 1], [0, 0, 1, 1], [1, 2, 2, 2], [1, 1, 0.5, 0.5], [0, 0, -1, 1],
        reward_noise=[1, 0, 0, 0], discount=1,
    )  # fmt: skip
    choice = np.zeros((1, 3, 3, 2), np.uint8)
    choice[0, 1, 1, 0] = 1
    policy = jaxrisk.policies.adaptive.AdaptivePolicy(
        np.ones(1), np.zeros(1), choice, np.eye(2), np.zeros((1, 1)), np.ones(1), np.zeros(1),
        jaxrisk.Labels.from_counts(3, 2).to_tuples(),
    )  # fmt: skip
    noise = np.linspace(-9, 9, 400_000)
    masses = np.tile(np.exp(-(noise**2) / 2), 2)
    values = np.concatenate([noise + (noise < 0), noise - (noise < 0)])
    expected = CVaR(0.1)(jaxrisk.measures.Distribution(values, masses / masses.sum()))
    estimates = jaxrisk.distribution(problem, policy).measures(tail=0.1)
    for name, value in {"cvar": expected, "variance": 1.5, "mean": 0}.items():
        assert estimates[name].low <= value <= estimates[name].high < estimates[name].low + 0.05


@pytest.mark.parametrize(
    ("objective", "discount"),
    [({}, 1), ({"max_variance": 2}, 0.9), ({"min_cvar": -1}, 1), ({"maximize": "evar"}, 0.8)],
)
def test_solve_is_invariant_to_unreachable_states_and_penalized_actions(objective, discount):
    rng = np.random.default_rng(0)
    columns = make_random_outcomes(3, max_outcomes=2)
    del columns["reward_noise"]
    options = objective | {"seeds": 4, "transitions": 1e6}

    def solve_with_rows(*extra_rows):
        rows = [*zip(*columns.values(), strict=True), *extra_rows]
        solution = jaxrisk.solve(
            jaxrisk.from_outcomes(*zip(*rows, strict=True), discount=discount), **options
        )
        return solution.mean, solution.variance, solution.feasible, solution.optimal

    expected = solve_with_rows()
    for _ in range(2):
        state = rng.integers(3)
        penalty = -(10 ** rng.uniform(9, 15))
        unreachable = [(4, 0, 4, 0.5, -penalty), (4, 0, 0, 0.5, penalty), (4, 1, 3, 1, 0)]
        assert solve_with_rows(*unreachable) == pytest.approx(expected, rel=1e-6)
        forbidden = (state, 3, rng.integers(4), 1, penalty)
        rare_penalty = [(state, 4, 4, 0.01, 0), (state, 4, 0, 0.99, 100), (4, 0, 3, 1, penalty)]
        assert solve_with_rows(forbidden, *rare_penalty) == pytest.approx(expected, rel=1e-6)


def test_solve_uses_a_large_deterministic_loss_if_nothing_else_is_feasible():
    def solve_with_loss(loss):
        problem = jaxrisk.from_outcomes(0, [0, 0, 1], 1, [0.5, 0.5, 1], [-1, 1, loss], discount=1)
        return jaxrisk.solve(problem, max_variance=0, seeds=4, transitions=1e6)

    solution = solve_with_loss(-1e5)
    assert (solution.feasible, solution.mean) == (True, -1e5)
    solution = solve_with_loss(-1e9)
    assert (solution.feasible, solution.mean) == (False, 0)


def test_solve_keeps_an_action_with_a_rare_penalty():
    # The actions pay 1; −10 or 30; and 6, except for a loss of 10⁶ with probability 10⁻⁷.
    columns = [0, 1, 1, 2, 2], 1, [1, 0.5, 0.5, 1 - 1e-7, 1e-7], [1, -10, 30, 6, -1e6]
    problem = jaxrisk.from_outcomes(0, *columns, discount=1)
    assert jaxrisk.solve(problem, maximize="cvar").measures["cvar"].value == pytest.approx(5, 1e-5)


def test_solve_can_stay_in_a_state_that_the_risk_neutral_optimum_leaves():
    columns = [0, 0, 0, 1, 1], [0, 0, 1, 0, 0], [0, 0, 1, 1, 1], [0.5, 0.5, 1, 0.5, 0.5]
    problem = jaxrisk.from_outcomes(*columns, [2, 3, 0, 0, 10], discount=1)
    solution = jaxrisk.solve(
        jaxrisk.with_average_reward(problem), max_variance=1, seeds=2, transitions=1e5
    )
    assert (solution.feasible, solution.mean, solution.mean_gap) == (True, 2.5, 2.5)


def test_solve_satisfies_a_constraint_with_a_trap_or_several_recurrent_classes():
    # The actions pay 0 or 4; 1; and 9, followed by −1 forever.
    columns = [0, 0, 0, 0, 2], [0, 0, 1, 2, 0], [1, 1, 1, 2, 2], [0.5, 0.5, 1, 1, 1]
    trap = jaxrisk.from_outcomes(*columns, [0, 4, 1, 9, -1], discount=1)
    assert jaxrisk.solve(trap, max_variance=2, seeds=8).mean == pytest.approx(1.438447, abs=1e-3)
    columns = [0, 0, 1, 2, 2], [0, 1, 0, 0, 0], [1, 2, 1, 2, 2], [1, 1, 1, 0.5, 0.5]
    multichain = jaxrisk.with_average_reward(
        jaxrisk.from_outcomes(*columns, [0, 0, 1, 0, 4], discount=1)
    )
    assert jaxrisk.solve(multichain, max_variance=2, seeds=8).mean == pytest.approx(
        1.438447, abs=1e-3
    )


def test_sweep_evaluates_a_tail_constraint_from_the_model():
    # Every policy risks a loss of 10⁶ with probability 10⁻⁵, so no CVaR is above −99.
    problem = jaxrisk.from_outcomes(
        0, [0, 0, 1, 1], 1, [1 - 1e-5, 1e-5] * 2, [1, -1e6, 2, -1e6], discount=1
    )
    settings = {"risk.min_cvar": [0, -200], "threshold.levels": 3}
    results = jaxrisk.sweep("cvar-pg", problem, seeds=2, settings=settings, transitions=2e4)
    assert results["feasible"].values.tolist() == [[False, False], [True, True]]
    assert ((results["cvar"] > -99.01) & (results["cvar"] < -97.9)).all()
    assert not results["episodes"].any()
