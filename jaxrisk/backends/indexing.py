"""Row reads and writes for inner loops.

Indices are unsigned and go through dynamic slices, which compile to a load or a store. `table[i]`
would add a gather or a scatter, and a scatter stops XLA from fusing a loop on a CPU.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike

INDEX_DTYPE = jnp.uint32


def read_row(table: ArrayLike, index: ArrayLike) -> Array:
    """Return `table[index]`, for a scalar `index` that is in range."""
    return lax.dynamic_index_in_dim(
        jnp.asarray(table),
        jnp.asarray(index, INDEX_DTYPE),
        keepdims=False,
        allow_negative_indices=False,
    )


def write_row(table: Array, index: ArrayLike, row: Array) -> Array:
    """Return `table.at[index].set(row)`, for a scalar `index` that is in range.

    `row[j]` must not be computed from `table[index, k]` with k < j. XLA on a CPU can fuse the read
    into the in-place write, and then reads elements that it has already overwritten
    (openxla/xla#49176).
    """
    return lax.dynamic_update_index_in_dim(
        table, row, jnp.asarray(index, INDEX_DTYPE), axis=0, allow_negative_indices=False
    )
