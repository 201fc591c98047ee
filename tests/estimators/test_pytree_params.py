"""Tests of the estimators with a policy whose parameters are a dict of arrays."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrisk
from jaxrisk import (
    AverageCritic,
    CompatibleCritic,
    Gibbs,
    Perturbation,
    ScoreFunctionEstimator,
    VarianceCritic,
)
from jaxrisk.core.struct import pytree_dataclass
from jaxrisk.critics.running import RunningMoments
from jaxrisk.estimators.actor_critic import AverageRewardEstimator
from jaxrisk.estimators.exact import ExactCompatibleEstimator, ExactEstimator
from jaxrisk.estimators.monte_carlo import MonteCarloEstimator
from jaxrisk.estimators.mvpi import MVPIEstimator
from jaxrisk.estimators.newton import NewtonEstimator
from jaxrisk.estimators.probing import ProbingEstimator

PARAMS = np.random.default_rng(0).normal(0, 0.3, (3, 2)).astype(np.float32)
MDP = jaxrisk.load("garnet", states=3, actions=2, discount=0.7).problem


def split_table(table):
    """Split a table into leaves of different ranks, which flatten in the table's order."""
    return {"head": table[0], "tail": table[1:]}


def join_table(params):
    return jnp.concatenate([params["head"][None], params["tail"]])


@pytree_dataclass
class DictPolicy:
    """A tabular Gibbs policy that stores its parameters in a dict."""

    policy: Gibbs = Gibbs()

    def init(self, problem):
        return split_table(self.policy.init(problem))

    def build_sampler(self, params, problem, draw_count=math.inf):
        return self.policy.build_sampler(join_table(params), problem, draw_count)

    def sample_noise(self, problem, key, count):
        return self.policy.sample_noise(problem, key, count)

    def select_action(self, sampler, observation, noise):
        return self.policy.select_action(sampler, observation, noise)

    def sum_scores(self, params, problem, transitions, weights):
        return split_table(
            self.policy.sum_scores(join_table(params), problem, transitions, weights)
        )


@jax.jit
def run_iterations(estimator, problem, policy, critic, params):
    """Return the moments, the Jacobian and the direction of three iterations with fixed params."""
    key = jax.random.key(0)

    def run_iteration(state, iteration):
        iteration_key = jax.random.fold_in(key, iteration)
        state, estimate = estimator.estimate(
            problem, policy, critic, params, state, iteration_key, iteration
        )
        state, direction = estimator.direction(
            state, estimate, jaxrisk.VarianceLimit(1.0), 0.5, iteration
        )
        return state, (estimate.moments, estimate.jacobian, direction)

    initial_state = estimator.init(problem, policy, critic, params, key)
    return jax.lax.scan(run_iteration, initial_state, jnp.arange(3))[1]


@pytest.mark.parametrize(
    ("estimator", "critic"),
    [
        (Perturbation(local=False, rollout_length=32, directions=2), VarianceCritic()),
        (NewtonEstimator(rollout_length=32, directions=2), VarianceCritic()),
        (ScoreFunctionEstimator(rollout_length=32), VarianceCritic()),
        (MVPIEstimator(rollout_length=32), VarianceCritic()),
        (AverageRewardEstimator(rollout_length=32), AverageCritic()),
        (MonteCarloEstimator(rollout_length=32, to_go=True), RunningMoments()),
    ],
    ids=lambda component: type(component).__name__,
)
def test_estimator_gives_same_results_for_dict_and_array_params(estimator, critic):
    problem = jaxrisk.with_average_reward(MDP) if estimator.average else MDP
    moments, jacobian, direction = run_iterations(estimator, problem, Gibbs(), critic, PARAMS)
    assert np.abs(direction).max() > 0
    split_tables = jax.vmap(split_table)
    expected = (moments, jax.tree.map(split_tables, jacobian), split_tables(direction))

    actual = run_iterations(estimator, problem, DictPolicy(), critic, split_table(PARAMS))

    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for actual_leaf, expected_leaf in zip(
        jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True
    ):
        np.testing.assert_allclose(actual_leaf, expected_leaf, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("estimator", "critic", "component_name"),
    [
        (
            ScoreFunctionEstimator(compatible=CompatibleCritic()),
            VarianceCritic(),
            "CompatibleCritic",
        ),
        (ProbingEstimator(), VarianceCritic(), "ProbingEstimator"),
        (ExactEstimator(), None, "ExactEstimator"),
        (ExactCompatibleEstimator(), None, "ExactCompatibleEstimator"),
    ],
)
def test_init_raises_input_error_if_estimator_requires_gibbs(estimator, critic, component_name):
    policy = DictPolicy()
    message = f"{component_name} requires policy to be a Gibbs; got DictPolicy"
    with pytest.raises(jaxrisk.InputError, match=message):
        estimator.init(MDP, policy, critic, policy.init(MDP), jax.random.key(0))
