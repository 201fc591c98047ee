"""Learning tail objectives by augmenting the state with the accumulated return."""

import numpy as np
import pytest
from example_models import RECOVERY_OUTCOMES
from reference import enumerate_returns

import jaxrisk
from jaxrisk.envs.model import Model
from jaxrisk.measures import CVaR

pytestmark = pytest.mark.trains

RECOVERY_MODEL = Model.from_problem(jaxrisk.from_outcomes(**RECOVERY_OUTCOMES, discount=1))


def test_with_threshold_has_negative_scaled_shortfall_as_return():
    wrapped = jaxrisk.with_threshold(
        RECOVERY_MODEL.problem, threshold=11, spread=4, tail=0.5, levels=1
    )
    uniform_policy = [[1, 0], [0.5, 0.5]]
    returns = enumerate_returns(RECOVERY_OUTCOMES, lambda state, *_: uniform_policy[state], 1, 2)
    shortfall = returns.compute_expectation(np.maximum(11 - returns.values, 0))
    actual = jaxrisk.distribution(wrapped).distribution.mean
    assert actual == pytest.approx(-shortfall / 0.5, abs=0.02)


def test_cvar_ac_learns_policy_that_depends_on_accumulated_return():
    algorithm = jaxrisk.algorithms.cvar_ac(risk=jaxrisk.TailGoal(tail=0.5))
    results = jaxrisk.sweep(algorithm, RECOVERY_MODEL, seeds=2, transitions=2e6).isel(seed=0)
    policy = jaxrisk.policy_of(
        algorithm, RECOVERY_MODEL, results["policy"], (results["threshold"], results["spread"])
    )
    cvar = jaxrisk.distribution(RECOVERY_MODEL, policy).measure(CVaR(0.5)).value
    assert cvar == pytest.approx(7.5, abs=0.05)  # No Markov policy exceeds 6.
    assert results["cvar"] == pytest.approx(cvar, abs=0.8)
