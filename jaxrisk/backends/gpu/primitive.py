"""A primitive that records a scan and the `vmap`s around it, until lowering selects the device."""

import re
from collections.abc import Callable, Sequence
from typing import Any
from urllib.parse import quote, unquote

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jaxtyping import Array

from jaxrisk.backends.gpu.reference import scan_with_xla
from jaxrisk.backends.gpu.spec import ScanSpec
from jaxrisk.backends.gpu.verification import describe_error, find_kernel_fault
from jaxrisk.core import devices
from jaxrisk.core.types import ArrayTree

FALLBACK_ATTRIBUTE = "jaxrisk_fallback"
"""The attribute that holds, in a lowered program, the reason why a loop is not one kernel."""


def bind_scan(
    step: Callable[[ArrayTree, ArrayTree, ArrayTree], tuple[ArrayTree, ArrayTree]],
    reverse: bool,
    constants: ArrayTree,
    carry: ArrayTree,
    inputs: ArrayTree,
) -> tuple[ArrayTree, ArrayTree]:
    """Compute `lax.scan` of `step(constants, carry, x)`, as one kernel where that is possible."""
    spec, operands, result_shapes = ScanSpec.from_step(step, reverse, constants, carry, inputs)
    return jax.tree.unflatten(jax.tree.structure(result_shapes), scan_p.bind(*operands, spec=spec))


def scan_on_cuda(*operands: Array, spec: ScanSpec) -> list[Array]:
    """Run the scans as one kernel or else with XLA, and record in the program why."""
    accelerator = devices.find_accelerator()
    # Without an accelerator, the program is being exported.
    reason = None if accelerator is None else find_kernel_fault(accelerator)
    if reason is None:
        # Deferred, so that Mosaic GPU is imported only when a program is lowered for CUDA.
        from jaxrisk.backends.gpu.kernel import launch_kernel

        try:
            return launch_kernel(operands, spec)
        except Exception as error:  # The reference handles every step.
            reason = f"the kernel does not support the step: {describe_error(error)}"
    results = lax.optimization_barrier(scan_with_xla(*operands, spec=spec))
    return set_xla_metadata(results, **{FALLBACK_ATTRIBUTE: quote(reason)})


def describe_loops(program_text: str) -> str:
    """Return how the loops of a program that was lowered for an accelerator run, and why."""
    quoted_reasons = re.findall(rf'{FALLBACK_ATTRIBUTE} = "(.*?)"', program_text)
    methods = [f"XLA loops ({unquote(reason)})" for reason in dict.fromkeys(quoted_reasons)]
    if "mosaic_gpu" in program_text:
        methods.insert(0, "generated kernels")
    return " and ".join(methods) or "XLA loops"


def _batch_scan(
    axis_data: Any, operands: Sequence[Array], batch_axes: Sequence[int | None], spec: ScanSpec
) -> tuple[list[Array], list[int | None]]:
    """Add a `vmap`'s axis to `spec` as the outermost batch axis."""
    if all(axis is None for axis in batch_axes):
        results = scan_p.bind(*operands, spec=spec)
        return results, [None] * len(results)
    operands = [
        operand if axis is None else jnp.moveaxis(operand, axis, 0)
        for operand, axis in zip(operands, batch_axes, strict=True)
    ]
    spec = spec.add_batch_axis(axis_data.size, [axis is not None for axis in batch_axes])
    results = scan_p.bind(*operands, spec=spec)
    return results, [0] * len(results)


scan_p = Primitive("jaxrisk_scan")
scan_p.multiple_results = True
scan_p.def_impl(scan_with_xla)
scan_p.def_abstract_eval(lambda *_, spec: spec.result_avals)
batching.fancy_primitive_batchers[scan_p] = _batch_scan
mlir.register_lowering(scan_p, mlir.lower_fun(scan_with_xla, multiple_results=True))
mlir.register_lowering(scan_p, mlir.lower_fun(scan_on_cuda, multiple_results=True), "cuda")
