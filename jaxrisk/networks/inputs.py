"""The structure of a simulator's features, which an observation holds as one flat vector."""

import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrisk.core.types import ArrayTree


class NetworkInput(NamedTuple):
    """The input of a `Network` with `structured=True`.

    Attributes:
      features: The standardized features, with the pytree structure and the shapes that the
        simulator's `features` function returns, such as a dict or an image.
      context: The time step if there is a horizon, followed by the accumulated return if the policy
        observes it, shape [0], [1] or [2].
    """

    features: ArrayTree
    context: Array


class FeatureLayout(NamedTuple):
    """The pytree structure and the leaf shapes of a simulator's features. It is hashable."""

    structure: jax.tree_util.PyTreeDef
    shapes: tuple[tuple[int, ...], ...]

    @classmethod
    def from_example(cls, features: ArrayTree) -> Self:
        """Return the layout of `features`, whose leaves may be abstract."""
        leaves, structure = jax.tree.flatten(features)
        return cls(structure, tuple(map(np.shape, leaves)))

    @property
    def size(self) -> int:
        """The number of features."""
        return sum(map(math.prod, self.shapes))

    def unflatten(self, observation: Array) -> NetworkInput:
        """Split one observation into the features and the context that follows them."""
        *chunks, context = jnp.split(observation, np.cumsum(list(map(math.prod, self.shapes))))
        leaves = map(jnp.reshape, chunks, self.shapes)
        return NetworkInput(jax.tree.unflatten(self.structure, leaves), context)
