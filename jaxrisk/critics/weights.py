"""The weights of two linear predictions that are trained together, with optional traces."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxrisk.backends.indexing import read_row, write_row

MomentPair = tuple[Array, Array]
"""One scalar for the first moment and one for the second moment."""
Increments = tuple[ArrayLike, ArrayLike]
"""The step size times the TD error, for the first moment and for the second moment."""


class SparseFeatures(NamedTuple):
    """A block-sparse feature vector: `vector` in the block with index `block`, zeros elsewhere.

    A table has one block per state, so the cost of an update does not depend on the number of
    states. Dense features are a single block.
    """

    block: ArrayLike
    vector: Float[ArrayLike, "width #2"]


class LinearWeights(NamedTuple):
    """The weights of linear predictions of a first and a second moment.

    On the last axis the second moment precedes the first, because its TD error reads the weights
    of the first moment, which must therefore be written last; see `write_row`.

    Attributes:
      table: The weights.
      trace: The eligibility traces, or None if the update uses none.
      step_scale: A constant factor on every update, or None for 1. It is stored here so that the
        inner loop does not recompute it.
    """

    table: Float[Array, "blocks width 2"]
    trace: Float[Array, "blocks width 2"] | None
    step_scale: Float[Array, " 2"] | None

    @classmethod
    def zeros(
        cls, block_count: int, width: int, has_trace: bool, step_scale: Array | None = None
    ) -> "LinearWeights":
        """Create weights that predict 0 for every input."""
        table = jnp.zeros((block_count, width, 2))
        return cls(table, table if has_trace else None, step_scale)

    def predict_pair(self, features: SparseFeatures) -> MomentPair:
        """Predict the first and the second moment for one input."""
        second_moment, first_moment = jnp.sum(
            read_row(self.table, features.block) * features.vector, axis=0
        )
        return first_moment, second_moment

    def apply_update(
        self, features: SparseFeatures, increments: Increments, trace_decays: MomentPair
    ) -> "LinearWeights":
        """Add `increments` times the features, or times the traces if there are any.

        The traces accumulate `features` before the update, and decay by `trace_decays` after it.
        """
        increment = jnp.stack(increments[::-1])
        if self.step_scale is not None:
            increment *= self.step_scale
        if self.trace is None:
            table = _add_to_block(self.table, features.block, increment * features.vector)
            return self._replace(table=table)
        trace = _add_to_block(self.trace, features.block, features.vector)
        return self._replace(
            table=self.table + increment * trace, trace=trace * jnp.stack(trace_decays[::-1])
        )


def compute_step_scale(features: Float[Array, "... width #2"]) -> Array:
    """Compute 1 / max |f|² over the feature vectors f, which makes step sizes up to 1 stable."""
    squared_norms = jnp.sum(features**2, axis=-2).reshape(-1, features.shape[-1])
    max_squared_norm = squared_norms.max(axis=0)
    return 1 / jnp.where(max_squared_norm > 0, max_squared_norm, 1)


def _add_to_block(table: Array, block: ArrayLike, increment: ArrayLike) -> Array:
    return write_row(table, block, read_row(table, block) + increment)
