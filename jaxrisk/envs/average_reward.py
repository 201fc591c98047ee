"""Conversion of a problem to the average-reward criterion."""

import dataclasses
from typing import Any

from jaxrisk.core.errors import InputError
from jaxrisk.envs.host import is_on_host
from jaxrisk.envs.protocol import check_is_problem, has_discrete_observations
from jaxrisk.envs.tabular import TabularMDP


def with_average_reward(problem: Any) -> Any:
    """Evaluate a problem by the long-run mean and variance of its per-step reward.

    The process never ends. A tabular MDP's terminal states yield a reward of 0 forever, and a
    simulator is reset whenever it terminates.

    Args:
      problem: A tabular MDP without a horizon, or a simulator, whose horizon is removed.

    Returns:
      A copy of `problem` with `average=True` and a discount of 1.

    Raises:
      InputError: If `problem` is not a problem, or is a tabular MDP with a horizon.
    """
    check_is_problem(problem)
    if has_discrete_observations(problem) and problem.horizon:
        raise InputError(
            f"the average reward has no horizon; got a problem with horizon={problem.horizon}"
        )
    if is_on_host(problem):
        raise InputError("a Gymnasium environment has no average reward; give a discount instead")
    if isinstance(problem, TabularMDP):
        return dataclasses.replace(problem, average=True, discount=1.0, terminal=None)
    return dataclasses.replace(problem, average=True, discount=1.0, horizon=None)
