"""Float64 calls of a jitted batch function that avoid recompiling for every batch size."""

import math
from collections.abc import Callable

import jax
import numpy as np

from jaxrisk.core.devices import get_default_device
from jaxrisk.core.precision import make_array_views, use_float64
from jaxrisk.core.types import ArrayTree

MAX_SEQUENTIAL_BATCH_SIZE = 256
"""On a CPU, batches up to this size run element by element, so they need only one compilation."""
ACCELERATOR_CHUNK_ELEMENTS = 2**22
"""An accelerator processes about this many of a batch's array elements in one call."""


def call_batched_in_float64(
    function: Callable[[ArrayTree, np.ndarray], ArrayTree], context: ArrayTree, batch: np.ndarray
) -> ArrayTree:
    """Return `function(context, batch)` as NumPy arrays. `context` is not batched."""
    with use_float64():
        context = jax.device_put(make_array_views(context))
        results = [function(context, chunk) for chunk in _split_batch(batch)]
        return jax.tree.map(lambda *leaves: np.concatenate(leaves)[: len(batch)], *results)


def _split_batch(batch: np.ndarray) -> list[np.ndarray]:
    """Return chunks of one size. The last one is padded with elements from the start."""
    device = get_default_device()
    if device is not None and device.platform == "cpu":
        return list(batch[:, None]) if 0 < len(batch) <= MAX_SEQUENTIAL_BATCH_SIZE else [batch]
    element_size = math.prod(batch.shape[1:])
    size = int(np.clip(ACCELERATOR_CHUNK_ELEMENTS // element_size, 1, MAX_SEQUENTIAL_BATCH_SIZE))
    starts = range(0, len(batch), size)
    return [batch.take(range(start, start + size), axis=0, mode="wrap") for start in starts]
