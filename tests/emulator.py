"""A NumPy interpreter for the MLIR of a Mosaic GPU kernel, which tests the kernel without a GPU.

An MLIR scalar is represented as an array with one element per thread, and an MLIR vector as a list
of such arrays. Integers are stored unsigned.
"""

import jax
import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func

from jaxrisk.backends.gpu.scalars import get_mlir_type

NUMPY_DTYPES = {
    "i1": "bool",
    "i8": "uint8",
    "i16": "uint16",
    "i32": "uint32",
    "i64": "uint64",
    "index": "uint64",
    "f32": "float32",
    "f64": "float64",
}
UNINITIALIZED_VALUE = 77
"""Fills the output buffers, so that a missing store changes the result."""


def view_as_signed(x):
    return -x.astype("i1") if x.dtype == bool else x.view(f"i{x.itemsize}")


def wrap_signed(function):
    """Wrap `function` so that it interprets its operands as signed integers."""
    return lambda *operands: function(*map(view_as_signed, operands))


ELEMENTWISE_OPS = {
    **dict.fromkeys(["addf", "addi"], np.add),
    **dict.fromkeys(["subf", "subi"], np.subtract),
    **dict.fromkeys(["mulf", "muli"], np.multiply),
    **dict.fromkeys(["maximumf", "maxui"], np.maximum),
    **dict.fromkeys(["minimumf", "minui"], np.minimum),
    **dict.fromkeys(["extf", "truncf", "extui", "trunci", "uitofp", "index_castui"], np.asarray),
    **dict.fromkeys(["extsi", "sitofp"], view_as_signed),
    **dict.fromkeys(["fptosi", "fptoui"], lambda x: x.astype("i8")),
    **{name: getattr(np, name) for name in ("floor", "exp", "log", "tanh", "sqrt", "sin", "cos")},
    "divf": np.divide,
    "divui": np.floor_divide,
    "divsi": wrap_signed(lambda x, y: (x - np.fmod(x, y)) // y),
    "remui": np.remainder,
    "remsi": wrap_signed(np.fmod),
    "select": np.where,
    "andi": np.bitwise_and,
    "ori": np.bitwise_or,
    "xori": np.bitwise_xor,
    "negf": np.negative,
    "absf": np.abs,
    "absi": wrap_signed(np.abs),
    "maxsi": wrap_signed(np.maximum),
    "minsi": wrap_signed(np.minimum),
}
INEQUALITIES = (np.less, np.less_equal, np.greater, np.greater_equal)
PREDICATES = {
    "cmpi": [np.equal, np.not_equal, *map(wrap_signed, INEQUALITIES), *INEQUALITIES],
    "cmpf": {
        1: np.equal,
        2: np.greater,
        3: np.greater_equal,
        4: np.less,
        5: np.less_equal,
        13: np.not_equal,
    },
}
"""The comparisons, indexed by their predicate codes in MLIR's `arith` dialect."""


def run_block(block, environment, thread_ids):
    """Run `block` and return the values that it yields.

    `thread_ids` maps "block_id" and "thread_id" to the indices of the active threads.
    """
    for op in block.operations:
        name = op.operation.name.split(".")[1]
        operands = [environment[operand] for operand in op.operands]
        if name in ("yield", "return"):
            return operands
        results = run_op(op, name, operands, environment, thread_ids)
        environment.update(zip(op.results, results, strict=True))
    raise AssertionError("the block has no terminator")


def run_op(op, name, operands, environment, thread_ids):
    if name == "if":
        return run_if(op, operands[0], environment, thread_ids)
    if name == "for":
        return run_for(op, operands, environment, thread_ids)
    if name in ("load", "store"):
        return run_memory_op(op, name, operands)
    if name == "from_elements":
        return [operands]
    if name == "extract":
        return [operands[0][op.attributes["static_position"][0]]]
    if name == "constant":
        result = np.full(len(thread_ids["thread_id"]), op.attributes["value"].value)
    elif name in PREDICATES:
        result = PREDICATES[name][op.attributes["predicate"].value](*operands)
    elif name in thread_ids:
        result = thread_ids[name]
    else:
        result = ELEMENTWISE_OPS[name](*operands)
    return [result.astype(NUMPY_DTYPES[str(op.result.type)])]


def run_if(op, is_active, environment, thread_ids):
    """Run the body on the active threads. Only integers and buffers are defined before it."""
    active_environment = {
        value: array[is_active] if isinstance(value.type, ir.IndexType | ir.IntegerType) else array
        for value, array in environment.items()
    }
    active_ids = {name: ids[is_active] for name, ids in thread_ids.items()}
    return run_block(op.regions[0].blocks[0], active_environment, active_ids)


def run_for(op, operands, environment, thread_ids):
    start, stop, step, *carry = operands
    body = op.regions[0].blocks[0]
    for iteration in range(start[0], stop[0], step[0]):
        arguments = [np.full_like(start, iteration), *carry]
        environment.update(zip(body.arguments, arguments, strict=True))
        carry = run_block(body, environment, thread_ids)
    return carry


def run_memory_op(op, name, operands):
    *_, buffer, offsets = operands
    misalignment = offsets * buffer.itemsize % op.attributes["alignment"].value
    assert not misalignment.any(), "a memory access is misaligned"
    if name == "load":
        return [[buffer[offsets + position] for position in range(op.result.type.shape[0])]]
    assert len(np.unique(offsets)) == len(offsets), "two threads store to the same address"
    for position, element in enumerate(operands[0]):
        buffer[offsets + position] = element
    return []


def as_gpu_kernel(body, *, grid, block, in_shape, out_shape, inout_shape, **_):
    """Emulate `jax.experimental.mosaic.gpu.as_gpu_kernel` with a host callback."""
    shapes = [*in_shape, *inout_shape, *out_shape]
    module = ir.Module.create()
    with ir.InsertionPoint(module.body):
        buffer_types = [ir.MemRefType.get(x.shape, get_mlir_type(x.dtype)) for x in shapes]
        build_function = func.FuncOp.from_py_func(*buffer_types, name="main")
        main = build_function(lambda *buffers: body(None, *buffers, ()))
    assert main.func_op.verify()

    def run_kernel(*operands):
        arrays = [np.array(operand) for operand in operands]
        outputs = [np.full(x.shape, UNINITIALIZED_VALUE, x.dtype) for x in out_shape]
        buffers = [x if x.dtype.kind == "f" else x.view(f"u{x.itemsize}") for x in arrays + outputs]
        block_ids, ids_in_block = np.divmod(np.arange(grid[0] * block[0]), block[0])
        thread_ids = {"block_id": block_ids, "thread_id": ids_in_block}
        entry_block = module.body.operations[0].entry_block
        environment = dict(zip(entry_block.arguments, buffers, strict=True))
        with np.errstate(all="ignore"):
            run_block(entry_block, environment, thread_ids)
        return outputs + arrays[len(in_shape) :]

    return lambda *operands: jax.pure_callback(run_kernel, [*out_shape, *inout_shape], *operands)
