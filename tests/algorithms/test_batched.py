"""The gradients, the critic and the bookkeeping of `ppo` and `pathwise`."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from example_models import GAMBLE_OPTIMAL_PROBABILITY
from jax_helpers import jit_unoptimized

import jaxrisk
from jaxrisk.algorithms import pathwise, ppo
from jaxrisk.algorithms.batched.advantages import subtract_group_baseline
from jaxrisk.algorithms.batched.utility import ReturnBuffer, build_utilities, compute_statistics
from jaxrisk.algorithms.quantile_tracker import temper_aversion
from jaxrisk.critics.gaussian import TargetScale, update_target_scale
from jaxrisk.measures import CVaR, Distribution, Entropic, Mean, Semivariance

KEY = jax.random.key(0)
UNBOUNDED = jaxrisk.Box(-np.inf, np.inf)
CONSTANT_NETWORK = jaxrisk.Network(lambda key, inputs: 0.5, lambda weight, inputs: weight)


def step_growth(wealth, stake, key):
    """Add `stake` to the wealth, which is the reward. The episode ends once it exceeds 2.2."""
    return wealth + stake, wealth + stake, wealth + stake > 2.2


@pytest.mark.parametrize(
    "objective",
    [
        jaxrisk.VarianceLimit(1.0),
        jaxrisk.SharpeRatio(1.0, risk_free=-1.0),
        jaxrisk.LeastVariance(0.5),
        jaxrisk.Objective(Entropic(0.7), [jaxrisk.Constraint(Semivariance(), 0.5)]),
        jaxrisk.Objective(Mean(), [jaxrisk.Constraint(CVaR(0.3), 0.0)]),
    ],
)
def test_utility_is_proportional_to_derivative_of_lagrangian(objective):
    values = np.random.default_rng(0).normal(size=7)
    probabilities = np.full(7, 1 / 7)
    returns = Distribution(values, probabilities)
    multiplier = np.full(np.shape(objective.multiplier_unit), 0.8)
    units = objective.compute_units(returns.std)

    def compute_lagrangian(probabilities):
        statistics = compute_statistics(objective, Distribution(values, probabilities))
        if objective.augments_state:
            return statistics.signed_measures / units @ [1, 0.8]
        return objective.compute_lagrangian(multiplier, statistics)

    # Move a little probability from all returns to each one in turn.
    mixtures = probabilities + 1e-6 * (np.eye(7) - probabilities)
    expected = list(map(compute_lagrangian, mixtures))
    utility = jit_unoptimized(
        lambda: build_utilities(
            objective, [returns], compute_statistics(objective, returns), multiplier, 1.0
        )[0](values)
    )()
    assert np.corrcoef(utility, expected)[0, 1] > 0.9999


def test_return_buffer_keeps_latest_complete_returns_and_discounts_old_ones():
    @jit_unoptimized
    def build_distribution():
        buffer = ReturnBuffer.create(1, 4).add(
            jnp.arange(3.0)[None], np.array([True, False, True]), 0
        )
        return buffer.add(10 + jnp.arange(3.0)[None], np.ones(3, bool), 2).list_distributions(2)[0]

    # 0 is overwritten, 1 is incomplete, and 2 has half the weight of the others.
    assert build_distribution().mean == pytest.approx((2 / 2 + 10 + 11 + 12) / 3.5)


def test_group_baseline_removes_shared_noise_without_bias():
    rng = np.random.default_rng(0)
    action_effect = rng.normal(size=(50, 4, 100))
    advantages = action_effect + 10 * rng.normal(size=(50, 1, 100))
    result = np.asarray(subtract_group_baseline(advantages.reshape(50, 400), 4)).ravel()
    assert result.var() < 1.5
    products = result * action_effect.ravel()
    assert products.mean() == pytest.approx(1, abs=4 * products.std() / len(products) ** 0.5)


def test_target_scale_update_preserves_predictions():
    problem = jaxrisk.load("gamble").problem
    critic = jaxrisk.GaussianCritic()

    @jit_unoptimized
    def predict_before_and_after():
        weights = optax.tree.random_like(KEY, critic.init(problem, KEY))
        scale = TargetScale(3.0, 2.0, 5.0)
        targets = jaxrisk.Moments(jnp.array([40.0, 90.0]), jnp.array([300.0, 700.0]))
        pairs = [(weights, scale), update_target_scale(weights, scale, targets)]
        return [(critic.predict(problem, *pair, jnp.arange(2)).moments, pair[1]) for pair in pairs]

    (before, _), (after, scale) = predict_before_and_after()
    assert scale.offset > 9
    np.testing.assert_allclose(after, before, rtol=1e-4)


@pytest.mark.parametrize("segment_length", [2, 64])
def test_pathwise_gradient_is_exact_and_stops_at_termination(segment_length):
    problem = jaxrisk.simulator(
        lambda key: 0.0, step_growth, actions=UNBOUNDED, discount=0.5, standardize=False
    )
    learner = pathwise(
        policy=CONSTANT_NETWORK,
        optimizer=optax.sgd(1.0),
        env_count=2,
        segment_length=segment_length,
    )
    state, info = jit_unoptimized(
        lambda: jaxrisk.step(learner, problem, jaxrisk.init(learner, problem, KEY))
    )()
    # The rewards are 0.5 t for t = 1, ..., 5.
    slope = sum(0.5 ** (time - 1) * time for time in range(1, 6))
    assert info.mean == pytest.approx(0.5 * slope)
    # A constant return is normalized by 1 plus its magnitude.
    assert state.params.network == pytest.approx(0.5 + slope / (1 + 0.5 * slope), rel=1e-4)


def test_pathwise_memory_does_not_grow_with_horizon():
    def measure_memory(horizon):
        problem = jaxrisk.simulator(
            lambda key: 0.0, step_growth, actions=UNBOUNDED, horizon=64, standardize=False
        )
        problem = jaxrisk.with_horizon(problem, horizon)
        learner = pathwise(env_count=16)
        state = jax.eval_shape(jaxrisk.init, learner, problem, KEY)
        compiled = jit_unoptimized(jaxrisk.step).lower(learner, problem, state).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    # Storing only the two hidden layers of every step would take 64 times as much.
    assert measure_memory(4096) < 4096 * 16 * 64 * 4 / 8


@pytest.mark.parametrize(
    ("learner", "step", "actions", "message"),
    [
        (pathwise(), step_growth, 2, "actions are a Box"),
        (
            pathwise(),
            lambda s, a, k: (jax.lax.while_loop(lambda x: x < 1, lambda x: x + a + 1, s), s, True),
            jaxrisk.Box(0, 1),
            "differentiating the simulator",
        ),
        (ppo(noise=0.0), step_growth, 2, "noise must be positive"),
        (ppo(env_count=6, group_size=4), step_growth, 2, "multiple of group_size"),
        (ppo(policy=jaxrisk.NetworkPolicy()), step_growth, 2, "must be a network"),
        (ppo(critic=3), step_growth, 2, "must be an MLP"),
    ],
)
def test_batched_learner_rejects_unsupported_input(learner, step, actions, message):
    problem = jaxrisk.simulator(
        lambda key: 0.0, step, actions=actions, horizon=2, standardize=False
    )
    with pytest.raises(jaxrisk.InputError, match=message):
        jaxrisk.train(learner, problem, KEY)


def test_run_with_nan_gradient_is_marked_diverged_and_keeps_finite_policy():
    problem = jaxrisk.simulator(
        lambda key: 0.0,
        lambda s, a, k: (s, jnp.sqrt(a**2), True),
        actions=jaxrisk.Box(-1, 1),
        horizon=1,
        standardize=False,
    )
    learner = pathwise(policy=jaxrisk.MLP(0), env_count=2)
    state, _ = jaxrisk.train(learner, problem, KEY, 4)
    assert state.diverged
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state.params))


def test_aversion_is_tempered_only_while_few_returns_dominate():
    objective = jaxrisk.Objective(Entropic(1.0))
    normal = np.random.default_rng(0).normal(size=4096)
    aversions = [
        temper_aversion(objective, Distribution.from_samples(std * normal)).measure.aversion
        for std in (1, 32)
    ]
    # For a Gaussian, the effective fraction is exp(−β² σ²), which is 0.37 at β σ = 1.
    assert aversions == [1, 1 / 32]


@pytest.mark.trains
def test_ppo_solves_gamble_under_variance_constraint():
    results = jaxrisk.sweep(ppo(2.0), jaxrisk.load("gamble"), seeds=4, transitions=2e6)
    risky_probabilities = jax.nn.softmax(results["policy"].to_numpy()[:, 0])[:, 1]
    assert results["feasible"].all()
    np.testing.assert_allclose(risky_probabilities, GAMBLE_OPTIMAL_PROBABILITY, atol=0.05)


@pytest.mark.trains
def test_ppo_bootstraps_at_time_limit_and_sweep_reports_undiscounted_return(tmp_path):
    def step(state, actions, key):
        """Pay 1 per step unless both actions are 1, which pays 5 and terminates."""
        quits = actions.all()
        return state, jnp.where(quits, 5.0, 1.0), quits

    # Staying is worth 10. If the time limit ended the return, it would be worth only 2.71.
    problem = jaxrisk.simulator(
        lambda key: 0.0, step, actions=jaxrisk.Choices(2, (2,)), discount=0.9, time_limit=3
    )
    learner = ppo(policy=jaxrisk.MLP(0), critic=jaxrisk.MLP(0))
    results = jaxrisk.sweep(learner, problem, seeds=2, transitions=1e5, out=tmp_path)
    np.testing.assert_allclose(results["mean"], 10, rtol=1e-3)
    np.testing.assert_allclose(results["episode_return"], 3)

    # The stored vector restores a policy that is deterministic, since that one was no worse.
    policy = jaxrisk.policy_of(learner, problem, results["policy"].to_numpy()[0])
    assert policy.params.noise == 0
    assert not policy(0.0, KEY).all()
    other = dataclasses.replace(problem, time_limit=4)
    with pytest.raises(jaxrisk.InputError, match="different experiment"):
        jaxrisk.sweep(learner, other, seeds=2, transitions=1e5, out=tmp_path)
