"""The base class of trained policies that look up action probabilities in a table."""

import abc
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxrisk.core.errors import InputError
from jaxrisk.core.types import Numeric
from jaxrisk.envs.labels import Labels
from jaxrisk.envs.model import Model
from jaxrisk.envs.protocol import has_discrete_observations
from jaxrisk.policies.trained import TrainedPolicy


class LookupPolicy(TrainedPolicy):
    """A trained policy for a tabular model, which samples from one row of `probabilities`.

    A subclass declares both attributes as dataclass fields, and implements `get_row_index`.

    Attributes:
      probabilities: Action distributions, shape [rows, actions].
      labels: The names of the states and actions, in the order of their indices.
    """

    probabilities: Float[np.ndarray, "rows actions"]
    labels: Labels

    @abc.abstractmethod
    def get_row_index(self, state: Numeric, time: Numeric, earned: Numeric) -> Numeric:
        """Return the index of the row of `probabilities` that applies.

        Args:
          state: State indices, as a NumPy or JAX value.
          time: Steps since the start of the episode, as a NumPy or JAX value.
          earned: The discounted return accumulated so far.

        Returns:
          Row indices, broadcast over the arguments that the policy depends on.
        """

    def __call__(
        self, state: ArrayLike, key: Array, time: ArrayLike = 0, earned: ArrayLike = 0.0
    ) -> Array:
        """Sample an action.

        Args:
          state: A state index, or an array of them. `labels.states` has their names.
          key: A PRNG key.
          time: The number of steps since the start of the episode.
          earned: The discounted return accumulated since the start of the episode.

        Returns:
          An action index for every state. `labels.actions` has their names.

        Raises:
          InputError: If the policy is a mixture. Call `for_episode` to sample a component.
        """
        policy = jax.tree.map(jnp.asarray, self)  # A tracer cannot index a NumPy array.
        row_index = policy.get_row_index(jnp.asarray(state), jnp.asarray(time), jnp.asarray(earned))
        return jax.random.categorical(key, jnp.log(policy.probabilities[row_index]), mode="high")

    def check_compatible(self, model: Model) -> None:
        """Check that `model` is tabular, and has this policy's states and actions.

        Args:
          model: The model to check against.

        Raises:
          InputError: If `model` is a simulator, or its labels differ in number, name or order.
        """
        if not has_discrete_observations(model.problem):
            raise InputError("this is a policy for a table, but model is a simulator")
        _check_labels("states", self.labels.states, model.labels.states)
        _check_labels("actions", self.labels.actions, model.labels.actions)


def _check_labels(field: str, policy_labels: Sequence[str], model_labels: Sequence[str]) -> None:
    message = f"this policy is for a model with other {field}"
    if len(policy_labels) != len(model_labels):
        raise InputError(
            f"{message}: it has {len(policy_labels)}, and model has {len(model_labels)}"
        )
    # A problem without labels is labeled by its indices, so only its size can be compared.
    index_labels = tuple(str(index) for index in range(len(policy_labels)))
    if index_labels in (tuple(policy_labels), tuple(model_labels)):
        return
    for policy_label, model_label in zip(policy_labels, model_labels, strict=True):
        if policy_label != model_label:
            raise InputError(f"{message}: it has '{policy_label}' where model has '{model_label}'")
