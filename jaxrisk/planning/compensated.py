"""Double-double arithmetic: each number is the unevaluated sum of two float64 values."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from jaxrisk.core.types import Numeric

EPSILON = float(np.finfo(np.float64).eps)
SPLIT_FACTOR = 2.0**27 + 1
"""Splits a float64 into two halves whose products are exact (Dekker 1971)."""


class CompensatedFloat(NamedTuple):
    """The value `high + low`, with about 32 significant digits."""

    high: np.ndarray
    low: np.ndarray

    @classmethod
    def from_float(cls, value: ArrayLike) -> Self:
        high = np.asarray(value, np.float64)
        return cls(high, np.zeros_like(high))

    def add(self, term: np.ndarray) -> "CompensatedFloat":
        """Return the sum with the float64 array `term`."""
        total = add_exactly(self.high, term)
        return add_exactly(total.high, total.low + self.low)

    def multiply(self, factor: "CompensatedFloat") -> "CompensatedFloat":
        """Return the unnormalized product, whose `low` is accurate to a few `EPSILON`."""
        product = self.high * factor.high
        upper, lower = _split_mantissa(self.high)
        factor_upper, factor_lower = _split_mantissa(factor.high)
        error = upper * factor_upper - product + upper * factor_lower + lower * factor_upper
        error += lower * factor_lower
        return CompensatedFloat(product, error + (self.low * factor.high + self.high * factor.low))


def add_exactly(left: np.ndarray, right: np.ndarray) -> CompensatedFloat:
    """Return the rounded sum and its exact rounding error (Knuth's TwoSum)."""
    total = left + right
    rounded_right = total - left
    return CompensatedFloat(total, (left - (total - rounded_right)) + (right - rounded_right))


def bound_relative_rounding(term_count: Numeric) -> Numeric:
    """Bound the relative error of a float64 expectation over `term_count` nonnegative terms."""
    return (term_count + 4) * EPSILON  # The 4 is a margin for rounding outside the summation.


def _split_mantissa(value: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    scaled = SPLIT_FACTOR * value
    upper = scaled - (scaled - value)
    return upper, value - upper
