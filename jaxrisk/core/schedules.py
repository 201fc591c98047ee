"""Step-size schedules, and the check that they separate timescales."""

import itertools
from collections.abc import Mapping

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from jaxrisk.core.errors import InputError
from jaxrisk.core.ranges import Fraction, NonNegative, Positive
from jaxrisk.core.struct import pytree_dataclass


@pytree_dataclass
class Schedule:
    """The step size `scale / (1 + n / delay) ** exponent` for iteration n = 0, 1, 2, ...

    With `scale` and `delay` equal to 1, this is the usual 1 / k ** exponent for k = 1, 2, 3, ...

    Attributes:
      scale: The initial step size. A scale of 0 freezes the quantity that the schedule updates.
      exponent: The rate of polynomial decay, in [0, 1]. An exponent of 0 gives a constant step.
      delay: The number of iterations after which the step size is `scale / 2 ** exponent`.
    """

    scale: NonNegative
    exponent: Fraction = 0.0
    delay: Positive = 1.0

    def __call__(self, iteration: ArrayLike) -> Array:
        """Compute the step size.

        Args:
          iteration: The zero-based iteration n, as a scalar or an array.

        Returns:
          The step size, with the shape of `iteration`.
        """
        return self.scale * (1 + jnp.asarray(iteration) / self.delay) ** -self.exponent


def check_timescales(schedules: Mapping[str, Schedule]) -> None:
    """Raise `InputError` unless slower timescales take asymptotically smaller steps.

    Args:
      schedules: The schedules by setting name, from the fastest timescale to the slowest. A
        schedule with scale 0 freezes its quantity, and is ignored.
    """
    active = [(name, schedule) for name, schedule in schedules.items() if schedule.scale > 0]
    for (fast_name, fast), (slow_name, slow) in itertools.pairwise(active):
        rule = f"{slow_name} must shrink faster than {fast_name}"
        if slow.exponent < fast.exponent:
            raise InputError(
                f"{slow_name}.exponent ({slow.exponent:g}) is below {fast_name}.exponent "
                f"({fast.exponent:g}): {rule}, so raise its exponent"
            )
        asymptotic_ratio = slow.scale / fast.scale * (slow.delay / fast.delay) ** fast.exponent
        if slow.exponent == fast.exponent and asymptotic_ratio >= 1:
            raise InputError(
                f"{slow_name} has the exponent of {fast_name} and is asymptotically "
                f"{asymptotic_ratio:g} times as large: {rule}, so lower its scale or raise its "
                "exponent"
            )
