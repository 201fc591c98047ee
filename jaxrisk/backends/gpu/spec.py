"""The static description of a batch of scans."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self, TypeVar, cast

import jax
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, Literal, Var

from jaxrisk.core.types import ArrayTree

T = TypeVar("T")


class ScanSpec(NamedTuple):
    """A batch of scans, whose operands are the flattened constants, carry and inputs, in order.

    Attributes:
      step: The jaxpr of one step. Its `constvars` are the leading constants.
      constant_count: The number of operands that are constants.
      carry_count: The number of operands, and of results, that form the carry.
      length: The number of steps.
      reverse: Whether to iterate from the last input backward.
      batch_shape: The sizes of the enclosing `vmap`s, outermost first.
      batch_masks: For every operand, which axes of `batch_shape` it has as its leading axes.
    """

    step: Jaxpr
    constant_count: int
    carry_count: int
    length: int
    reverse: bool
    batch_shape: tuple[int, ...]
    batch_masks: tuple[tuple[bool, ...], ...]

    @classmethod
    def from_step(
        cls,
        step: Callable[..., ArrayTree],
        reverse: bool,
        constants: ArrayTree,
        carry: ArrayTree,
        inputs: ArrayTree,
    ) -> tuple[Self, list[Any], ArrayTree]:
        """Return the spec of a single scan, its operands, and the shapes of a step's results."""
        example_input = jax.tree.map(lambda leaf: leaf[0], inputs)
        traced, shapes = jax.make_jaxpr(step, return_shape=True)(constants, carry, example_input)
        flat_constants = jax.tree.leaves((traced.consts, constants))
        flat_carry = jax.tree.leaves(carry)
        flat_inputs = jax.tree.leaves(inputs)
        operands = [*flat_constants, *flat_carry, *flat_inputs]
        spec = cls(
            step=traced.jaxpr,
            constant_count=len(flat_constants),
            carry_count=len(flat_carry),
            length=len(flat_inputs[0]),
            reverse=reverse,
            batch_shape=(),
            batch_masks=((),) * len(operands),
        )
        return spec, operands, shapes

    def add_batch_axis(self, size: int, is_batched: Sequence[bool]) -> Self:
        """Return the spec with an outermost batch axis, which the marked operands have."""
        masks = tuple(
            (has_axis, *mask) for has_axis, mask in zip(is_batched, self.batch_masks, strict=True)
        )
        return self._replace(batch_shape=(size, *self.batch_shape), batch_masks=masks)

    def split_operands(self, operands: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
        """Split a sequence with one item per operand into the constants, carry and inputs."""
        carry_end = self.constant_count + self.carry_count
        constants = list(operands[: self.constant_count])
        carry = list(operands[self.constant_count : carry_end])
        inputs = list(operands[carry_end:])
        return constants, carry, inputs

    @property
    def result_avals(self) -> list[ShapedArray]:
        """The shapes and dtypes of the final carry, followed by those of the stacked outputs."""
        avals = []
        for index, variable in enumerate(self.step.outvars):
            time_shape = () if index < self.carry_count else (self.length,)
            aval = get_aval(variable)
            avals.append(ShapedArray((*self.batch_shape, *time_shape, *aval.shape), aval.dtype))
        return avals


def get_aval(atom: Var | Literal) -> ShapedArray:
    """Return the shape and dtype of a jaxpr's variable or literal, which must be an array."""
    return cast(ShapedArray, atom.aval)
