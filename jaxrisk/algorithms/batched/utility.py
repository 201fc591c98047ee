"""Expresses the Lagrangian of any objective as an expected utility of the return G."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from jaxrisk.core.moments import Moments
from jaxrisk.core.types import Numeric
from jaxrisk.measures import CVaR, Distribution, EVaR
from jaxrisk.measures.base import Anchor
from jaxrisk.objectives import Constraint, Objective, Statistics
from jaxrisk.objectives.statistics import compute_positive_std

MIN_MEAN_WEIGHT = 0.003
"""The weight of the mean in a tail's utility. It gives a gradient where the tail is unaffected."""
SLOPE_BANDWIDTH = 0.02
"""The half-width of the utility's central difference, in standard deviations of the return."""


class ReturnBuffer(NamedTuple):
    """A ring buffer of recent episodes' returns, of every signal in `Objective.list_signals`.

    Attributes:
      returns: The returns, shape [signals, capacity].
      iterations: The iteration in which each episode ended, or −∞ for an unused entry.
      position: The index of the next write.
    """

    returns: Array
    iterations: Array
    position: Array

    @classmethod
    def create(cls, signal_count: int, capacity: int) -> Self:
        """Return an empty buffer."""
        return cls(
            jnp.zeros((signal_count, capacity)), jnp.full(capacity, -jnp.inf, float), jnp.int32(0)
        )

    @property
    def is_empty(self) -> Array:
        """Whether no episode has ended yet."""
        return jnp.isinf(self.iterations[0])

    def add(self, returns: Array, is_complete: Array, iteration: ArrayLike) -> Self:
        """Store the columns of `returns` [signals, episodes] that `is_complete` marks."""
        capacity = len(self.iterations)
        counts = jnp.cumsum(is_complete, dtype=jnp.int32)
        is_stored = is_complete & (counts > counts[-1] - capacity)
        # The out-of-range index `capacity` drops the write.
        indices = jnp.where(is_stored, (self.position + counts - 1) % capacity, capacity)
        return self._replace(
            returns=self.returns.at[:, indices].set(returns, mode="drop"),
            iterations=self.iterations.at[indices].set(iteration, mode="drop"),
            position=(self.position + counts[-1]) % capacity,
        )

    def list_distributions(self, half_life: ArrayLike) -> list[Distribution]:
        """Return each signal's returns, with a weight that halves every `half_life` iterations."""
        log_weights = jnp.where(self.is_empty, 0, self.iterations - self.iterations.max())
        weights = jnp.exp2(log_weights / half_life)
        return [Distribution(row, weights / weights.sum()) for row in self.returns]


class Utility(NamedTuple):
    """The function u for which E u(G) has the gradient of the Lagrangian, up to a positive factor.

    Attributes:
      objective: The objective.
      anchors: The anchor of each of the objective's measures, if it augments the state.
      weights: The weight of each of those measures or, under the chain rule, of the variance.
      mean_weight: The weight of the return itself.
      mean: The mean of the recent returns.
      std: Their standard deviation, which is positive.
    """

    objective: Objective
    anchors: list[Anchor]
    weights: Array
    mean_weight: Array
    mean: Array
    std: Array

    def __call__(self, value: Array) -> Array:
        """Return u(value), elementwise."""
        deviation = value - self.mean
        if not self.objective.augments_state:
            return self.mean_weight * deviation + self.weights * deviation**2
        risk_utility = self.objective.compute_utility(self.anchors, self.weights, 0.0, value)
        return self.mean_weight * deviation + risk_utility

    def compute_slope(self, value: Array) -> Array:
        """Return u′(value) by a central difference, which is also defined where u jumps."""
        bandwidth = SLOPE_BANDWIDTH * self.std
        return (self(value + bandwidth) - self(value - bandwidth)) / (2 * bandwidth)


def compute_statistics(
    objective: Objective, returns: Distribution, *cost_returns: Distribution
) -> Statistics:
    """Return the statistics that `objective` depends on. See `Objective.summarize`."""
    if objective.augments_state:
        return objective.summarize(returns, *cost_returns)
    return Moments(returns.mean, returns.std**2)


def anneal_objective(objective: Objective, ramp: Numeric) -> tuple[Objective, Array]:
    """Interpolate from the mean, at a `ramp` of 0, to `objective`, at 1.

    A measure with a `tail` has that tail shrink geometrically from 1. At the final tail, episodes
    with good returns have no weight, so a run that started there could stall (Greenberg et al.
    2022). Any other measure is blended with the mean.

    Returns:
      The arguments `objective` and `risk_weight` of `build_utilities`.
    """
    measure = objective.measure
    if not isinstance(measure, CVaR | EVaR):
        return objective, ramp
    annealed = dataclasses.replace(measure, tail=measure.tail**ramp)
    return dataclasses.replace(objective, measure=annealed), jnp.sign(ramp)


def build_utilities(
    objective: Objective,
    distributions: Sequence[Distribution],
    statistics: Statistics,
    multiplier: Array,
    risk_weight: ArrayLike,
) -> list[Utility]:
    """Linearize the Lagrangian, which gives a utility of every signal's return.

    Args:
      distributions: The returns of the signals in `Objective.list_signals`.
      statistics: Those that the multipliers respond to, which set the units of the measures.
      multiplier: The effective Lagrange multipliers, shape `objective.multiplier_unit.shape`.
      risk_weight: Interpolates between the mean, at 0, and the Lagrangian, at 1.
    """
    returns, *cost_returns = distributions
    std = _estimate_scale(statistics)
    anchors = []
    cost_utilities = []
    if objective.augments_state:
        anchors = [measure.anchor(returns) for measure in objective.measures]
        weights = objective.weigh_measures(multiplier, std, getattr(statistics, "cost_stds", None))
        mean_weight = MIN_MEAN_WEIGHT / ((1 + multiplier.sum()) * std)
        cost_weights = risk_weight * weights[len(anchors) :]
        cost_utilities = list(
            map(_build_cost_utility, objective.cost_constraints, cost_returns, cost_weights)
        )
    else:
        slopes = jax.grad(objective.compute_lagrangian, 1)(
            multiplier, Moments(returns.mean, std**2)
        )
        norm = abs(slopes.mean) * std + abs(slopes.variance) * std**2
        weights = slopes.variance / norm
        mean_weight = slopes.mean / norm
    mean_weight = risk_weight * mean_weight + (1 - risk_weight) / std
    utility = Utility(objective, anchors, risk_weight * weights, mean_weight, returns.mean, std)
    return [utility, *cost_utilities]


def _build_cost_utility(constraint: Constraint, returns: Distribution, weight: Array) -> Utility:
    return Utility(
        objective=Objective(constraint.measure, augments_state=True),
        anchors=[constraint.measure.anchor(returns)],
        weights=weight[None],
        mean_weight=jnp.zeros(()),
        mean=returns.mean,
        std=_estimate_scale(Moments(returns.mean, returns.std**2)),
    )


def _estimate_scale(moments: Statistics) -> Array:
    # Without any variation, the scale of the rewards is unknown.
    return jnp.where(moments.variance > 0, compute_positive_std(moments), 1 + abs(moments.mean))
