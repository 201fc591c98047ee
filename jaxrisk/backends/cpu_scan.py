"""The CPU back end of `scan`: scalar loops that interleave a few runs of a batch."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike

from jaxrisk.backends.cpu_fusion import MAX_SMALL_ARRAY_BYTES, count_bytes, run_fused_loop
from jaxrisk.backends.indexing import read_row, write_row
from jaxrisk.core.types import ArrayTree

ScanResult = tuple[ArrayTree, ArrayTree]
"""A carry, and the output of one step or the stacked outputs of all steps."""
ScanStep = Callable[[ArrayTree, ArrayTree, ArrayTree], ScanResult]
"""Maps `(constants, carry, x)` to the next carry and an output."""

OUTPUT_PADDING_ROWS = 16
"""Without padding, outputs of 1,024 steps would lie 4 KiB apart and compete for one cache set."""
MIN_CHUNK_LENGTH = 8


class _ScanArgs(NamedTuple):
    """The arguments of one run's scan."""

    constants: ArrayTree
    carry: ArrayTree
    inputs: ArrayTree


def scan_on_cpu(
    step: ScanStep,
    reverse: bool,
    max_group_size: int,
    constants: ArrayTree,
    carry: ArrayTree,
    inputs: ArrayTree,
) -> ScanResult:
    """Scan `step` over `inputs`. Under `vmap`, one loop advances up to `max_group_size` runs."""
    scan_run = _vmap_in_groups(functools.partial(_scan_interleaved, step, reverse), max_group_size)

    def scan_chunk(carry: ArrayTree, chunk: ArrayTree) -> ScanResult:
        return scan_run(_ScanArgs(constants, carry, chunk))

    example_input = jax.tree.map(lambda leaf: leaf[0], inputs)
    _, output_shapes = jax.eval_shape(step, constants, carry, example_input)
    length = _get_length(inputs)
    chunk_length = _choose_chunk_length(length, (example_input, output_shapes))
    if chunk_length == length:
        return scan_chunk(carry, inputs)
    chunks = jax.tree.map(lambda leaf: leaf.reshape(-1, chunk_length, *leaf.shape[1:]), inputs)
    carry, outputs = lax.scan(scan_chunk, carry, chunks, reverse=reverse)
    return carry, jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2), outputs)


def _get_length(inputs: ArrayTree) -> int:
    return len(jax.tree.leaves(inputs)[0])


def _choose_chunk_length(length: int, step_arrays: ArrayTree) -> int:
    """Return the largest divisor of `length` for which the stacked `step_arrays` stay small.

    Small means within `MAX_SMALL_ARRAY_BYTES`, including padding. Returns `length` if that divisor
    is less than `MIN_CHUNK_LENGTH`.
    """
    max_row_bytes = max(1, *map(count_bytes, jax.tree.leaves(step_arrays)))
    max_chunk_length = MAX_SMALL_ARRAY_BYTES // max_row_bytes - OUTPUT_PADDING_ROWS
    candidates = range(min(length, max_chunk_length), MIN_CHUNK_LENGTH - 1, -1)
    return next((candidate for candidate in candidates if length % candidate == 0), length)


def _vmap_in_groups(
    scan_group: Callable[[list[_ScanArgs]], list[ScanResult]], max_group_size: int
) -> Callable[[_ScanArgs], ScanResult]:
    """Return a function of one run, which under `vmap` calls `scan_group` on groups of runs."""

    @jax.custom_batching.custom_vmap
    def scan_run(run: _ScanArgs) -> ScanResult:
        return scan_group([run])[0]

    @scan_run.def_vmap
    def scan_batch(
        run_count: int, in_batched: Sequence[_ScanArgs], batch: _ScanArgs
    ) -> tuple[ScanResult, ArrayTree]:
        group_count = math.ceil(run_count / max_group_size)
        group_size = math.ceil(run_count / group_count)

        def select_run(batch: _ScanArgs, index: ArrayLike) -> _ScanArgs:
            # The last group is padded with copies of the last run.
            index = jnp.minimum(index, run_count - 1)
            return jax.tree.map(
                lambda is_batched, leaf: read_row(leaf, index) if is_batched else leaf,
                in_batched[0],
                batch,
            )

        @jax.custom_batching.sequential_vmap
        def scan_all_groups(batch: _ScanArgs) -> ScanResult:
            def scan_group_from(start: Array) -> ScanResult:
                runs = [select_run(batch, start + offset) for offset in range(group_size)]
                return jax.tree.map(lambda *leaves: jnp.stack(leaves), *scan_group(runs))

            results = lax.map(scan_group_from, jnp.arange(0, run_count, group_size))
            return jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2)[:run_count], results)

        if run_count == 1:  # An outer `vmap` may still have runs to interleave.
            results = jax.tree.map(lambda leaf: leaf[None], scan_run(select_run(batch, 0)))
        else:
            results = scan_all_groups(batch)
        return results, jax.tree.map(lambda _: True, results)

    return scan_run


def _scan_interleaved(step: ScanStep, reverse: bool, runs: list[_ScanArgs]) -> list[ScanResult]:
    """Scan several runs in one loop, whose body advances all of them by one step."""
    length = _get_length(runs[0].inputs)

    def step_run(time: Array, run: _ScanArgs, carry: ArrayTree) -> ScanResult:
        x = jax.tree.map(lambda leaf: read_row(leaf, time), run.inputs)
        return step(run.constants, carry, x)

    def step_all_runs(
        runs: list[_ScanArgs], iteration: Array, states: list[ScanResult]
    ) -> list[ScanResult]:
        time = length - 1 - iteration if reverse else iteration
        results = [step_run(time, run, carry) for run, (carry, _) in zip(runs, states, strict=True)]
        return [
            (carry, jax.tree.map(lambda buffer, row: write_row(buffer, time, row), buffers, output))
            for (carry, output), (_, buffers) in zip(results, states, strict=True)
        ]

    _, output_shapes = jax.eval_shape(step_run, jnp.uint32(0), runs[0], runs[0].carry)
    empty_buffers = jax.tree.map(
        lambda leaf: jnp.zeros((length + OUTPUT_PADDING_ROWS, *leaf.shape), leaf.dtype),
        output_shapes,
    )
    initial_states = [(run.carry, empty_buffers) for run in runs]
    states = run_fused_loop(length, step_all_runs, runs, initial_states)
    return [(carry, jax.tree.map(lambda leaf: leaf[:length], buffers)) for carry, buffers in states]
