"""The slowest timescale: the update of the Lagrange multipliers λ.

The excess is the violation of a constraint Λ ≤ α, where Λ is the constrained measure, such as the
variance, and α is its bound. Every multiplier and excess has the shape of `risk.multiplier_unit`.
"""

import math
from typing import Annotated

import jax.numpy as jnp
from annotated_types import Ge, Lt
from jaxtyping import Array, ArrayLike

from jaxrisk.core.errors import InputError
from jaxrisk.core.ranges import NonNegative, Positive
from jaxrisk.core.schedules import Schedule
from jaxrisk.core.struct import pytree_dataclass, static_field
from jaxrisk.objectives import Objective, Statistics

MULTIPLIER_RANGE = 1e5
"""λ is at most this many units, and the penalty changes it by at most this factor."""
ZERO_BOUND_MESSAGE = (
    "a learner cannot satisfy a bound of 0 on the variance, the semivariance or the chance; use a "
    "positive bound, or solve a known model with the default algorithm"
)


@pytree_dataclass
class Multiplier:
    """The exponential method of multipliers, which does not depend on the scale of the problem.

    With the relative excess x = Λ / α − 1, clipped to [−1, 1], and λ₀ = `offset` units,

        λ + λ₀ ← (λ + λ₀) exp(a · clip(x / band, −1, 1)),        λ ≥ 0.

    The actor weighs the risk by λ exp(ρ x), so log λ follows a proportional-integral controller.
    The optimal λ is unknown within several orders of magnitude, and multiplicative steps reach any
    of them in a similar time. A unit is the objective's `multiplier_unit`: 1 / √α for a variance.

    Attributes:
      step: The step size a.
      initial: The initial λ. Without a constraint λ stays there, as a fixed penalty on the risk.
      maximum: The upper bound of λ.
      penalty: The coefficient ρ of the augmented Lagrangian. At 0 this is the plain Lagrangian,
        whose iterates cycle around a constrained optimum unless that is a saddle point.
      warm_up: The excess is scaled by (n / `warm_up`)² until iteration n reaches this value, so
        that the risk of a poor initial policy does not drive the actor to a zero-risk policy. If
        None, an `Algorithm` chooses a fraction of its run, and a standalone multiplier uses 0.
      relative: If false, the update is the projected dual ascent of Prashanth and Ghavamzadeh
        (2016), equation (3): λ ← clip(λ + a (Λ − α), 0, maximum), and the actor weighs the risk by
        λ + ρ (Λ − α).
      band: The excess at which the step saturates. Near the minimum variance the risk is
        insensitive to λ, so a wide band would converge slowly.
      offset: The number of units below which λ moves additively, so that it can reach and leave 0.
      smoothing: An `Algorithm` computes the excess from a moving average of its estimates, in which
        the past has this weight. Clipping a noisy excess would bias it. If None, it is 0.7 for a
        critic with function approximation, whose estimates are noisy, and otherwise 0.
    """

    step: Schedule = Schedule(0.1, exponent=0.8, delay=300.0)
    initial: NonNegative = 0.0
    maximum: Annotated[float, Ge(0)] = math.inf
    penalty: NonNegative = 3.0
    warm_up: NonNegative | None = None
    relative: bool = static_field(default=True)
    band: Positive = 0.2
    offset: Positive = 0.03
    smoothing: Annotated[float, Ge(0), Lt(1)] | None = None

    def init(self, risk: Objective) -> Array:
        """Return the initial multipliers for the objective `risk`."""
        return jnp.zeros(jnp.shape(risk.multiplier_unit)) + self.initial

    def excess(
        self, risk: Objective, moments: Statistics, iteration: ArrayLike, margin: ArrayLike = 0.0
    ) -> Array:
        """Return the violation of the constraints at `moments`, or 0 if there are none.

        Args:
          risk: The objective.
          moments: The estimated statistics of the return.
          iteration: The number of completed iterations, for the warm-up.
          margin: Added to a relative excess, so that the run aims inside the bounds.
        """
        excess = risk.compute_excess(moments, self.relative)
        if self.relative:
            excess = jnp.where(risk.multiplier_unit > 0, jnp.clip(excess + margin, -1, 1), 0)
        if self.warm_up is None:
            return jnp.asarray(excess)
        return excess * jnp.minimum((iteration + 1) / (self.warm_up + 1), 1) ** 2

    def price(self, multiplier: Array, excess: Array) -> Array:
        """Return the effective multipliers of the augmented Lagrangian."""
        if not self.relative:
            return jnp.clip(multiplier + self.penalty * excess, 0, self.maximum)
        log_range = math.log(MULTIPLIER_RANGE)
        factor = jnp.exp(jnp.clip(self.penalty * excess, -log_range, log_range))
        return jnp.minimum(multiplier * factor, self.maximum)

    def update(
        self, risk: Objective, multiplier: Array, excess: Array, iteration: ArrayLike
    ) -> Array:
        """Return the multipliers after one step along `excess`."""
        step_size = self.step(iteration)
        if not self.relative:
            return jnp.clip(multiplier + step_size * excess, 0, self.maximum)
        unit = risk.multiplier_unit
        growth = jnp.expm1(step_size * jnp.clip(excess / self.band, -1, 1))
        updated = multiplier + (multiplier + self.offset * unit) * growth
        ceiling = jnp.maximum(multiplier, MULTIPLIER_RANGE * unit)
        return jnp.clip(updated, 0, jnp.minimum(ceiling, self.maximum))


def check_bounds_positive(risk: Objective) -> None:
    """Raise InputError if `risk` has a bound of 0, which no finite multiplier enforces."""
    if risk.has_zero_bound:
        raise InputError(ZERO_BOUND_MESSAGE)


def GeometricMultiplier(  # noqa: N802
    step: Schedule = Multiplier.step, initial: float = 0.01, penalty: float = 3.0, band: float = 0.1
) -> Multiplier:
    """Return a `Multiplier` that enforces the constraint from the first iteration.

    It suits exact gradients and runs that start from a good policy, which need no warm-up.

    Args:
      step: The step size a.
      initial: The number of units from which λ grows: the multiplier's `offset`.
      penalty: The coefficient ρ of the augmented Lagrangian.
      band: The excess at which the step saturates.

    Returns:
      The multiplier.
    """
    return Multiplier(step, penalty=penalty, warm_up=0.0, band=band, offset=initial)
