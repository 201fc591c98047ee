"""Tests of `compute_risk_neutral_optimum`."""

import itertools

import numpy as np
import pytest
from example_models import make_random_outcomes
from reference import solve_raw_moments

import jaxrisk
from jaxrisk.planning.optimum import compute_risk_neutral_optimum


def compute_optimal_mean(problem):
    """Return the mean of the optimal policy, after checking that its upper bound is tight."""
    policy, upper_bound = compute_risk_neutral_optimum(problem)
    mean = jaxrisk.evaluate(problem, policy).mean
    assert upper_bound == pytest.approx(mean, rel=1e-9)
    return mean


@pytest.mark.parametrize("discount", [0.5, 1])
def test_optimum_matches_enumeration_of_deterministic_policies(discount):
    columns = make_random_outcomes(0, states=5)
    mdp = jaxrisk.from_outcomes(**columns, discount=discount)
    policies = itertools.product(*map(np.flatnonzero, mdp.action_mask))
    expected = max(
        solve_raw_moments(columns, np.eye(3)[list(actions)], discount)[0][0] for actions in policies
    )
    assert compute_optimal_mean(mdp) == pytest.approx(expected, rel=1e-12)


def test_optimum_depends_on_time_with_horizon():
    # Action 0 has reward 1. Action 1 has reward 0, followed by 3 in the next step.
    mdp = jaxrisk.from_outcomes([0, 0, 1], [0, 1, 0], [0, 1, 0], 1, [1, 0, 3], discount=1)
    assert compute_optimal_mean(jaxrisk.with_horizon(mdp, 5)) == 7


@pytest.mark.parametrize(("exit_reward", "expected"), [(-1, 0), (1, 1)])
def test_optimum_idles_only_if_exit_reward_is_negative(exit_reward, expected):
    idle_or_leave = jaxrisk.from_outcomes(0, [0, 1], [0, 1], 1, [0, exit_reward], discount=1)
    assert compute_optimal_mean(idle_or_leave) == expected


def test_optimum_does_not_treat_noisy_cycle_as_idle():
    noisy = jaxrisk.from_outcomes(0, [0, 1], [0, 1], 1, [0, 1], reward_noise=[1, 0], discount=1)
    # The cycle has a gain of exactly 0, so the upper bound need not be tight.
    policy, upper_bound = compute_risk_neutral_optimum(noisy)
    assert jaxrisk.evaluate(noisy, policy).mean == 1
    assert upper_bound >= 1


def test_optimum_is_none_with_positive_cycle_off_greedy_path():
    mdp = jaxrisk.from_outcomes([0, 0, 1, 1], [0, 1] * 2, [2, 1, 1, 2], 1, [5, 0, 1, 0], discount=1)
    assert compute_risk_neutral_optimum(mdp) is None
    with pytest.raises(jaxrisk.InputError, match="no bound"):
        jaxrisk.solve(mdp)


@pytest.mark.parametrize("states", [6, 40])
def test_optimum_reaches_distant_reward_in_river_swim(states):
    state = np.arange(states)
    upstream = np.minimum(state + 1, states - 1)
    downstream = np.maximum(state - 1, 0)
    river = jaxrisk.from_outcomes(
        np.tile(state, 4),
        np.repeat([0, 1, 1, 1], states),
        np.concatenate([downstream, upstream, state, downstream]),
        np.repeat([1, 0.35, 0.6, 0.05], states),
        np.concatenate([0.005 * (state == 0), *[state == states - 1] * 3]),
        discount=1,
    )
    # Under the optimal policy, a state is seven times as likely as its downstream neighbor.
    assert compute_optimal_mean(jaxrisk.with_average_reward(river)) == pytest.approx(
        6 / 7 / (1 - 7.0**-states)
    )


def test_optimum_maximizes_average_reward():
    assert compute_optimal_mean(jaxrisk.load("access-control").problem) == pytest.approx(
        2.747642, abs=1e-6
    )
    # The transition with reward 99 leads to the recurrent class with the lower gain.
    multichain = jaxrisk.from_outcomes(
        [0, 0, 1, 2], [0, 1, 0, 0], [1, 2, 1, 2], 1, [99, 0, 1, 2], discount=1
    )
    assert compute_optimal_mean(jaxrisk.with_average_reward(multichain)) == pytest.approx(2)


def test_optimum_resolves_small_rewards_despite_large_penalty():
    state = [0, 0, 0, 1]
    action = [0, 1, 2, 0]
    next_state = [0, 1, 0, 1]
    reward = [1, 0, -1e12, 2]
    problem = jaxrisk.from_outcomes(state, action, next_state, 1, reward, discount=0.9)
    assert jaxrisk.solve(problem).mean == pytest.approx(18)
