"""The wrapper for a user's network: a pair of functions, or a Flax or Equinox module."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrisk.core.errors import InputError, wrap_user_errors
from jaxrisk.core.ranges import Positive
from jaxrisk.core.struct import pytree_dataclass, static_field
from jaxrisk.core.types import ArrayTree
from jaxrisk.networks.inputs import FeatureLayout
from jaxrisk.networks.mlp import MLP

Module = Any
"""An `MLP`, a `Network`, or a module of Flax (Linen or NNX) or Equinox."""


@pytree_dataclass
class Network:
    """A user-defined network, such as `Network(module.init, module.apply)` for a Flax module.

    Only floating-point leaves are trained. In Flax's variables, only the collection "params" is.

    Attributes:
      init: Maps a PRNG key and an example input to the initial weights. They are any pytree, such
        as an Equinox module.
      apply: Maps the weights and one input to logits, or to the means of continuous actions.
      scale: The change in a weight per unit of the policy parameters θ, whose default step sizes
        and bounds are chosen for logits.
      structured: Whether the input is a `NetworkInput`, which keeps the structure of dict and image
        features. Otherwise it is one flat vector.
      layout: The structure of the features, which `on` takes from the simulator.
    """

    init: Callable[[Array, Any], ArrayTree] = static_field()
    apply: Callable[[ArrayTree, Any], Array] = static_field()
    scale: Positive = 0.05
    structured: bool = static_field(default=False)
    layout: FeatureLayout | None = static_field(default=None, repr=False)

    unused_fields = ("structured",)

    def on(self, problem: Any) -> Self:
        """Resolve the structure of the input.

        Args:
          problem: The simulator whose observations are the input.

        Returns:
          The network for `problem`.
        """
        return dataclasses.replace(self, layout=problem.feature_layout) if self.structured else self

    def init_weights(
        self, input_size: int, output_size: int, key: Array | None = None
    ) -> ArrayTree:
        """Initialize the weights.

        Args:
          input_size: The number of elements in an observation.
          output_size: Unused, because `init` determines the number of outputs.
          key: A PRNG key, or None for reference weights that are the same in every call.

        Returns:
          The result of `init`, with None in place of every leaf that is not floating-point.
        """
        if key is None:
            return _select_floats(_init_reference(self.init, self.layout, input_size))
        return _select_floats(self.init(key, _build_input(self.layout, jnp.zeros(input_size))))

    def select_trainable(self, updated: ArrayTree, original: ArrayTree) -> ArrayTree:
        """Combine two pytrees of weights.

        Args:
          updated: The source of the trainable weights.
          original: The source of the others, such as Flax's `batch_stats`.

        Returns:
          A pytree with the same structure.
        """
        is_flax = (
            isinstance(updated, Mapping)
            and "params" in updated
            and all(isinstance(collection, Mapping) for collection in updated.values())
        )
        return type(updated)({**original, "params": updated["params"]}) if is_flax else updated

    def restore_weights(self, weights: ArrayTree, input_size: int) -> ArrayTree:
        """Put back the leaves that `init_weights` omits.

        Args:
          weights: Weights with the structure that `init_weights` returns.
          input_size: The number of elements in an observation.

        Returns:
          The pytree that `apply` takes.
        """
        reference = _init_reference(self.init, self.layout, input_size)
        return jax.tree.map(
            lambda leaf, weight: leaf if weight is None else weight, reference, weights
        )

    def __call__(self, weights: ArrayTree, features: Array) -> Array:
        """Apply the network.

        Args:
          weights: Weights with the structure that `init_weights` returns.
          features: One observation, with shape [input_size].

        Returns:
          The logits, or the means of continuous actions.
        """
        weights = self.restore_weights(weights, len(features))
        with wrap_user_errors(f"the network, for an observation of size {len(features)},"):
            return self.apply(weights, _build_input(self.layout, features))


def convert_to_network(module: Module) -> MLP | Network:
    """Return `module` as a network. An Equinox or NNX module's weights are the initial ones.

    Raises:
      InputError: If `module` has none of the types that `Module` lists.
    """
    if isinstance(module, MLP | Network):
        return module
    is_instance = not isinstance(module, type)
    nnx = sys.modules.get("flax.nnx")
    if nnx is not None and isinstance(module, nnx.Module):
        definition, params, others = nnx.split(module, nnx.Param, ...)
        return Network(
            lambda key, inputs: params,
            lambda params, inputs: nnx.merge(definition, params, others, copy=True)(inputs),
        )
    if is_instance and hasattr(module, "init") and hasattr(module, "apply"):
        return Network(module.init, module.apply)
    if callable(module) and jax.tree_util.is_tree_node(type(module)):
        return Network(lambda key, inputs: module, lambda module, inputs: module(inputs))
    raise InputError(
        "network must be an MLP, a Network, or an instance of a Flax or Equinox module; got "
        f"{module!r}"
    )


def _build_input(layout: FeatureLayout | None, observation: Array) -> Any:
    return observation if layout is None else layout.unflatten(observation)


def _is_array(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | float)


def _select_floats(tree: ArrayTree) -> ArrayTree:
    def select(leaf: Any) -> Any:
        is_float = _is_array(leaf) and jnp.issubdtype(jax.typeof(leaf).dtype, jnp.floating)
        return leaf if is_float else None

    return jax.tree.map(select, tree)


@functools.lru_cache(maxsize=16)
def _init_reference(
    init: Callable[[Array, Any], ArrayTree], layout: FeatureLayout | None, input_size: int
) -> ArrayTree:
    """Return the result of `init` for a fixed key. Leaves that are not arrays bypass `jit`."""
    traced_results = []

    @jax.jit
    def init_arrays(key: Array) -> ArrayTree:
        result = init(key, _build_input(layout, jnp.zeros(input_size)))
        traced_results.append(result)
        return jax.tree.map(lambda leaf: leaf if _is_array(leaf) else None, result)

    # Evaluate eagerly even during a trace, so that the cache never holds a tracer.
    with jax.core.eval_context(), wrap_user_errors("the network's init"):
        arrays = jax.device_get(init_arrays(jax.random.key(0)))
    return jax.tree.map(
        lambda leaf, array: leaf if array is None else array, traced_results[0], arrays
    )
