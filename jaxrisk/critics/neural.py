"""A neural-network critic of the mean and the variance of a simulator's return."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float

from jaxrisk.backends.scan import serialize_vmap_on_cpu
from jaxrisk.core.moments import Moments
from jaxrisk.core.precision import matmul
from jaxrisk.core.ranges import Fraction, NonNegative
from jaxrisk.core.schedules import Schedule
from jaxrisk.core.struct import pytree_dataclass, static_field
from jaxrisk.critics.gae import compute_gae
from jaxrisk.critics.variance import compute_direct_td_errors
from jaxrisk.envs.protocol import Problem, Transition, get_observation_size
from jaxrisk.networks.mlp import (
    LayerCount,
    Layers,
    UnitCount,
    append_hidden_features,
    init_hidden_layers,
)

RIDGE_PENALTY = 1e-3
"""The relative regularization of the output layer's least-squares problem."""
_ADAM = optax.scale_by_adam(eps_root=1e-30)  # Keeps the root differentiable at a gradient of 0.


class NetworkWeights(NamedTuple):
    """The weights of a `NetworkCritic`, and the Adam state of its hidden layers."""

    hidden: Layers
    output: Float[Array, "inputs 2"]
    optimizer_state: optax.OptState


@pytree_dataclass
class NetworkCritic:
    """A neural-network critic of the return's mean V and variance Λ, updated once per rollout.

    V and Λ are linear in the observation and in the last hidden layer. The output layer takes the
    fraction c of the least-squares step toward the λ-returns, so the update does not depend on the
    units of the rewards. The hidden layers take one Adam step.

    Attributes:
      layers: The number of hidden tanh layers. With 0 the critic is linear.
      units: The number of units per hidden layer.
      step: The schedule of the step size c.
      hidden_rate: Adam's learning rate, as a multiple of c.
      decay: The λ of the λ-returns.
    """

    layers: LayerCount = static_field(default=1)
    units: UnitCount = static_field(default=16)
    step: Schedule = Schedule(0.2, exponent=0.7, delay=300.0)
    hidden_rate: NonNegative = 0.1
    decay: Fraction = 0.9

    def on(self, problem: Problem) -> Self:
        """Resolve the defaults that depend on the problem.

        Args:
          problem: The problem to train on.

        Returns:
          This critic, which has no such defaults.
        """
        return self

    def init(self, problem: Problem, key: Array | None = None) -> NetworkWeights:
        """Create the initial weights.

        Args:
          problem: The simulator to train on.
          key: The PRNG key for the hidden layers. If None, they get fixed default weights.

        Returns:
          Weights that predict 0 for every observation.
        """
        input_size = get_observation_size(problem)
        hidden = [
            jnp.asarray(layer)
            for layer in init_hidden_layers(input_size, self.units, self.layers, key)
        ]
        basis_size = len(_compute_basis(hidden, jnp.zeros(input_size)))
        return NetworkWeights(hidden, jnp.zeros((basis_size, 2)), _ADAM.init(hidden))

    def moments(self, weights: NetworkWeights, state: Array) -> Moments:
        """Predict the moments of the return.

        Args:
          weights: The current weights.
          state: One observation, shape [observation_size], or a batch of observations, shape
            [batch, observation_size].

        Returns:
          V and Λ, as scalars or with shape [batch].
        """
        return Moments(*matmul(_compute_basis(weights.hidden, state), weights.output).T)

    def update_on_trajectory(
        self, weights: NetworkWeights, transitions: Transition, step_size: ArrayLike
    ) -> tuple[NetworkWeights, Moments]:
        """Apply one batch update on consecutive transitions.

        Args:
          weights: The current weights.
          transitions: The transitions, with a leading axis of size `rollout_length`.
          step_size: The step size c, a scalar.

        Returns:
          The updated weights, and the TD errors before the update, shape [rollout_length].
        """
        basis, basis_vjp = jax.vjp(
            lambda hidden: _compute_basis(hidden, transitions.state), weights.hidden
        )
        moments = Moments(*matmul(basis, weights.output).T)
        next_moments = self.moments(weights, transitions.next_state)
        td_errors = compute_direct_td_errors(transitions, moments, next_moments)
        residuals = jnp.stack(compute_gae(transitions, td_errors, self.decay), axis=1)

        # The loss of a moment is normalized by the mean square of its residuals.
        loss_scale = jnp.maximum(jnp.mean(residuals**2, axis=0), jnp.finfo(residuals.dtype).tiny)
        (hidden_gradient,) = basis_vjp(matmul(residuals / loss_scale, weights.output.T))
        hidden_update, optimizer_state = _ADAM.update(hidden_gradient, weights.optimizer_state)
        hidden = optax.tree.add_scale(weights.hidden, self.hidden_rate * step_size, hidden_update)

        output_update = serialize_vmap_on_cpu(_solve_ridge_regression)(basis, residuals)
        output = weights.output + step_size * output_update
        return NetworkWeights(hidden, output, optimizer_state), td_errors


def _compute_basis(hidden: Layers, observation: Array) -> Array:
    """Compute the output layer's inputs: the observation, the last hidden layer and a 1."""
    activations = append_hidden_features(hidden, observation)
    return jnp.concatenate([activations, jnp.ones_like(observation[..., :1])], axis=-1)


def _solve_ridge_regression(basis: Array, targets: Array) -> Array:
    gram = matmul(basis.T, basis)
    # Scale the penalty per column. The sample count keeps it positive for a column of zeros.
    gram += RIDGE_PENALTY * jnp.diag(jnp.diag(gram) + len(basis))
    return jax.scipy.linalg.solve(gram, matmul(basis.T, targets), assume_a="pos")
