"""The downside semivariance of the return G. (x)₊ denotes max(x, 0)."""

import dataclasses

from jaxrisk.core.ranges import NonNegative
from jaxrisk.core.types import Numeric
from jaxrisk.measures.base import Measure
from jaxrisk.measures.distribution import Distribution
from jaxrisk.measures.registry import register_measure


@register_measure("semivariance")
@dataclasses.dataclass(frozen=True)
class Semivariance(Measure):
    """The part of the variance that comes from returns below the mean: E (mean − G)₊²."""

    sign = -1
    power = 2
    bound_range = NonNegative

    def anchor(self, returns: Distribution) -> tuple[Numeric, Numeric]:
        """Return the mean, and the expected shortfall below it."""
        return returns.mean, returns.compute_expectation(
            (returns.mean - returns.values).clip(min=0)
        )

    def utility(self, value: Numeric, anchor: tuple[Numeric, Numeric]) -> Numeric:
        # The second term has mean 0. It accounts for a return's effect on the mean itself.
        mean, shortfall = anchor
        return (mean - value).clip(min=0) ** 2 + 2 * shortfall * (value - mean)
