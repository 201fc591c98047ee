"""Policies that users write as functions, and their comparison on common random numbers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import norm

import jaxrisk
from jaxrisk.measures import CVaR, Variance

pytestmark = pytest.mark.trains

GAMBLE = jaxrisk.load("gamble")
BET = jaxrisk.simulator(
    lambda key: {"round": 0},
    lambda state, stake, key: (state, stake * (1 + jax.random.normal(key)), False),
    actions=jaxrisk.Box(0.0, 2.0),
    horizon=4,
    standardize=False,
)


def test_compare_covers_true_differences_with_narrower_intervals_than_its_measures():
    policies = {"unit": lambda state, key: 1.0, "larger": lambda state, key, time: 1.01}
    comparison = jaxrisk.compare(BET, policies, tail=0.1, transitions=2e5)
    # A constant stake s gives a return that is s times N(4, 4).
    unit_cvar = 4 - 2 * norm.pdf(norm.ppf(0.1)) / 0.1
    expected = {"mean": 0.04, "variance": 4 * (1.01**2 - 1), "cvar": 0.01 * unit_cvar}
    for name, difference in expected.items():
        value, low, high = comparison.differences["larger"][name]
        assert value == pytest.approx(difference, abs=high - low)
        _, own_low, own_high = comparison.measures["larger"][name]
        assert high - low < (own_high - own_low) / 20


def test_function_policy_receives_time_and_accumulated_return():
    problem = jaxrisk.with_horizon(
        jaxrisk.from_outcomes(0, [0, 1], 0, 1.0, [0, 1], discount=0.5), 4
    )

    def policy(state, key, time=0, earned=0.0):
        return (earned < 1.2) | (time == 3)

    value, low, high = jaxrisk.distribution(problem, policy).measures()["mean"]
    assert (value, low, high) == pytest.approx([1 + 0.5 + 0.125] * 3, rel=1e-5)


@pytest.mark.parametrize(
    ("model", "policy", "message"),
    [
        (BET, lambda state: 1.0, r"must have the parameters \(state, key"),
        (BET, lambda state, key, t=0, e=0.0: 1.0, r"must have the parameters \(state, key"),
        (BET, lambda state, key: state["price"], "the policy failed at .*KeyError"),
        (BET, lambda state, key: np.random.default_rng().random(), "two traces of the policy"),
        (BET, lambda state, key: jnp.ones(2), r"action of shape \(\)"),
        (GAMBLE, lambda state, key: 2, "out of range"),
    ],
)
def test_distribution_rejects_faulty_policy_function(model, policy, message):
    with pytest.raises(jaxrisk.InputError, match=message):
        jaxrisk.distribution(model, policy)


def test_measures_accept_plain_samples():
    assert CVaR(0.5)([4, 1, 3, 2]) == 1.5
    np.testing.assert_allclose(Variance()(jnp.array([[0, 2], [1, 1]])), [1, 0])
    for samples in ([], [1.0, np.nan], 3.0, ["a"]):
        with pytest.raises(jaxrisk.InputError, match="returns"):
            CVaR(0.5)(samples)


def test_commands_take_policy_function_and_solve_keeps_it_only_if_it_is_better(
    cli, write, tmp_path
):
    path = write("def safe(state, key): return 0\ndef risky(state, key): return 1\n", "rules.py")
    safe = f"{path}:safe"
    risky = f"{path}:risky"
    result = cli("compare", "gamble", "--policy", safe, "--policy", risky, "--json").json
    low, high = result["differences"][risky]["mean_interval"]
    assert result["differences"][risky]["mean"] == pytest.approx(1, abs=high - low)

    # One iteration leaves the search at about the uniform policy, whose variance is 2.25.
    solve = ["solve", "gamble", "--algorithm", "reinforce", "--seeds", 1, "--transitions", 3000]
    solve += ["--variance-penalty", 1, "--out", tmp_path / "out", "--json"]
    kept = cli(*solve, "--policy", safe).json
    assert (kept["policy"], kept["mean"]) == (safe, pytest.approx(1))
    assert cli(*solve, "--policy", risky).json["policy"].endswith("policy.csv")
