"""Differentiable inner loops, with CPU and GPU back ends that are fast under `vmap`.

Every function here supports `jit`, `vmap`, and forward- and reverse-mode differentiation, in any
order. A call that is differentiated runs a slower reference implementation in plain JAX. A run is
one element of the batch that `vmap` maps over.
"""

import functools

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, ArrayLike

from jaxrisk.backends.cpu_fusion import HAS_PER_CALL_FUSION, MAX_SMALL_ARRAY_BYTES, count_bytes
from jaxrisk.backends.cpu_scan import ScanStep, scan_on_cpu
from jaxrisk.backends.dispatch import Backends, TreeFunction, call_backend, hoist_tracers
from jaxrisk.backends.gpu.primitive import bind_scan
from jaxrisk.backends.indexing import read_row, write_row
from jaxrisk.core.types import ArrayTree

RUNS_PER_CPU_LOOP = 4 if HAS_PER_CALL_FUSION else 1
"""The number of runs that one loop interleaves, to hide the latency of a step's dependent loads."""
RUNS_PER_GPU_KERNEL = 2**16
"""The number of runs that saturates a GPU. With more, their tables no longer fit in its cache."""


def scan(
    step: ScanStep,
    constants: ArrayTree,
    carry: ArrayTree,
    inputs: ArrayTree,
    *,
    reverse: bool = False,
    interleave: bool = False,
) -> tuple[ArrayTree, ArrayTree]:
    """Compute `lax.scan(partial(step, constants), carry, inputs, reverse=reverse)`.

    Under `vmap`, a GPU assigns one thread to every run, and a CPU executes the runs as scalar code
    on tables that stay in its cache.

    Args:
      step: Maps `(constants, carry, x)` to the next carry, with the same shapes and dtypes, and an
        output.
      constants: The arrays that do not change between steps. Pass large tables here rather than in
        a closure, because the CPU back end chooses the loop's form from their sizes.
      carry: The initial carry.
      inputs: The values of `x`, stacked along a leading time axis.
      reverse: Whether to iterate from the last input backward.
      interleave: Whether a CPU advances up to `RUNS_PER_CPU_LOOP` runs in one loop.

    Returns:
      The final carry, and the outputs stacked along a leading time axis.
    """
    input_shapes = jax.eval_shape(lambda: jax.tree.map(lambda leaf: leaf[0], inputs))
    converted_step, tracers = hoist_tracers(step, constants, carry, input_shapes)

    def closed_step(operands: ArrayTree, carry: ArrayTree, x: ArrayTree) -> ArrayTree:
        tracers, constants = operands
        return converted_step(tracers, constants, carry, x)

    def reference(operands: ArrayTree, carry: ArrayTree, inputs: ArrayTree) -> ArrayTree:
        return lax.scan(functools.partial(closed_step, operands), carry, inputs, reverse=reverse)

    max_group_size = RUNS_PER_CPU_LOOP if interleave else 1
    backends = Backends(
        reference,
        cpu=functools.partial(scan_on_cpu, closed_step, reverse, max_group_size),
        accelerator=functools.partial(bind_scan, closed_step, reverse),
    )
    return call_backend(backends, (tracers, constants), carry, inputs)


def scan_linear_recurrence(
    coefficients: Array, offsets: Array, initial: ArrayLike, reverse: bool = False
) -> Array:
    """Compute x_t = coefficients_t · x_{t−1} + offsets_t for every t, with x_{−1} = `initial`.

    If `reverse` is true, x_t depends on x_{t+1} instead, and `initial` follows the last step.
    Any axes after the first hold independent recurrences.
    """

    def step(_: None, previous: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        coefficient, offset = inputs
        current = coefficient * previous + offset
        return current, current

    inputs = (coefficients.astype(offsets.dtype), offsets)
    initial = jnp.full(offsets.shape[1:], initial, offsets.dtype)
    if offsets.ndim > 1:  # A step is already vectorized, so the scalar back ends gain nothing.
        return lax.scan(functools.partial(step, None), initial, inputs, reverse=reverse)[1]
    return scan(step, None, initial, inputs, reverse=reverse)[1]


def scatter_add(table: Array, indices: Array, updates: Array) -> Array:
    """Compute `table.at[indices].add(updates)` in a fixed order, for indices that are in range.

    A GPU's scatter adds in a nondeterministic order, so a seed would not reproduce a run. A call
    that is differentiated does use that scatter.
    """

    def scatter(table: Array, indices: Array, updates: Array) -> Array:
        return table.at[indices].add(updates, mode="promise_in_bounds")

    def add_row(_: None, table: Array, inputs: tuple[Array, Array]) -> tuple[Array, None]:
        index, update = inputs
        return write_row(table, index, read_row(table, index) + update), None

    def add_sequentially(table: Array, indices: Array, updates: Array) -> Array:
        table, _ = bind_scan(add_row, False, None, table, (indices, updates))
        return table

    backends = Backends(
        scatter,
        cpu=jax.custom_batching.sequential_vmap(scatter),  # A batched scatter is slower.
        accelerator=add_sequentially,
    )
    return call_backend(backends, table, indices, updates)


def select_rarely(condition: Array, on_true: ArrayTree, on_false: ArrayTree) -> ArrayTree:
    """Compute `optax.tree.where`, in constant time on a CPU if `condition` is false."""

    def copy_in_loop(condition: Array, on_true: ArrayTree, on_false: ArrayTree) -> ArrayTree:
        # XLA updates a loop's carry in place, whereas `lax.cond` copies its operands.
        final = jnp.bool(False), on_true
        return lax.while_loop(lambda carry: carry[0], lambda _: final, (condition, on_false))[1]

    if all(count_bytes(leaf) <= MAX_SMALL_ARRAY_BYTES for leaf in jax.tree.leaves(on_false)):
        return optax.tree.where(condition, on_true, on_false)
    backends = Backends(optax.tree.where, cpu=copy_in_loop, accelerator=optax.tree.where)
    return call_backend(backends, condition, on_true, on_false)


def serialize_vmap_on_cpu(function: TreeFunction) -> TreeFunction:
    """Wrap `function` so that `vmap` on a CPU loops over the batch instead of vectorizing it.

    Batched scatters are slower on a CPU, and batched factorizations can deadlock on JAX 0.10. A
    call that is differentiated is vectorized as usual.
    """

    def serialized(*args: ArrayTree) -> ArrayTree:
        converted, tracers = hoist_tracers(function, *args)
        sequential = jax.custom_batching.sequential_vmap(converted)
        return call_backend(
            Backends(converted, cpu=sequential, accelerator=converted), tracers, *args
        )

    return serialized
