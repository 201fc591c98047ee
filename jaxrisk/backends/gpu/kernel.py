"""A batch of scans as one Mosaic GPU kernel, with one thread per scan."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.experimental.mosaic.gpu as mosaic
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Literal, Var
from jax.extend.mlir.dialects import arith
from jaxlib.mlir.dialects import gpu
from jaxtyping import Array

from jaxrisk.backends.gpu.arrays import check_is_supported, emit_jaxpr
from jaxrisk.backends.gpu.memory import (
    Buffer,
    MemoryArray,
    RegisterArray,
    ThreadArray,
    emit_index,
    get_storage_dtype,
    load_to_registers,
    make_register_array,
)
from jaxrisk.backends.gpu.scalars import Scalar, UnsupportedOperationError
from jaxrisk.backends.gpu.spec import ScanSpec, get_aval

THREADS_PER_BLOCK = 128
MAX_REGISTER_ELEMENTS = 32
"""The size of the largest carried array that stays in registers between steps."""
MAX_STORE_ELEMENTS = 128
"""The size of the largest array that a step may overwrite. XLA splits larger ones over threads."""


class _StridedArray(NamedTuple):
    """One thread's array in a buffer whose leading axis, for inputs and outputs, is time."""

    array: MemoryArray
    """The array at time 0."""
    time_stride: int
    """The number of arrays in the buffer per time step."""


def launch_kernel(operands: Sequence[Array], spec: ScanSpec) -> list[Array]:
    """Run the scans as one kernel, and return the final carry followed by the stacked outputs.

    Raises:
      UnsupportedOperationError: If a single thread cannot run the step efficiently.
    """
    masked_operands = list(zip(operands, spec.batch_masks, strict=True))
    constants, carry, inputs = spec.split_operands(masked_operands)
    carry_avals = spec.result_avals[: spec.carry_count]
    output_avals = spec.result_avals[spec.carry_count :]

    constant_buffers = [_flatten_for_storage(array) for array, _ in constants]
    # Time is the leading axis, so that neighboring threads access neighboring addresses.
    input_buffers = [
        _flatten_for_storage(jnp.moveaxis(array, sum(mask), 0)) for array, mask in inputs
    ]
    carry_buffers = [
        _flatten_for_storage(_broadcast_to_batch(array, mask, aval))
        for (array, mask), aval in zip(carry, carry_avals, strict=True)
    ]
    read_only_buffers = [*constant_buffers, *input_buffers]
    kernel = mosaic.as_gpu_kernel(
        functools.partial(_emit_thread, spec),
        grid=(math.ceil(math.prod(spec.batch_shape) / THREADS_PER_BLOCK), 1, 1),
        block=(THREADS_PER_BLOCK, 1, 1),
        in_shape=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in read_only_buffers],
        out_shape=[jax.eval_shape(_flatten_for_storage, aval) for aval in output_avals],
        inout_shape=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in carry_buffers],
        smem_scratch_shape=(),
        kernel_name="loop",
    )
    result_buffers = kernel(*read_only_buffers, *carry_buffers)

    output_count = len(output_avals)
    results = [
        buffer.reshape(aval.shape)
        for buffer, aval in zip(result_buffers[output_count:], carry_avals, strict=True)
    ]
    batch_rank = len(spec.batch_shape)
    for buffer, aval in zip(result_buffers[:output_count], output_avals, strict=True):
        time_major = buffer.reshape(spec.length, *spec.batch_shape, *aval.shape[batch_rank + 1 :])
        results.append(jnp.moveaxis(time_major, 0, batch_rank))
    return [x.astype(aval.dtype) for x, aval in zip(results, spec.result_avals, strict=True)]


def _broadcast_to_batch(array: Array, batch_mask: tuple[bool, ...], aval: ShapedArray) -> Array:
    missing_axes = [axis for axis, is_batched in enumerate(batch_mask) if not is_batched]
    return jnp.broadcast_to(jnp.expand_dims(array, missing_axes), aval.shape)


def _flatten_for_storage(array: Array) -> Array:
    check_is_supported(array)
    return jnp.ravel(array).astype(get_storage_dtype(array.dtype))


def _emit_thread(spec: ScanSpec, launch_context: object, *buffers: Buffer) -> None:
    """Emit the kernel's body. `buffers` hold the constants, inputs, carry and outputs, in order."""
    block_start = arith.muli(gpu.block_id(gpu.Dimension.x), emit_index(THREADS_PER_BLOCK))
    scan_index = arith.addi(block_start, gpu.thread_id(gpu.Dimension.x))
    remaining_buffers = iter(buffers)
    full_mask = (True,) * len(spec.batch_shape)

    def locate_array(variable: Var | Literal, batch_mask: tuple[bool, ...]) -> _StridedArray:
        """Locate this thread's array in the next buffer, which has the axes in `batch_mask`."""
        index = emit_index(0)
        stride = 1
        quotient = scan_index
        for size, is_batched in zip(spec.batch_shape[::-1], batch_mask[::-1], strict=True):
            coordinate = arith.remui(quotient, emit_index(size))
            quotient = arith.divui(quotient, emit_index(size))
            if is_batched:
                index = arith.addi(index, arith.muli(coordinate, emit_index(stride)))
                stride *= size
        aval = get_aval(variable)
        array = MemoryArray(next(remaining_buffers), aval.dtype, aval.shape, index)
        return _StridedArray(array, stride)

    scan_count = emit_index(math.prod(spec.batch_shape))
    with mosaic.when(arith.cmpi(arith.CmpIPredicate.ult, scan_index, scan_count)):
        variables = [*spec.step.constvars, *spec.step.invars]
        masked_variables = list(zip(variables, spec.batch_masks, strict=True))
        constant_vars, carry_vars, input_vars = spec.split_operands(masked_variables)
        output_vars = spec.step.outvars[spec.carry_count :]
        constants = [locate_array(variable, mask).array for variable, mask in constant_vars]
        inputs = [locate_array(variable, mask) for variable, mask in input_vars]
        carry = [locate_array(variable, full_mask).array for variable, _ in carry_vars]
        outputs = [locate_array(variable, full_mask) for variable in output_vars]
        preloaded = [array.load() if array.size == 1 else array for array in constants]
        _emit_loop(spec, preloaded, carry, inputs, outputs)


def _emit_loop(
    spec: ScanSpec,
    constants: Sequence[ThreadArray],
    carry: list[MemoryArray],
    inputs: list[_StridedArray],
    outputs: list[_StridedArray],
) -> None:
    """Emit one thread's loop. Its registers carry the small carried arrays and the next inputs."""
    last_iteration = emit_index(spec.length - 1)

    def select_time_step(iteration: Scalar, sequences: list[_StridedArray]) -> list[MemoryArray]:
        time = arith.subi(last_iteration, iteration) if spec.reverse else iteration
        arrays = []
        for array, time_stride in sequences:
            index = arith.addi(arith.muli(time, emit_index(time_stride)), array.index)
            arrays.append(MemoryArray(array.buffer, array.dtype, array.shape, index))
        return arrays

    register_mask = [array.size <= MAX_REGISTER_ELEMENTS for array in carry]
    register_carry = list(itertools.compress(carry, register_mask))
    initial_inputs = select_time_step(emit_index(0), inputs)
    initial_registers = [array.load() for array in (*register_carry, *initial_inputs)]

    def unflatten_registers(loop_state: list[list[Scalar]]) -> list[RegisterArray]:
        return [
            make_register_array(scalars, template.shape)
            for scalars, template in zip(loop_state, initial_registers, strict=True)
        ]

    @mosaic.fori(emit_index(spec.length), [list(array.flat) for array in initial_registers])
    def loop(iteration: Scalar, loop_state: list[list[Scalar]]) -> list[list[Scalar]]:
        # Inputs are prefetched, because a load cannot move ahead of the previous step's stores.
        next_iteration = arith.minui(arith.addi(iteration, emit_index(1)), last_iteration)
        next_inputs = [array.load() for array in select_time_step(next_iteration, inputs)]
        registers = iter(unflatten_registers(loop_state))
        current_carry = [
            next(registers) if in_registers else array
            for array, in_registers in zip(carry, register_mask, strict=True)
        ]
        current_inputs = list(registers)
        results = emit_jaxpr(spec.step, [*constants, *current_carry, *current_inputs])
        destinations = [*carry, *select_time_step(iteration, outputs)]
        # Every load precedes every store, because a store could overwrite another result's source.
        results = [
            result if _is_in_place_update(result, destination) else load_to_registers(result)
            for result, destination in zip(results, destinations, strict=True)
        ]
        next_carry = []
        for index, (result, destination) in enumerate(zip(results, destinations, strict=True)):
            if index < len(carry) and register_mask[index]:
                next_carry.append(load_to_registers(result))
            else:
                _store_result(result, destination)
        return [list(array.flat) for array in (*next_carry, *next_inputs)]

    final_carry = unflatten_registers(loop.results)[: len(register_carry)]
    for destination, result in zip(register_carry, final_carry, strict=True):
        destination.store(result)


def _is_in_place_update(result: ThreadArray, destination: MemoryArray) -> bool:
    return isinstance(result, MemoryArray) and result.buffer is destination.buffer


def _store_result(result: ThreadArray, destination: MemoryArray) -> None:
    if isinstance(result, MemoryArray):
        result.flush_writes()
    elif result.size > MAX_STORE_ELEMENTS:
        raise UnsupportedOperationError(
            f"a store must have at most {MAX_STORE_ELEMENTS} elements; got {result.size}"
        )
    else:
        destination.store(result)
