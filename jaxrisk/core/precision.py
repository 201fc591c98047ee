"""Arithmetic in higher precision than JAX's defaults, without changing a global setting."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jaxrisk.core.devices import prefer_host
from jaxrisk.core.types import ArrayTree

EXACT_TOLERANCE = 1e-9
"""A result is reported as exact if a verified bound on its relative error is within this value."""

matmul = functools.partial(jnp.matmul, precision="highest")
"""Multiply matrices in full precision. By default, a GPU rounds the mantissas to 10 bits."""


@contextlib.contextmanager
def use_float64() -> Iterator[None]:
    """Enable 64-bit types, on a device that has them."""
    with prefer_host(needs_float64=True), jax.enable_x64():
        yield


def call_in_float64(function: Callable[..., ArrayTree], *args: ArrayTree) -> ArrayTree:
    """Call `function(*args)` with 64-bit types enabled, and return its result as NumPy arrays."""
    with use_float64():
        return jax.tree.map(np.asarray, function(*make_array_views(args)))


def make_array_views(tree: ArrayTree) -> ArrayTree:
    """Replace the NumPy arrays in `tree` with new views, before a change of precision.

    Once a jitted function has closed over an array, JAX reuses its cached float32 copy even in
    64-bit mode. A view is a new object, so it bypasses that cache.
    """
    return jax.tree.map(lambda leaf: leaf.view() if isinstance(leaf, np.ndarray) else leaf, tree)


def is_finite(*trees: ArrayTree) -> jax.Array:
    """Return whether no array in `trees` has overflowed or become NaN."""
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(trees)]).all()
