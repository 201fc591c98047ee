"""Bounds on a user-defined measure of a fully enumerated return distribution.

Such a measure is the expectation of `utility(value, anchor)`, and nothing else is known about it.
The anchor is a statistic of the distribution, such as its mean or a quantile.

Every atom's value is known up to an interval of rounding error. The utility is evaluated at both
ends of that interval and at the rounded value inside it, so a discontinuity within the interval
widens the bounds by the size of the jump times the atom's probability. The anchor is recomputed
with all values at their lower ends and at their upper ends. The bounds assume only that the utility
is monotone between those points, which differ by rounding alone.
"""

from collections.abc import Sequence

import numpy as np

from jaxrisk.core.precision import EXACT_TOLERANCE, use_float64
from jaxrisk.evaluation.components import KnownReturns
from jaxrisk.evaluation.policy_return import mix_distributions
from jaxrisk.evaluation.returns import IntervalEstimate
from jaxrisk.measures import Distribution, Measure


@np.errstate(invalid="ignore")
def bound_custom_measure(
    measure: Measure, components: Sequence[tuple[float, KnownReturns]]
) -> IntervalEstimate:
    """Bound `measure` of a mixture of enumerated returns.

    Args:
      measure: The measure. It receives float64 NumPy arrays.
      components: (weight, component) pairs that together contain all paths.

    Returns:
      The estimate and its bounds, which are a single point if they agree to `EXACT_TOLERANCE`.
    """
    masses = np.concatenate([weight * component.paths.mass for weight, component in components])
    paths = [component.paths for _, component in components]
    rounded = np.concatenate([atoms.round_returns() for atoms in paths])
    min_values = np.concatenate([atoms.low for atoms in paths])
    max_values = np.concatenate([atoms.high for atoms in paths])
    value_variants = (rounded, min_values, max_values)
    sum_rounding = sum(component.sum_rounding for _, component in components)
    # An anchor such as the mean adds the rounding error of a sum.
    margin = sum_rounding * (masses @ np.abs(rounded))

    def build_distribution(values: np.ndarray) -> Distribution:
        return mix_distributions([Distribution(values, masses)], np.ones(1))

    lows = []
    highs = []
    with use_float64():  # A measure may compute with jax.numpy.
        estimates = [float(measure(build_distribution(values))) for values in value_variants]
        for anchor_values in (rounded, min_values - margin, max_values + margin):
            anchor = measure.anchor(build_distribution(anchor_values))
            utilities = np.array(
                [measure.utility(values, anchor) for values in value_variants], np.float64
            )
            rounding = sum_rounding * (masses @ np.abs(utilities).max(axis=0))
            lows.append(masses @ utilities.min(axis=0) - rounding)
            highs.append(masses @ utilities.max(axis=0) + rounding)
    # A measure that overrides `__call__` can differ from its expected utility.
    low = np.min(lows + estimates)
    high = np.max(highs + estimates)
    value = estimates[0]
    if np.isfinite(value) and high - low <= EXACT_TOLERANCE * abs(value):
        return IntervalEstimate(value, value, value)
    return IntervalEstimate.from_bounds(value, low, high)
