"""Detection of values that a JAX transformation is tracing."""

import jax

from jaxrisk.core.types import ArrayTree


def is_traced(tree: ArrayTree) -> bool:
    """Return whether any leaf of `tree` is a tracer, whose value the host cannot read."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))
