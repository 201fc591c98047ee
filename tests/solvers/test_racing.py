"""Selection among candidate policies by racing them on simulations."""

import jax
import numpy as np
import pytest

import jaxrisk
from jaxrisk import rollout
from jaxrisk.objectives import LeastVariance, SharpeRatio, VarianceLimit
from jaxrisk.policies.spec import PolicySpec
from jaxrisk.solvers.racing import select_by_racing

pytestmark = pytest.mark.trains

GAMBLE = jaxrisk.load("gamble").problem


def select_candidate(problem, objective, risky_probabilities):
    """Race policies that take action 1 in state 0 with these probabilities; return the winner."""
    specs = []
    for probability in risky_probabilities:
        logits = np.zeros(problem.action_mask.shape)
        logits[0, 1] = np.log(probability / (1 - probability))
        specs.append(PolicySpec(problem, jaxrisk.Gibbs(), logits))
    winner_index, _ = select_by_racing(specs, objective, jax.random.key(0), 2**22)
    return winner_index


@pytest.mark.parametrize(("max_variance", "expected_index"), [(2, 2), (np.inf, 1), (0.1, 0)])
def test_racing_selects_best_feasible_mean_or_else_lowest_variance(max_variance, expected_index):
    probabilities = [0.1, 0.9, 0.425, 0.445, 0.4]
    assert select_candidate(GAMBLE, VarianceLimit(max_variance), probabilities) == expected_index


def test_racing_ranks_by_objective_value():
    assert select_candidate(GAMBLE, SharpeRatio(np.inf), [0.9, 0.1, 0.5]) == 1


def test_racing_supports_mean_constraint():
    assert select_candidate(GAMBLE, LeastVariance(1.5), [0.9, 0.55, 0.45, 0.7]) == 1


def test_racing_supports_average_reward():
    repeated_gamble = jaxrisk.from_outcomes(0, [0, 1, 1], 0, [1, 0.5, 0.5], [1, 0, 4], discount=1)
    problem = jaxrisk.with_average_reward(repeated_gamble)
    assert select_candidate(problem, VarianceLimit(2), [0.1, 0.9, 0.425, 0.445, 0.4]) == 2


def test_racing_raises_for_non_terminating_episodes(monkeypatch):
    monkeypatch.setattr(rollout.sampling, "MAX_EPISODE_STEPS", 50)
    problem = jaxrisk.from_outcomes(0, [0, 1], 0, 1, 1, discount=0.99999)
    with pytest.raises(jaxrisk.InputError, match="cannot be measured"):
        select_candidate(problem, VarianceLimit(1), [0.5, 0.9])


def test_racing_detects_rare_loss_that_initial_round_misses():
    problem = jaxrisk.from_outcomes(0, [0, 1, 1], 1, [1, 0.9998, 2e-4], [1, 2, -1000], discount=1)
    assert select_candidate(problem, VarianceLimit(10), [0.999, 1e-9]) == 1
