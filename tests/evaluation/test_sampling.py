"""Monte Carlo samples of a policy's return, and the confidence intervals of their moments."""

import jax
import numpy as np
import pytest
from assertions import assert_mean_close
from example_models import make_random_mdp

import jaxrisk
from jaxrisk import rollout
from jaxrisk.evaluation.sampling import MonteCarloSample
from jaxrisk.policies.spec import PolicySpec

pytestmark = pytest.mark.trains

POLICY = jaxrisk.Gibbs()
KEY = jax.random.key(0)


@pytest.mark.parametrize("horizon", [None, 3])
def test_sample_returns_matches_exact_moments(horizon):
    problem = make_random_mdp(1, discount=0.9, start=[0.2, 0.5, 0.2, 0.1])
    problem = jaxrisk.with_horizon(problem, horizon) if horizon else problem
    params = np.random.default_rng(0).normal(size=problem.action_mask.shape)
    exact = jaxrisk.evaluate(problem, jaxrisk.probabilities_of(problem, params))
    sample_returns = jax.jit(rollout.sample_returns, static_argnums=4)
    offset = 3.0
    returns = sample_returns(problem, POLICY, params, KEY, 200_000, offset).returns + offset
    assert_mean_close(returns, exact.mean)
    assert_mean_close((returns - exact.mean) ** 2, exact.variance)


@pytest.mark.parametrize(
    "problem",
    [
        # A sample holds about four losses, for which a plain normal interval covers only 90%.
        jaxrisk.from_outcomes(0, 0, 1, [0.998, 0.002], [1, -1000], discount=1),
        jaxrisk.from_outcomes(0, 0, 0, 0.5, [1e7, 1e7 + 8000], discount=0.5),
    ],
    ids=["rare-loss", "large-offset"],
)
def test_moment_intervals_have_nominal_coverage(problem):
    spec = PolicySpec(problem, POLICY, POLICY.init(problem))
    exact = np.array(jaxrisk.evaluate(problem))
    samples = [MonteCarloSample(spec, key).ensure_batches(4) for key in jax.random.split(KEY, 400)]
    for z, min_coverage, max_coverage in [(1.96, 0.92, 1), (0.5, 0.1, 0.6)]:
        estimates = [sample.estimate_statistics(z=z) for sample in samples]
        low = np.array([estimate.low for estimate in estimates])
        high = np.array([estimate.high for estimate in estimates])
        coverage = np.mean((low <= exact) & (exact <= high), axis=0)
        assert ((min_coverage <= coverage) & (coverage <= max_coverage)).all(), coverage


def test_moment_intervals_cover_deterministic_return_despite_rounding():
    problem = jaxrisk.from_outcomes([0, 1], 0, [1, 0], 1, [0.1, 0.7], discount=0.99)
    sample = MonteCarloSample(PolicySpec(problem, POLICY, POLICY.init(problem)), KEY)
    _, low, high, _ = sample.ensure_batches(1).estimate_statistics()
    assert low.mean <= jaxrisk.evaluate(problem).mean <= high.mean < low.mean + 0.01
    assert high.variance < 1e-9
