"""Per-state sums of the TD errors of a fixed tabular critic."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxrisk.backends.indexing import read_row, write_row
from jaxrisk.backends.rows import Rows
from jaxrisk.core.struct import pytree_dataclass
from jaxrisk.core.types import CriticParams
from jaxrisk.critics.td import Critic
from jaxrisk.envs.protocol import Transition

ErrorTable = Float[Array, "rows 3"]


@pytree_dataclass
class ErrorSums:
    """Accumulates what `critic` would learn, without changing its predictions.

    It has the `update` of a critic, so the loops that train one accept it. Its weights are a table
    of the sums of δ, of ε and of 1, for the states in `rows`.
    """

    critic: Critic
    critic_params: CriticParams
    rows: Rows

    def update(self, weights: ErrorTable, transition: Transition, step_size: ArrayLike) -> Array:
        """Add the transition's TD errors to the row of its state."""
        errors = self.critic.compute_td_errors(self.critic_params, transition, step_size)
        index = self.rows.locate(transition.state)
        row = read_row(weights, index) + jnp.stack([*errors, jnp.ones_like(errors.mean)])
        return write_row(weights, index, row)
