"""The adapters for Gymnasium and gymnax."""

import dataclasses

import jax
import numpy as np
import pytest
from jax_helpers import jit_unoptimized

import jaxrisk
from jaxrisk.planning.optimum import compute_risk_neutral_optimum


@pytest.mark.parametrize(
    ("name", "optimal_mean"),
    [
        ("FrozenLake", 0.542026),
        ("FrozenLake8x8", 0.414640),
        ("Taxi", 6.327464),
        ("CliffWalking", -12.247898),
    ],
)
def test_gym_table_has_known_optimal_mean(name, optimal_mean):
    problem = jaxrisk.load(f"gym/{name}", discount=0.99).problem
    moments = jaxrisk.evaluate(problem, compute_risk_neutral_optimum(problem).probabilities)
    assert moments.mean == pytest.approx(optimal_mean, abs=1e-6)


@pytest.mark.parametrize(
    ("name", "message"), [("CartPol", "CartPole"), ("FrozenLak", "FrozenLake")]
)
def test_load_suggests_name_for_unknown_gym_environment(name, message):
    with pytest.raises(jaxrisk.InputError, match=message):
        jaxrisk.load(f"gym/{name}", discount=0.99)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_from_gymnax_uses_time_limit_as_horizon_only_without_discount():
    gymnax = pytest.importorskip("gymnax")
    environment, params = gymnax.make("CartPole-v1")
    params = dataclasses.replace(params, max_steps_in_episode=3)
    assert jaxrisk.from_gymnax(environment, params).horizon == 3
    problem = jaxrisk.from_gymnax(environment, params, discount=0.5)
    assert problem.horizon is None

    key = jax.random.key(0)
    step = jit_unoptimized(problem.step)
    state = jax.tree.map(lambda leaf: leaf[0], problem.reset(key, 1))
    step_count = 0
    terminal = False
    while not terminal:
        state, _, terminal = step(state, np.array(1), key)
        step_count += 1
    assert 7 < step_count < 12  # The pole falls long after the time limit.
