"""Generalized advantage estimation for an expected utility u of the return.

The value of a state is E u(earned + γᵗ Z), where Z is the remaining return as the critic predicts
it, plus the critic's residual. γᵗ is the discount weight of the next reward.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from jaxrisk.algorithms.batched.utility import Utility
from jaxrisk.backends.scan import scan_linear_recurrence
from jaxrisk.critics.gaussian import Prediction
from jaxrisk.rollout.parallel import ParallelSteps


class Advantages(NamedTuple):
    """The result of `estimate_advantages`. Every array has the shape [steps, environments].

    Attributes:
      advantages: The advantages, in units of the utility.
      sensitivity: The typical change in the utility per unit of the remaining return.
      target_residual: The λ-return of the critic's residual.
    """

    advantages: Array
    sensitivity: Array
    target_residual: Array


def estimate_advantages(
    utility: Utility,
    steps: ParallelSteps,
    predictions: Prediction,
    return_scale: Array,
    decay: ArrayLike,
) -> Advantages:
    """Estimate the advantage of every step's action.

    Args:
      predictions: For the states before and after every step, shape [2, steps, environments].
      return_scale: The standard deviation of the remaining return across states.
      decay: The λ of generalized advantage estimation.
    """
    earned = jnp.stack([steps.progress.earned, steps.next_earned])
    weight = jnp.stack([steps.progress.weight, steps.next_weight])
    slope = predictions.compute_expectation(
        lambda value: abs(utility.compute_slope(value)), earned, weight
    )
    # The batch's mean keeps the sensitivity positive where the utility is flat.
    sensitivity = weight * (slope + slope[0].mean())
    residual_unit = return_scale * sensitivity
    gaussian_values = predictions.compute_expectation(utility.__call__, earned, weight)
    value, next_value = gaussian_values + residual_unit * predictions.residual
    step_decay = jnp.where(steps.transitions.ends_episode, 0, decay)
    advantages = scan_linear_recurrence(
        step_decay, steps.is_real * (next_value - value), 0.0, reverse=True
    )
    correction = divide_or_zero(advantages, residual_unit[0])
    return Advantages(advantages, sensitivity[0], predictions.residual[0] + correction)


def subtract_group_baseline(advantages: Array, group_size: int) -> Array:
    """Remove the part of every advantage that the other environments of its group predict.

    They have the same random numbers but independent actions, so their advantages are a control
    variate for the problem's randomness (Mao et al. 2019).
    """
    groups = advantages.reshape(len(advantages), group_size, -1)
    baseline = (groups.sum(axis=1, keepdims=True) - groups) / (group_size - 1)
    coefficient = divide_or_zero(jnp.mean(groups * baseline), jnp.mean(baseline**2))
    return (groups - jnp.clip(coefficient, 0, 1) * baseline).reshape(advantages.shape)


def standardize(advantages: Array) -> Array:
    """Shift and scale `advantages` to mean 0 and variance 1, or to 0 if they are constant."""
    return divide_or_zero(advantages - advantages.mean(), advantages.std())


def divide_or_zero(numerator: Array, denominator: Array) -> Array:
    """Divide by a nonnegative `denominator`, and return 0 where it is 0."""
    return numerator / jnp.where(denominator > 0, denominator, jnp.inf)
