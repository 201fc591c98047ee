"""Tests of exact evaluation and learnability checks for the average reward."""

import jax
import numpy as np
import pytest
from reference import softmax
from scipy import optimize

import jaxrisk
from jaxrisk.planning.learnability import check_learnable
from jaxrisk.planning.markov_chain import MAX_DENSE_STATES


def make_average_mdp(*columns, **options):
    return jaxrisk.with_average_reward(jaxrisk.from_outcomes(*columns, discount=1, **options))


@pytest.mark.parametrize("states", [6, MAX_DENSE_STATES + 1])
def test_evaluate_and_action_values_match_matrix_powers(states):
    mdp = jaxrisk.load("garnet", states=states, outcomes=3, average=True).problem
    policy = softmax(np.random.default_rng(0).normal(size=(states, 4)))
    transitions = np.zeros((states * 4, states))
    np.add.at(transitions, (mdp.pair, mdp.next_state), mdp.probability)
    transitions = transitions.reshape(states, 4, states)
    reward, squared_reward = (
        np.bincount(mdp.pair, mdp.probability * outcome_values).reshape(states, 4)
        for outcome_values in (mdp.reward, mdp.reward**2 + 0.01)
    )
    distribution = np.linalg.matrix_power(np.einsum("sa,sat->st", policy, transitions), 256)[0]
    gain = distribution @ np.sum(policy * reward, axis=1)
    second_moment = distribution @ np.sum(policy * squared_reward, axis=1)
    q = np.zeros_like(reward)
    for _ in range(256):
        q = reward - gain + transitions @ np.sum(policy * q, axis=1)
    assert jaxrisk.evaluate(mdp, policy) == pytest.approx(
        (gain, second_moment - gain**2), rel=1e-10
    )
    values = jaxrisk.action_values(mdp, policy)
    np.testing.assert_allclose(values.distribution, distribution, atol=1e-12)
    np.testing.assert_allclose(values.q, q, atol=1e-9)


# State 0 leads to a class whose rewards alternate between 2 and 4, or to one with reward 10.
MULTICHAIN = ([0, 0, 1, 2, 3], [0, 1, 0, 0, 0], [1, 3, 2, 1, 3], 1, [100, -100, 2, 4, 10])


def test_evaluate_weights_recurrent_classes_by_absorption_probability():
    policy = [[0.25, 0.75]] + [[1, 0]] * 3
    gain = 0.25 * 3 + 0.75 * 10
    assert jaxrisk.evaluate(make_average_mdp(*MULTICHAIN), policy) == pytest.approx(
        (gain, 77.5 - gain**2)
    )
    assert jaxrisk.evaluate(make_average_mdp(*MULTICHAIN, start=2), policy) == pytest.approx((3, 1))
    distribution = jaxrisk.action_values(make_average_mdp(*MULTICHAIN), policy).distribution
    np.testing.assert_allclose(distribution, [0, 0.125, 0.125, 0.75], atol=1e-14)
    gradient = jaxrisk.exact_gradients(make_average_mdp(*MULTICHAIN), np.zeros((4, 2))).mean
    np.testing.assert_allclose(gradient[0], [-7 / 4, 7 / 4])


def test_learners_and_policy_gradient_reject_several_recurrent_classes():
    rs_ac = jaxrisk.algorithms.rs_ac()
    mdp = make_average_mdp(*MULTICHAIN)
    for call in (
        lambda: jaxrisk.train(rs_ac, mdp, jax.random.key(0)),
        lambda: jaxrisk.sweep(rs_ac, mdp, seeds=1),
        lambda: jaxrisk.solve(mdp, algorithm=rs_ac),
        lambda: jaxrisk.policy_gradient(mdp, np.zeros((4, 2))),
    ):
        with pytest.raises(jaxrisk.InputError, match="2 recurrent classes"):
            call()


@pytest.mark.parametrize("switch_probability", [1e-6, 1e-20])
def test_evaluate_is_exact_on_slowly_mixing_chain(switch_probability):
    probabilities = [
        1 - 2 * switch_probability,
        2 * switch_probability,
        switch_probability,
        1 - switch_probability,
    ]
    mdp = make_average_mdp([0, 0, 1, 1], 0, [0, 1, 0, 1], probabilities, [0, 0, 1, 1])
    assert jaxrisk.evaluate(mdp).mean == pytest.approx(2 / 3, rel=1e-12)


def test_evaluate_matches_optimal_access_control_moments():
    mdp = jaxrisk.load("access-control").problem
    states, actions = mdp.action_mask.shape
    balance = np.repeat(np.eye(states), actions, axis=1)
    np.subtract.at(balance, (mdp.next_state, mdp.pair), mdp.probability)
    solution = optimize.linprog(
        -np.bincount(mdp.pair, mdp.probability * mdp.reward, states * actions),
        A_eq=np.vstack([balance, np.ones(states * actions)]),
        b_eq=np.append(np.zeros(states), 1),
        bounds=[(0, is_available) for is_available in mdp.action_mask.ravel().astype(float)],
    )
    occupancy = solution.x.reshape(states, actions)
    # The solver rounds the occupancy of the rarest states to 0. They have many free servers, so
    # the optimal action is to accept.
    policy = np.eye(2)[np.where(occupancy.any(axis=1), occupancy.argmax(axis=1), 1)]
    assert jaxrisk.evaluate(mdp, policy) == pytest.approx((2.747642, 10.296711), abs=1e-6)


def test_check_learnable_rejects_class_that_only_deterministic_policy_avoids():
    stay_or_quit = make_average_mdp(0, [0, 1], [0, 1], 1, [1, 0])
    with pytest.raises(jaxrisk.InputError, match="deterministic policy avoids it"):
        jaxrisk.solve(stay_or_quit, algorithm="rs-ac")
    check_learnable(make_average_mdp([0, 0, 1], [0, 1, 0], 1, 1, 1))
