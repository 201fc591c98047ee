"""A trained policy for a tabular model that also depends on the return accumulated so far."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Integer

from jaxrisk.core.errors import InputError
from jaxrisk.core.struct import callable_pytree_dataclass, static_field
from jaxrisk.core.types import Numeric
from jaxrisk.envs.labels import Labels
from jaxrisk.envs.model import Model
from jaxrisk.policies.lookup import LookupPolicy
from jaxrisk.policies.storage import ADAPTIVE_ARRAYS, LABEL_KEYS, write_policy_arrays


@callable_pytree_dataclass
class AdaptivePolicy(LookupPolicy):
    """A mixture of component policies that depend on the state, the time and the return so far.

    Every episode follows one component policy, which `for_episode` samples. A component observes
    the return so far through the normalized surplus,

        (earned + discounted_values[time, state] − thresholds[component]) / scale[time],

    whose level is the number of `surplus_edges` that are less than or equal to it.

    A time or state axis may be shorter than the model's: its last entry then applies to all later
    indices.

    Attributes:
      mixture_weights: The probability of every component, shape [components].
      thresholds: The return that every component's surplus is measured from, shape [components].
      row_indices: The row of `probabilities` that applies, shape
        [components, times, states, levels].
      probabilities: Action distributions, shape [rows, actions].
      discounted_values: The expected remaining return, discounted to the start of the episode,
        shape [times, states].
      scale: The unit of the surplus, shape [times].
      surplus_edges: The ascending boundaries between levels, shape [levels − 1].
      labels: The names of the states and actions, in the order of their indices.
    """

    mixture_weights: Float[np.ndarray, " components"]
    thresholds: Float[np.ndarray, " components"]
    row_indices: Integer[np.ndarray, "components times states levels"]
    probabilities: Float[np.ndarray, "rows actions"]
    discounted_values: Float[np.ndarray, "times states"]
    scale: Float[np.ndarray, " times"]
    surplus_edges: Float[np.ndarray, " levels-1"]
    labels: Labels = static_field()

    suffix = ".npz"

    @classmethod
    def from_components(cls, components: Sequence[Self], mixture_weights: np.ndarray) -> Self:
        """Create a mixture of component policies.

        Args:
          components: Single-component policies that differ only in `thresholds` and `row_indices`.
          mixture_weights: Their probabilities, shape [len(components)].

        Returns:
          The mixture.
        """
        return dataclasses.replace(
            components[0],
            mixture_weights=mixture_weights,
            thresholds=np.concatenate([component.thresholds for component in components]),
            row_indices=np.concatenate([component.row_indices for component in components]),
        )

    @property
    def observes_return(self) -> bool:
        """Whether the accumulated return has several levels, and so can affect an action."""
        return self.row_indices.shape[-1] > 1

    def get_component(self, index: Numeric) -> Self:
        """Return one component policy.

        Args:
          index: The component's index, a scalar.

        Returns:
          A policy whose only component is that one.
        """
        return dataclasses.replace(
            self,
            mixture_weights=np.ones(1),
            thresholds=self.thresholds[index][None],
            row_indices=self.row_indices[index][None],
        )

    def for_episode(self, key: Array) -> Self:
        """Sample the component policy to follow for one episode.

        Args:
          key: A PRNG key.

        Returns:
          A single-component policy, sampled with the probabilities `mixture_weights`.
        """
        index = jax.random.categorical(key, jnp.log(self.mixture_weights), mode="high")
        return jax.tree.map(jnp.asarray, self).get_component(index)

    def check_compatible(self, model: Model) -> None:
        """Check that `model` has this policy's labels, and every action that the policy takes.

        Args:
          model: The model to check against.

        Raises:
          InputError: If `model` is a simulator, has other labels, or masks an action that has a
            positive probability.
        """
        super().check_compatible(model)
        for state, is_available in enumerate(model.action_mask):
            probabilities = self.probabilities[np.unique(self.row_indices[:, :, state])]
            if probabilities[:, ~is_available].any():
                raise InputError(
                    f"this policy takes an action that state {self.labels.states[state]} does not "
                    "have in model"
                )

    def get_row_index(self, state: Numeric, time: Numeric, earned: Numeric) -> Numeric:
        """Return the index of the row of `probabilities` that applies.

        Args:
          state: State indices, as a NumPy or JAX value.
          time: Steps since the start of the episode, as a NumPy or JAX value.
          earned: The discounted return accumulated so far.

        Returns:
          Row indices, with the broadcast shape of the arguments.

        Raises:
          InputError: If the policy has several components.
        """
        if len(self.mixture_weights) > 1:
            raise InputError("this policy is a mixture: begin each episode with for_episode(key)")
        return self.get_component_row_index(np.intp(0), state, time, earned)

    def get_component_row_index(
        self, index: Numeric, state: Numeric, time: Numeric, earned: Numeric
    ) -> Numeric:
        """Return `get_component(index).get_row_index(state, time, earned)`, without a copy.

        Args:
          index: The component's index.
          state: State indices.
          time: Steps since the start of the episode.
          earned: The discounted return accumulated so far.

        Returns:
          Row indices, with the broadcast shape of the arguments.
        """
        discounted_value = _index_clipped(self.discounted_values, time, state)
        surplus = earned + discounted_value - self.thresholds[index]
        normalized_surplus = surplus / _index_clipped(self.scale, time)
        level = self.surplus_edges.searchsorted(normalized_surplus, side="right")
        return _index_clipped(self.row_indices, index, time, state, level)

    def get_level_start(self, state: np.ndarray, time: int, level: np.ndarray) -> np.ndarray:
        """Return the value of `earned` at which a level begins, for a single-component policy.

        Args:
          state: State indices, shape [count].
          time: The number of steps since the start of the episode.
          level: Level indices, shape [count].

        Returns:
          The lower ends of the levels, shape [count]; −∞ for level 0.
        """
        time_index = np.intp(time)
        normalized_surplus = np.append(-np.inf, self.surplus_edges)[level]
        surplus = normalized_surplus * _index_clipped(self.scale, time_index)
        discounted_value = _index_clipped(self.discounted_values, time_index, state)
        return surplus + self.thresholds[0] - discounted_value

    def _write_file(self, path: Path) -> None:
        arrays = {key: getattr(self, stored.field) for key, stored in ADAPTIVE_ARRAYS.items()}
        write_policy_arrays(path, arrays | dict(zip(LABEL_KEYS, self.labels, strict=True)))

    def __repr__(self) -> str:
        component_count, _, state_count, level_count = self.row_indices.shape
        return (
            f"AdaptivePolicy({state_count} states, {level_count} levels, "
            f"{component_count} components)"
        )


def _index_clipped(array: Numeric, *indices: Numeric) -> Numeric:
    """Return `array[indices]`, with every index clipped to the last entry of its axis."""
    clipped = (index.clip(max=size - 1) for index, size in zip(indices, array.shape, strict=True))
    return array[tuple(clipped)]
