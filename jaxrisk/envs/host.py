"""`HostSimulator`: a problem whose environments are stateful Python objects outside JAX.

Compiled rollouts step a batch of them through a callback, and pass the result to `step` as its
noise. Wrappers, policies and critics therefore treat it as any other simulator.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from jaxtyping import Array

from jaxrisk.core.struct import pytree_dataclass, static_field
from jaxrisk.core.types import ArrayTree, Numeric
from jaxrisk.envs.simulator import Simulator

NO_SESSION = -1
HOST_BUDGET_FRACTION = 1 / 32
"""The default budgets of training and evaluation, relative to those for a JAX simulator."""


class HostStep(NamedTuple):
    """One step of a batch of environments. Every leaf has a leading axis over them.

    Attributes:
      observation: The observation that the action led to, even if that ended the episode.
      restart_observation: The observation from which a new episode starts, if one does.
      signals: The reward, followed by the costs in the order of their names.
      flags: Whether the episode terminated; whether it was truncated; and whether the step is
        padding, which only waits for the environment to reset itself. Shape [environments, 3].
    """

    observation: ArrayTree
    restart_observation: ArrayTree
    signals: Numeric
    flags: Numeric


class HostOutcome(NamedTuple):
    """The noise of a `HostSimulator`: what its `step` returns."""

    observation: ArrayTree
    reward: Array
    terminal: Array
    costs: dict[str, Array]


class Sessions(Protocol):
    """The live batches of environments, each of which has a unique integer id."""

    cost_names: Sequence[str]

    def attach(
        self, session: int, count: int, seed: int, is_single_episode: bool
    ) -> tuple[int, ArrayTree | None]:
        """Give the batch `session` a new id or, if there is none, reset a batch of `count`.

        An id can be attached only once, so a replayed state gets new episodes.

        Args:
          is_single_episode: Whether the batch is unused once every episode has ended.

        Returns:
          The new id, and the initial observations if the batch was reset.
        """

    def step(self, session: int, actions: np.ndarray, must_reset: np.ndarray) -> HostStep:
        """Apply `actions`, and then start a new episode where one has ended or `must_reset`."""


@pytree_dataclass
class HostSimulator(Simulator):
    """A simulator whose state is an observation. Create one with `jaxrisk.from_gymnasium`.

    Its own `reset` and `noise` return only placeholders, so it needs `rollout.host`.

    Attributes:
      sessions: The environments.
    """

    sessions: Sessions | None = static_field(default=None)


def is_on_host(problem: Any) -> bool:
    """Return whether `problem` is a `HostSimulator`, or wraps one."""
    return getattr(problem, "sessions", None) is not None


def get_budget_fraction(problem: Any) -> float:
    """Return the factor on default numbers of transitions, which Python code takes longer for."""
    return HOST_BUDGET_FRACTION if is_on_host(problem) else 1.0
