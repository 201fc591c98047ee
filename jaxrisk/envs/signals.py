"""Problems whose reward is a weighted sum of another problem's reward and costs."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Array, ArrayLike

from jaxrisk.core.struct import pytree_dataclass
from jaxrisk.core.types import EnvNoise, EnvState, Numeric
from jaxrisk.envs.discounting import compute_offset_weight
from jaxrisk.envs.horizon import KnownModel, replace_mdp, strip_horizon
from jaxrisk.envs.protocol import Outcome, Problem, ProblemWrapper, get_cost_names


@pytree_dataclass
class ScalarizedEnv(ProblemWrapper):
    """A problem with the reward `reward_weight` · reward − Σ `cost_weights` · costs, and no costs.

    Its states and observations are those of the inner problem, so a policy that depends on the
    accumulated return still observes the inner problem's.

    Attributes:
      problem: The inner problem.
      reward_weight: The weight of its reward.
      cost_weights: The weights of its costs, by name.
      offset: A constant that is subtracted from every return, or None.
    """

    problem: Any
    reward_weight: Numeric
    cost_weights: dict[str, Numeric]
    offset: Numeric | None = None

    cost_names = ()

    @property
    def action_mask(self) -> Any:
        return self.problem.action_mask

    def remaining(self, state: EnvState) -> ArrayLike:
        return self.problem.remaining(state)

    def reset(self, key: Array, count: int) -> EnvState:
        return self.problem.reset(key, count)

    def observe(self, state: EnvState) -> Array:
        return self.problem.observe(state)

    def step(self, state: EnvState, action: Array, noise: EnvNoise) -> Outcome:
        next_state, reward, terminal, costs = self.problem.step(state, action, noise)
        reward = _combine_signals(reward, costs, self.reward_weight, self.cost_weights)
        if self.offset is not None:
            reward -= self.offset * compute_offset_weight(self.problem, state, next_state, terminal)
        return Outcome(next_state, reward, terminal)


def select_cost(problem: Problem, name: str) -> Any:
    """Return `problem` with the cost `name`, negated, as its reward. The choice is traced."""
    return ScalarizedEnv(
        problem, 0.0, {other: float(other == name) for other in get_cost_names(problem)}
    )


def scalarize_table(
    problem: KnownModel, reward_weight: float, cost_weights: Mapping[str, float]
) -> KnownModel:
    """Return the known model with the mean rewards of the corresponding `ScalarizedEnv`."""
    mdp = strip_horizon(problem)
    reward = _combine_signals(np.asarray(mdp.reward), mdp.costs, reward_weight, cost_weights)
    return replace_mdp(
        problem, dataclasses.replace(mdp, reward=reward, reward_noise=None, costs={})
    )


def _combine_signals(
    reward: Numeric,
    costs: Mapping[str, Numeric],
    reward_weight: Numeric,
    cost_weights: Mapping[str, Numeric],
) -> Numeric:
    penalty = sum(weight * costs[name] for name, weight in cost_weights.items())
    return reward_weight * reward - penalty
