"""The short corridor, whose optimal policy is stochastic even without a risk constraint."""

import numpy as np

from jaxrisk.core.ranges import Fraction
from jaxrisk.envs.labels import Labels
from jaxrisk.envs.model import Model
from jaxrisk.envs.outcomes import from_outcomes
from jaxrisk.envs.protocol import Features


def corridor(discount: Fraction = 1.0) -> Model:
    """Cross the short corridor of Sutton and Barto's example 13.1.

    Every step before the terminal state costs 1, and the second of the three cells reverses the
    actions. The policy's features are the same in all cells. Without discounting, the optimal
    policy moves right with probability 2 − √2.

    Args:
      discount: The discount factor.
    """
    labels = Labels(["first", "second", "third", "goal"], ["left", "right"])
    mdp = from_outcomes(
        state=[[0], [1], [2]],
        action=[0, 1],
        next_state=[[0, 1], [2, 0], [1, 3]],
        probability=1,
        reward=-1,
        discount=discount,
        labels=labels,
        features=Features(np.broadcast_to(np.eye(2), (4, 2, 2))),
    )
    return Model(mdp, labels)
