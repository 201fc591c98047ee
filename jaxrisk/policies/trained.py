"""The interface of the policies that solvers return and that `load_policy` reads."""

import abc
import os
from pathlib import Path
from typing import ClassVar, Self

from jaxtyping import Array, ArrayLike

from jaxrisk.core.errors import InputError
from jaxrisk.core.types import EnvState
from jaxrisk.envs.model import Model


class TrainedPolicy(abc.ABC):
    """A policy with fixed parameters, which can be called for actions and saved.

    Every subclass is a pytree, and can be called under `jax.jit` and `jax.vmap`:

        episode_policy = policy.for_episode(episode_key)
        action = episode_policy(state, step_key, time=0, earned=0.0)

    Attributes:
      suffix: The file extension that `save` requires.
    """

    suffix: ClassVar[str]

    @abc.abstractmethod
    def __call__(
        self, state: EnvState, key: Array, time: ArrayLike = 0, earned: ArrayLike = 0.0
    ) -> Array:
        """Sample an action.

        Args:
          state: A state index for a tabular model, or a state as a simulator's `reset` and `step`
            return it.
          key: A PRNG key.
          time: The number of steps since the start of the episode.
          earned: The discounted return accumulated since the start of the episode.

        Returns:
          An action index for a tabular model, or the action to pass to a simulator's `step`.
        """

    def for_episode(self, key: Array) -> Self:
        """Return the policy to follow for one episode.

        Args:
          key: A PRNG key, which a mixture uses to sample one of its component policies.

        Returns:
          That component policy, or this policy itself if it is not a mixture.
        """
        return self

    @abc.abstractmethod
    def check_compatible(self, model: Model) -> None:
        """Check that this policy can act in `model`.

        Args:
          model: The model to check against.

        Raises:
          InputError: If the model's states, observations or actions are not the policy's.
        """

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write this policy atomically to a file that `jaxrisk.load_policy` reads.

        Args:
          path: The file to create or replace. It must end in `suffix`.

        Raises:
          InputError: If `path` has another extension or cannot be written.
        """
        if not os.fspath(path).lower().endswith(self.suffix):
            raise InputError(
                f"path must end in {self.suffix} to save this {type(self).__name__}; got '{path}'"
            )
        self._write_file(Path(path))

    @abc.abstractmethod
    def _write_file(self, path: Path) -> None:
        """Write this policy to `path`, whose extension `save` has checked."""
