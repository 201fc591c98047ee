"""Tests of the exact gradients, the policy gradient theorem and the compatible fit."""

import numpy as np
import pytest
from example_models import make_random_mdp
from reference import softmax

import jaxrisk
from jaxrisk.planning.markov_chain import MAX_DENSE_STATES

GARNET_SETTINGS = {"states": 10, "actions": 3, "bits": 5, "ones": 2}
PROBLEMS = {
    "average": jaxrisk.load("garnet", **GARNET_SETTINGS, average=True).problem,
    "discounted": jaxrisk.load("garnet", **GARNET_SETTINGS).problem,
    "table": jaxrisk.load("access-control", servers=2).problem,
    "episodic": jaxrisk.load("corridor").problem,
}


@pytest.mark.parametrize(
    "problem",
    [
        make_random_mdp(4, start=[0.5, 0.2, 0.3, 0]),
        make_random_mdp(4, discount=1),
        jaxrisk.with_horizon(make_random_mdp(4), 3),
        make_random_mdp(4, states=MAX_DENSE_STATES + 1),
    ],
    ids=["start distribution", "undiscounted", "horizon", "iterative"],
)
def test_exact_gradients_match_finite_differences(problem):
    params, direction = np.random.default_rng(0).normal(size=(2, *problem.action_mask.shape))
    step = 1e-5
    policies = softmax([params + step * direction, params - step * direction], problem.action_mask)
    expected = [(plus - minus) / (2 * step) for plus, minus in jaxrisk.evaluate(problem, policies)]
    gradients = jaxrisk.exact_gradients(problem, params)
    actual = [np.sum(gradient * direction) for gradient in gradients]
    assert actual == pytest.approx(expected, rel=1e-6)


def test_exact_gradients_with_features_match_gamble_closed_form():
    family = jaxrisk.Gibbs(np.array([[[0], [1]], [[0], [0]]]))
    gamble = jaxrisk.load("gamble").problem
    gradients = jaxrisk.exact_gradients(gamble, np.array([0.3]), family=family)
    probability = 1 / (1 + np.exp(-0.3))
    derivative = probability * (1 - probability)
    expected = [[derivative], [derivative * (5 - 2 * probability)]]
    np.testing.assert_allclose(gradients, expected, rtol=1e-12)


@pytest.mark.parametrize("name", PROBLEMS)
def test_policy_gradient_and_compatible_fit_match_autodiff(name):
    mdp = PROBLEMS[name]
    rng = np.random.default_rng(0)
    params = rng.normal(size=jaxrisk.Gibbs().init(mdp).shape)
    expected = jaxrisk.exact_gradients(mdp, params).mean
    np.testing.assert_allclose(jaxrisk.policy_gradient(mdp, params), expected, atol=1e-10, rtol=0)

    # The compatible fit can replace Q, and its weights are the natural gradient.
    shape = (*mdp.action_mask.shape, params.size)
    features = mdp.features.policy if mdp.features else np.eye(params.size).reshape(shape)
    policy = softmax(features @ params.ravel(), mdp.action_mask)
    scores = features - np.einsum("sa,sak->sk", policy, features)[:, None]
    distribution, q = jaxrisk.action_values(mdp, policy)
    weights = jaxrisk.compatible_fit(mdp, params).ravel()
    compatible_gradient = jaxrisk.policy_gradient(mdp, params, q=scores @ weights)
    np.testing.assert_allclose(compatible_gradient, expected, atol=1e-10, rtol=0)
    fisher = np.einsum("s,sa,sai,saj->ij", distribution, policy, scores, scores)
    np.testing.assert_allclose(weights, np.linalg.pinv(fisher, 1e-12) @ expected.ravel(), atol=1e-8)

    # A least-squares fit of Q on other features gives a biased gradient.
    random_features = rng.normal(size=(*shape[:2], 2))
    sqrt_occupancy = np.sqrt(np.abs(distribution)[:, None] * policy)
    design_matrix = (sqrt_occupancy[..., None] * random_features).reshape(-1, 2)
    coefficients = np.linalg.lstsq(design_matrix, (sqrt_occupancy * q).ravel())[0]
    biased_gradient = jaxrisk.policy_gradient(mdp, params, q=random_features @ coefficients)
    assert np.linalg.norm(biased_gradient - expected) > 0.1 * np.linalg.norm(expected)


def test_action_values_cover_zero_probability_actions_without_discount():
    # State 0 can terminate, pass through states 1 and 2, or enter the reward cycle in state 3.
    mdp = jaxrisk.from_outcomes(
        [0, 0, 0, 1, 2, 3], [0, 1, 2, 0, 0, 0], [4, 1, 3, 2, 4, 3], 1, -1, discount=1
    )
    np.testing.assert_allclose(jaxrisk.action_values(mdp, [[1, 0, 0]] * 5).q[0], [-1, -3, np.nan])
