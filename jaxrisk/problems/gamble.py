"""A one-step gamble, the smallest problem whose constrained optimum is a randomized policy."""

from jaxrisk.core.ranges import Finite, Fraction
from jaxrisk.envs.labels import Labels
from jaxrisk.envs.model import Model
from jaxrisk.envs.outcomes import from_outcomes


def gamble(
    sure: Finite = 1.0, prize: Finite = 4.0, chance: Fraction = 0.5, discount: Fraction = 1.0
) -> Model:
    """Choose once between a sure reward and a gamble for a prize.

    With the defaults, gambling with probability p has mean 1 + p and variance 5p − p².

    Args:
      sure: The reward of the riskless action.
      prize: The reward for winning the gamble. The reward for losing it is 0.
      chance: The probability of winning the gamble.
      discount: The discount factor, which does not affect a one-step return.
    """
    labels = Labels(["choose", "end"], ["sure", "gamble"])
    mdp = from_outcomes(
        state=0,
        action=[0, 1, 1],
        next_state=1,
        probability=[1, 1 - chance, chance],
        reward=[sure, 0, prize],
        discount=discount,
        labels=labels,
    )
    return Model(mdp, labels)
