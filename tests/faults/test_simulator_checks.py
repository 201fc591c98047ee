"""Simulators whose samples or compiled form could lead to an incorrect result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrisk
from jaxrisk.evaluation import sampling
from jaxrisk.evaluation.empirical import EmpiricalReturnDistribution
from jaxrisk.measures import MEASURES, Distribution, Entropic, Mean, Variance
from jaxrisk.measures.registry import make_measure
from jaxrisk.sweeps.fingerprint import _describe_code

pytestmark = pytest.mark.trains

KEY = jax.random.key(0)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("growing_rewards", "grow about as fast as the discount"),
        ("slow_mixing --average", "mixes too slowly"),
        ("rare_infinity", "reward that is not finite"),
        ("numpy_randomness", "two traces of the simulator differ"),
        ("int64_state", "-1.29497e+07 in 32 bits and 3e+07 in 64"),
        ("float64_state", "0 in 32 bits and 10 in 64"),
        ("large_offset", "JAX_ENABLE_X64=1"),
        ("swapped_outputs", "(next_state, reward, done)"),
    ],
)
def test_evaluate_rejects_simulator_that_violates_an_assumption(run, monkeypatch, name, message):
    monkeypatch.setattr(sampling, "MIXING_TEST_BLOCK_COUNTS", (4, 32))
    result = run(f"evaluate fault_cases.py:{name}")
    assert result.status == 2, result.err
    assert message in result.err


def test_evaluate_resolves_large_offset_in_64_bits(run):
    with jax.enable_x64():
        report = run("evaluate fault_cases.py:large_offset").json
    assert report["variance"] == pytest.approx(5, abs=0.02)


@pytest.mark.parametrize(
    ("compute_reward", "expected"),
    [
        (lambda time: 1.6**time, 1 / (1 - 0.8)),
        (lambda time: jnp.where(time < 30, 1.0, 2.0**30), 4),
    ],
    ids=["growing", "late"],
)
def test_distribution_includes_rewards_beyond_default_truncation(compute_reward, expected):
    problem = jaxrisk.simulator(
        lambda key: 0.0,
        lambda time, action, key: (time + 1, compute_reward(time), False),
        actions=2,
        discount=0.5,
        standardize=False,
    )
    _, low, high = jaxrisk.distribution(problem).measure(Mean())
    assert low - 1e-4 <= expected <= high + 1e-4 < low + 1e-2


def test_simulator_detects_numpy_randomness_inside_jit():
    step = jax.jit(lambda state, action, key: (state, np.random.default_rng().normal(), True))
    with pytest.raises(jaxrisk.InputError, match="two traces"):
        jaxrisk.simulator(lambda key: 0.0, step, actions=2)


def test_simulator_detects_numpy_randomness_that_only_selects_a_branch():
    rng = np.random.default_rng(0)

    def step(state, action, key):
        return state, 1.0 if rng.random() < 0.999 else -100.0, True

    with pytest.raises(jaxrisk.InputError, match="two traces"):
        jaxrisk.simulator(lambda key: 0.0, step, actions=2)


def test_simulator_accepts_episode_length_that_differs_by_one_between_precisions():
    def step(time, action, key):
        return time + 0.1, 1.0, time + 0.1 >= 1

    assert jaxrisk.simulator(lambda key: 0.0, step, actions=2, standardize=False).discount == 1


def test_simulator_rejects_done_flag_other_than_zero_or_one():
    with pytest.raises(jaxrisk.InputError, match="other than 0 or 1"):
        jaxrisk.simulator(lambda key: 0.0, lambda state, action, key: (state, 0.0, 2.5), actions=2)


def test_evaluate_reports_no_evar_lower_bound_for_lognormal_loss(run):
    report = run("evaluate fault_cases.py:lognormal_loss --tail 0.1").json
    assert report["evar_interval"][0] is None
    assert report["cvar_interval"][0] < -2.4623 < report["cvar_interval"][1]


def test_empirical_distribution_has_unbounded_intervals_only_for_heavy_tails():
    def estimate_measure(returns, measure):
        return EmpiricalReturnDistribution(returns.astype(float), 0.0).measure(measure)

    rng = np.random.default_rng(0)
    count = 2**18
    for returns in rng.normal(size=count), rng.exponential(size=count), -rng.poisson(3, count):
        for measure in Mean(), Variance(), Entropic(0.5):
            assert np.isfinite(estimate_measure(returns, measure)).all()
    assert estimate_measure(-rng.pareto(1.9, count), Variance()).high == np.inf
    assert estimate_measure(-rng.pareto(1.1, count), Mean()).low == -np.inf
    assert estimate_measure(-rng.lognormal(0, 0.7, count), Entropic(0.01)).low == -np.inf


def test_sweep_detects_rare_loss_and_initializes_weights_per_seed(run):
    problem = jaxrisk.load("fault_cases.py:rare_loss")
    settings = {"risk.max_variance": 2, "actor.step.scale": 0, "gradient.rollout_length": 64}
    results = jaxrisk.sweep("score", problem, seeds=4, settings=settings, transitions=256)
    assert not results["feasible"].any()
    assert results["episodes"].max() > 10**6
    algorithm = jaxrisk.score()
    hidden_weights = [
        jaxrisk.policy_of(algorithm, problem, params).weights["hidden"][0][0]
        for params in results["policy"].values
    ]
    assert np.std(hidden_weights, axis=0, ddof=1).mean() == pytest.approx(0.92, abs=0.4)


def test_train_rejects_non_terminating_episodes():
    problem = jaxrisk.simulator(
        lambda key: 0.0, lambda state, action, key: (state, 1.0, False), actions=2
    )
    with pytest.raises(jaxrisk.InputError, match="do not end"):
        jaxrisk.train(jaxrisk.score(), problem, KEY)


def test_score_preserves_user_supplied_critic(run):
    problem = jaxrisk.load("fault_cases.py:rare_loss").problem
    schedule = jaxrisk.Schedule(0.05, exponent=0.6, delay=7.0)
    algorithm = jaxrisk.score(critic=jaxrisk.VarianceCritic(step=schedule)).on(problem)
    assert type(algorithm.critic) is jaxrisk.VarianceCritic
    assert algorithm.critic.step == schedule
    assert not jaxrisk.train(algorithm, problem, KEY, 4096).state.diverged
    configured = jaxrisk.configure(jaxrisk.score(), {"critic.step.scale": 0.05}).on(problem)
    assert configured.critic.step.scale == 0.05


def test_solve_rejects_gym_environment_that_deviates_from_its_table(run):
    result = run("solve gym/Taxi --discount 0.99 --set fickle_passenger=true")
    assert result.status == 2, result.err
    assert "its table lacks" in result.err


@pytest.mark.parametrize("name", MEASURES)
@pytest.mark.parametrize("use_jit", [False, True], ids=["numpy", "jit"])
def test_measure_of_batch_matches_measure_of_rows(name, use_jit):
    measure = make_measure(name, {"tail": 0.6, "aversion": 0.5, "level": 1.0})
    values = np.array([[0.0, 2.0], [10.0, 30.0]])
    probabilities = np.array([[0.5, 0.5], [0.25, 0.75]])
    expected = [measure(Distribution(*row)) for row in zip(values, probabilities, strict=True)]
    compute_measure = jax.jit(measure) if use_jit else measure
    actual = compute_measure(Distribution(values, probabilities))
    np.testing.assert_allclose(actual, expected, rtol=1e-3)


def test_experiment_hash_covers_constants_of_inner_jaxprs(run):
    def compute_outline(payoffs):
        model = jaxrisk.load("fault_cases.py:closed_over_array", payoffs=payoffs)
        return _describe_code(jaxrisk.score().on(model.problem), model)

    assert compute_outline((1.0, 2.0)) == compute_outline((1.0, 2.0)) != compute_outline((1.0, 3.0))
