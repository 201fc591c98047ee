"""A discrete probability distribution of the return G."""

from typing import Any, NamedTuple, Self

from jaxrisk.core.errors import InputError, wrap_user_errors
from jaxrisk.core.types import Numeric


class Distribution(NamedTuple):
    """A discrete distribution of the return G, or a batch of them, in NumPy or JAX arrays.

    Attributes:
      values: The atoms, shape [..., atoms], in any order.
      probabilities: Their probabilities, broadcastable to `values`, summing to 1 on the last axis.
    """

    values: Numeric
    probabilities: Numeric

    @classmethod
    def from_samples(cls, samples: Numeric) -> Self:
        """Return the empirical distribution of `samples`, an array or a list [..., samples].

        Raises:
          InputError: If there is no sample, or a sample outside JAX is not a finite number.
        """
        import jax
        import numpy as np

        values: Numeric
        if isinstance(samples, jax.Array):
            values = 1.0 * samples
        else:
            with wrap_user_errors("converting the returns to an array of numbers"):
                values = np.asarray(samples, float)
            if not np.isfinite(values).all():
                raise InputError(f"returns must be finite; got {values[~np.isfinite(values)][0]}")
        if not values.ndim or not values.size:
            raise InputError(f"returns needs the shape [..., samples]; got {values.shape}")
        return cls(values, values.__array_namespace__().ones_like(values) / values.shape[-1])

    @property
    def xp(self) -> Any:
        """The array namespace of `values`: `numpy` or `jax.numpy`."""
        return self.values.__array_namespace__()

    @property
    def mean(self) -> Numeric:
        """The mean, shape [...]."""
        return self.compute_expectation(self.values)

    @property
    def std(self) -> Numeric:
        """The standard deviation, shape [...]."""
        return self.xp.sqrt(self.compute_expectation((self.values - self.mean[..., None]) ** 2))

    @property
    def minimum(self) -> Numeric:
        """The lowest value that has positive probability, shape [...]."""
        return self.xp.min(self.xp.where(self.probabilities > 0, self.values, self.xp.inf), axis=-1)

    def compute_expectation(self, function_values: Numeric) -> Numeric:
        """Return E f(G), shape [...], where `function_values` is f(values), shape [..., atoms]."""
        return self.xp.sum(self.probabilities * function_values, axis=-1)

    def quantile(self, probability: Numeric) -> Numeric:
        """Return the smallest x with P(G ≤ x) ≥ `probability` (a scalar in (0, 1]), shape [...]."""
        xp = self.xp
        values, probabilities = xp.broadcast_arrays(*map(xp.asarray, self))
        order = xp.argsort(values, axis=-1)
        cumulative = xp.cumsum(xp.take_along_axis(probabilities, order, axis=-1), axis=-1)
        # Rounding can leave the cumulative sum just below `probability`, which would skip an atom.
        # The tolerance of 64 machine epsilons is a safety factor against that.
        target = probability * cumulative[..., -1:] * (1 - 64 * xp.finfo(cumulative.dtype).eps)
        rank = xp.argmax(cumulative >= target, axis=-1, keepdims=True)
        return xp.take_along_axis(values, xp.take_along_axis(order, rank, -1), -1)[..., 0][()]
