"""The action spaces of simulators."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from jaxrisk.core.struct import pytree_dataclass, static_field


@pytree_dataclass
class Choices:
    """A discrete action space.

    Attributes:
      count: The number of choices. An action's elements are integers from 0 to `count - 1`.
      shape: The shape of an action. By default an action is a scalar. Otherwise it is an array with
        one choice per element.
    """

    count: int = static_field()
    shape: tuple[int, ...] = static_field(default=())

    @property
    def output_shape(self) -> tuple[int, ...]:
        """The shape of a policy network's outputs, which are the logits of every choice."""
        return (*self.shape, self.count)

    def convert_action(self, action: Array) -> Array:
        """Convert a policy's output to the action that a simulator's `step` receives.

        Args:
          action: The sampled indices, of shape `shape`.

        Returns:
          The indices as int32.
        """
        return action.astype(jnp.int32)


@pytree_dataclass
class Box:
    """A continuous action space with elementwise bounds.

    Attributes:
      low: The lower bound, a scalar or an array. Elements may be −inf.
      high: The upper bound, which broadcasts with `low` and must exceed it. Elements may be inf.
    """

    low: ArrayLike
    high: ArrayLike

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of an action, which is the broadcast shape of `low` and `high`."""
        return jnp.broadcast_shapes(jnp.shape(self.low), jnp.shape(self.high))

    @property
    def output_shape(self) -> tuple[int, ...]:
        """The shape of a policy network's outputs, which is `shape`."""
        return self.shape

    def squash(self, outputs: Array) -> Array:
        """Map unbounded values smoothly into the range that `convert_action` does not clip.

        Args:
          outputs: A network's outputs, of shape `shape`.

        Returns:
          Elementwise, tanh(x) if both bounds are finite, softplus(x) if only `low` is,
          −softplus(−x) if only `high` is, and otherwise x.
        """
        has_low = jnp.isfinite(jnp.asarray(self.low, float))
        has_high = jnp.isfinite(jnp.asarray(self.high, float))
        sign = jnp.where(has_low, 1, -1)
        one_sided = jnp.where(has_low | has_high, sign * jax.nn.softplus(sign * outputs), outputs)
        return jnp.where(has_low & has_high, jnp.tanh(outputs), one_sided)

    def convert_action(self, action: Array) -> Array:
        """Convert a policy's output to the action that a simulator's `step` receives.

        If both bounds are finite, [−1, 1] is mapped linearly onto [low, high]. If only one is
        finite, the output is added to that bound. If neither is, the output is unchanged.

        Args:
          action: The policy's unbounded output, of shape `shape`.

        Returns:
          The mapped action, clipped to the bounds.
        """
        low = jnp.asarray(self.low, float)
        high = jnp.asarray(self.high, float)
        is_bounded = jnp.isfinite(high - low)
        # An infinite width would make the gradient NaN, even in the branch that is not selected.
        rescaled = (low + high + action * jnp.where(is_bounded, high - low, 0)) / 2
        shifted = action + jnp.where(jnp.isfinite(low), low, jnp.nan_to_num(high, posinf=0))
        return jnp.clip(jnp.where(is_bounded, rescaled, shifted), low, high)


ActionSpace = Choices | Box
