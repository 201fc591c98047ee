"""`DynamicProgrammingSolver`, which maximizes the entropic risk and the EVaR, through `solve`."""

import itertools

import jax
import numpy as np
import pytest
from example_models import make_random_outcomes
from reference import enumerate_returns

import jaxrisk
from jaxrisk.envs.model import Model
from jaxrisk.measures import Entropic, EVaR

pytestmark = pytest.mark.trains


def test_solve_matches_best_time_dependent_policy_for_entropic_risk_and_evar():
    columns = make_random_outcomes(0, states=2, actions=2, max_outcomes=4)
    risky_rewards = 3 * columns.pop("reward_noise") - 1
    columns["reward"] = np.where(columns["action"], risky_rewards, columns["reward"])
    problem = jaxrisk.with_horizon(jaxrisk.from_outcomes(**columns, discount=0.5), 4)

    def enumerate_sequence_returns(actions):
        return enumerate_returns(columns, lambda _, time, __: np.eye(2)[actions[time]], 0.5, 4)

    distributions = list(map(enumerate_sequence_returns, itertools.product([0, 1], repeat=4)))
    for measure in (Entropic(0.1), Entropic(3.0), EVaR(0.5)):
        solution = jaxrisk.solve(problem, maximize=measure.name, **vars(measure))
        expected = max(map(measure, distributions))
        assert solution.measures[measure.name].value == pytest.approx(expected, abs=1e-4)


def test_solve_returns_time_dependent_policy_without_horizon(tmp_path):
    # The risky action is better once the effective aversion 3 · 0.5ᵗ is below 0.6, from time 3.
    model = Model.from_problem(
        jaxrisk.from_outcomes(0, [0, 1, 1], 0, [1, 0.5, 0.5], [1, 0, 4], discount=0.5)
    )
    solution = jaxrisk.solve(model, maximize="entropic", aversion=3.0)
    assert solution.policy.probabilities[:, 1].tolist() == [0, 0, 0, 1]
    assert (solution.mean, solution.variance) == pytest.approx((1.75 + 2 / 4, 4 / 48))

    path = tmp_path / "policy.csv"
    solution.policy.save(path)
    assert path.read_text().endswith("later,0,1,1.0\n")
    policy = jaxrisk.load_policy(path, model)
    assert [int(policy(0, jax.random.key(0), time)) for time in (2, 3, 99)] == [0, 1, 1]
