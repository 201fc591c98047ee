"""The inputs, states and outputs of rollouts."""

from typing import Annotated, Any, NamedTuple

import jax
from annotated_types import Ge, Le
from jaxtyping import Array

from jaxrisk.backends.indexing import INDEX_DTYPE
from jaxrisk.core.moments import Moments
from jaxrisk.core.types import CriticParams, EnvNoise, EnvState
from jaxrisk.envs.protocol import Transition

RolloutLength = Annotated[int, Ge(1), Le(10_000_000)]
DEFAULT_ROLLOUT_LENGTH = 1024


class EpisodeState(NamedTuple):
    """The state of an episode in progress.

    Attributes:
      env_state: The problem's current state.
      timestep: The number of steps t since the episode started.
    """

    env_state: EnvState
    timestep: Array


class RolloutNoise(NamedTuple):
    """All the randomness of a rollout. Every leaf has a leading axis over the steps.

    Attributes:
      policy: The noise for sampling the action.
      problem: The noise for sampling the outcome of the action.
      reset_state: The state to continue from if the step is terminal or forces a restart.
      restart: Whether the episode restarts after the step, even if the step is not terminal.
    """

    policy: Array
    problem: EnvNoise
    reset_state: EnvState
    restart: Array

    @property
    def initial_state(self) -> EpisodeState:
        """The state of a new episode that starts from the first reset state."""
        return EpisodeState(jax.tree.map(lambda leaf: leaf[0], self.reset_state), INDEX_DTYPE(0))


class BatchedRolloutState(NamedTuple):
    """The states of parallel rollouts. Every leaf has a leading axis over the rollouts.

    Attributes:
      env_state: The problem's current state in every rollout.
      critic_params: The weights of every rollout's critic.
    """

    env_state: EnvState
    critic_params: CriticParams


class OnlineCriticUpdate(NamedTuple):
    """A critic for `collect_trajectory` to train, within its own loop where that is faster."""

    critic: Any
    critic_params: CriticParams
    step_size: Array


class Trajectory(NamedTuple):
    """A recorded rollout, which may span several episodes.

    Attributes:
      final_state: The state from which the next rollout continues.
      transitions: The transitions, with a leading axis over the steps.
      timesteps: Every transition's time t within its episode, shape [rollout_length].
      env_states: The states whose observations are `transitions.state`.
      critic_output: The critic's updated weights and TD errors, as `Critic.update_on_trajectory`
        returns them. None unless an `OnlineCriticUpdate` was requested.
    """

    final_state: EpisodeState
    transitions: Transition
    timesteps: Array
    env_states: EnvState
    critic_output: tuple[CriticParams, Moments] | None
