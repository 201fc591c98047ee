"""Running moments of complete returns, for estimators that have no state-value critic."""

from typing import Self

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from jaxrisk.core.moments import Moments
from jaxrisk.core.schedules import Schedule
from jaxrisk.core.struct import pytree_dataclass
from jaxrisk.envs.protocol import Problem


@pytree_dataclass
class RunningMoments:
    """Exponential moving averages of the mean J and the variance Λ of the return.

    The updates J += c (R − J) and Λ += c ((R − J)² − Λ) are averaged over the returns R that one
    iteration completes.

    Attributes:
      step: The schedule of the step size c.
    """

    step: Schedule = Schedule(1.0, exponent=0.7, delay=30.0)

    def on(self, problem: Problem) -> Self:
        """Return this critic, which has no defaults that depend on the problem."""
        return self

    def init(self, problem: Problem) -> Moments:
        """Return J = Λ = 0."""
        return Moments(jnp.zeros(()), jnp.zeros(()))

    def update(
        self, moments: Moments, returns: Array, is_complete: Array, step_size: ArrayLike
    ) -> Moments:
        """Update `moments` with the entries of `returns` that the mask `is_complete` selects."""
        sample_weights = step_size * is_complete / jnp.maximum(is_complete.sum(), 1)
        deviations = returns - moments.mean
        return Moments(
            moments.mean + jnp.sum(sample_weights * deviations),
            moments.variance + jnp.sum(sample_weights * (deviations**2 - moments.variance)),
        )
