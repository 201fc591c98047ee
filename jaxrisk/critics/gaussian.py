"""A critic that models the remaining return as a Gaussian, and so values any utility of it."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array

from jaxrisk.core.moments import Moments
from jaxrisk.core.precision import matmul
from jaxrisk.core.struct import pytree_dataclass
from jaxrisk.core.types import ArrayTree
from jaxrisk.envs.protocol import Problem, get_observation_size, has_discrete_observations
from jaxrisk.networks.custom import Module, convert_to_network
from jaxrisk.networks.mlp import MLP

OUTPUT_COUNT = 3
QUADRATURE_NODES, _QUADRATURE_WEIGHTS = np.polynomial.hermite_e.hermegauss(7)
QUADRATURE_WEIGHTS = _QUADRATURE_WEIGHTS / _QUADRATURE_WEIGHTS.sum()
VARIANCE_FLOOR = 0.05
"""Added to normalized variances in the loss, which bounds the weight of a nearly certain return."""
MAX_LOG_VARIANCE = 10.0
DEVIANCE_WEIGHT = 0.05
RESIDUAL_WEIGHT = 0.1
"""Empirical weights in the loss, relative to the squared error of the mean."""
SCALE_STEP = 0.1
"""The step size with which a `TargetScale` follows the targets."""


class GaussianCriticWeights(NamedTuple):
    """The trainable values of a `GaussianCritic`.

    Attributes:
      body: The network's weights, or for discrete states a table of shape [states, 3].
      head: The matrix that maps the body's outputs to the three predictions.
      bias: The predictions' bias, shape [3].
    """

    body: ArrayTree
    head: Array
    bias: Array


class TargetScale(NamedTuple):
    """Running statistics of the targets, which make training independent of the reward's units.

    Attributes:
      offset: The mean of the targets of the mean.
      std: Their standard deviation.
      variance: The mean of the targets of the variance.
    """

    offset: Array
    std: Array
    variance: Array


class Prediction(NamedTuple):
    """The predictions for a batch of states.

    Attributes:
      moments: The mean and the variance of the remaining return.
      residual: The normalized error of the Gaussian model's expected utility.
    """

    moments: Moments
    residual: Array

    def compute_expectation(
        self, function: Callable[[Array], Array], earned: Array, weight: Array
    ) -> Array:
        """Return E function(earned + weight · Z), where Z is Gaussian with these moments."""
        mean = earned + weight * self.moments.mean
        std = weight * jnp.sqrt(self.moments.variance)
        values = function(mean + jnp.multiply.outer(QUADRATURE_NODES, std))
        return jnp.tensordot(QUADRATURE_WEIGHTS, values, axes=1, precision="highest")


@pytree_dataclass
class GaussianCritic:
    """Predicts the mean and the variance of the remaining return, for `ppo`.

    The value of a state is the expected utility of the whole return under a Gaussian with these
    moments, plus a learned residual. The moments do not depend on the utility, so the values follow
    a moving quantile or multiplier at once. For discrete states the critic is a table.

    Attributes:
      network: An `MLP`, a `Network`, or a Flax or Equinox module. A linear layer maps its outputs
        to the three predictions, so give it three or more unless the objective is risk-neutral.
    """

    network: Module = MLP(layers=2, units=32)

    def __post_init__(self) -> None:
        object.__setattr__(self, "network", convert_to_network(self.network))

    def init(self, problem: Problem, key: Array) -> GaussianCriticWeights:
        """Create the initial weights.

        Args:
          problem: The problem as the policy observes it.
          key: The PRNG key for the network's initializer.

        Returns:
          The weights.
        """
        if has_discrete_observations(problem):
            body = jnp.zeros((len(problem.action_mask), OUTPUT_COUNT))
            return GaussianCriticWeights(body, jnp.eye(OUTPUT_COUNT), jnp.zeros(OUTPUT_COUNT))
        network = self.network.on(problem)
        input_size = get_observation_size(problem)
        body = jax.tree.map(
            lambda leaf: jnp.asarray(leaf, float),
            network.init_weights(input_size, OUTPUT_COUNT, key),
        )
        width = jax.eval_shape(network.__call__, body, jnp.zeros(input_size)).size
        return GaussianCriticWeights(body, jnp.eye(width, OUTPUT_COUNT), jnp.zeros(OUTPUT_COUNT))

    def predict(
        self, problem: Problem, weights: GaussianCriticWeights, scale: TargetScale, inputs: Array
    ) -> Prediction:
        """Predict the remaining return.

        Args:
          problem: The problem as the policy observes it.
          weights: The current weights.
          scale: The statistics of the targets.
          inputs: State indices, shape [count], or normalized observations, shape [count, size].

        Returns:
          Arrays of shape [count].
        """
        if has_discrete_observations(problem):
            outputs = weights.body[inputs]
        else:
            network = self.network.on(problem)
            body = network.select_trainable(weights.body, lax.stop_gradient(weights.body))
            outputs = jax.vmap(lambda row: network(body, row).ravel())(inputs)
        mean, log_variance, residual = matmul(weights.head.T, outputs.T) + weights.bias[:, None]
        variance = scale.variance * jnp.exp(jnp.minimum(log_variance, MAX_LOG_VARIANCE))
        return Prediction(Moments(scale.offset + scale.std * mean, variance), residual)


def update_target_scale(
    weights: GaussianCriticWeights, scale: TargetScale, targets: Moments
) -> tuple[GaussianCriticWeights, TargetScale]:
    """Move `scale` toward the statistics of `targets`, and preserve the critic's predictions.

    The head compensates for the change, as in PopArt (van Hasselt et al. 2016). The initial scale
    is 0, and is replaced without compensation.
    """
    offset = targets.mean.mean()
    # The added terms are safety margins for targets that are constant.
    std = targets.mean.std() + 1e-5 * abs(offset) + 1e-12
    batch_scale = TargetScale(offset, std, jnp.maximum(targets.variance.mean(), 1e-4 * std**2))
    scale = optax.tree.where(scale.std > 0, scale, batch_scale)
    new_scale = optax.incremental_update(batch_scale, scale, SCALE_STEP)
    ratio = scale.std / new_scale.std
    factors = jnp.array([ratio, 1, ratio])
    mean_shift = (scale.offset - new_scale.offset) / new_scale.std
    shifts = jnp.array([mean_shift, jnp.log(scale.variance / new_scale.variance), 0])
    weights = weights._replace(head=factors * weights.head, bias=factors * weights.bias + shifts)
    return weights, new_scale


def compute_critic_loss(prediction: Prediction, target: Prediction, scale: TargetScale) -> Array:
    """Return the squared errors of the mean and the residual, plus the variance's deviance."""
    mean_error = (prediction.moments.mean - target.moments.mean) / scale.std
    variance = prediction.moments.variance / scale.variance + VARIANCE_FLOOR
    target_variance = target.moments.variance / scale.variance + VARIANCE_FLOOR
    deviance = jnp.log(variance) + target_variance / variance
    residual_error = prediction.residual - target.residual
    return jnp.mean(
        mean_error**2 + DEVIANCE_WEIGHT * deviance + RESIDUAL_WEIGHT * residual_error**2
    )
