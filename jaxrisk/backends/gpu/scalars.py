"""JAX's elementwise primitives as MLIR operations on scalars in a thread's registers."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias, cast

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, math
from jax.interpreters import mlir
from numpy.typing import ArrayLike

Scalar: TypeAlias = Any
"""An MLIR value. MLIR's integers are signless, so an operation is chosen by the NumPy dtype."""
MlirType: TypeAlias = Any
ScalarRule = Callable[..., Scalar]
"""Emits one operation on scalar operands, and returns its result."""

emit_mlir_constant = cast(Callable[[MlirType, float], Scalar], arith.constant)
"""Emit a constant of an MLIR type. JAX's stubs declare another signature for this function."""


class UnsupportedOperationError(Exception):
    """A scan's step function has an operation that one thread cannot run, or would run slowly."""


def get_mlir_type(dtype: np.dtype) -> MlirType:
    """Return the MLIR type that holds a scalar of `dtype`."""
    if dtype.kind in "iu":
        return ir.IntegerType.get_signless(8 * dtype.itemsize)
    return mlir.dtype_to_ir_type(dtype)


def emit_constant(value: ArrayLike, dtype: np.dtype) -> Scalar:
    """Emit the scalar `value` as a constant of `dtype`."""
    array = np.asarray(value, dtype)
    if dtype.kind == "f":
        return emit_mlir_constant(get_mlir_type(dtype), float(array))
    return emit_mlir_constant(get_mlir_type(dtype), int(array.view(f"i{dtype.itemsize}")))


def get_scalar_rule(primitive_name: str, dtype: np.dtype) -> ScalarRule:
    """Return the rule that emits a primitive for operands of `dtype`."""
    for dtype_codes, rule in _RULES.get(primitive_name, {}).items():
        if dtype.kind in dtype_codes:
            return rule
    raise UnsupportedOperationError(f"primitive {primitive_name} has no rule for dtype {dtype}")


def convert_dtype(x: Scalar, source: np.dtype, target: np.dtype) -> Scalar:
    """Convert `x` from the dtype `source` to the dtype `target`, as XLA does."""
    target_type = get_mlir_type(target)
    if x.type == target_type:
        return x
    if target.kind == "b":
        return get_scalar_rule("ne", source)(x, emit_constant(0, source))
    if source.kind == target.kind == "f":
        return (arith.extf if target.itemsize > source.itemsize else arith.truncf)(target_type, x)
    if source.kind == "f":
        return _convert_float_to_integer(x, source, target)
    if target.kind == "f":
        return (arith.sitofp if source.kind == "i" else arith.uitofp)(target_type, x)
    if target.itemsize < source.itemsize:
        return arith.trunci(target_type, x)
    return (arith.extsi if source.kind == "i" else arith.extui)(target_type, x)


def _convert_float_to_integer(x: Scalar, source: np.dtype, target: np.dtype) -> Scalar:
    """Convert `x` by XLA's rule: values out of range saturate, and NaN becomes 0."""
    bounds = np.iinfo(target)
    result = (arith.fptosi if target.kind == "i" else arith.fptoui)(get_mlir_type(target), x)
    for comparison, bound in (("le", bounds.min), ("ge", bounds.max)):
        saturates = get_scalar_rule(comparison, source)(x, emit_constant(bound, source))
        result = arith.select(saturates, emit_constant(bound, target), result)
    is_nan = get_scalar_rule("ne", source)(x, x)
    return arith.select(is_nan, emit_constant(0, target), result)


def _emit_all_ones(template: Scalar) -> Scalar:
    """Emit the integer of `template`'s type that has every bit set."""
    return emit_mlir_constant(template.type, -1)


def _guard_division(divide: ScalarRule, zero_divisor_rule: ScalarRule) -> ScalarRule:
    """Wrap an integer division to return `zero_divisor_rule(x)` for x / 0, as XLA defines it."""

    def divide_safely(x: Scalar, y: Scalar) -> Scalar:
        is_zero = arith.cmpi(arith.CmpIPredicate.eq, y, emit_mlir_constant(y.type, 0))
        nonzero_divisor = arith.select(is_zero, emit_mlir_constant(y.type, 1), y)
        return arith.select(is_zero, zero_divisor_rule(x), divide(x, nonzero_divisor))

    return divide_safely


def _build_comparison_rules(
    float_predicate: str, signed_predicate: str, unsigned_predicate: str
) -> dict[str, ScalarRule]:
    return {
        "f": functools.partial(arith.cmpf, getattr(arith.CmpFPredicate, float_predicate)),
        "i": functools.partial(arith.cmpi, getattr(arith.CmpIPredicate, signed_predicate)),
        "ub": functools.partial(arith.cmpi, getattr(arith.CmpIPredicate, unsigned_predicate)),
    }


_RULES: dict[str, dict[str, ScalarRule]] = {
    "add": {"f": arith.addf, "iu": arith.addi},
    "sub": {"f": arith.subf, "iu": arith.subi},
    "mul": {"f": arith.mulf, "iu": arith.muli},
    "div": {
        "f": arith.divf,
        "i": _guard_division(arith.divsi, _emit_all_ones),
        "u": _guard_division(arith.divui, _emit_all_ones),
    },
    "rem": {
        "i": _guard_division(arith.remsi, lambda x: x),
        "u": _guard_division(arith.remui, lambda x: x),
    },
    "max": {"f": arith.maximumf, "i": arith.maxsi, "ub": arith.maxui},
    "min": {"f": arith.minimumf, "i": arith.minsi, "ub": arith.minui},
    "neg": {"f": arith.negf, "iu": lambda x: arith.subi(emit_mlir_constant(x.type, 0), x)},
    "abs": {"f": math.absf, "i": math.absi},
    "square": {"f": lambda x: arith.mulf(x, x)},
    "and": {"iub": arith.andi},
    "or": {"iub": arith.ori},
    "xor": {"iub": arith.xori},
    "not": {"iub": lambda x: arith.xori(x, _emit_all_ones(x))},
    "eq": _build_comparison_rules("OEQ", "eq", "eq"),
    "ne": _build_comparison_rules("UNE", "ne", "ne"),
    "lt": _build_comparison_rules("OLT", "slt", "ult"),
    "le": _build_comparison_rules("OLE", "sle", "ule"),
    "gt": _build_comparison_rules("OGT", "sgt", "ugt"),
    "ge": _build_comparison_rules("OGE", "sge", "uge"),
    "select_n": {"b": lambda mask, on_false, on_true: arith.select(mask, on_true, on_false)},
    "floor": {"f": math.floor},
    "exp": {"f": math.exp},
    "log": {"f": math.log},
    "tanh": {"f": math.tanh},
    "sqrt": {"f": math.sqrt},
    "sin": {"f": math.sin},
    "cos": {"f": math.cos},
}
"""The rules by primitive name, and then by the `dtype.kind` codes of the leading operand.

The codes are f (float), i (signed integer), u (unsigned integer) and b (boolean).
"""
