"""`TabularMDP`: a finite Markov decision process, stored as flat arrays of outcomes."""

import dataclasses
from typing import Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, UInt32

from jaxrisk.backends.indexing import INDEX_DTYPE, read_row
from jaxrisk.backends.random import sample_uint32
from jaxrisk.core.errors import InputError
from jaxrisk.core.ranges import Fraction
from jaxrisk.core.struct import pytree_dataclass, static_field
from jaxrisk.envs import search_tree
from jaxrisk.envs.protocol import AnyOutcome, CostOutcome, Features, Outcome

TabularNoise: TypeAlias = tuple[Array, Array | None]
"""Random words that select outcomes, and standard normal samples if rewards are noisy."""


@pytree_dataclass
class TabularMDP:
    """A finite MDP with known transition probabilities and rewards, which implements `Problem`.

    Create one with `from_outcomes`, `from_arrays` or `load`.

    Memory is proportional to the number of outcomes. The arrays are NumPy arrays, and real numbers
    are float64: exact evaluation reads them in full precision, and a jitted learner receives them
    as float32.

    Attributes:
      pair: `state * action_count + action` for every outcome, in ascending order, shape [outcomes].
      next_state: The state that every outcome leads to, shape [outcomes].
      probability: The probability of every outcome, conditional on its pair, shape [outcomes].
      reward: The mean reward of every outcome, shape [outcomes].
      reward_noise: The standard deviation of the Gaussian noise on every reward, shape [outcomes],
        or None if no reward is noisy.
      outcome_tree: The search tree that samples an outcome of a pair.
      action_mask: The available actions, shape [states, actions].
      terminal: A mask of the states from which no nonzero reward or cost is reachable, shape
        [states], or None if there are no such states.
      start_state: The possible initial states, shape [starts].
      start_probability: The probabilities of the initial states, shape [starts].
      start_tree: The search tree that samples an index into `start_state`.
      discount: The discount factor, in [0, 1].
      features: The default linear features of policies and critics, or None for tables.
      average: Whether the criterion is the long-run per-step reward rather than the return.
      costs: The costs of every outcome, shape [outcomes], by name.
    """

    pair: UInt32[np.ndarray, " outcomes"]
    next_state: UInt32[np.ndarray, " outcomes"]
    probability: Float[np.ndarray, " outcomes"]
    reward: Float[np.ndarray, " outcomes"]
    reward_noise: Float[np.ndarray, " outcomes"] | None
    outcome_tree: search_tree.SearchTree
    action_mask: Bool[np.ndarray, "states actions"]
    terminal: Bool[np.ndarray, " states"] | None
    start_state: UInt32[np.ndarray, " starts"]
    start_probability: Float[np.ndarray, " starts"]
    start_tree: search_tree.SearchTree
    discount: Fraction
    features: Features | None = None
    average: bool = static_field(default=False)
    costs: dict[str, Float[np.ndarray, " outcomes"]] = dataclasses.field(default_factory=dict)

    @property
    def cost_names(self) -> tuple[str, ...]:
        """The names of the cost signals."""
        return tuple(self.costs)

    @property
    def fixed_start(self) -> bool:
        """Whether there is only one initial state."""
        return self.start_state.shape[-1] == 1

    @property
    def horizon(self) -> None:
        """Always None. `with_horizon` returns a problem that has a horizon."""
        return None

    def remaining(self, state: Array) -> float:
        """Return 1.0 for any `state`, because there is no horizon. See `Problem.remaining`."""
        return 1.0

    def observe(self, state: Array) -> Array:
        """Return the state index `state` unchanged, because the MDP is fully observed."""
        return state

    def with_discount(self, discount: float) -> Self:
        """Return a copy of this MDP with another discount factor.

        Args:
          discount: The new discount factor, in [0, 1].

        Raises:
          InputError: If the MDP has the average-reward criterion.
        """
        if self.average:
            raise InputError(
                f"the average reward has no discount; got discount={discount} for a problem with "
                "average=True"
            )
        return dataclasses.replace(self, discount=discount)

    def reset(self, key: Array, count: int) -> UInt32[Array, " count"]:
        """Sample independent initial states.

        Args:
          key: A random key.
          count: The number of states.

        Returns:
          State indices, shape [count].
        """
        if self.fixed_start:
            return jnp.full(count, self.start_state[0], INDEX_DTYPE)

        def sample_initial_state(word: Array) -> Array:
            index = search_tree.sample_index(self.start_tree, INDEX_DTYPE(0), word)
            return read_row(self.start_state, index)

        return jax.vmap(sample_initial_state)(sample_uint32(key, count))

    def noise(self, key: Array, count: int) -> TabularNoise:
        """Sample the randomness of independent steps.

        Args:
          key: A random key.
          count: The number of steps.

        Returns:
          Uniform uint32 words that select outcomes, and standard normal samples for the reward
          noise, both of shape [count]. The second is None if no reward is noisy.
        """
        if self.reward_noise is None:
            return sample_uint32(key, count), None
        outcome_key, reward_key = jax.random.split(key)
        return sample_uint32(outcome_key, count), jax.random.normal(reward_key, (count,))

    def step(self, state: Array, action: Array, noise: TabularNoise) -> AnyOutcome:
        """Apply one action.

        Args:
          state: A scalar state index.
          action: The scalar index of an action that is available in `state`.
          noise: One entry, along the leading axis, of the result of `noise`.

        Returns:
          The next state, the reward, whether the next state is terminal, and any costs.
        """
        word, normal = noise
        pair = state * self.action_mask.shape[-1] + action
        outcome = search_tree.sample_index(self.outcome_tree, pair, word)
        next_state = read_row(self.next_state, outcome)
        reward = read_row(self.reward, outcome)
        if self.reward_noise is not None and normal is not None:
            reward += read_row(self.reward_noise, outcome) * normal
        terminal = jnp.bool(False) if self.terminal is None else read_row(self.terminal, next_state)
        if not self.costs:
            return Outcome(next_state, reward, terminal)
        costs = {name: read_row(cost, outcome) for name, cost in self.costs.items()}
        return CostOutcome(next_state, reward, terminal, costs)
