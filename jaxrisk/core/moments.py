"""The mean and variance of a return."""

from typing import Any, NamedTuple

import jax.numpy as jnp

Statistic = Any
"""A JAX array in a learner, and a NumPy float64 scalar or array in an exact evaluation."""


class Moments(NamedTuple):
    """The mean and variance of a return, or a pair of related values such as their gradients.

    Attributes:
      mean: The expected return V.
      variance: The variance Λ = U − V², where U is the expected squared return.
    """

    mean: Statistic
    variance: Statistic


def shift_mean(moments: Moments, offset: Statistic) -> Moments:
    """Return the moments of the return plus the constant `offset`."""
    return moments._replace(mean=offset + moments.mean)


def pool_moments(per_state: Moments) -> Moments:
    """Estimate the moments under the initial-state distribution, without bias.

    By the law of total variance, the result's variance includes the variance of `per_state.mean`.

    Args:
      per_state: The moments of the return from sampled initial states, with shape [samples].
    """
    variance_of_mean = jnp.var(per_state.mean, ddof=1) if len(per_state.mean) > 1 else 0.0
    return Moments(jnp.mean(per_state.mean), jnp.mean(per_state.variance) + variance_of_mean)
