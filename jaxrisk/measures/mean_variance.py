"""The mean and the variance of the return."""

import dataclasses
from typing import TYPE_CHECKING

from jaxrisk.core.ranges import NonNegative
from jaxrisk.core.types import Numeric
from jaxrisk.measures.base import Measure, MomentMeasure
from jaxrisk.measures.distribution import Distribution
from jaxrisk.measures.registry import register_measure

if TYPE_CHECKING:
    from jaxrisk.core.moments import Moments


@register_measure("mean")
@dataclasses.dataclass(frozen=True)
class Mean(Measure, MomentMeasure):
    """The mean of the return."""

    def utility(self, value: Numeric, anchor: None) -> Numeric:
        return value

    def compute_from_moments(self, moments: "Moments") -> Numeric:
        return moments.mean


@register_measure("variance")
@dataclasses.dataclass(frozen=True)
class Variance(Measure, MomentMeasure):
    """The variance of the return."""

    sign = -1
    power = 2
    bound_range = NonNegative

    def anchor(self, returns: Distribution) -> Numeric:
        return returns.mean

    def utility(self, value: Numeric, anchor: Numeric) -> Numeric:
        return (value - anchor) ** 2

    def compute_from_moments(self, moments: "Moments") -> Numeric:
        return moments.variance
