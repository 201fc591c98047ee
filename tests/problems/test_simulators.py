"""Problems that `jaxrisk.simulator` builds from a user's functions."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from assertions import assert_gradient_close, assert_lowers_for_cuda, assert_mean_close
from jax_helpers import jit_unoptimized

import jaxrisk
from jaxrisk import rollout
from jaxrisk.algorithms.registry import ALGORITHMS, make_algorithm
from jaxrisk.io.config import read_config
from jaxrisk.sweeps.config import build_grid
from jaxrisk.sweeps.fingerprint import hash_experiment

KEY = jax.random.key(0)
STORED_POLICY_PATH = Path(__file__).parents[1] / "data" / "controller-format-1.npz"
MODULE_TEMPLATE = """import jaxrisk
def make(payoff=1.0):
    return jaxrisk.simulator(lambda key: 0, lambda s, a, k: (s, payoff * {}, True), actions=2)
"""


def step_bet(state, action, key):
    """Return a reward distributed as N(a, a²) for the action a."""
    return state + 1, action * (1 + jax.random.normal(key)), False


def make_betting_problem(actions=2, **options):
    return jaxrisk.simulator(lambda key: 0, step_bet, actions=actions, standardize=False, **options)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"step": lambda s, a, k: (s, 1.0)}, r"must return \(next_state, reward, done\)"),
        ({"step": lambda s, a, k: (s, jnp.ones(2), False)}, "a scalar reward"),
        (
            {"step": lambda s, a, k: (jnp.ones(3), 1.0, False)},
            r"reset returned \(\), step returned \(3,\)",
        ),
        (
            {"step": lambda s, a, k: (s, 1.0 if a else 0.0, False)},
            r"step failed at .*py, line \d+: Tracer",
        ),
        ({"step": lambda s, a, k: (s, jnp.log(a), False)}, "a reward that is not finite"),
        ({"reset": lambda: 0}, "reset failed"),
        ({"reset": lambda key: key}, "cannot hold a random key"),
        ({"features": lambda s: jnp.zeros(40_000)}, "40,000 features"),
        ({"noise": lambda key, count: jnp.zeros(2)}, "leading axis of length count"),
        ({"actions": 0}, "actions should be greater"),
        ({"actions": jaxrisk.Box(1, 0)}, "low below high"),
        ({"discount": 1.5}, "discount should be less"),
    ],
)
def test_simulator_rejects_invalid_arguments(overrides, message):
    valid = {"reset": lambda key: 0, "step": step_bet, "actions": 2}
    with pytest.raises(jaxrisk.InputError, match=message):
        jaxrisk.simulator(**valid | overrides)


def test_simulator_promotes_integer_initial_state_to_float():
    def halve_state(state, action, key):
        return {"x": state["x"] / 2}, state["x"], False

    problem = jaxrisk.simulator(
        lambda key: {"x": 1}, halve_state, actions=1, horizon=3, standardize=False
    )
    assert jaxrisk.distribution(problem).distribution.mean == pytest.approx(1.75)


def test_distribution_and_sweep_reject_non_terminating_episodes(monkeypatch):
    monkeypatch.setattr(rollout.sampling, "MAX_EPISODE_STEPS", 50)
    problem = jaxrisk.simulator(lambda key: 0, lambda s, a, k: (s, 1, False), actions=2)
    message = "give a lower discount or a horizon"
    with pytest.raises(jaxrisk.InputError, match=message):
        jaxrisk.distribution(problem)
    with pytest.raises(jaxrisk.InputError, match=message):
        jaxrisk.sweep("score", problem, seeds=1)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_algorithm_supports_simulator_or_raises_input_error(name):
    algorithm = make_algorithm(name)
    # The length of the name divides the algorithms arbitrarily between the two action spaces.
    actions = jaxrisk.Box(np.zeros(()), 1.0) if len(name) % 2 or name == "pathwise" else 3
    problem = make_betting_problem(actions, discount=0.5)
    if algorithm.average:
        problem = jaxrisk.with_average_reward(problem)

    def run_iteration(key):
        return jaxrisk.step(algorithm, problem, jaxrisk.init(algorithm, problem, key))

    if name in ("exact", "pifa", "score-probing"):
        with pytest.raises(jaxrisk.InputError, match=r"model|numbered states"):
            jax.eval_shape(run_iteration, KEY)
    else:
        assert_lowers_for_cuda(jax.jit(run_iteration), KEY)


def test_score_gradient_of_gaussian_pytree_policy_is_unbiased_with_untrained_critic():
    network = jaxrisk.Network(
        lambda key, observation: {"stake": [jnp.full((), 0.7)]},
        lambda weights, observation: weights["stake"][0],
        scale=1.0,
    )
    problem = make_betting_problem(jaxrisk.Box(-np.inf, np.inf), horizon=2, network=network)
    settings = {"gradient.decay": 1.0, "critic.step.scale": 0.0, "gradient.rollout_length": 256}
    algorithm = jaxrisk.configure(jaxrisk.score().on(problem), settings)

    def estimate_jacobian(key):
        state = jaxrisk.init(algorithm, problem, key)
        _, estimate = algorithm.gradient.estimate(
            problem,
            algorithm.policy,
            algorithm.critic,
            state.params,
            state.estimator,
            jax.random.fold_in(key, 1),
            0,
        )
        return estimate.jacobian

    keys = jax.random.split(KEY, 400)
    jacobians = jit_unoptimized(lambda keys: jax.lax.map(estimate_jacobian, keys))(keys)
    # For a ~ N(m, s²), a step has mean m and variance m² + 2s². The parameters are m and log s.
    assert_gradient_close(np.asarray(jacobians.mean)[:, None], np.array([2, 0]))
    assert_gradient_close(np.asarray(jacobians.variance)[:, None], np.array([4 * 0.7, 8 * 0.25]))


def test_load_policy_reads_network_policy_in_format_1():
    policy = jaxrisk.load_policy(STORED_POLICY_PATH, make_betting_problem(horizon=4))
    actions = jit_unoptimized(jax.vmap(lambda key: policy(0, key, 1, 2.0)))(
        jax.random.split(KEY, 4000)
    )
    assert_mean_close(actions, 1 / (1 + np.exp(-1)))


def test_load_policy_reads_normalized_policy_in_format_2():
    problem = make_betting_problem(jaxrisk.Box(0.0, 2.0), horizon=4)
    policy = jaxrisk.load_policy(STORED_POLICY_PATH.with_name("normalized-format-2.npz"), problem)
    # The file's linear network has the weights (1, 0), and normalizes the state 3 to 2 (3 − 1) / 4.
    assert policy(3, KEY) == pytest.approx(1 + np.tanh(1 / np.sqrt(2) - 0.25))


@pytest.mark.parametrize(
    ("make_problem", "message"),
    [
        (lambda: make_betting_problem(horizon=5), "horizon 4, and not 5"),
        (lambda: make_betting_problem(3, horizon=4), "do not fit this simulator's actions"),
        (lambda: jaxrisk.load("gamble"), "policy for a simulator"),
    ],
)
def test_load_policy_rejects_incompatible_problem(make_problem, message):
    with pytest.raises(jaxrisk.InputError, match=message):
        jaxrisk.load_policy(STORED_POLICY_PATH, make_problem())


def test_experiment_hash_depends_on_code_of_module_beside_config(write):
    def hash_module(name, reward_expression):
        write(MODULE_TEMPLATE.format(reward_expression), f"{name}.py")
        config_path = write(f'problem.name = "{name}:make"\nproblem.payoff = 2', "config.toml")
        return hash_experiment(build_grid(read_config(str(config_path))))

    original_hash = hash_module("original", "a")
    assert hash_module("identical", "a") == original_hash
    assert hash_module("edited", "a * a") != original_hash


def test_evaluate_command_loads_simulator_from_python_file(write, cli):
    path = write(MODULE_TEMPLATE.format("a * a"), "user_simulator.py")
    report = cli("evaluate", f"{path}:make", "--set", "payoff=6", "--json").json
    assert report["mean_interval"][0] < 3 < report["mean_interval"][1]
    for source, message in [
        (f"{path}:nothing", "no attribute 'nothing'"),
        ("json:loads", "failed"),
    ]:
        status, _, stderr = cli("evaluate", source)
        assert status == 2
        assert message in stderr
