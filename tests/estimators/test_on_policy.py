"""Tests of the on-policy estimators against exact gradients."""

import dataclasses

import jax
import numpy as np
import pytest
from assertions import assert_gradient_close, assert_mean_close
from example_models import make_random_mdp
from jax_helpers import sample_estimates

import jaxrisk
from jaxrisk import (
    AverageCritic,
    CompatibleCritic,
    Schedule,
    ScoreFunctionEstimator,
    VarianceCritic,
)
from jaxrisk.critics.running import RunningMoments
from jaxrisk.estimators.actor_critic import AverageRewardEstimator
from jaxrisk.estimators.exploring import ExploringEstimator
from jaxrisk.estimators.monte_carlo import MonteCarloEstimator
from jaxrisk.estimators.probing import ProbingEstimator

pytestmark = pytest.mark.trains

PARAMS = np.random.default_rng(0).normal(0, 0.3, (3, 2)).astype(np.float32)
DECAYING_STEP = Schedule(0.05, 1.0, 3.0)
DIRECT_CRITIC = VarianceCritic(step=DECAYING_STEP, direct=True)
EPISODIC_MDP = make_random_mdp(7, discount=1.0, start=[0.3, 0.7, 0], states=3, actions=2)
CONTINUING_MDP = jaxrisk.load("garnet", states=3, actions=2, discount=0.7).problem
AVERAGE_REWARD_MDP = jaxrisk.with_average_reward(CONTINUING_MDP)


@pytest.mark.parametrize(
    ("estimator", "critic", "problem"),
    [
        (ScoreFunctionEstimator(), DIRECT_CRITIC, EPISODIC_MDP),
        (
            ScoreFunctionEstimator(restart_rate=0.6),
            VarianceCritic(step=DECAYING_STEP, trace=0.5),
            CONTINUING_MDP,
        ),
        (
            ScoreFunctionEstimator(compatible=CompatibleCritic(step=DECAYING_STEP, trace=0.5)),
            DIRECT_CRITIC,
            CONTINUING_MDP,
        ),
        (AverageRewardEstimator(), AverageCritic(step=DECAYING_STEP), AVERAGE_REWARD_MDP),
        (MonteCarloEstimator(), RunningMoments(), EPISODIC_MDP),
        # Episodes are truncated after 20 steps, so many of them span two rollouts.
        (MonteCarloEstimator(rollout_length=50, to_go=True), RunningMoments(), CONTINUING_MDP),
    ],
)
def test_on_policy_jacobian_is_unbiased(estimator, critic, problem):
    iteration_count = 50 * 1024 // estimator.step_count
    jacobians = sample_estimates(
        estimator, critic, problem, PARAMS, 64, iteration_count, skip=iteration_count
    )
    for samples, expected in zip(jacobians, jaxrisk.exact_gradients(problem, PARAMS), strict=True):
        # A small bias remains because the critics' step sizes have not reached 0.
        assert_gradient_close(samples, expected, bias=0.02)


@pytest.mark.parametrize(
    ("estimator", "problem"),
    [
        (ExploringEstimator(), EPISODIC_MDP),
        (ExploringEstimator(), CONTINUING_MDP),
        (ProbingEstimator(), EPISODIC_MDP),
    ],
)
def test_factorized_estimator_matches_exact_moments_and_gradients(estimator, problem):
    def select_outputs(estimate):
        return estimate.moments, estimate.jacobian

    moments, directions = sample_estimates(
        estimator, DIRECT_CRITIC, problem, PARAMS, 32, 40, skip=40, select=select_outputs
    )
    probabilities = jaxrisk.probabilities_of(problem, PARAMS)
    for samples, expected in zip(moments, jaxrisk.evaluate(problem, probabilities), strict=True):
        assert_mean_close(samples.mean(axis=1), expected, bias=0.02 * abs(expected))
    for samples, expected in zip(directions, jaxrisk.exact_gradients(problem, PARAMS), strict=True):
        assert_gradient_close(probabilities * samples, expected, bias=0.03)


@pytest.mark.parametrize("discount", [0.7, 0.999])
def test_moment_estimates_are_unbiased(discount):
    # At 0.7 the critic has one constant feature. At 0.999 a table's predictions have not converged.
    problem = CONTINUING_MDP.with_discount(discount)
    critic = VarianceCritic(np.ones((3, 1)) if discount < 0.9 else None, step=DECAYING_STEP)
    estimator = ExploringEstimator().on(problem, jaxrisk.Gibbs(), critic)[0]
    moments = sample_estimates(
        estimator, critic, problem, PARAMS, 32, 100, skip=100, select=lambda result: result.moments
    )
    expected_moments = jaxrisk.evaluate(problem, jaxrisk.probabilities_of(problem, PARAMS))
    for samples, expected in zip(moments, expected_moments, strict=True):
        assert_mean_close(samples.mean(axis=1), expected, bias=0.01 * abs(expected))


def test_compatible_critic_converges_to_natural_gradient():
    compatible = CompatibleCritic(natural=True, step=DECAYING_STEP)
    estimator = AverageRewardEstimator(compatible=compatible)
    critic = AverageCritic(step=DECAYING_STEP)
    samples = sample_estimates(estimator, critic, AVERAGE_REWARD_MDP, PARAMS, 64, 50, skip=50).mean
    # A tabular w is determined only up to a constant per state.
    samples = samples - samples.mean(axis=-1, keepdims=True)
    assert_gradient_close(samples, jaxrisk.compatible_fit(AVERAGE_REWARD_MDP, PARAMS), bias=0.02)


def test_compatible_critic_bias_without_state_values_vanishes_as_trace_approaches_1():
    # Advancing around the ring has no immediate reward, but leads to a larger one.
    ring_mdp = jaxrisk.from_outcomes(
        [[0], [1], [2]], [0, 1], [[0, 1], [0, 2], [0, 0]], 1, [[1, 0], [1, 0], [9, 9]], discount=1
    )
    problem = jaxrisk.with_average_reward(ring_mdp)
    zero_feature_critic = AverageCritic(np.zeros((3, 1)), step=DECAYING_STEP)
    exact_gradient = jaxrisk.exact_gradients(problem, PARAMS).mean
    probabilities = jax.nn.softmax(PARAMS)

    relative_errors = []
    for trace in np.array([0.0, 0.6, 0.95]):
        compatible = CompatibleCritic(step=Schedule(0.005, 1.0, 30.0), trace=trace)
        estimator = AverageRewardEstimator(compatible=compatible)
        samples = sample_estimates(
            estimator, zero_feature_critic, problem, PARAMS, 32, 100, skip=100
        ).mean
        # At the TD fixed point, f_w fits the action values for the discount λ.
        discounted_mdp = dataclasses.replace(ring_mdp, discount=trace)
        q_values = jaxrisk.action_values(discounted_mdp, probabilities).q
        assert_gradient_close(
            samples, jaxrisk.policy_gradient(problem, PARAMS, q=q_values), bias=0.02
        )
        error = np.linalg.norm(samples.mean(axis=(0, 1)) - exact_gradient)
        relative_errors.append(error / np.linalg.norm(exact_gradient))
    assert relative_errors[0] > 0.9 > relative_errors[1] > 0.15 > relative_errors[2]
