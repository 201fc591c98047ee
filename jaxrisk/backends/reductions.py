"""Reductions along an axis that may be short, where XLA's own are slow on a CPU."""

import functools

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrisk.backends.barrier import materialize

MAX_UNROLLED_LENGTH = 8
"""An axis of up to this length is reduced by elementwise operations on its slices."""


def reduce_rows(
    operator: "jnp.BinaryUfunc", table: Float[Array, "rows columns"]
) -> Float[Array, "rows 1"]:
    """Reduce every row of `table` with `jnp.add`, `jnp.maximum` or `jnp.minimum`."""
    return _reduce_axis(operator, table, 1)[:, None]


def sum_leading_axis(array: Array) -> Array:
    """Return `array.sum(axis=0)`."""
    return _reduce_axis(jnp.add, array, 0)


def _reduce_axis(operator: "jnp.BinaryUfunc", array: Array, axis: int) -> Array:
    if array.shape[axis] <= MAX_UNROLLED_LENGTH:
        return functools.reduce(operator, jnp.unstack(array, axis=axis))
    # XLA delegates a reduction to a library, which is slow at any operation fused with it.
    return materialize(operator.reduce(materialize(array), axis=axis))
