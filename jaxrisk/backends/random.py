"""Random draws built on uniform 32-bit words, and inverse-CDF sampling with integer thresholds."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.random import threefry_2x32
from jaxtyping import Array, ArrayLike, Float, UInt32

from jaxrisk.backends.indexing import INDEX_DTYPE

MAX_THRESHOLD = 2**32 - 1
"""The threshold that no random word exceeds."""


def sample_uint32(key: Array, count: int) -> UInt32[Array, " count"]:
    """Sample uniform 32-bit words, which resolve a probability of 1e-9, as float32 draws cannot."""
    if jax.random.key_impl(key) != "threefry2x32":
        return jax.random.bits(key, (count,), jnp.uint32)
    # `jax.random.bits` generates two words for every word that it returns.
    return threefry_2x32(jax.random.key_data(key), lax.iota(jnp.uint32, count))


def sample_open_uniform(key: Array, shape: tuple[int, ...]) -> Array:
    """Sample uniformly from the open interval (0, 1)."""
    # The words are drawn as a flat array, because XLA is slow along a short last axis.
    words = sample_uint32(key, math.prod(shape))
    # Keep 23 bits, the width of a float32 mantissa. Adding 0.5 excludes both 0 and 1.
    mantissas = (words >> 9).astype(float)
    return ((mantissas + 0.5) * 2.0**-23).reshape(shape)


def sample_rademacher(key: Array, shape: tuple[int, int]) -> Float[Array, "rows columns"]:
    """Sample a matrix of ±1, using one random bit per entry."""
    row_count, column_count = shape
    words_per_column = math.ceil(row_count / 32)
    words = sample_uint32(key, words_per_column * column_count).reshape(-1, column_count)
    rows = lax.iota(INDEX_DTYPE, row_count)
    bits = (words[rows // 32] >> (rows[:, None] % 32)) & 1
    return 1 - 2 * bits.astype(float)


@jax.jit  # Makes this a single equation, so that `cpu_fusion` cannot split it between two calls.
def count_thresholds_below(
    thresholds: UInt32[Array, " choices-1"], word: UInt32[Array, ""]
) -> UInt32[Array, ""]:
    """Count the ascending `thresholds` below `word`, which is the index that `word` samples."""
    return jnp.sum(thresholds < word, dtype=INDEX_DTYPE)


def quantize_probability(probability: Float[ArrayLike, "..."]) -> UInt32[Array, "..."]:
    """Convert `probability` to the threshold `probability` · 2³², saturating at `MAX_THRESHOLD`."""
    return (jnp.asarray(probability) * 2.0**32).astype(jnp.uint32)
