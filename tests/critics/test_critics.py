"""Tests of the linear critics against exact moments."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from assertions import assert_mean_close
from example_models import make_random_mdp, make_random_outcomes
from reference import solve_raw_moments

import jaxrisk
from jaxrisk import rollout
from jaxrisk.planning.arguments import build_uniform_policy


def train_and_predict(problem, critic, states, return_offset=0.0, step_count=100_000, run_count=48):
    """Train the critic under the uniform policy, with step sizes that decay as 1 / t.

    Returns:
      The predicted means and variances, shape [run_count, len(states)].
    """
    policy = jaxrisk.Gibbs()

    @jax.jit
    @jax.vmap
    def run_training(key):
        noise = rollout.draw_noise(problem, policy, key, step_count, 0.05)
        initial_state = rollout.BatchedRolloutState(noise.reset_state[0], critic.init(problem))
        step_sizes = 1 / (1 + jnp.arange(step_count) / 60)
        _, weights = rollout.train_critic_online(
            problem,
            policy,
            critic,
            policy.init(problem),
            initial_state,
            noise,
            step_sizes,
            return_offset,
        )
        return jax.vmap(critic.moments, (None, 0))(weights, jnp.array(states))

    keys = jax.random.split(jax.random.key(0), run_count)
    mean, variance = np.asarray(run_training(keys), float)
    return mean + return_offset, variance


def build_orthogonal_features(seed):
    return 5 * np.linalg.qr(np.random.default_rng(seed).normal(size=(4, 4)))[0]


@pytest.mark.parametrize(
    ("critic", "return_offset"),
    [
        (jaxrisk.VarianceCritic(), 0.0),
        (jaxrisk.VarianceCritic(), 30.0),
        (jaxrisk.VarianceCritic(direct=True, trace=0.5), 0.0),
        (jaxrisk.VarianceCritic(build_orthogonal_features(0), build_orthogonal_features(1)), 2.0),
    ],
)
def test_variance_critic_converges_to_exact_moments(critic, return_offset):
    mdp = make_random_mdp(3)
    expected_mean, expected_second_moment = solve_raw_moments(
        make_random_outcomes(3), build_uniform_policy(mdp), mdp.discount
    )
    mean, variance = train_and_predict(mdp, critic, [0, 1, 2], return_offset)
    assert_mean_close(mean, expected_mean[:3])
    assert_mean_close(variance + mean**2, expected_second_moment[:3])


def test_variance_critic_learns_time_dependent_moments_under_horizon():
    noisy_mdp = jaxrisk.from_outcomes(0, 0, 0, 1, 1, reward_noise=1, discount=1)
    problem = jaxrisk.with_horizon(noisy_mdp, 4)
    mean, variance = train_and_predict(problem, jaxrisk.VarianceCritic(), [0, 1, 2, 3])
    assert_mean_close(mean, [4, 3, 2, 1])
    assert_mean_close(variance, [4, 3, 2, 1])


def test_variance_critic_resolves_small_variance_of_large_rewards_in_float32():
    def estimate_moments(mean_reward):
        rewards = [mean_reward - 1, mean_reward + 1]
        problem = jaxrisk.from_outcomes(0, 0, 0, [0.5, 0.5], rewards, discount=0.75)
        return jax.device_get(
            jaxrisk.train(jaxrisk.spsa(), problem, jax.random.key(0)).state.moments
        )

    unshifted = estimate_moments(0)
    shifted = estimate_moments(100_000)
    assert shifted.mean - 400_000 == pytest.approx(unshifted.mean, abs=0.5)
    assert shifted.variance == pytest.approx(unshifted.variance, rel=0.01)
