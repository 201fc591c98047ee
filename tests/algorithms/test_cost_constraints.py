import jax
import numpy as np
import pytest
from assertions import assert_mean_close
from cost_cases import LQ_OPTIMA, make_lq_problem

import jaxrisk

pytestmark = pytest.mark.trains


def make_two_cost_problem():
    """Return a bandit whose optimum under both bounds of 0.4 is (0.2, 0.4, 0.4), with mean 2."""
    costs = {"fuel": [0, 1, 0], "wear": [0, 0, 1]}
    return jaxrisk.from_outcomes(0, [0, 1, 2], 1, 1, [0, 2, 3], discount=1, costs=costs)


@pytest.mark.parametrize("name", ["score", "spsa", "ppo"])
def test_run_ends_near_optimum_of_two_cost_constraints(name):
    problem = make_two_cost_problem()
    learner = getattr(jaxrisk.algorithms, name)(max_cost={"fuel": 0.4, "wear": 0.4})
    state, _ = jaxrisk.train(learner, problem, jax.random.key(0), transitions=2_000_000)
    policy = jaxrisk.policy_of(learner, problem, state.params, state.aim)
    np.testing.assert_allclose(policy.probabilities[0], [0.2, 0.4, 0.4], atol=0.06)


def test_cost_cvar_is_confirmed_by_independent_simulation():
    solution = jaxrisk.solve(
        make_lq_problem(), max_cost_cvar=1.5, algorithm="pathwise", seeds=1, transitions=5e5
    )
    assert solution.feasible
    assert solution.upper_bound is None
    assert LQ_OPTIMA[0.5] < solution.mean < LQ_OPTIMA[1.0]
    rng = np.random.default_rng(0)
    act = jax.jit(jax.vmap(solution.policy, in_axes=(0, None, None)))
    position = np.ones((16, 2000))
    effort = np.zeros_like(position)
    for time in range(10):
        force = np.reshape(act(position.ravel(), jax.random.key(0), time), position.shape)
        position = position + force + 0.5 * rng.normal(size=position.shape)
        effort += force**2
    estimate = solution.costs["effort"]["cvar"]
    assert estimate.high <= 1.5
    assert_mean_close(
        np.sort(effort)[:, -200:].mean(axis=1), estimate.value, estimate.high - estimate.low
    )
