"""One thread's arrays, in registers or in the GPU's global memory."""

import dataclasses
import math
from typing import Any, Self, TypeAlias

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, vector

from jaxrisk.backends.gpu.scalars import (
    MlirType,
    Scalar,
    UnsupportedOperationError,
    convert_dtype,
    emit_mlir_constant,
    get_mlir_type,
)

Buffer: TypeAlias = Any
"""An MLIR value that refers to a flat buffer in global memory."""
RegisterArray: TypeAlias = np.ndarray
"""An array in registers: a NumPy object array of MLIR scalars."""

MAX_VECTOR_BYTES = 16
"""The widest load or store. XLA aligns every buffer to this size."""
MAX_LOAD_ELEMENTS = 2048
"""The size of the largest array that a step may load in full."""


def get_storage_dtype(dtype: np.dtype) -> np.dtype:
    """Return the dtype that represents `dtype` in memory, where a boolean takes one byte."""
    return np.dtype(np.uint8) if dtype.kind == "b" else dtype


def emit_index(value: int) -> Scalar:
    """Emit a constant of MLIR's index type."""
    return emit_mlir_constant(ir.IndexType.get(), value)


def make_register_array(scalars: list[Scalar], shape: tuple[int, ...]) -> RegisterArray:
    """Arrange MLIR scalars in an array of `shape`."""
    return np.fromiter(scalars, object, len(scalars)).reshape(shape)


@dataclasses.dataclass(frozen=True)
class MemoryArray:
    """An immutable view of one array in a buffer that holds many arrays of the same size.

    Row writes are deferred until `flush_writes`, so every version of the array stays readable.

    Attributes:
      buffer: The buffer that holds the array.
      dtype: The dtype of the elements once they are loaded.
      shape: The shape of the array.
      index: The array's offset in `buffer`, in units of its own size.
      pending_writes: For every deferred write, the row's offset in `buffer` in units of the row's
        size, and its new elements.
    """

    buffer: Buffer
    dtype: np.dtype
    shape: tuple[int, ...]
    index: Scalar
    pending_writes: tuple[tuple[Scalar, RegisterArray], ...] = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def reshape(self, shape: tuple[int, ...]) -> Self:
        return dataclasses.replace(self, shape=shape)

    def slice_row(self, row_index: Scalar) -> Self:
        """Return a view of one row, which keeps a leading axis of length 1."""
        index = arith.addi(arith.muli(self.index, emit_index(self.shape[0])), row_index)
        return dataclasses.replace(self, shape=(1, *self.shape[1:]), index=index)

    def update_row(self, row_index: Scalar, row: RegisterArray) -> Self:
        """Return a version of the array in which one row is replaced, without storing it."""
        write = (self.slice_row(row_index).index, row)
        return dataclasses.replace(self, pending_writes=(*self.pending_writes, write))

    def load(self) -> RegisterArray:
        """Load the array into registers, and apply the pending writes to the loaded elements."""
        if self.size > MAX_LOAD_ELEMENTS:
            raise UnsupportedOperationError(
                f"a load must have at most {MAX_LOAD_ELEMENTS} elements; got {self.size}"
            )
        if any(self.size % row.size for _, row in self.pending_writes):
            raise UnsupportedOperationError(
                f"a load of {self.size} elements does not consist of whole updated rows"
            )
        vector_type, offsets, alignment = self._compute_vector_layout()
        vectors = [
            vector.load(vector_type, self.buffer, [offset], alignment=alignment)
            for offset in offsets
        ]
        storage_dtype = get_storage_dtype(self.dtype)
        scalars = [
            convert_dtype(vector.extract(loaded, [], [position]), storage_dtype, self.dtype)
            for loaded in vectors
            for position in range(vector_type.shape[0])
        ]
        elements = make_register_array(scalars, (-1,))
        for write_index, new_row in self.pending_writes:
            rows = elements.reshape(-1, new_row.size)
            for row_index, row in enumerate(rows):
                read_index = self.reshape(rows.shape).slice_row(emit_index(row_index)).index
                is_overwritten = arith.cmpi(arith.CmpIPredicate.eq, read_index, write_index)
                for column, new_element in enumerate(new_row.flat):
                    row[column] = arith.select(is_overwritten, new_element, row[column])
        return elements.reshape(self.shape)

    def store(self, elements: RegisterArray) -> None:
        """Overwrite the array in memory with `elements`."""
        vector_type, offsets, alignment = self._compute_vector_layout()
        storage_dtype = get_storage_dtype(self.dtype)
        scalars = [convert_dtype(element, self.dtype, storage_dtype) for element in elements.flat]
        chunks = make_register_array(scalars, (len(offsets), -1))
        for offset, chunk in zip(offsets, chunks, strict=True):
            packed = vector.from_elements(vector_type, list(chunk))
            vector.store(packed, self.buffer, [offset], alignment=alignment)

    def flush_writes(self) -> None:
        """Store the pending writes in memory."""
        for write_index, row in self.pending_writes:
            MemoryArray(self.buffer, self.dtype, row.shape, write_index).store(row)

    def _compute_vector_layout(self) -> tuple[MlirType, list[Scalar], int]:
        """Return the widest vector type that tiles the array, the tiles' offsets and byte size."""
        # Elements of under 4 bytes count as 4, so a vector has at most four elements.
        width = math.gcd(self.size, MAX_VECTOR_BYTES // max(self.dtype.itemsize, 4))
        base = arith.muli(self.index, emit_index(self.size))
        offsets = [arith.addi(base, emit_index(start)) for start in range(0, self.size, width)]
        vector_type = ir.VectorType.get([width], get_mlir_type(get_storage_dtype(self.dtype)))
        return vector_type, offsets, width * self.dtype.itemsize


ThreadArray: TypeAlias = RegisterArray | MemoryArray


def load_to_registers(array: ThreadArray) -> RegisterArray:
    """Return `array` in registers, loading it if it is in memory."""
    return array.load() if isinstance(array, MemoryArray) else array
