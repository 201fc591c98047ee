"""Tests of the simultaneous-perturbation gradient and Hessian estimators."""

import jax
import numpy as np
import pytest
from assertions import assert_gradient_close, assert_mean_close
from example_models import make_random_mdp
from jax_helpers import sample_estimates

import jaxrisk
from jaxrisk import Moments, Perturbation, Schedule, VarianceCritic
from jaxrisk.estimators.newton import NewtonEstimator

PARAMS = np.random.default_rng(0).normal(0, 0.3, (3, 2)).astype(np.float32)


@pytest.mark.trains
@pytest.mark.parametrize(
    ("distribution", "two_sided", "start"),
    [("rademacher", True, 0), ("gaussian", True, [0.3, 0.7, 0]), ("rademacher", False, 0)],
)
def test_perturbation_jacobian_is_unbiased(distribution, two_sided, start):
    mdp = make_random_mdp(7, discount=0.6, start=start, states=3, actions=2)
    estimator = Perturbation(
        distribution=distribution,
        two_sided=two_sided,
        size=0.1,
        directions=3,
        rollout_length=4096,
        branch_step=Schedule(1.0, 1.0, 10.0),
        local=False,
    )
    jacobians = sample_estimates(estimator, VarianceCritic(), mdp, PARAMS, runs=2048)
    for samples, expected in zip(jacobians, jaxrisk.exact_gradients(mdp, PARAMS), strict=True):
        assert_gradient_close(samples, expected)


@pytest.mark.trains
@pytest.mark.parametrize(
    ("two_sided", "discount", "start"), [(True, 1.0, [0.3, 0.7, 0]), (False, 0.6, 0)]
)
def test_local_perturbation_jacobian_is_unbiased(two_sided, discount, start):
    mdp = make_random_mdp(7, discount=discount, start=start, states=3, actions=2)
    estimator = Perturbation(two_sided=two_sided, size=0.2)
    critic = VarianceCritic(step=Schedule(0.05, 1.0, 3.0))
    jacobians = sample_estimates(estimator, critic, mdp, PARAMS, 64, 50, skip=50)
    for samples, expected in zip(jacobians, jaxrisk.exact_gradients(mdp, PARAMS), strict=True):
        # A small bias remains because the critic's step size has not reached 0.
        assert_gradient_close(samples, expected, bias=0.03)


def test_perturbation_variance_includes_variance_over_start_states():
    # The return is 0 from one start state and 10 from the other.
    mdp = jaxrisk.from_outcomes([0, 1], 0, 2, 1, [0, 10], discount=1, start=[0.5, 0.5, 0])
    estimator = Perturbation(rollout_length=64, centre=False)
    mean, variance = sample_estimates(
        estimator,
        VarianceCritic(),
        mdp,
        np.zeros((3, 1)),
        4096,
        skip=1,
        select=lambda estimate: estimate.moments,
    )
    assert_mean_close(mean, 5)
    assert_mean_close(variance, 25)


@pytest.mark.trains
def test_perturbation_moments_converge_without_restarts_or_termination():
    mdp = jaxrisk.load("garnet", states=3, actions=2, discount=0.7).problem
    critic = VarianceCritic(step=Schedule(0.05, 1.0, 3.0))
    moments = sample_estimates(
        Perturbation(restart_rate=0.0),
        critic,
        mdp,
        PARAMS,
        runs=16,
        skip=100,
        select=lambda estimate: estimate.moments,
    )
    expected = jaxrisk.evaluate(mdp, jaxrisk.probabilities_of(mdp, PARAMS))
    np.testing.assert_allclose(moments.variance, expected.variance, rtol=0.2)


def test_perturbation_has_no_signal_if_direction_changes_every_transition():
    mdp = make_random_mdp(7, discount=0.6, states=3, actions=2)
    estimator = Perturbation(size=0.3, directions=1, rollout_length=1, branch=False, centre=False)
    critic = VarianceCritic(step=Schedule(0.05))
    mean_estimate = sample_estimates(estimator, critic, mdp, PARAMS, 64, 2000).mean.mean(
        axis=(0, 1)
    )
    exact_gradient = jaxrisk.exact_gradients(mdp, PARAMS).mean
    assert np.sum(mean_estimate * exact_gradient) / np.sum(exact_gradient**2) < 0.1


def test_two_sided_jacobian_is_exact_for_quadratic():
    directions = np.array([[1.0, 1.0], [1.0, -1.0]])
    expected_gradient = np.array([2.0, -3.0])
    estimator = Perturbation(size=0.7, directions=2)
    offsets = np.asarray(estimator.compute_offsets(directions))
    values = offsets @ expected_gradient + (offsets**2).sum(axis=1) + offsets.prod(axis=1)
    ahead = Moments(values[:2], 2 * values[:2])
    behind = Moments(values[2:], 2 * values[2:])
    np.testing.assert_allclose(
        estimator.jacobian(directions, ahead, behind),
        [expected_gradient, 2 * expected_gradient],
        rtol=1e-5,
    )


@pytest.mark.parametrize(
    ("estimator", "expected_count"),
    [
        (Perturbation(directions=3), 7),
        (Perturbation(directions=3, two_sided=False), 5),
        (Perturbation(directions=3, two_sided=False, branch=False), 4),
        (NewtonEstimator(directions=3), 8),
    ],
)
def test_parallel_rollout_count_includes_nominal_and_unperturbed_rollouts(
    estimator, expected_count
):
    assert estimator.parallel_rollout_count == expected_count


@pytest.mark.trains
@pytest.mark.parametrize("parameter_count", [1, 5, 8])
def test_hadamard_rows_cancel_one_sided_errors_over_cycle(parameter_count):
    estimator = Perturbation(distribution="hadamard", directions=4, two_sided=False)
    rows = np.concatenate(
        [estimator._compute_hadamard_rows(parameter_count, iteration) for iteration in range(7, 11)]
    )
    rng = np.random.default_rng(0)
    expected_gradient = rng.normal(size=parameter_count)
    curvature = rng.normal(size=(parameter_count, parameter_count))
    differences = rows @ expected_gradient + np.einsum("ni,ij,nj->n", rows, curvature, rows)
    assert set(rows.ravel()) == {-1, 1}
    np.testing.assert_allclose(differences @ rows / len(rows), expected_gradient)


@pytest.mark.trains
@pytest.mark.parametrize("distribution", ["rademacher", "gaussian"])
def test_newton_hessian_estimate_matches_exact_hessian(distribution):
    objective = jaxrisk.VarianceLimit()
    multiplier = 0.6
    params = np.array([[0.6, -0.6], [0, 0]], np.float32)
    estimator = NewtonEstimator(
        distribution=distribution,
        directions=6,
        size=0.15,
        rollout_length=512,
        branch_step=Schedule(1.0, 1.0, 1.0),
    )

    def compute_lagrangian(logits):
        risky_probability = jax.nn.sigmoid(logits[1] - logits[0])
        variance = 5 * risky_probability - risky_probability**2
        return 1 + risky_probability - multiplier * variance

    def estimate_hessian(estimate):
        return estimator.estimate_hessian(estimate.auxiliary, objective, multiplier)[:2, :2]

    problem = jaxrisk.load("gamble").problem
    samples = sample_estimates(
        estimator,
        VarianceCritic(),
        problem,
        params,
        runs=128,
        iterations=256,
        select=estimate_hessian,
    )
    # A difference with a finite β smooths the Hessian, here by up to 7%.
    assert_gradient_close(samples, jax.hessian(compute_lagrangian)(params[0]), bias=0.07)
