"""Compares the on-policy algorithms with NumPy transcriptions of their published updates.

Each transcription is a generator that yields θ after every iteration. It samples transitions with
`sample_step(theta, state)`, which returns the score ∇ log π, the reward and the next state.
"""

import jax
import numpy as np
import pytest
from jax_helpers import jit_unoptimized
from reference import sample_reference_transition, softmax

import jaxrisk
from jaxrisk import Actor, AverageCritic, CompatibleCritic, Multiplier, Schedule, VarianceCritic
from jaxrisk.critics.running import RunningMoments
from jaxrisk.estimators.actor_critic import AverageRewardEstimator
from jaxrisk.estimators.monte_carlo import MonteCarloEstimator
from jaxrisk.estimators.mvpi import MVPIEstimator

CRITIC_STEP = 0.1
ACTOR_STEP = 0.05
MULTIPLIER_STEP = 0.01
MEAN_RATE = 0.95
FIXED_MULTIPLIER = 0.3
MAX_VARIANCE = 0.5
DISCOUNT = 0.9
TRACE_DECAY = 0.7
HORIZON = 4
ITERATION_COUNT = 150

MDP = jaxrisk.load(
    "garnet", states=5, actions=3, bits=4, ones=2, reward_noise=0, discount=DISCOUNT
).problem
POLICY_FEATURES, CRITIC_FEATURES = MDP.features
STATE_COUNT, CRITIC_FEATURE_COUNT = CRITIC_FEATURES.shape


def compute_policy(theta, state):
    """Return the action probabilities in `state`, and the score ∇ log π of every action."""
    probabilities = softmax(POLICY_FEATURES[state] @ theta)
    return probabilities, POLICY_FEATURES[state] - probabilities @ POLICY_FEATURES[state]


def assert_matches_reference(problem, generate_thetas, *, learns_multiplier, **components):
    """Step an `Algorithm` of `components` and a transcription on the same random words."""
    if learns_multiplier:
        multiplier = Multiplier(Schedule(MULTIPLIER_STEP), penalty=0.0, relative=False)
    else:
        multiplier = Multiplier(Schedule(0.0), FIXED_MULTIPLIER, penalty=0.0, relative=False)
    actor = Actor(Schedule(ACTOR_STEP), "sgd", reach=np.inf, average=0.0)
    algorithm = jaxrisk.Algorithm(**components, actor=actor, multiplier=multiplier)
    pending_words = []

    def sample_step(theta, state):
        probabilities, scores = compute_policy(theta, state)
        action, reward, next_state = sample_reference_transition(
            MDP, probabilities, state, pending_words.pop(0)
        )
        return scores[action], reward, next_state

    @jit_unoptimized
    def step_with_random_words(state):
        key = jax.random.split(jax.random.fold_in(state.key, state.iteration))[0]
        noise = algorithm.gradient.draw_noise(problem, algorithm.policy, key)
        next_state, _ = jaxrisk.step(algorithm, problem, state)
        return next_state, noise.policy, noise.problem[0]

    expected_thetas = generate_thetas(sample_step, np.zeros(POLICY_FEATURES.shape[-1]))
    with jax.enable_x64():
        state = jit_unoptimized(jaxrisk.init)(algorithm, problem, jax.random.key(0))
        for _ in range(ITERATION_COUNT):
            state, action_words, outcome_words = jax.device_get(step_with_random_words(state))
            pending_words.extend(zip(action_words, outcome_words, strict=True))
            np.testing.assert_allclose(state.params, next(expected_thetas), atol=1e-9)
    assert np.abs(state.params).max() > 0.05


@pytest.mark.parametrize("variant", ["rs-ac", "sharpe", "natural", "td-lambda"])
def test_average_reward_actor_critic_matches_published_update(variant):
    def generate_thetas(sample_step, theta):
        state = 0
        mean = 0
        mean_square = 0
        multiplier = 0
        value_weights, square_weights = np.zeros((2, CRITIC_FEATURE_COUNT))
        advantage_weights, trace = np.zeros((2, len(theta)))
        while True:
            score, reward, next_state = sample_step(theta, state)
            mean += MEAN_RATE * CRITIC_STEP * (reward - mean)
            mean_square += MEAN_RATE * CRITIC_STEP * (reward**2 - mean_square)
            variance = mean_square - mean**2
            feature_change = CRITIC_FEATURES[next_state] - CRITIC_FEATURES[state]
            td_error = reward - mean + value_weights @ feature_change
            square_td_error = reward**2 - mean_square + square_weights @ feature_change
            value_weights += CRITIC_STEP * td_error * CRITIC_FEATURES[state]
            square_weights += CRITIC_STEP * square_td_error * CRITIC_FEATURES[state]
            variance_advantage = square_td_error - 2 * mean * td_error
            advantage_error = td_error - score @ advantage_weights
            if variant == "rs-ac":
                update = (td_error - multiplier * variance_advantage) * score
                multiplier = max(0, multiplier + MULTIPLIER_STEP * (variance - MAX_VARIANCE))
            elif variant == "sharpe":
                variance_term = mean * variance_advantage / (2 * variance)
                update = (td_error - variance_term) * score / variance**0.5
            elif variant == "natural":
                advantage_weights += CRITIC_STEP * advantage_error * score
                update = advantage_weights
            else:
                trace = TRACE_DECAY * trace + score
                advantage_weights += CRITIC_STEP * advantage_error * trace
                probabilities, scores = compute_policy(theta, state)
                update = (probabilities * (scores @ advantage_weights)) @ scores
            theta = theta + ACTOR_STEP * update
            state = next_state
            yield theta

    critic_step = Schedule(CRITIC_STEP)
    compatible_critics = {
        "natural": CompatibleCritic(natural=True, step=critic_step, normalise=False),
        "td-lambda": CompatibleCritic(False, critic_step, TRACE_DECAY, normalise=False),
    }
    objectives = {
        "rs-ac": jaxrisk.VarianceLimit(MAX_VARIANCE),
        "sharpe": jaxrisk.SharpeRatio(variance_floor=1e-12),
    }
    assert_matches_reference(
        jaxrisk.with_average_reward(MDP),
        generate_thetas,
        learns_multiplier=True,
        risk=objectives.get(variant, jaxrisk.VarianceLimit()),
        gradient=AverageRewardEstimator(
            1, centre=False, compatible=compatible_critics.get(variant)
        ),
        critic=AverageCritic(step=critic_step, mean_rate=MEAN_RATE, normalise=False),
    )


@pytest.mark.parametrize("variant", ["tamar", "mvp", "reinforce"])
def test_monte_carlo_algorithm_matches_published_update(variant):
    def generate_thetas(sample_step, theta):
        mean = 0
        dual = 1 / (2 * FIXED_MULTIPLIER)  # MVP's Fenchel dual variable y.
        while True:
            state = 0
            scores = []
            discounted_rewards = []
            for t in range(HORIZON):
                score, reward, state = sample_step(theta, state)
                scores.append(score)
                discounted_rewards.append(DISCOUNT**t * reward)
            total = sum(discounted_rewards)
            if variant == "tamar":
                update = (total - FIXED_MULTIPLIER * (total**2 - 2 * total * mean)) * sum(scores)
                mean += CRITIC_STEP * (total - mean)
            elif variant == "mvp":
                # The paper's step sizes are CRITIC_STEP / 2 and FIXED_MULTIPLIER * ACTOR_STEP.
                dual += CRITIC_STEP / 2 * (2 * total + 1 / FIXED_MULTIPLIER - 2 * dual)
                update = FIXED_MULTIPLIER * (2 * dual * total - total**2) * sum(scores)
            else:
                update = sum(sum(discounted_rewards[t:]) * scores[t] for t in range(HORIZON))
            theta = theta + ACTOR_STEP * update
            yield theta

    is_reinforce = variant == "reinforce"
    assert_matches_reference(
        jaxrisk.with_horizon(MDP, HORIZON),
        generate_thetas,
        learns_multiplier=is_reinforce,  # Without a constraint, a learned multiplier stays at 0.
        risk=jaxrisk.VarianceLimit(),
        gradient=MonteCarloEstimator(
            HORIZON, centre=False, baseline=False, to_go=is_reinforce, mean_first=variant == "mvp"
        ),
        critic=RunningMoments(Schedule(CRITIC_STEP)),
    )


@pytest.mark.parametrize("variant", ["score", "mvpi"])
def test_discounted_actor_critic_matches_published_update(variant):
    def generate_thetas(sample_step, theta):
        state = 0
        cumulative_discount = 1.0
        td_error_sum = 0
        mean_reward = 0
        value_weights, variance_weights = np.zeros((2, CRITIC_FEATURE_COUNT))
        while True:
            score, reward, next_state = sample_step(theta, state)
            if variant == "mvpi":
                mean_reward += CRITIC_STEP * (reward - mean_reward)
                reward = reward - FIXED_MULTIPLIER * (reward**2 - 2 * reward * mean_reward)
            features = CRITIC_FEATURES[state]
            next_features = CRITIC_FEATURES[next_state]
            td_error = reward + DISCOUNT * value_weights @ next_features - value_weights @ features
            variance_target = td_error**2 + DISCOUNT**2 * variance_weights @ next_features
            variance_td_error = variance_target - variance_weights @ features
            value_weights += CRITIC_STEP * td_error * features
            variance_weights += CRITIC_STEP * variance_td_error * features
            advantage = td_error
            if variant == "score":
                cross_term = 2 * td_error * td_error_sum
                advantage -= FIXED_MULTIPLIER * (
                    cumulative_discount * variance_td_error + cross_term
                )
            theta = theta + ACTOR_STEP * cumulative_discount * advantage * score
            td_error_sum += cumulative_discount * td_error
            cumulative_discount *= DISCOUNT
            state = next_state
            yield theta

    estimator_class = jaxrisk.ScoreFunctionEstimator if variant == "score" else MVPIEstimator
    assert_matches_reference(
        MDP,
        generate_thetas,
        learns_multiplier=False,
        risk=jaxrisk.VarianceLimit(MAX_VARIANCE),
        gradient=estimator_class(1, centre=False, restart_rate=0.0),
        critic=VarianceCritic(step=Schedule(CRITIC_STEP), normalise=False, direct=True),
    )


@pytest.mark.parametrize("direct", [False, True])
@pytest.mark.parametrize("is_tabular", [True, False])
def test_variance_critic_matches_published_td_lambda_update(direct, is_tabular):
    features = np.eye(STATE_COUNT) if is_tabular else CRITIC_FEATURES
    critic = VarianceCritic(
        None if is_tabular else features, trace=TRACE_DECAY, normalise=False, direct=direct
    )
    critic_params = critic.init(MDP)
    update_critic = jit_unoptimized(critic.update)
    rng = np.random.default_rng(0)
    # The second critic learns the variance if `direct`, and otherwise the second moment.
    value_weights, second_weights, value_trace, second_trace = np.zeros((4, features.shape[1]))
    for _ in range(100):
        state, next_state = rng.integers(STATE_COUNT, size=2)
        reward = rng.normal()
        is_last = rng.random() < 0.2
        transition = jaxrisk.Transition(state, 0, reward, DISCOUNT, next_state, is_last)
        critic_params = update_critic(critic_params, transition, CRITIC_STEP)

        next_value = value_weights @ features[next_state]
        td_error = reward + DISCOUNT * next_value - value_weights @ features[state]
        second_reward = td_error**2 if direct else reward**2 + 2 * DISCOUNT * reward * next_value
        second_target = second_reward + DISCOUNT**2 * second_weights @ features[next_state]
        second_td_error = second_target - second_weights @ features[state]
        value_trace = DISCOUNT * TRACE_DECAY * value_trace + features[state]
        second_trace = DISCOUNT**2 * TRACE_DECAY * second_trace + features[state]
        value_weights += CRITIC_STEP * td_error * value_trace
        second_weights += CRITIC_STEP * second_td_error * second_trace
        if is_last:
            value_trace, second_trace = np.zeros((2, features.shape[1]))

    expected_means = features @ value_weights
    expected_variances = features @ second_weights
    if not direct:
        expected_variances -= expected_means**2
    actual = jax.vmap(critic.moments, (None, 0))(critic_params, np.arange(STATE_COUNT))
    np.testing.assert_allclose(actual, [expected_means, expected_variances], atol=1e-4)
