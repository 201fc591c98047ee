"""A barrier that stops XLA from recomputing a value in each of its consumers."""

import jax
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

from jaxrisk.backends.cpu_fusion import HAS_PER_CALL_FUSION
from jaxrisk.backends.dispatch import Backends, call_backend
from jaxrisk.core.types import ArrayTree

MIN_CALL_ELEMENTS = 128
"""For smaller arrays, recomputation costs less than compiling a call."""


def materialize(arrays: ArrayTree) -> ArrayTree:
    """Return `arrays` unchanged, but stored in memory. Use it outside of `backends.scan`."""
    is_small = all(leaf.size < MIN_CALL_ELEMENTS for leaf in jax.tree.leaves(arrays))
    if HAS_PER_CALL_FUSION or is_small:
        return lax.optimization_barrier(arrays)
    # Before JAX 0.12, XLA on a CPU removes barriers before it fuses. It never fuses across a call.
    barrier = lax.optimization_barrier
    return call_backend(Backends(barrier, cpu=_pass_through_call, accelerator=barrier), arrays)


def _pass_through_call(arrays: ArrayTree) -> ArrayTree:
    return set_xla_metadata(jax.jit(lambda arrays: arrays)(arrays), inlineable="false")
