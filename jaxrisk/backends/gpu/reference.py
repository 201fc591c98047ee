"""A batch of scans in plain JAX, which the kernel must match and falls back to."""

import jax
from jax import lax
from jaxtyping import Array

from jaxrisk.backends.gpu.spec import ScanSpec

XLA_UNROLL_STEPS = 8
"""Unrolling lets XLA fuse the kernels of consecutive steps, in a loop that is not one kernel."""


def scan_with_xla(*operands: Array, spec: ScanSpec) -> list[Array]:
    """Run the scans as a batched `lax.scan`, which launches several kernels per step."""

    def run_scan(*operands: Array) -> list[Array]:
        constants, carry, inputs = spec.split_operands(operands)
        closure = constants[: len(spec.step.constvars)]
        arguments = constants[len(spec.step.constvars) :]

        def step(carry: list[Array], x: list[Array]) -> tuple[list[Array], list[Array]]:
            results = jax.core.eval_jaxpr(spec.step, closure, *arguments, *carry, *x)
            return results[: spec.carry_count], results[spec.carry_count :]

        results = lax.scan(step, carry, inputs, reverse=spec.reverse, unroll=XLA_UNROLL_STEPS)
        return jax.tree.leaves(results)

    for axis in reversed(range(len(spec.batch_shape))):
        in_axes = tuple(0 if mask[axis] else None for mask in spec.batch_masks)
        run_scan = jax.vmap(run_scan, in_axes)
    return run_scan(*operands)
