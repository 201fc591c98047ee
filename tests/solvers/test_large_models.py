"""Tests of the methods that replace the direct ones on large models."""

from unittest import mock

import jax
import numpy as np
import pytest
from example_models import GAMBLE_OPTIMAL_PROBABILITY, RECOVERY_OUTCOMES, make_random_mdp

import jaxrisk
from jaxrisk.core.precision import call_in_float64
from jaxrisk.estimators.exact import ExactState, differentiate_moments
from jaxrisk.evaluation import atoms, sampling
from jaxrisk.planning import adjoint
from jaxrisk.planning.markov_chain import MAX_DENSE_STATES
from jaxrisk.solvers import session, size_limits
from jaxrisk.solvers.refinement import refine_policy


@pytest.mark.parametrize("state_count", [6, MAX_DENSE_STATES + 1])
def test_adjoint_gradients_match_finite_differences_after_warm_start(state_count):
    mdp = make_random_mdp(
        1, states=state_count, start=np.r_[0.5, 0.3, 0.2, np.zeros(state_count - 3)]
    )
    rng = np.random.default_rng(0)
    previous, policy = jaxrisk.probabilities_of(mdp, rng.normal(size=(2, *mdp.action_mask.shape)))
    differentiate = jax.jit(adjoint.compute_policy_gradients)
    guess = call_in_float64(adjoint.AdjointSolution.zeros, state_count)
    guess, _, _ = call_in_float64(differentiate, mdp, previous, 1e-7, guess)
    _, moments, gradients = call_in_float64(differentiate, mdp, policy, 1e-7, guess)

    np.testing.assert_allclose(moments, jaxrisk.evaluate(mdp, policy), rtol=1e-5)
    direction = previous - policy
    ahead, behind = np.transpose(
        jaxrisk.evaluate(mdp, [policy + 1e-4 * direction, policy - 1e-4 * direction])
    )
    slopes = [np.sum(gradient * direction) for gradient in gradients]
    np.testing.assert_allclose(slopes, (ahead - behind) / 2e-4, rtol=1e-3)


def test_exact_gradient_ignores_reward_free_cycle_at_discount_1():
    mdp = jaxrisk.from_outcomes([0, 0, 1], [0, 1, 0], [1, 2, 1], 1.0, [1.0, 3, 0], discount=1)
    state = call_in_float64(jax.jit(ExactState.from_mdp), mdp)
    policy = jaxrisk.probabilities_of(mdp, np.zeros(mdp.action_mask.shape))
    _, moments, gradients = call_in_float64(jax.jit(differentiate_moments), mdp, policy, state)
    np.testing.assert_allclose(moments, (2, 1))
    assert np.diff(gradients.mean[0]) == pytest.approx(2)


def make_parallel_gambles():
    """Return many copies of the gamble, of which the start selects one at random."""
    count = MAX_DENSE_STATES + 1
    return jaxrisk.from_outcomes(
        state=np.repeat(np.arange(count), 3),
        action=np.tile([0, 1, 1], count),
        next_state=count,
        probability=np.tile([1, 0.5, 0.5], count),
        reward=np.tile([1.0, 0, 4], count),
        discount=0.9,
        start=np.r_[np.full(count, 1 / count), 0],
    )


def test_refinement_reaches_constrained_optimum_from_infeasible_policy():
    mdp = make_parallel_gambles()
    risky = jaxrisk.probabilities_of(mdp, np.tile([0.0, 30.0], (len(mdp.action_mask), 1)))
    mean, variance = jaxrisk.evaluate(mdp, refine_policy(mdp, 2.0, risky)[0])
    assert variance <= 2
    assert mean == pytest.approx(1 + GAMBLE_OPTIMAL_PROBABILITY, abs=2e-4)


def test_solve_refines_short_search_on_large_model():
    solution = jaxrisk.solve(make_parallel_gambles(), max_variance=2, seeds=2, transitions=20_000)
    assert solution.feasible
    assert solution.mean == pytest.approx(1 + GAMBLE_OPTIMAL_PROBABILITY, abs=2e-4)


def test_cvar_is_solved_by_sampling_if_grid_is_too_coarse(monkeypatch):
    monkeypatch.setattr(
        atoms.AtomPropagator, "propagate", mock.Mock(side_effect=atoms.TooLargeError)
    )
    monkeypatch.setattr(sampling, "MAX_BATCHES", 32)
    mdp = jaxrisk.from_outcomes(**RECOVERY_OUTCOMES, reward_noise=1e-3, discount=1)
    solution = jaxrisk.solve(mdp, maximize="cvar", tail=0.5)
    _, low, high = solution.measures["cvar"]
    assert solution.statistics.episodes
    assert low - (high - low) < 7.5 < high + (high - low) < 8


@pytest.mark.parametrize("settings", [{"maximize": "cvar"}, {"maximize": "evar"}, {"min_cvar": 0}])
def test_model_that_exceeds_memory_is_refused_before_any_work(settings, monkeypatch):
    monkeypatch.setattr(size_limits, "get_host_memory", lambda: 2**17)
    monkeypatch.setattr(session, "prepare_table", None)
    with pytest.raises(jaxrisk.InputError, match=r"too large.*would need .* GiB of memory"):
        jaxrisk.solve(jaxrisk.load("garnet"), **settings)


def test_size_limit_counts_only_reachable_states(monkeypatch):
    monkeypatch.setattr(size_limits, "MAX_OUTCOME_STEPS", 1000)
    gambles = make_parallel_gambles()
    objective = jaxrisk.TailGoal()
    single = jaxrisk.with_start(gambles, 0)
    size_limits.check_tail_problem_size(jaxrisk.Model.from_problem(single), objective)
    with pytest.raises(jaxrisk.InputError, match="outcomes × steps, and the limit is 1000"):
        size_limits.check_tail_problem_size(jaxrisk.Model.from_problem(gambles), objective)
