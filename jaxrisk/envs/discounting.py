"""Time scales that follow from a problem's discount factor and horizon."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxrisk.core.types import EnvState, Numeric
from jaxrisk.envs.protocol import Problem

MISSING_DISCOUNT_MESSAGE = (
    "the model needs a discount or a horizon; set discount (such as 0.9), horizon or average"
)
_MIN_DISCOUNT = 1e-300
"""Replaces a discount of 0, so that its float64 logarithm is finite."""


def compute_decay_steps(discount: Numeric, min_weight: float) -> Numeric:
    """Compute ⌈log(min_weight) / log(discount)⌉, the smallest t with `discount ** t <= min_weight`.

    A JAX array, traced or not, is processed with JAX in its precision, and any other `discount`
    with NumPy.

    Returns:
      Whole numbers of a floating-point dtype, with the shape of `discount`. They are infinite where
      the discount is 1. A discount of 0 gives 1 in float64, and 0 in float32.
    """
    xp = jnp if isinstance(discount, jax.Array) else np
    with np.errstate(divide="ignore", invalid="ignore"):
        steps = xp.log(min_weight) / xp.log(xp.maximum(discount, _MIN_DISCOUNT))
    return xp.where(discount < 1, xp.ceil(steps), xp.inf)


def compute_effective_horizon(problem: Problem, min_weight: float) -> float:
    """Return the smallest t with `problem.discount ** t <= min_weight`, capped at the horizon.

    The result is computed on the host in float64. It is an `int`, or `math.inf` if the discount is
    1 and the problem has no horizon.
    """
    decay_steps = compute_decay_steps(float(problem.discount), min_weight)
    horizon = problem.horizon or math.inf
    return int(decay_steps) if decay_steps < horizon else horizon


def compute_remaining_fraction(discount: float, horizon: int, remaining_steps: Array) -> Array:
    """Compute `Problem.remaining` for a finite-horizon problem.

    The fraction is 1 until the last min(horizon, 1 / (1 − discount)) steps, and then falls
    linearly to 0.
    """
    return jnp.minimum(remaining_steps * jnp.maximum(1 - discount, 1 / horizon), 1)


def compute_offset_weight(
    problem: Problem, state: EnvState, next_state: EnvState, terminal: Array
) -> Array:
    """Return a step's fraction of a constant shift of the return. See `Transition.shift_weight`."""
    discount = problem.discount * (1 - terminal.astype(float))
    return -discount * problem.remaining(next_state) + problem.remaining(state)
