"""The access-control queuing task, a continuing problem with the average-reward criterion."""

import itertools
import math
from typing import Annotated

from annotated_types import Ge, Le

from jaxrisk.core.ranges import Fraction
from jaxrisk.envs.average_reward import with_average_reward
from jaxrisk.envs.labels import Labels
from jaxrisk.envs.model import Model
from jaxrisk.envs.outcomes import from_outcomes

PRIORITIES = (1, 2, 4, 8)
REJECT = 0
ACCEPT = 1


def access_control(
    servers: Annotated[int, Ge(1), Le(200)] = 10,
    finish: Fraction = 0.06,
    discount: Fraction | None = None,
) -> Model:
    """Accept or reject queued customers, as in Sutton and Barto's example 10.2.

    A customer's priority is uniform on {1, 2, 4, 8}, and is the reward for accepting them. The
    state is the number of free servers and the priority of the next customer.

    Args:
      servers: The number of servers.
      finish: The probability per step that a busy server becomes free, including a server that was
        assigned in that step.
      discount: The discount factor, or None for the average-reward criterion.
    """
    states = list(itertools.product(range(servers, -1, -1), PRIORITIES))
    state_indices = {state: index for index, state in enumerate(states)}
    outcomes = []
    for (free_count, priority), state in state_indices.items():
        for action in (REJECT, ACCEPT) if free_count else (REJECT,):
            reward = priority if action == ACCEPT else 0
            busy_count = servers - free_count + (1 if action == ACCEPT else 0)
            for finished_count in range(busy_count + 1):
                probability = _compute_binomial_pmf(finished_count, busy_count, finish)
                probability /= len(PRIORITIES)
                for next_priority in PRIORITIES:
                    next_state = state_indices[servers - busy_count + finished_count, next_priority]
                    outcomes.append((state, action, next_state, probability, reward))
    state_names = [f"free{free_count}-pays{priority}" for free_count, priority in states]
    labels = Labels(state_names, ["reject", "accept"])
    columns = zip(*outcomes, strict=True)
    mdp = from_outcomes(*columns, discount=1 if discount is None else discount, labels=labels)
    return Model(with_average_reward(mdp) if discount is None else mdp, labels)


def _compute_binomial_pmf(successes: int, trials: int, probability: float) -> float:
    failures = trials - successes
    return math.comb(trials, successes) * probability**successes * (1 - probability) ** failures
