"""An interpreter that emits a jaxpr as one thread's scalar code, unrolling every small array."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith
from jax.lax import DotDimensionNumbers
from jaxtyping import Array
from numpy.typing import ArrayLike

from jaxrisk.backends.gpu.memory import (
    MemoryArray,
    RegisterArray,
    ThreadArray,
    emit_index,
    load_to_registers,
    make_register_array,
)
from jaxrisk.backends.gpu.scalars import (
    Scalar,
    ScalarRule,
    UnsupportedOperationError,
    convert_dtype,
    emit_constant,
    get_scalar_rule,
)
from jaxrisk.backends.gpu.spec import get_aval

MAX_STEP_OPERATIONS = 20_000
"""A larger step is slow to compile as scalar code, and has enough work for separate kernels."""

_REDUCTIONS = {
    "reduce_sum": "add",
    "reduce_max": "max",
    "reduce_min": "min",
    "reduce_and": "and",
    "reduce_or": "or",
}
_IDENTITY_PRIMITIVES = ("squeeze", "copy", "stop_gradient", "optimization_barrier")
_CALL_PARAMS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}
"""For every call primitive that is inlined, the parameter that holds the callee."""

_Reducer = Callable[[Sequence[Scalar] | RegisterArray], Scalar]


def emit_jaxpr(jaxpr: Jaxpr, operands: Sequence[ThreadArray]) -> list[ThreadArray]:
    """Emit `jaxpr` and return its results. `operands` are its constants and then its arguments.

    Raises:
      UnsupportedOperationError: If a single thread cannot run the jaxpr efficiently.
    """
    operation_count = _count_operations(jaxpr)
    if operation_count > MAX_STEP_OPERATIONS:
        raise UnsupportedOperationError(
            f"a step must have at most {MAX_STEP_OPERATIONS} operations; got {operation_count}"
        )
    environment = dict(zip([*jaxpr.constvars, *jaxpr.invars], operands, strict=True))

    def read_atom(atom: Var | Literal) -> ThreadArray:
        if isinstance(atom, Literal):
            return _emit_constant_array(atom.val, get_aval(atom))
        return environment[atom]

    for equation in _find_live_equations(jaxpr):
        results = _emit_equation(equation, [read_atom(atom) for atom in equation.invars])
        for variable, result in zip(equation.outvars, results, strict=True):
            aval = get_aval(variable)
            check_is_supported(aval)
            environment[variable] = result.reshape(aval.shape)
    return [read_atom(atom) for atom in jaxpr.outvars]


def check_is_supported(array: Array | ShapedArray) -> None:
    """Raise `UnsupportedOperationError` for keys, empty arrays and floats of under 32 bits."""
    dtype = array.dtype
    is_numeric = isinstance(dtype, np.dtype) and (dtype.kind in "biu" or dtype.char in "fd")
    if not is_numeric or not array.size:
        raise UnsupportedOperationError(
            "an array must be nonempty, with a boolean, integer, float32 or float64 dtype; "
            f"got {array.size} elements of {dtype}"
        )


def _emit_equation(equation: JaxprEqn, operands: list[ThreadArray]) -> list[ThreadArray]:
    """Emit one equation. The results have the right elements, but the caller must reshape them."""
    name = equation.primitive.name
    callee = _get_callee(equation)
    if callee is not None:
        avals = map(get_aval, callee.jaxpr.constvars)
        constants = map(_emit_constant_array, callee.consts, avals)
        return emit_jaxpr(callee.jaxpr, [*constants, *operands])
    is_reshape = name == "reshape" and equation.params["dimensions"] is None
    if is_reshape or name in _IDENTITY_PRIMITIVES:
        return operands
    if name == "dynamic_slice":
        return [_emit_row_read(equation, *operands)]
    if name == "dynamic_update_slice":
        return [_emit_row_write(equation, *operands)]
    arrays = [load_to_registers(operand) for operand in operands]
    if name == "unstack":
        slices = np.moveaxis(arrays[0], equation.params["axis"], 0)
        return list(slices.reshape(len(slices), -1))
    if name in _LAYOUT_RULES:
        return [_LAYOUT_RULES[name](*arrays, **equation.params)]
    return [_emit_arithmetic(equation, arrays)]


def _emit_arithmetic(equation: JaxprEqn, arrays: list[RegisterArray]) -> RegisterArray:
    name = equation.primitive.name
    params = equation.params
    if not arrays:
        raise UnsupportedOperationError(f"primitive {name} has no rule")
    result_aval = get_aval(equation.outvars[0])
    check_is_supported(result_aval)
    result_dtype = result_aval.dtype
    operand_dtypes = [get_aval(atom).dtype for atom in equation.invars]
    dtype = operand_dtypes[0]
    if name == "convert_element_type":
        return _map_elements(lambda x: convert_dtype(x, dtype, result_dtype), *arrays)
    if name in _REDUCTIONS:
        return _reduce_axes(params["axes"], _build_reducer(_REDUCTIONS[name], dtype), *arrays)
    if name == "argmax":
        return _reduce_axes(params["axes"], lambda x: _emit_argmax(x, dtype, result_dtype), *arrays)
    if name == "integer_pow" and params["y"] > 0:
        multiply_all = _build_reducer("mul", dtype)
        return _map_elements(lambda x: multiply_all([x] * params["y"]), *arrays)
    if name == "dot_general" and set(operand_dtypes) == {result_dtype}:
        return _emit_dot(arrays[0], arrays[1], params["dimension_numbers"], dtype)
    return _map_elements(get_scalar_rule(name, dtype), *arrays)


def _emit_row_read(equation: JaxprEqn, table: ThreadArray, *starts: ThreadArray) -> ThreadArray:
    _check_is_row(equation.params["slice_sizes"], table)
    row_index = _emit_clamped_index(starts[0], get_aval(equation.invars[1]).dtype, table.shape[0])
    if isinstance(table, MemoryArray):
        return table.slice_row(row_index)
    row_mask = _emit_row_mask(row_index, table)
    result = table[:1]
    for row in range(1, len(table)):
        result = _map_elements(arith.select, row_mask[row : row + 1], table[row : row + 1], result)
    return result


def _emit_row_write(
    equation: JaxprEqn, table: ThreadArray, row: ThreadArray, *starts: ThreadArray
) -> ThreadArray:
    _check_is_row(row.shape, table)
    row_index = _emit_clamped_index(starts[0], get_aval(equation.invars[2]).dtype, table.shape[0])
    if isinstance(table, MemoryArray):
        return table.update_row(row_index, load_to_registers(row))
    row_mask = _emit_row_mask(row_index, table)
    return _map_elements(arith.select, row_mask, load_to_registers(row), table)


def _check_is_row(slice_shape: Sequence[int], table: ThreadArray) -> None:
    if tuple(slice_shape) != (1, *table.shape[1:]):
        raise UnsupportedOperationError(
            f"a dynamic slice must be one row; got shape {slice_shape} of {table.shape}"
        )


def _emit_clamped_index(start: ThreadArray, dtype: np.dtype, row_count: int) -> Scalar:
    """Convert the scalar `start` to an index, clamped to the valid rows as in JAX."""
    index = load_to_registers(start).item()
    index = get_scalar_rule("max", dtype)(index, emit_constant(0, dtype))
    return arith.minui(arith.index_castui(ir.IndexType.get(), index), emit_index(row_count - 1))


def _emit_row_mask(row_index: Scalar, table: RegisterArray) -> RegisterArray:
    """Emit a one-hot mask of the rows of `table`, because registers cannot be indexed."""
    matches = [
        arith.cmpi(arith.CmpIPredicate.eq, row_index, emit_index(row)) for row in range(len(table))
    ]
    return make_register_array(matches, (-1, *[1] * (table.ndim - 1)))


def _map_elements(rule: ScalarRule, *arrays: RegisterArray) -> RegisterArray:
    broadcast = np.broadcast(*arrays)
    return make_register_array([rule(*scalars) for scalars in broadcast], broadcast.shape)


def _reduce_axes(axes: Sequence[int], reducer: _Reducer, array: RegisterArray) -> RegisterArray:
    reduced_size = math.prod(array.shape[axis] for axis in axes)
    rows = np.moveaxis(array, axes, range(-len(axes), 0)).reshape(-1, reduced_size)
    return make_register_array([reducer(row) for row in rows], (-1,))


def _build_reducer(primitive_name: str, dtype: np.dtype) -> _Reducer:
    return functools.partial(functools.reduce, get_scalar_rule(primitive_name, dtype))


def _emit_argmax(
    elements: Sequence[Scalar] | RegisterArray, dtype: np.dtype, index_dtype: np.dtype
) -> Scalar:
    """Emit the lowest index of the maximum, where NaN is greater than any number."""
    maximum = _build_reducer("max", dtype)(elements)
    result = emit_constant(0, index_dtype)
    for index, element in reversed(list(enumerate(elements))):
        is_maximum = get_scalar_rule("eq", dtype)(element, maximum)
        is_nan = get_scalar_rule("ne", dtype)(element, element)
        is_selected = arith.ori(is_maximum, is_nan)
        result = arith.select(is_selected, emit_constant(index, index_dtype), result)
    return result


def _emit_dot(
    lhs: RegisterArray, rhs: RegisterArray, dimension_numbers: DotDimensionNumbers, dtype: np.dtype
) -> RegisterArray:
    def group_axes(
        array: RegisterArray, contracting_axes: Sequence[int], batch_axes: Sequence[int]
    ) -> RegisterArray:
        """Reshape `array` to [batch, free, contracting]."""
        destinations = [*range(len(batch_axes)), *range(-len(contracting_axes), 0)]
        batch_size = math.prod(array.shape[axis] for axis in batch_axes)
        contracting_size = math.prod(array.shape[axis] for axis in contracting_axes)
        transposed = np.moveaxis(array, [*batch_axes, *contracting_axes], destinations)
        return transposed.reshape(batch_size, -1, contracting_size)

    (lhs_contracting, rhs_contracting), (lhs_batch, rhs_batch) = dimension_numbers
    lhs = group_axes(lhs, lhs_contracting, lhs_batch)
    rhs = group_axes(rhs, rhs_contracting, rhs_batch)
    products = _map_elements(get_scalar_rule("mul", dtype), lhs[:, :, None], rhs[:, None])
    return _reduce_axes([3], _build_reducer("add", dtype), products)


def _broadcast_array(
    array: RegisterArray, shape: Sequence[int], broadcast_dimensions: Sequence[int], **_: object
) -> RegisterArray:
    new_axes = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    return np.broadcast_to(np.expand_dims(array, new_axes), shape)


def _slice_array(
    array: RegisterArray,
    start_indices: Sequence[int],
    limit_indices: Sequence[int],
    strides: Sequence[int] | None,
) -> RegisterArray:
    slices = tuple(map(slice, start_indices, limit_indices, strides or [1] * array.ndim))
    # An empty index would return the element of a 0-d array instead of an array.
    return array[slices] if slices else array


def _pad_array(
    array: RegisterArray, fill_value: RegisterArray, padding_config: Sequence[tuple[int, int, int]]
) -> RegisterArray:
    if any(min(low, high) < 0 or interior for low, high, interior in padding_config):
        raise UnsupportedOperationError(
            f"padding must not be negative or interior; got padding_config={padding_config}"
        )
    pad_widths = [(low, high) for low, high, _ in padding_config]
    flat_indices = np.arange(array.size).reshape(array.shape)
    # Index -1 selects the fill value.
    return np.append(array, fill_value)[np.pad(flat_indices, pad_widths, constant_values=-1)]


_LAYOUT_RULES: dict[str, Callable[..., RegisterArray]] = {
    "broadcast_in_dim": _broadcast_array,
    "concatenate": lambda *arrays, dimension: np.concatenate(arrays, dimension),
    "pad": _pad_array,
    "slice": _slice_array,
    "stack": lambda *arrays, axis: np.stack(arrays, axis),
    "transpose": lambda array, permutation: array.transpose(permutation),
}
"""The primitives that only rearrange elements, and so emit no operation."""


def _emit_constant_array(value: ArrayLike, aval: ShapedArray) -> RegisterArray:
    if aval.size > MAX_STEP_OPERATIONS:
        raise UnsupportedOperationError(
            f"a constant must have at most {MAX_STEP_OPERATIONS} elements; got {aval.size}"
        )
    check_is_supported(aval)
    scalars = [emit_constant(element, aval.dtype) for element in np.ravel(value)]
    return make_register_array(scalars, aval.shape)


def _get_callee(equation: JaxprEqn) -> ClosedJaxpr | None:
    param_name = _CALL_PARAMS.get(equation.primitive.name)
    return None if param_name is None else equation.params[param_name]


def _find_live_equations(jaxpr: Jaxpr) -> list[JaxprEqn]:
    """Return the equations that the results of `jaxpr` depend on, in order."""
    if jaxpr.effects:
        raise UnsupportedOperationError(f"a step must have no effects; got {jaxpr.effects}")
    live_ids = set(map(id, jaxpr.outvars))  # Literals are not hashable.
    live_equations = []
    for equation in reversed(jaxpr.eqns):
        if live_ids.intersection(map(id, equation.outvars)):
            live_ids.update(map(id, equation.invars))
            live_equations.append(equation)
    return live_equations[::-1]


def _count_operations(jaxpr: Jaxpr) -> int:
    """Estimate the number of scalar operations that a thread executes for `jaxpr`."""
    return sum(map(_count_equation_operations, _find_live_equations(jaxpr)))


def _count_equation_operations(equation: JaxprEqn) -> int:
    callee = _get_callee(equation)
    if callee is not None:
        return _count_operations(callee.jaxpr)
    if equation.primitive.name in ("reshape", "dynamic_update_slice", "optimization_barrier"):
        return 0
    result_size = sum(get_aval(variable).size for variable in equation.outvars)
    if equation.primitive.name != "dot_general":
        return result_size
    (lhs_contracting, _), _ = equation.params["dimension_numbers"]
    lhs_shape = get_aval(equation.invars[0]).shape
    return result_size * math.prod(lhs_shape[axis] for axis in lhs_contracting)
