"""The differentiable gain and bias of a Markov chain, which may be periodic or multichain.

The gain is the long-run average reward, and the bias is the expected sum of reward minus gain.
`recurrent.py` computes the gain on the host, with error bounds that cannot be traced.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array

from jaxrisk.planning.markov_chain import MarkovChain, StateMask, StateValues

MAX_MIXING_STEPS = 1e11
"""A chain that takes longer to mix exceeds the precision of float64, and its gain is NaN."""


class AverageRewardSystem(NamedTuple):
    """A Markov chain and its decomposition into recurrent classes.

    Attributes:
      chain: The Markov chain.
      is_recurrent: Whether each state is recurrent, shape [states].
      anchor: For a recurrent state, the largest state index in its class, shape [states].
    """

    chain: MarkovChain
    is_recurrent: StateMask
    anchor: Array

    @classmethod
    def from_chain(cls, chain: MarkovChain) -> Self:
        index = jnp.arange(chain.state_count, dtype=jnp.int32)
        max_index = chain.max_over_reachable(index)
        # A state is an anchor if it is the `max_index` of every state that it can reach.
        is_anchor = (max_index == index) & (chain.max_over_reachable(-max_index) == -index)
        return cls(chain, chain.find_reachable(is_anchor), max_index)

    def compute_gain(self, reward: StateValues) -> StateValues:
        """Return the long-run average of `reward` from each state."""
        relative_values = self.solve_relative_values(reward)
        transient = self.chain.select_states(~self.is_recurrent)
        class_gain = jnp.where(self.is_recurrent, relative_values[self.anchor], 0)
        gain = transient.solve_values(class_gain, 1.0)
        has_mixed = jnp.abs(relative_values).max() <= MAX_MIXING_STEPS * jnp.abs(reward).max()
        return jnp.where(has_mixed, gain, jnp.nan)

    def compute_bias(self, reward: StateValues) -> StateValues:
        """Return the expected sum over time of `reward` minus its gain, from each state."""
        relative_values = self.solve_relative_values(reward - self.compute_gain(reward))
        return relative_values - self.compute_gain(relative_values)

    def solve_relative_values(self, reward: StateValues) -> StateValues:
        """Solve h(s) + h(anchor) = reward(s) + E h(s′) for the relative values h.

        The term h(anchor) is present only in recurrent states, and equals their class's gain.
        Unlike terminating the chain at the anchor, this is well conditioned even if the anchor is
        rarely visited.
        """
        chain = self.chain
        bordered = chain._replace(
            state=jnp.append(chain.state, jnp.arange(chain.state_count, dtype=chain.state.dtype)),
            next_state=jnp.append(chain.next_state, self.anchor.astype(chain.next_state.dtype)),
            probability=jnp.append(chain.probability, -self.is_recurrent.astype(reward.dtype)),
        )
        return bordered.solve_values(reward, 1.0)
