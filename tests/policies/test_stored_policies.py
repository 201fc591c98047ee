"""Trained policies that are loaded from files and then called under `jax.jit`."""

from pathlib import Path

import jax
import numpy as np
import pytest

import jaxrisk
from jaxrisk.measures import CVaR

pytestmark = pytest.mark.trains

KEY = jax.random.key(0)
SAMPLE_SIZE = 20_000


def test_tabular_policy_survives_save_and_load_and_runs_under_jit(tmp_path):
    model = jaxrisk.load("gridworld", horizon=6)
    state_count = 18
    optimal = jaxrisk.solve(model).policy.probabilities
    uniform = jaxrisk.probabilities_of(model.problem, np.zeros((6 * state_count, 3)))
    probabilities = 0.5 * optimal + 0.5 * uniform
    jaxrisk.TabularPolicy.from_probabilities(model, probabilities).save(tmp_path / "policy.csv")
    policy = jaxrisk.load_policy(tmp_path / "policy.csv", model)

    states = np.zeros(SAMPLE_SIZE, int)
    for time in (0, 5):
        actions = jax.jit(policy)(states, KEY, time)
        frequencies = np.bincount(actions, minlength=3) / SAMPLE_SIZE
        np.testing.assert_allclose(frequencies, probabilities[state_count * time], atol=0.015)
    # The policy can also be a traced argument.
    assert (jax.jit(lambda policy: policy(states, KEY, 5))(policy) == actions).all()


def test_mixture_policy_loads_from_format_1_and_samples_components_by_weight():
    gamble = jaxrisk.load("gamble")
    policy = jaxrisk.load_policy(Path(__file__).parents[1] / "data/adaptive-format-1.npz", gamble)
    assert jaxrisk.distribution(gamble, policy).measure(CVaR(0.5)).value == pytest.approx(0.4)
    sample_actions = jax.jit(jax.vmap(lambda key: policy.for_episode(key)(0, key)))
    actions = sample_actions(jax.random.split(KEY, SAMPLE_SIZE))
    assert actions.mean() == pytest.approx(0.6, abs=0.016)
    with pytest.raises(jaxrisk.InputError, match="for_episode"):
        policy(0, KEY)
