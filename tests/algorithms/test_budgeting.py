"""Tests of the settings that `Algorithm.plan` derives from the budget and the problem."""

import jax
import numpy as np
import pytest

import jaxrisk
from jaxrisk.algorithms.registry import make_algorithm
from jaxrisk.core.settings import list_settings

GAMBLE = jaxrisk.load("gamble").problem


@pytest.mark.parametrize("name", ["spsa", "score", "score-probing", "tamar", "cvar-ac", "exact"])
def test_plan_fills_budget_and_is_idempotent(name):
    for budget in np.exp(np.random.default_rng(0).uniform(10, 22, 6)).astype(int):
        planned = make_algorithm(name).plan(GAMBLE, int(budget))
        iterations = planned.planned_iterations
        assert planned.count_transitions(iterations) <= budget
        assert planned.count_transitions(iterations + 1) > budget
        assert list(list_settings(planned.plan(GAMBLE, int(budget)))) == list(
            list_settings(planned)
        )


def test_plan_lengthens_rollouts_with_budget_and_size():
    def get_length(problem, budget):
        return jaxrisk.score().plan(problem, budget).gradient.rollout_length

    large_table = jaxrisk.load("garnet", states=2048).problem
    assert get_length(GAMBLE, 100_000) == get_length(large_table, 100_000) == 1024
    assert get_length(GAMBLE, 4_000_000) < get_length(large_table, 4_000_000) == 2048 * 4 / 2
    assert get_length(GAMBLE, 4_000_000) < get_length(GAMBLE, 40_000_000)


def test_plan_keeps_explicit_settings():
    settings = {
        "gradient.rollout_length": 100,
        "multiplier.warm_up": 7.0,
        "actor.memory": 0.5,
        "actor.decay": 0.0,
        "validation.enabled": False,
    }
    planned = jaxrisk.configure(jaxrisk.spsa(), settings).plan(GAMBLE, 40_000_000)
    assert {
        setting.name: setting.value for setting in list_settings(planned)
    }.items() >= settings.items()


def test_plan_does_not_depend_on_tracing():
    def count_iterations(algorithm, problem):
        return algorithm.plan(problem, 16_000_000).planned_iterations

    problem = jaxrisk.load("garnet", discount=0.999).problem
    algorithm = jaxrisk.score(1.0)
    assert jax.jit(count_iterations)(algorithm, problem) == count_iterations(algorithm, problem)


@pytest.mark.parametrize("name", ["spsa", "score", "score-probing", "cvar-ac"])
def test_count_transitions_covers_all_sampled_outcomes(name, monkeypatch):
    algorithm = make_algorithm(name).plan(GAMBLE, 16_000_000)
    state = jax.eval_shape(algorithm.init, GAMBLE, jax.random.key(0))
    sample_noise = jaxrisk.TabularMDP.noise
    noise_counts = []

    def record_noise(problem, key, count):
        noise_counts.append(count)
        return sample_noise(problem, key, count)

    monkeypatch.setattr(jaxrisk.TabularMDP, "noise", record_noise)
    jax.eval_shape(algorithm.step, GAMBLE, state)
    # Parallel rollouts share their noise.
    expected = sum(noise_counts) * algorithm.gradient.parallel_rollout_count
    assert algorithm.count_transitions(2) - algorithm.count_transitions(1) == expected
