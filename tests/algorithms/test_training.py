"""Tests of the training loop: its transition budget, its history and its compilation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from example_models import make_random_mdp
from jax_helpers import jit_unoptimized

import jaxrisk
from jaxrisk.algorithms import training

KEY = jax.random.key(0)


@pytest.mark.parametrize("budget", [8192, 15_359, 15_360, 4e6])
def test_plan_run_returns_maximum_iterations_within_budget(budget):
    pilot_transitions = 1024
    iteration_transitions = 7 * 1024
    _, iteration_count = training.plan_run(jaxrisk.spsa(), jaxrisk.load("gamble").problem, budget)
    transitions = pilot_transitions + iteration_count * iteration_transitions
    assert transitions <= budget < transitions + iteration_transitions


def test_train_records_evenly_spaced_iterations_including_last():
    algorithm = jaxrisk.configure(jaxrisk.spsa(1), {"gradient.rollout_length": 8})
    problem = jaxrisk.load("gamble").problem
    iteration_count = 100
    transitions = algorithm.count_transitions(iteration_count)
    planned = algorithm.plan(problem, transitions)
    assert planned.planned_iterations == iteration_count

    @jit_unoptimized
    def record_every_iteration(key):
        def run_iteration(state, _):
            return jaxrisk.step(planned, problem, state)

        initial_state = jaxrisk.init(planned, problem, key)
        return jax.lax.scan(run_iteration, initial_state, length=iteration_count)[1]

    record_points = np.array(training.list_record_points(iteration_count))
    assert len(record_points) == 64
    assert record_points[-1] == iteration_count
    assert set(np.diff(record_points)) == {1, 2}

    full_history = record_every_iteration(KEY)
    _, history = jaxrisk.train(algorithm, problem, KEY, transitions)
    np.testing.assert_allclose(history.mean, full_history.mean[record_points - 1], rtol=1e-4)


def test_train_compiles_once_for_all_scalar_types():
    changes = {"gradient.rollout_length": 32, "gradient.directions": 1}
    base = jaxrisk.configure(jaxrisk.spsa(), changes)
    mdp = make_random_mdp(0)
    cache_sizes = set()
    for bound in (2, 2.5, np.float64(3), jnp.float32(4)):
        algorithm = jaxrisk.Algorithm(jaxrisk.VarianceLimit(bound), base.gradient, base.critic)
        jaxrisk.train(algorithm, mdp, KEY, base.count_transitions(5))
        cache_sizes.add(training._train._cache_size())
    assert len(cache_sizes) == 1
