"""Bounds on user-defined measures of a known model's return."""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np
import pytest

import jaxrisk
from jaxrisk.evaluation.bounded import DEFAULT_WORK, BoundedReturnDistribution
from jaxrisk.evaluation.policy_return import PolicyReturn
from jaxrisk.measures import Mean, Measure


class SquareRootUtility(Measure):
    def utility(self, value, anchor):
        return jnp.sqrt(value)


class MeanAbsoluteDeviation(Measure):
    sign = -1

    def anchor(self, returns):
        return returns.mean

    def utility(self, value, anchor):
        return abs(value - anchor)


@dataclasses.dataclass
class ProbabilityAbove(Measure):
    level: float

    power = 0

    def utility(self, value, anchor):
        return value > self.level


def build_lottery(rewards, probabilities, **options):
    """Return a problem that pays one of `rewards` and then ends."""
    return jaxrisk.from_outcomes(0, 0, 1, probabilities, rewards, discount=1, **options)


@pytest.mark.parametrize(
    ("measure", "expected"),
    [
        (SquareRootUtility(), 0.25 * math.sqrt(2) + 0.25 * 3),
        (MeanAbsoluteDeviation(), 0.5 * 2.75 + 0.25 * 0.75 + 0.25 * 6.25),
        (ProbabilityAbove(1), 0.5),
        (ProbabilityAbove(10), 0),
    ],
)
def test_custom_measure_of_enumerated_return_is_exact(measure, expected):
    returns = jaxrisk.distribution(build_lottery([0, 2, 9], [0.5, 0.25, 0.25]))
    value, low, high = returns.measure(measure)
    assert low == value == high == pytest.approx(expected, rel=1e-12)


def test_custom_measure_interval_covers_a_discontinuity_within_rounding():
    # With probability 1/4 the return is 0.1 + 0.2, which rounding cannot separate from 0.3.
    problem = jaxrisk.from_outcomes(
        [0, 1, 1, 1], 0, [1, 2, 2, 2], [1, 0.25, 0.25, 0.5], [0.1, 0, 0.2, 1], discount=1
    )
    _, low, high = jaxrisk.distribution(problem).measure(ProbabilityAbove(0.3))
    assert low <= 0.5
    assert high >= 0.75
    assert (low, high) == pytest.approx((0.5, 0.75), rel=1e-12)


def test_custom_measure_of_a_mixture_weights_its_policies():
    model = jaxrisk.Model.from_problem(jaxrisk.from_outcomes(0, [0, 1], 1, 1, [4, 16], discount=1))
    policies = [
        jaxrisk.TabularPolicy.from_probabilities(model, np.eye(2)[[action, 0]])
        for action in range(2)
    ]
    policy_returns = [PolicyReturn(model, policy, DEFAULT_WORK) for policy in policies]
    mixture = BoundedReturnDistribution(policy_returns, np.array([0.25, 0.75]))
    assert mixture.measure(SquareRootUtility()) == pytest.approx((3.5, 3.5, 3.5), rel=1e-12)


def test_custom_measure_that_subclasses_a_built_in_one_uses_its_overridden_utility():
    class SecondMoment(Mean):
        def utility(self, value, anchor):
            return value**2

    returns = jaxrisk.distribution(build_lottery([1, 3], [0.5, 0.5]))
    assert returns.measure(SecondMoment()) == pytest.approx((5, 5, 5), rel=1e-12)


def test_custom_measure_has_infinite_bounds_under_reward_noise():
    returns = jaxrisk.distribution(build_lottery([0], [1], reward_noise=[1]))
    value, low, high = returns.measure(MeanAbsoluteDeviation())
    assert value == pytest.approx(math.sqrt(2 / math.pi), rel=1e-2)
    assert (low, high) == (-math.inf, math.inf)


def test_custom_measure_has_infinite_bounds_if_rare_paths_are_truncated():
    # An arbitrary utility could give the truncated paths any weight.
    geometric = jaxrisk.from_outcomes(0, 0, [0, 1], [0.5, 0.5], [1, 0], discount=1)
    _, low, high = jaxrisk.distribution(geometric).measure(MeanAbsoluteDeviation())
    assert (low, high) == (-math.inf, math.inf)
