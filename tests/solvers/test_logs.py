import jax
import numpy as np
import pandas as pd
import pytest
from logs import sample_log, sample_model
from scipy import stats

import jaxrisk
from jaxrisk.envs.posterior import ModelPosterior
from jaxrisk.evaluation.distribution import build_evaluation


def make_log(*groups, **settings):
    """Return a log from (count, state, action, reward, next state) tuples."""
    rows = [group[1:] for group in groups for _ in range(group[0])]
    frame = pd.DataFrame(rows, columns=["state", "action", "reward", "next_state"])
    return jaxrisk.from_log(frame, **settings)


def estimate_mean(log, seed=0):
    return build_evaluation(log, None, seed).statistics.get_interval("mean")


@pytest.mark.parametrize("failure_count", [1, 20])
def test_interval_of_rare_event_approximates_clopper_pearson(failure_count):
    groups = (failure_count, "a", "go", 0, "a"), (500 - failure_count, "a", "go", 1, "a")
    log = make_log(*groups, horizon=1)
    means = [estimate_mean(log, seed) for seed in range(12)]
    _, lows, highs = np.transpose(means)
    # The lowest of 39 draws has a uniform quantile with mean 1/40 and a similar deviation.
    tolerance = 4 * 0.025 / 12**0.5
    successes = 500 - failure_count
    assert stats.beta.cdf(lows, successes, failure_count + 1).mean() == pytest.approx(
        0.025, abs=tolerance
    )
    assert stats.beta.sf(highs, successes + 1, failure_count).mean() == pytest.approx(
        0.025, abs=tolerance
    )


@pytest.mark.trains
def test_action_that_has_not_yet_failed_is_not_called_riskless():
    groups = (40, "a", "new", 5, "a"), (3960, "a", "old", 1, "a"), (40, "a", "old", -50, "a")
    log = make_log(*groups, horizon=1)
    variance = jaxrisk.distribution(log, [[1.0, 0.0]]).measure(jaxrisk.measures.Variance())
    assert variance.value == 0
    assert variance.high > 55**2 * 0.03 * 0.97  # 40 rows often miss a failure rate of 3%.
    assert not jaxrisk.solve(log, min_cvar=4, tail=0.1).feasible


def test_short_log_without_any_failure_is_not_called_feasible():
    frame = pd.DataFrame({"state": 0, "action": 0, "reward": 1, "next_state": 0, "cost": [0] * 200})
    log = jaxrisk.from_log(frame, horizon=1)
    assert not jaxrisk.solve(log, max_cost=0.005).feasible  # A rate of 1% often leaves no row.


def test_ample_log_is_feasible_in_true_model_and_never_exact():
    rng = np.random.default_rng(0)
    mdp = sample_model(rng, 3)
    log = jaxrisk.from_log(sample_log(rng, mdp, 100_000), discount=mdp.discount)
    solution = jaxrisk.solve(log, max_cost=0.03)
    assert (solution.feasible, solution.exact, solution.optimal) == (True, False, False)
    assert solution.upper_bound is None
    assert jaxrisk.evaluate_costs(mdp, solution.policy)["failures"]["mean"].value < 0.03
    low, high = solution.mean_interval
    mean = jaxrisk.evaluate(mdp, solution.policy.probabilities).mean
    assert low < mean < high
    assert mean > 0.85 * jaxrisk.solve(mdp, max_cost=0.03).mean


def test_held_out_rows_remove_bias_of_selecting_among_many_equal_actions():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"state": 0, "action": np.arange(40_000) % 200, "next_state": 0})
    log = jaxrisk.from_log(frame.assign(reward=rng.normal(size=len(frame))), horizon=1)
    # The best of 200 sample means is about 0.27, and a held-out one has a standard error of 0.1.
    means = [jaxrisk.solve(log, seed=seed).mean for seed in range(4)]
    assert abs(np.mean(means)) < 0.15


@pytest.mark.trains
def test_tail_interval_spans_both_extremes_after_state_without_rows():
    groups = (4000, "a", "go", 0, "b"), (4000, "c", "go", 1, "c"), (4000, "d", "go", -1, "d")
    returns = jaxrisk.distribution(make_log(*groups, horizon=2))
    _, low, high = returns.measure(jaxrisk.measures.CVaR(0.9))
    # The reward in b may be anywhere in the logged range.
    assert low < -0.95
    assert high > 0.95


@pytest.mark.trains
def test_cvar_constraint_holds_in_true_model():
    groups = (
        (50_000, "a", "safe", 1, "a"),
        (49_000, "a", "fast", 3, "a"),
        (1000, "a", "fast", -20, "a"),
    )
    solution = jaxrisk.solve(make_log(*groups, horizon=1), min_cvar=-1, tail=0.1)
    assert (solution.feasible, solution.exact, solution.upper_bound) == (True, False, None)
    # If the fast action has the probability p < 0.9, the mean is 1 + 1.54 p and the CVaR 1 − 4.2 p.
    policy = solution.policy
    keys = jax.random.split(jax.random.key(0), 10_000)
    actions = jax.vmap(lambda key: policy.for_episode(key)(0, key))(keys)
    fast_probability = np.mean(actions == policy.labels.actions.index("fast"))
    assert 0.3 < fast_probability < 2 / 4.2
    _, low, high = solution.measures["cvar"]
    assert -1 <= low < 1 - 4.2 * fast_probability < high


def test_state_at_end_of_log_is_not_terminal():
    groups = (50, "a", "go", 1, "a"), (1, "a", "go", 1, "b")
    log = make_log(*groups, discount=0.9)
    assert log.list_unobserved_states() == ["b"]
    assert jaxrisk.solve(log).mean == pytest.approx(10)
    mean = estimate_mean(make_log(*groups, discount=0.9, terminal="b"))
    assert mean.value == pytest.approx(1 / (1 - 0.9 * 50 / 51))
    with pytest.raises(jaxrisk.InputError, match="marks no state as terminal"):
        make_log(*groups, discount=1)


@pytest.mark.parametrize(
    ("header", "flags", "mean"),
    [
        ("terminal,note", ("FALSE,x", "TRUE,x"), 4 / 3),
        ("done,truncated", ("0,0", "1.0,0"), 4 / 3),
        ("done,truncated", ("0,0", "1,1"), 2),
    ],
)
def test_only_termination_ends_return(write, header, flags, mean):
    rows = "".join(f"a,go,1,a,{flag}\n" for flag in flags)
    log = jaxrisk.from_log(write(f"state,action,reward,next_state,{header}\n{rows}"), discount=0.5)
    assert estimate_mean(log).value == pytest.approx(mean)


@pytest.mark.parametrize("count", [50, 51])  # This decides which half has the row of b.
def test_undiscounted_log_with_single_row_of_worst_state_has_finite_interval(count):
    groups = (count, "a", "go", -1, "end"), (1, "a", "go", -1, "b"), (1, "b", "go", -9, "end")
    solution = jaxrisk.solve(make_log(*groups, discount=1, terminal="end"))
    low, high = solution.mean_interval
    assert -np.inf < low < -1 - 9 / 51 < high


def test_compression_keeps_moments_and_outlier_of_continuous_rewards():
    rewards = np.append(np.random.default_rng(0).exponential(size=20_000), -500)
    frame = pd.DataFrame({"state": 0, "action": 0, "reward": rewards, "next_state": 0})
    model = ModelPosterior(jaxrisk.from_log(frame, horizon=1)).estimate
    assert len(model.mdp.reward) < 50
    assert model.mdp.reward.min() == -500
    np.testing.assert_allclose(jaxrisk.evaluate(model), (rewards.mean(), rewards.var()))


def test_commands_name_thin_pairs_and_round_trip_policy(cli, write, tmp_path):
    text = "state,action,reward,next_state\n" + "up,run,1,up\n" * 99 + "up,rest,0,down\n"
    arguments = write(text), "--from-log", "--average"
    out = cli("solve", *arguments, "--out", tmp_path / "out", "--report").out
    assert "up / rest (1)" in out
    assert "terminal=LABEL: down" in out
    assert "exact" not in out
    summary = cli("evaluate", *arguments, "--policy", tmp_path / "out/policy.csv", "--json").json
    assert (summary["exact"], summary["log_rows"], summary["mean"]) == (False, 100, 1)
    assert summary["mean_interval"][0] < 1
    assert "only solve" in cli("frontier", *arguments).err
    assert "setting of a log" in cli("solve", *arguments, "--set", "size=1").err


@pytest.mark.parametrize(
    "row", [("up", "RUN", 1, "up"), ("up", "run.", 1, "up"), ("up", "run", 1, "Up")]
)
def test_variant_spelling_is_rejected(row):
    with pytest.raises(jaxrisk.InputError, match="spell them identically"):
        make_log((2, "up", "run", 1, "up"), (1, *row), discount=0.9)


def test_log_is_not_read_as_table_of_probabilities(write):
    with pytest.raises(jaxrisk.InputError, match=r"no column for: probability.*from_log"):
        jaxrisk.load(write("state,action,reward,next_state\n0,a,1,0\n"), discount=0.9)


def test_table_of_probabilities_is_not_read_as_log(write):
    with pytest.raises(jaxrisk.InputError, match="has the column prob"):
        jaxrisk.from_log(write("from,action,to,prob,reward\n0,a,1,1,1\n"), discount=0.9)
