"""Tests that common misuses of the Python API raise `InputError` rather than give wrong results."""

import jax
import numpy as np
import pytest

import jaxrisk
from jaxrisk.measures import CVaR, Distribution

KEY = jax.random.key(0)
GAMBLE = jaxrisk.load("gamble")
GARNET = jaxrisk.load("garnet", states=4, actions=2, outcomes=2)
UNIFORM_POLICY = jaxrisk.TabularPolicy.from_probabilities(GARNET, np.full((4, 2), 0.5))
RELABELED_GARNET = GARNET._replace(labels=jaxrisk.Labels(list("abcd"), ["up", "down"]))
SWAPPED_ACTIONS_GARNET = RELABELED_GARNET._replace(
    labels=jaxrisk.Labels(list("abcd"), ["down", "up"])
)
TWO_POINT_DISTRIBUTION = Distribution(np.array([0.0, 4.0]), np.array([0.5, 0.5]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jaxrisk.distribution(GAMBLE, UNIFORM_POLICY), "other states"),
        (
            lambda: jaxrisk.distribution(
                SWAPPED_ACTIONS_GARNET,
                jaxrisk.TabularPolicy.from_probabilities(
                    RELABELED_GARNET, UNIFORM_POLICY.probabilities
                ),
            ),
            "other actions",
        ),
        (lambda: jaxrisk.distribution(jaxrisk.load("portfolio"), UNIFORM_POLICY), "for a table"),
        (lambda: jaxrisk.distribution(jaxrisk.load("portfolio"), seed=2**70), "seed"),
        (lambda: jaxrisk.distribution(GAMBLE).quantile(95), "probability"),
        (lambda: jaxrisk.distribution(GAMBLE).measure(CVaR(10)), "tail"),
        (lambda: CVaR(10)(TWO_POINT_DISTRIBUTION), "tail"),
        (lambda: jaxrisk.evaluate(GARNET, UNIFORM_POLICY), "probabilities"),
        (lambda: jaxrisk.probabilities_of(GARNET, np.zeros((2, 4))), r"shape \(4, 2\)"),
        (lambda: jaxrisk.exact_gradients(GARNET, np.zeros(8)), r"shape \(4, 2\)"),
        (
            lambda: jaxrisk.policy_gradient(GARNET, np.zeros((4, 2)), np.zeros(2)),
            "q must have shape",
        ),
        (lambda: jaxrisk.solve(GAMBLE, algorithm=jaxrisk.spsa), r"spsa\(\)"),
        (lambda: jaxrisk.sweep(jaxrisk.spsa, GAMBLE, seeds=1), r"spsa\(\)"),
        (lambda: jaxrisk.solve(GAMBLE, min_cvar=0, margin=0.1), "unknown setting"),
        (lambda: jaxrisk.train(jaxrisk.spsa(), GAMBLE, KEY), "model.problem"),
        (lambda: jaxrisk.with_horizon(GAMBLE, 3), "model.problem"),
        (lambda: jaxrisk.stack([GAMBLE, GAMBLE]), "model.problem"),
        (lambda: jaxrisk.with_average_reward(jaxrisk.with_horizon(GARNET.problem, 3)), "horizon"),
        (lambda: jaxrisk.policy_of(jaxrisk.spsa(), GARNET, np.zeros((3, 4, 2))), "params needs"),
        (lambda: jaxrisk.init(jaxrisk.spsa(), GARNET.problem, KEY, np.zeros(2)), "params needs"),
        (lambda: jaxrisk.with_start(jaxrisk.with_horizon(GAMBLE.problem, 3), 1), "before"),
        (lambda: UNIFORM_POLICY.save("policy.csv.gz"), "must end in .csv"),
        (
            lambda: jaxrisk.sweep(
                "spsa", GAMBLE, seeds=1, settings={"policy": {"actor.reach": [1]}}
            ),
            "another name",
        ),
    ],
)
def test_invalid_argument_raises_input_error(call, message):
    with pytest.raises(jaxrisk.InputError, match=message):
        call()


@pytest.mark.parametrize(("objective", "message"), [("CVaR", "unknown"), ("entropic", "aversion")])
def test_sweep_with_invalid_objective_writes_no_files(tmp_path, objective, message):
    with pytest.raises(jaxrisk.InputError, match=message):
        jaxrisk.sweep(
            jaxrisk.score(risk=jaxrisk.TailGoal(objective)), GAMBLE, seeds=1, out=tmp_path
        )
    assert not list(tmp_path.iterdir())


def test_evaluate_accepts_model_or_problem():
    assert jaxrisk.evaluate(GARNET) == jaxrisk.evaluate(GARNET.problem)


def test_with_horizon_replaces_previous_horizon():
    wrapped_once = jaxrisk.with_horizon(GARNET.problem, 2)
    wrapped_twice = jaxrisk.with_horizon(jaxrisk.with_horizon(GARNET.problem, 5), 2)
    assert jaxrisk.evaluate(wrapped_twice) == jaxrisk.evaluate(wrapped_once)


def test_train_accepts_negative_infinite_initial_logits():
    params = np.array([[0, -np.inf]] * 4)
    algorithm = jaxrisk.configure(jaxrisk.score(), {"gradient.rollout_length": 8})
    state, _ = jaxrisk.train(algorithm, GARNET.problem, KEY, transitions=32, params=params)
    assert not state.diverged
    assert jaxrisk.probabilities_of(GARNET, state.params)[:, 0].min() > 0.999


def test_distribution_rejects_simulator_policy_for_other_horizon():
    portfolio = jaxrisk.load("portfolio").problem
    algorithm = jaxrisk.spsa()
    params = np.zeros(algorithm.on(portfolio).count_params(portfolio))
    policy = jaxrisk.policy_of(algorithm, portfolio, params)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(policy.weights))
    with pytest.raises(jaxrisk.InputError, match="horizon 50, and not 20"):
        jaxrisk.distribution(jaxrisk.with_horizon(portfolio, 20), policy)
