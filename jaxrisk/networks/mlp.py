"""The default network: a multilayer perceptron."""

import itertools
from typing import Annotated, Any, Self

import jax.numpy as jnp
import numpy as np
from annotated_types import Ge, Le
from jax import lax
from jaxtyping import Array

from jaxrisk.backends.random import sample_open_uniform
from jaxrisk.core.precision import matmul
from jaxrisk.core.ranges import Positive
from jaxrisk.core.struct import pytree_dataclass, static_field
from jaxrisk.core.types import ArrayTree, Numeric

UnitCount = Annotated[int, Ge(1), Le(1024)]
LayerCount = Annotated[int, Ge(0), Le(8)]
Layers = list[Numeric]
"""One matrix per layer, with shape [inputs + 1, outputs]. Its last row is the bias."""


@pytree_dataclass
class MLP:
    """A tanh multilayer perceptron with a skip connection from its input to its output layer.

    The output layer is initialized to zero, so the initial outputs are 0.

    Attributes:
      layers: The number of hidden layers, from 0 to 8. With 0, the network is linear.
      units: The width of every hidden layer, from 1 to 1,024.
      scale: The change in a weight per unit of the policy parameters θ.
    """

    layers: LayerCount = static_field(default=1)
    units: UnitCount = static_field(default=16)
    scale: Positive = 0.25

    def on(self, problem: Any) -> Self:
        """Resolve the structure of the input.

        Args:
          problem: The simulator whose observations are the input.

        Returns:
          This network, which always takes a flat vector.
        """
        return self

    def init_weights(
        self, input_size: int, output_size: int, key: Array | None = None
    ) -> ArrayTree:
        """Initialize the weights.

        Args:
          input_size: The number of features.
          output_size: The number of outputs.
          key: A PRNG key, or None for reference weights that are the same in every call.

        Returns:
          A dict with a list of matrices under "hidden" and one matrix under "output". The last
          row of every matrix is the bias.
        """
        hidden_size = self.units if self.layers > 0 else 0
        return {
            "hidden": init_hidden_layers(input_size, self.units, self.layers, key),
            "output": np.zeros((input_size + hidden_size + 1, output_size)),
        }

    def select_trainable(self, updated: ArrayTree, original: ArrayTree) -> ArrayTree:
        """Combine two pytrees of weights, as `Network.select_trainable` does.

        Args:
          updated: The source of the trainable weights.
          original: Unused, because every weight is trainable.

        Returns:
          `updated`.
        """
        return updated

    def __call__(self, weights: ArrayTree, features: Array) -> Array:
        """Apply the network.

        Args:
          weights: Weights with the structure that `init_weights` returns.
          features: Observations, with shape [..., input_size].

        Returns:
          The outputs, with shape [..., output_size].
        """
        return _apply_affine(weights["output"], append_hidden_features(weights["hidden"], features))


def init_hidden_layers(
    input_size: int, unit_count: int, layer_count: int, key: Array | None = None
) -> Layers:
    """Sample standard normal weights and biases uniform on (−1, 1), from seed 0 if `key` is None.

    The weights need no scaling, because a layer divides by the square root of its input size.
    """
    shapes = list(itertools.pairwise([input_size] + [unit_count] * layer_count))
    if key is None or layer_count == 0:
        rng = np.random.default_rng(0)
        return [
            np.vstack([rng.normal(size=(rows, columns)), rng.uniform(-1, 1, columns)])
            for rows, columns in shapes
        ]
    # One draw covers all layers, because every draw adds to the compilation time.
    sizes = [(rows + 1) * columns for rows, columns in shapes]
    uniforms = 2 * sample_open_uniform(key, (sum(sizes),)) - 1
    layers = [flat.reshape(-1, unit_count) for flat in jnp.split(uniforms, np.cumsum(sizes)[:-1])]
    # The inverse of the normal CDF transforms the weights; the bias row stays uniform.
    return [layer.at[:-1].set(2**0.5 * lax.erf_inv(layer[:-1])) for layer in layers]


def append_hidden_features(layers: Layers, features: Array) -> Array:
    """Concatenate `features` with the activations of the last hidden layer, if there is one."""
    if not layers:
        return features
    activations = features
    for layer in layers:
        activations = jnp.tanh(_apply_affine(layer, activations))
    return jnp.concatenate([features, activations], axis=-1)


def _apply_affine(layer: Array, inputs: Array) -> Array:
    return matmul(inputs, layer[:-1]) * inputs.shape[-1] ** -0.5 + layer[-1]
