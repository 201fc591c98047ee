"""`solve` on simulators."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrisk
from jaxrisk.algorithms import pathwise
from jaxrisk.evaluation.evaluate import validate_policy
from jaxrisk.solvers.cloning import clone_policy

pytestmark = pytest.mark.trains

KEY = jax.random.key(0)
LINEAR = jaxrisk.MLP(layers=0)


def make_problem(compute_reward, reset=lambda key: 0.0):
    return jaxrisk.simulator(
        reset,
        lambda state, action, key: (state, compute_reward(state, action, key), True),
        actions=jaxrisk.Box(0.0, 2.0),
        horizon=1,
        network=LINEAR,
        standardize=False,
    )


def test_solve_rejects_biased_pathwise_gradient():
    # The derivative is always 1, but the reward drops by 3 beyond a threshold that is N(1, 0.1²).
    problem = make_problem(lambda s, a, key: a - 3 * (a > 1 + 0.1 * jax.random.normal(key)))
    solution = jaxrisk.solve(problem, seeds=1, transitions=2e5)
    # The optimum is 0.7772 − 3 Φ(−2.228) = 0.7384. The pathwise policy gets −1.
    assert solution.stats[:3] == ("ppo", 2, 0)
    assert solution.mean == pytest.approx(0.7384, abs=0.03)
    assert solution.policy(0.0, KEY) == solution.policy(0.0, jax.random.key(1))


def test_solve_with_ppo_on_table_finds_tail_optimum():
    solution = jaxrisk.solve(
        jaxrisk.load("gamble"), maximize="cvar", tail=0.5, algorithm="ppo", seeds=1, transitions=1e5
    )
    assert solution.objective == pytest.approx(1, abs=0.02)


def test_solve_ends_just_inside_variance_bound():
    problem = make_problem(lambda state, action, key: action * (1 + jax.random.normal(key)))
    solution = jaxrisk.solve(problem, max_variance=0.25, algorithm="pathwise", transitions=3e5)
    # The variance is the square of the action, and the mean is the action.
    assert solution.feasible
    assert 0.49 < solution.policy(0.0, KEY) <= 0.5
    assert solution.neutral_mean == pytest.approx(2, abs=0.05)


def test_solve_starts_from_initial_policy_and_returns_it_if_training_is_worse():
    def follow_state(state, key):
        return 1 + jnp.tanh(state)

    problem = make_problem(lambda s, a, key: -abs(a - follow_state(s, key)), jax.random.normal)
    learner = pathwise(noise=0.0, env_count=64).on(problem)
    initial_policy = validate_policy(jaxrisk.Model.from_problem(problem), follow_state)
    params = clone_policy(learner, problem, initial_policy, KEY)._replace(noise=0.0)
    clone = jaxrisk.policy_of(learner, problem, params, aim=(0.0, 1.0))
    assert clone(0.5, KEY) == pytest.approx(1 + np.tanh(0.5), abs=0.01)

    solution = jaxrisk.solve(
        problem, algorithm=learner, seeds=1, transitions=640, initial_policy=follow_state
    )
    assert solution.params is None
    assert solution.mean == pytest.approx(0, abs=1e-6)
    assert solution.policy(np.float32(0.5), KEY) == follow_state(np.float32(0.5), KEY)
