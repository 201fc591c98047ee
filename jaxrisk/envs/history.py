"""A wrapper whose state holds everything that a trained policy may depend on."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxrisk.backends.indexing import INDEX_DTYPE
from jaxrisk.core.struct import pytree_dataclass
from jaxrisk.core.types import EnvNoise, EnvState
from jaxrisk.envs.protocol import AnyOutcome, ProblemWrapper, has_discrete_observations
from jaxrisk.envs.simulator import Simulator


class HistoryState(NamedTuple):
    """The state of a `HistoryEnv`.

    Attributes:
      state: The state of the inner problem.
      time: The number of steps since the start of the episode.
      earned: The discounted sum of the rewards so far.
      episode_seed: Random bits that select the episode's component of a mixture policy.
    """

    state: EnvState
    time: Array
    earned: Array
    episode_seed: Array


@pytree_dataclass
class HistoryEnv(ProblemWrapper):
    """The base class of problems that track the time and the return. Subclasses add `observe`.

    Attributes:
      problem: The inner problem.
    """

    problem: Any

    features = None

    def reset(self, key: Array, count: int) -> HistoryState:
        seed_key, reset_key = jax.random.split(key)
        return HistoryState(
            state=self.problem.reset(reset_key, count),
            time=jnp.zeros(count, jnp.int32),
            earned=jnp.zeros(count),
            episode_seed=jax.random.bits(seed_key, (count,), INDEX_DTYPE),
        )

    def step(self, state: HistoryState, action: Array, noise: EnvNoise) -> AnyOutcome:
        outcome = self._step_inner(state.state, action, noise)
        earned = state.earned + self.problem.discount**state.time * outcome.reward
        next_state = HistoryState(outcome.next_state, state.time + 1, earned, state.episode_seed)
        return outcome._replace(next_state=next_state)

    def get_policy_state(self, state: HistoryState) -> EnvState:
        """Return the first argument of a policy: a state index, or the user's own state."""
        problem = self.problem
        if not has_discrete_observations(problem):
            return state.state.state if isinstance(problem, Simulator) else state.state
        # Under a horizon, the inner observation is time · state count + state index.
        state_count = len(problem.action_mask) // (problem.horizon or 1)
        return (problem.observe(state.state) % state_count).astype(jnp.int32)

    def _step_inner(self, state: EnvState, action: Array, noise: EnvNoise) -> AnyOutcome:
        return self.problem.step(state, action, noise)
