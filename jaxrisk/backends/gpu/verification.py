"""Tests the generated kernel on a device before any program uses it there.

Mosaic GPU is experimental, so a new release of JAX or a new device could break the kernel.
"""

import functools
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrisk.backends.dispatch import Backends, call_backend
from jaxrisk.backends.gpu.reference import scan_with_xla
from jaxrisk.backends.gpu.spec import ScanSpec
from jaxrisk.backends.indexing import read_row, write_row
from jaxrisk.backends.random import count_thresholds_below
from jaxrisk.core.devices import DeviceProfile

MIN_COMPUTE_CAPABILITY = 9.0
"""Mosaic GPU requires the Hopper architecture or a later one."""
SCAN_COUNT = 130
"""More scans than one thread block holds."""
STEP_COUNT = 6
STATE_COUNT = 20
"""A table with this many rows is carried in memory rather than in registers."""


@functools.cache
def find_kernel_fault(profile: DeviceProfile) -> str | None:
    """Return why the kernel must not be used on the devices of `profile`, or None if it may."""
    if profile.compute_capability < MIN_COMPUTE_CAPABILITY:
        return f"the kernel needs compute capability {MIN_COMPUTE_CAPABILITY:g} or higher"
    # The caller is tracing, and JAX keeps that state for each thread.
    with ThreadPoolExecutor(1) as pool:
        comparison = pool.submit(_matches_reference, profile)
    if error := comparison.exception():
        return f"the kernel failed to compile or run: {describe_error(error)}"
    return None if comparison.result() else "the kernel's results differ from those of lax.scan"


def describe_error(error: BaseException) -> str:
    """Return the type of `error` and the first line of its message."""
    return f"{type(error).__name__}: {next(iter(str(error).splitlines()), '')}"


def _matches_reference(profile: DeviceProfile) -> bool:
    from jaxrisk.backends.gpu.kernel import launch_kernel

    rng = np.random.default_rng(0)
    thresholds = np.sort(rng.integers(2**32, size=(STATE_COUNT, 3), dtype=np.uint32))
    states = rng.integers(STATE_COUNT, size=SCAN_COUNT, dtype=np.uint32)
    tables = rng.random((SCAN_COUNT, STATE_COUNT, 2), np.float32)
    words = rng.integers(2**32, size=(SCAN_COUNT, STEP_COUNT), dtype=np.uint32)
    spec, _, _ = ScanSpec.from_step(_step, False, thresholds, (states[0], tables[0]), words[0])
    spec = spec.add_batch_axis(SCAN_COUNT, [False, True, True, True])
    operands = jax.device_put([thresholds, states, tables, words], profile.devices[0])

    def run_kernel(*operands: Array) -> list[Array]:
        return launch_kernel(operands, spec)

    reference = functools.partial(scan_with_xla, spec=spec)
    # A kernel can be built only during lowering, which is when `call_backend` traces it.
    backends = Backends(reference, cpu=run_kernel, accelerator=run_kernel)
    actual = jax.jit(functools.partial(call_backend, backends))(*operands)
    expected = jax.jit(reference)(*operands)
    return all(map(functools.partial(np.allclose, rtol=1e-4, atol=1e-5), actual, expected))


def _step(
    thresholds: Array, carry: tuple[Array, Array], word: Array
) -> tuple[tuple[Array, Array], Array]:
    """Sample a next state and update a table, with the operations of a learner's step."""
    state, table = carry
    choice = count_thresholds_below(read_row(thresholds, state), word)
    next_state = (state + choice) % STATE_COUNT
    error = jnp.exp(-read_row(table, next_state)) - read_row(table, state)
    table = write_row(table, state, read_row(table, state) + error / 2)
    return (next_state, table), jnp.where(choice > 0, error.sum(), 0)
