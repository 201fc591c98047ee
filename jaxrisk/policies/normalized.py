"""The network policy of `ppo` and `pathwise`: normalized inputs and smoothly bounded actions."""

import math
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxrisk.core.precision import matmul
from jaxrisk.core.struct import pytree_dataclass
from jaxrisk.core.types import ArrayTree, Numeric
from jaxrisk.envs.protocol import get_observation_size
from jaxrisk.envs.spaces import ActionSpace, Box
from jaxrisk.networks.custom import Module, Network, convert_to_network
from jaxrisk.networks.mlp import MLP
from jaxrisk.policies.neural import (
    SimulatedProblem,
    apply_network,
    init_network_weights,
    sample_action_noise,
)

INPUT_STD = 2.0
"""The standard deviation of a normalized input. At 1, sharp decisions are slow to learn."""
MAX_INPUT = 20.0
"""Normalized inputs are clipped to this magnitude, which a feature with rare values can exceed."""
MIN_INPUT_VARIANCE = 1e-8


class InputStatistics(NamedTuple):
    """The running mean and variance of every element of the observation, shape [inputs]."""

    mean: Array
    variance: Array

    @classmethod
    def from_samples(cls, observations: Array, weights: Array) -> Self:
        """Return the statistics of `observations` [count, inputs] under the `weights` [count]."""
        probabilities = weights / weights.sum()
        mean = matmul(probabilities, observations)
        return cls(mean, matmul(probabilities, (observations - mean) ** 2))

    def normalize(self, observations: Array) -> Array:
        """Return the network's inputs for `observations` of shape [..., inputs]."""
        scale = INPUT_STD * lax.rsqrt(self.variance + MIN_INPUT_VARIANCE)
        return jnp.clip((observations - self.mean) * scale, -MAX_INPUT, MAX_INPUT)

    def update(self, batch: Self, step_size: Array) -> Self:
        """Return the statistics of the mixture in which `batch` has the weight `step_size`."""
        shift = batch.mean - self.mean
        variance = (1 - step_size) * (self.variance + step_size * shift**2)
        return type(self)(self.mean + step_size * shift, variance + step_size * batch.variance)


class NormalizedParams(NamedTuple):
    """The parameters of a `NormalizedPolicy`. Only `network` is trained by gradients.

    Attributes:
      network: The network's weights.
      bias: A constant that is added to the network's outputs.
      noise: The factor on the noise that is added to the outputs, a scalar. At 0 the policy is
        deterministic.
      inputs: The statistics that normalize the observations.
    """

    network: ArrayTree
    bias: Array
    noise: Numeric
    inputs: InputStatistics


class NormalizedSampler(NamedTuple):
    """The inputs of `NormalizedPolicy.select_action` that are constant during a rollout."""

    params: NormalizedParams
    network: MLP | Network
    action_space: ActionSpace

    def compute_outputs(self, inputs: Array) -> Array:
        """Return the logits, or the means before squashing, for one normalized observation."""
        outputs = apply_network(self.network, self.params.network, self.action_space, inputs)
        return outputs + self.params.bias


@pytree_dataclass
class NormalizedPolicy:
    """A policy for a simulator, whose network receives normalized observations.

    It has the sampling methods of `ParametricPolicy`. For `Choices`, the action is the index of the
    largest output after Gumbel noise is added, which at a noise factor of 1 is a softmax. For a
    `Box`, it is the output plus Gaussian noise, squashed into the bounds by `Box.squash`.

    Attributes:
      network: The architecture: an `MLP`, a `Network`, or a Flax or Equinox module.
    """

    network: Module = MLP(layers=2, units=32)

    def __post_init__(self) -> None:
        object.__setattr__(self, "network", convert_to_network(self.network))

    def init(self, problem: SimulatedProblem, key: Array | None = None) -> NormalizedParams:
        """Return initial parameters.

        Args:
          problem: The simulator, which determines the network's input and output sizes.
          key: The PRNG key for the network's initializer, or None for fixed weights.

        Returns:
          Parameters with no bias, a noise factor of 1, and the statistics of a standard normal.
        """
        input_size = get_observation_size(problem)
        return NormalizedParams(
            network=init_network_weights(self.network, problem, key),
            bias=jnp.zeros(problem.actions.output_shape),
            noise=jnp.ones(()),
            inputs=InputStatistics(jnp.zeros(input_size), jnp.ones(input_size)),
        )

    def build_sampler(
        self, params: NormalizedParams, problem: SimulatedProblem, sample_count: float = math.inf
    ) -> NormalizedSampler:
        """Collect the inputs of `select_action`.

        Args:
          params: The policy's parameters.
          problem: The simulator that the policy acts in.
          sample_count: Unused.

        Returns:
          The sampler. It has a gradient only with respect to the trainable weights.
        """
        network = self.network.on(problem)
        constants = lax.stop_gradient(params)
        weights = network.select_trainable(params.network, constants.network)
        return NormalizedSampler(constants._replace(network=weights), network, problem.actions)

    def sample_noise(self, problem: SimulatedProblem, key: Array, count: int) -> Array:
        """Sample the randomness of `count` actions.

        Args:
          problem: The simulator that the policy acts in.
          key: A PRNG key.
          count: The number of actions.

        Returns:
          Standard normal or Gumbel noise, shape [count, *actions.output_shape].
        """
        return sample_action_noise(problem.actions, key, count)

    def select_action(self, sampler: NormalizedSampler, observation: Array, noise: Array) -> Array:
        """Select an action.

        Args:
          sampler: The result of `build_sampler`.
          observation: The observed features, shape [inputs].
          noise: One entry of the result of `sample_noise`.

        Returns:
          The action to pass to `problem.step`, shape `actions.shape`.
        """
        outputs = sampler.compute_outputs(sampler.params.inputs.normalize(observation))
        outputs += sampler.params.noise * noise
        if isinstance(sampler.action_space, Box):
            return sampler.action_space.squash(outputs)
        return jnp.argmax(outputs, axis=-1)
