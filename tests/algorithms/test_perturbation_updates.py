"""Compares the perturbation algorithms with a NumPy transcription of their published updates.

The source is Prashanth and Ghavamzadeh (2013, 2016).
"""

import dataclasses

import jax
import numpy as np
import pytest
from example_models import GAMBLE_OPTIMAL_PROBABILITY
from jax_helpers import jit_unoptimized
from reference import sample_reference_transition, softmax

import jaxrisk
from jaxrisk.io.config import read_config
from jaxrisk.sweeps.config import build_grid
from jaxrisk.sweeps.job import run_sweep

STATE_COUNT = 5
ACTION_COUNT = 3
DISCOUNT = 0.9
MAX_VARIANCE = 0.05
PERTURBATION_SIZE = 0.2
MAX_THETA = 1.5
MAX_MULTIPLIER = 0.6
VARIANCE_FLOOR = 0.01
ITERATION_COUNT = 200


class ReferenceSimulation:
    """One simulation, with linear TD(0) critics of the return's first and second moments."""

    def __init__(self, mdp, policy_features, value_features, moment_features):
        self.mdp = mdp
        self.policy_features = policy_features
        self.value_features = value_features
        self.moment_features = moment_features
        self.state = 0
        self.value_weights = np.zeros(value_features.shape[1])
        self.moment_weights = np.zeros(moment_features.shape[1])

    def predict_moments(self, state=0):
        """Return the estimates of the first and second moments of the return from `state`."""
        return (
            self.value_weights @ self.value_features[state],
            self.moment_weights @ self.moment_features[state],
        )

    def step(self, theta, random_words, step_size):
        """Sample one transition of the policy `theta`, and update both critics."""
        state = self.state
        probabilities = softmax(self.policy_features[state] @ theta)
        _, reward, next_state = sample_reference_transition(
            self.mdp, probabilities, state, random_words
        )
        value, moment = self.predict_moments(state)
        next_value, next_moment = self.predict_moments(next_state)
        td_error = reward + DISCOUNT * next_value - value
        moment_target = reward**2 + 2 * DISCOUNT * reward * next_value + DISCOUNT**2 * next_moment
        self.value_weights += step_size * td_error * self.value_features[state]
        self.moment_weights += step_size * (moment_target - moment) * self.moment_features[state]
        self.state = next_state


class ReferenceLearner:
    """The published update. `variant` holds "spsa" or "sf", and may hold "newton" or "sharpe"."""

    def __init__(self, mdp, features, variant, initial_multiplier):
        self.variant = variant
        self.nominal = ReferenceSimulation(mdp, *features)
        self.perturbed = ReferenceSimulation(mdp, *features)
        self.theta = np.ones(self.nominal.policy_features.shape[-1])
        self.multiplier = initial_multiplier
        self.hessian = 0.0

    def step(self, t, direction, shift, random_words):
        """Run time step t = 1, 2, ... with the same random inputs as the library."""
        critic_step = t**-0.66
        actor_step = t**-0.75
        multiplier_step = 1 / t
        self.nominal.step(self.theta, random_words, critic_step)
        self.perturbed.step(self.theta + PERTURBATION_SIZE * shift, random_words, critic_step)
        mean, moment = self.nominal.predict_moments()
        perturbed_mean, perturbed_moment = self.perturbed.predict_moments()
        variance = moment - mean**2
        mean_change = perturbed_mean - mean
        linearized_variance_change = perturbed_moment - moment - 2 * mean * mean_change

        if "sharpe" not in self.variant:
            objective_change = mean_change - self.multiplier * linearized_variance_change
        elif variance > VARIANCE_FLOOR:
            variance_term = mean * linearized_variance_change / (2 * variance)
            objective_change = (mean_change - variance_term) / variance**0.5
        else:
            objective_change = mean_change / VARIANCE_FLOOR**0.5

        if "sf" in self.variant:
            update = objective_change * direction / PERTURBATION_SIZE
        else:
            update = objective_change / (PERTURBATION_SIZE * direction)
        if "newton" in self.variant:
            variance_change = perturbed_moment - perturbed_mean**2 - variance
            lagrangian_change = mean_change - self.multiplier * variance_change
            self._update_hessian(t**-0.7, direction, shift, lagrangian_change)
            update = self._precondition_update(update)

        self.theta = np.clip(self.theta + actor_step * update, 0, MAX_THETA)  # Equation (2).
        if "sharpe" not in self.variant:
            multiplier = self.multiplier + multiplier_step * (variance - MAX_VARIANCE)
            self.multiplier = np.clip(multiplier, 0, MAX_MULTIPLIER)  # Equation (3).

    def _update_hessian(self, step_size, direction, shift, lagrangian_change):
        if "spsa" in self.variant:
            weights = 1 / np.outer(direction, shift - direction)
        else:
            weights = np.outer(direction, direction) - np.eye(len(direction))
        sample = (weights + weights.T) / 2 * lagrangian_change / PERTURBATION_SIZE**2
        self.hessian = self.hessian + step_size * (sample - self.hessian)

    def _precondition_update(self, update):
        """Solve with the Hessian, after projecting it onto the positive definite matrices."""
        eigenvalues, eigenvectors = np.linalg.eigh(self.hessian)
        if not eigenvalues.any():
            return update
        eigenvalues = np.maximum(abs(eigenvalues), 0.3 * abs(eigenvalues).max())
        return np.linalg.solve(eigenvectors * eigenvalues @ eigenvectors.T, update)


def build_published_algorithm(variant):
    """Return the algorithm of the bundled config "paper", adapted to `variant`."""
    changes = {
        "risk.max_variance": MAX_VARIANCE,
        "actor.upper": MAX_THETA,
        "multiplier.maximum": MAX_MULTIPLIER,
        "gradient.distribution": "gaussian" if "sf" in variant else "rademacher",
    }
    if "newton" in variant:
        changes |= {"algorithm": "spsa-newton", "multiplier.initial": 0.3}
    if "sharpe" in variant:
        changes |= {
            "maximize": "sharpe",
            "risk.max_variance": np.inf,
            "risk.variance_floor": VARIANCE_FLOOR,
        }
    return build_grid(read_config("paper") | changes).groups[0].learner


@pytest.mark.parametrize(
    "variant", ["spsa", "sf", "spsa table", "spsa newton", "sf newton", "spsa sharpe"]
)
def test_perturbation_step_matches_published_update(variant):
    sizes = {"states": STATE_COUNT, "actions": ACTION_COUNT, "outcomes": 2}
    mdp = jaxrisk.load("garnet", **sizes, reward_noise=0, discount=DISCOUNT).problem
    algorithm = build_published_algorithm(variant)
    if "table" in variant:
        policy_features = np.eye(STATE_COUNT * ACTION_COUNT).reshape(STATE_COUNT, ACTION_COUNT, -1)
        value_features = np.eye(STATE_COUNT)
        moment_features = value_features
    else:
        rng = np.random.default_rng(0)
        policy_features = rng.normal(size=(STATE_COUNT, ACTION_COUNT, 4))
        value_features = rng.random((STATE_COUNT, 2))
        moment_features = rng.random((STATE_COUNT, 3))
        critic = jaxrisk.VarianceCritic(
            value_features, moment_features, algorithm.critic.step, normalise=False
        )
        policy = jaxrisk.Gibbs(policy_features)
        algorithm = dataclasses.replace(algorithm, policy=policy, critic=critic)
    features = policy_features, value_features, moment_features
    reference = ReferenceLearner(mdp, features, variant, algorithm.multiplier.initial)

    @jit_unoptimized
    def step_with_random_inputs(state):
        key = jax.random.fold_in(state.key, state.iteration)
        draws = algorithm.gradient.draw_perturbations(
            mdp, algorithm.policy, policy_features.shape[-1], key, state.iteration
        )
        random_words = draws.noise.policy[0], draws.noise.problem[0][0]
        random_inputs = draws.directions[0], draws.shifts[0], random_words
        return jaxrisk.step(algorithm, mdp, state), random_inputs

    multiplier_values = set()
    theta_values = set()
    with jax.enable_x64():
        state = jit_unoptimized(jaxrisk.init)(algorithm, mdp, jax.random.key(0))
        for t in range(1, ITERATION_COUNT + 1):
            (state, info), random_inputs = jax.device_get(step_with_random_inputs(state))
            reference.step(t, *random_inputs)
            mean, moment = reference.nominal.predict_moments()
            np.testing.assert_allclose(info.mean, mean, atol=1e-9)
            np.testing.assert_allclose(info.variance, moment - mean**2, atol=1e-9)
            np.testing.assert_allclose(np.ravel(state.params), reference.theta, atol=1e-7)
            np.testing.assert_allclose(state.multiplier, reference.multiplier, atol=1e-9)
            multiplier_values.add(reference.multiplier)
            theta_values.update(reference.theta)
    assert len(theta_values) > 200
    if variant in ("spsa", "sf"):
        # The comparison covered both inactive and active projections.
        assert any(0 < multiplier < MAX_MULTIPLIER for multiplier in multiplier_values)
        assert {0, MAX_THETA} & theta_values


def test_published_settings_fail_to_solve_gamble():
    results = run_sweep(build_grid(read_config("paper", ["seeds=32"])), None, None)
    is_solved = np.abs(results["mean"] - 1 - GAMBLE_OPTIMAL_PROBABILITY) <= 0.02
    assert is_solved.mean() < 0.5
