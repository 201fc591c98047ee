"""The actor-critics of Bhatnagar et al. (2009) in Numba, with θ updated after every transition."""

# ruff: noqa: NPY002 - Numba keeps one legacy random stream per thread, which prange needs.

import numba
import numpy as np


@numba.njit
def invert_cdf(cdf, uniform):
    """Return the index that the uniform sample `uniform` selects from `cdf`."""
    index = 0
    while index < len(cdf) - 1 and uniform >= cdf[index]:
        index += 1
    return index


@numba.njit
def train_instance(
    outcome_cdf, next_states, rewards, reward_noise, features, step_sizes, natural, transitions
):
    """Train on one MDP, and return the final θ as a vector.

    Args:
      outcome_cdf: The cumulative outcome probabilities, shape [states, actions, outcomes].
      next_states: The next state of each outcome, with the same shape.
      rewards: The mean reward of each outcome, with the same shape.
      reward_noise: The standard deviation of Gaussian noise on every reward.
      features: The state features, shape [states, features].
      step_sizes: The constants (c₀, c₁, b₀, b₁) of the critic's and the actor's schedules.
      natural: Whether to follow the natural gradient instead of the plain one.
      transitions: The number of transitions.
    """
    critic_scale, critic_delay, actor_scale, actor_delay = step_sizes
    shape = rewards.shape[1], features.shape[1]
    theta = np.zeros(shape)
    advantage_weights = np.zeros(shape)
    score = np.zeros(shape)
    value_weights = np.zeros(shape[1])
    state = 0
    gain = 0.0
    for t in range(transitions):
        critic_step = critic_scale * critic_delay / (critic_delay + t ** (2 / 3))
        actor_step = actor_scale * actor_delay / (actor_delay + t)
        state_features = features[state]
        logits = theta @ state_features
        probabilities = np.exp(logits - logits.max())
        probabilities /= probabilities.sum()
        action = invert_cdf(np.cumsum(probabilities), np.random.random())
        outcome = invert_cdf(outcome_cdf[state, action], np.random.random())
        next_state = next_states[state, action, outcome]
        reward = rewards[state, action, outcome] + reward_noise * np.random.normal()

        gain += 0.95 * critic_step * (reward - gain)
        next_value = value_weights @ features[next_state]
        td_error = reward - gain + next_value - value_weights @ state_features
        value_weights += critic_step * td_error * state_features

        # The score ∇ log π is (one_hot(action) − probabilities) ⊗ state_features.
        probabilities[action] -= 1
        np.outer(-probabilities, state_features, score)
        if natural:
            advantage = advantage_weights.ravel() @ score.ravel()
            advantage_weights += critic_step * (td_error - advantage) * score
            theta += actor_step * advantage_weights
        else:
            theta += actor_step * td_error * score
        state = next_state
    return theta.ravel()


@numba.njit(parallel=True)
def train_instances(
    outcome_cdf, next_states, rewards, reward_noise, features, step_sizes, natural, transitions
):
    """Run `train_instance` in parallel over the leading axis of the four arrays."""
    thetas = np.empty((len(rewards), rewards.shape[2] * features.shape[2]))
    for index in numba.prange(len(rewards)):
        np.random.seed(index)
        thetas[index] = train_instance(
            outcome_cdf[index],
            next_states[index],
            rewards[index],
            reward_noise,
            features[index],
            step_sizes,
            natural,
            transitions,
        )
    return thetas
