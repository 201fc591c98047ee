"""Neural network policies for simulators, with a softmax or a Gaussian output distribution."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from jaxrisk.backends.random import sample_open_uniform
from jaxrisk.core.errors import InputError
from jaxrisk.core.struct import pytree_dataclass
from jaxrisk.core.types import ArrayTree
from jaxrisk.envs.protocol import Transition, get_observation_size
from jaxrisk.envs.spaces import ActionSpace, Box
from jaxrisk.networks.custom import Module, Network, convert_to_network
from jaxrisk.networks.mlp import MLP

INITIAL_STD = 0.5
"""The initial standard deviation of a continuous action, in units of half its range."""

SimulatedProblem = Any
"""A `Problem` that has an action space, `actions`: a simulator or a wrapper around one."""


class PolicyWeights(NamedTuple):
    """The trainable values of a `NetworkPolicy`.

    Attributes:
      network: The network's weights.
      log_std: The log standard deviation of every continuous action, in units of half its range.
        None for discrete actions.
    """

    network: ArrayTree
    log_std: Array | None


class NetworkSampler(NamedTuple):
    """The inputs of `NetworkPolicy.select_action` that are constant during a rollout."""

    weights: PolicyWeights
    network: MLP | Network
    action_space: ActionSpace


@pytree_dataclass
class NetworkPolicy:
    """A policy for a simulator, computed by a neural network from the observed features.

    It implements `ParametricPolicy`. For `Choices`, the network's outputs are the logits of a
    softmax. For a `Box`, they are the means of a diagonal Gaussian with learned standard
    deviations.

    θ is one flat vector, with weights = reference weights + `network.scale` · θ. The actor and the
    perturbation estimators therefore treat any pytree of weights as they treat a table of logits.

    Attributes:
      network: The architecture: an `MLP`, a `Network`, or a Flax or Equinox module.
    """

    network: Module = MLP()

    def __post_init__(self) -> None:
        object.__setattr__(self, "network", convert_to_network(self.network))

    def init(self, problem: SimulatedProblem) -> Float[Array, " parameters"]:
        """Return the parameters of the fixed reference weights.

        Args:
          problem: The simulator, which determines the network's input and output sizes.

        Returns:
          Zeros, shape [parameters].
        """
        reference, _ = self._init_flat_weights(problem)
        return jnp.zeros_like(reference)

    def sample_params(self, problem: SimulatedProblem, key: Array) -> Float[Array, " parameters"]:
        """Return the parameters of randomly initialized weights.

        Args:
          problem: The simulator, which determines the network's input and output sizes.
          key: The PRNG key for the network's initializer.

        Returns:
          θ, shape [parameters].
        """
        sampled, _ = self._init_flat_weights(problem, key)
        reference, _ = self._init_flat_weights(problem)
        return (sampled - reference) / self.network.scale

    def compute_weights(self, params: Array, problem: SimulatedProblem) -> PolicyWeights:
        """Convert the flat parameters to the network's pytree of weights.

        Args:
          params: θ, shape [parameters].
          problem: The simulator that the policy acts in.

        Returns:
          The network's weights and, for a `Box`, the log standard deviations.
        """
        reference, unravel = self._init_flat_weights(problem)
        weights = unravel(reference + self.network.scale * params)
        network_weights = self.network.select_trainable(weights.network, unravel(reference).network)
        return weights._replace(network=network_weights)

    def build_sampler(
        self, params: Array, problem: SimulatedProblem, sample_count: float = math.inf
    ) -> NetworkSampler:
        """Precompute the inputs of `select_action`.

        Args:
          params: θ, shape [parameters].
          problem: The simulator that the policy acts in.
          sample_count: Unused.

        Returns:
          The weights, the network and the action space.
        """
        weights = self.compute_weights(params, problem)
        return NetworkSampler(weights, self.network.on(problem), problem.actions)

    def sample_noise(self, problem: SimulatedProblem, key: Array, count: int) -> Array:
        """Sample the randomness of `count` actions.

        Args:
          problem: The simulator that the policy acts in.
          key: A PRNG key.
          count: The number of actions.

        Returns:
          Standard normal noise for a `Box`, shape [count, *actions.shape], or standard Gumbel
          noise for `Choices`, shape [count, *actions.shape, actions.count].
        """
        return sample_action_noise(problem.actions, key, count)

    def select_action(self, sampler: NetworkSampler, observation: Array, noise: Array) -> Array:
        """Select an action by the Gumbel-max trick, or by adding scaled noise to the mean.

        Args:
          sampler: The result of `build_sampler`.
          observation: The observed features, shape [features].
          noise: One entry of the result of `sample_noise`.

        Returns:
          The action, shape `actions.shape`. A continuous action is not yet scaled or clipped to
          the `Box`: the simulator does that.

        Raises:
          InputError: If the network's output size does not match the action space.
        """
        outputs = self._apply_network(sampler, observation)
        if sampler.weights.log_std is None:
            return jnp.argmax(outputs + noise, axis=-1)
        return outputs + jnp.exp(sampler.weights.log_std) * noise

    def compute_log_probability(
        self, params: Array, problem: SimulatedProblem, observation: Array, action: Array
    ) -> Float[Array, ""]:
        """Compute log π(action|observation), up to a constant that does not depend on θ.

        Args:
          params: θ, shape [parameters].
          problem: The simulator that the policy acts in.
          observation: The observed features, shape [features].
          action: An action as `select_action` returns it.

        Returns:
          The log probability or log density, shape [].

        Raises:
          InputError: If the network's output size does not match the action space.
        """
        sampler = self.build_sampler(params, problem)
        outputs = self._apply_network(sampler, observation)
        log_std = sampler.weights.log_std
        if log_std is None:
            one_hot = jax.nn.one_hot(action, outputs.shape[-1])
            return jnp.sum(jax.nn.log_softmax(outputs), where=one_hot > 0)
        return -jnp.sum(((action - outputs) * jnp.exp(-log_std)) ** 2 / 2 + log_std)

    def sum_scores(
        self,
        params: Array,
        problem: SimulatedProblem,
        transitions: Transition,
        weights: Float[Array, " steps"],
    ) -> Float[Array, " parameters"]:
        """Compute Σ_t weights_t ∇ log π(a_t|s_t) over a sequence of transitions.

        Args:
          params: θ, shape [parameters].
          problem: The simulator that the policy acts in.
          transitions: The observations s_t and actions a_t, with a leading axis of length `steps`.
          weights: The weight of every step, shape [steps].

        Returns:
          The sum, shape [parameters].
        """

        def compute_log_probabilities(params: Array) -> Float[Array, " steps"]:
            batched = jax.vmap(self.compute_log_probability, in_axes=(None, None, 0, 0))
            return batched(params, problem, transitions.state, transitions.action)

        _, log_probabilities_vjp = jax.vjp(compute_log_probabilities, params)
        return log_probabilities_vjp(weights)[0]

    def _apply_network(self, sampler: NetworkSampler, observation: Array) -> Array:
        weights, network, action_space = sampler
        return apply_network(network, weights.network, action_space, observation)

    def _init_flat_weights(
        self, problem: SimulatedProblem, key: Array | None = None
    ) -> tuple[Array, Callable[[Array], PolicyWeights]]:
        """Return initial weights as a flat vector, and the function that restores their pytree.

        If `key` is None, they are the fixed reference weights.
        """
        log_std = None
        if isinstance(problem.actions, Box):
            log_std = jnp.full(problem.actions.shape, math.log(INITIAL_STD), float)
        network_weights = init_network_weights(self.network, problem, key)
        return ravel_pytree(PolicyWeights(network_weights, log_std))


def init_network_weights(
    network: MLP | Network, problem: SimulatedProblem, key: Array | None
) -> ArrayTree:
    """Return a policy network's initial weights, or its reference weights if `key` is None."""
    output_size = math.prod(problem.actions.output_shape)
    weights = network.on(problem).init_weights(get_observation_size(problem), output_size, key)
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, float), weights)


def apply_network(
    network: MLP | Network, weights: ArrayTree, action_space: ActionSpace, inputs: Array
) -> Array:
    """Return a policy network's outputs for one observation, shape `action_space.output_shape`."""
    outputs = network(weights, inputs)
    shape = action_space.output_shape
    if outputs.size != math.prod(shape):
        raise InputError(
            f"the network has {outputs.size} outputs, but the actions need "
            f"{math.prod(shape)} (shape {shape}); resize the network's last layer"
        )
    return outputs.reshape(shape)


def sample_action_noise(action_space: ActionSpace, key: Array, count: int) -> Array:
    """Sample standard normal noise for a `Box`, or standard Gumbel noise for `Choices`."""
    shape = (count, *action_space.output_shape)
    uniform = sample_open_uniform(key, (math.prod(shape),))
    if isinstance(action_space, Box):
        noise = 2**0.5 * lax.erf_inv(2 * uniform - 1)  # The inverse of the normal CDF.
    else:
        noise = -jnp.log(-jnp.log(uniform))
    return lax.optimization_barrier(noise).reshape(shape)
