"""Functions of the mean and the variance that can be maximized, but not constrained."""

import dataclasses

from jaxrisk.core.moments import Moments
from jaxrisk.core.ranges import Finite, NonNegative, Positive
from jaxrisk.core.types import Numeric
from jaxrisk.measures import MomentMeasure
from jaxrisk.objectives.statistics import get_namespace

ON_FLOOR_FACTOR = 2.0
"""A variance up to this multiple of the floor is reported as `on_floor`, as learners oscillate."""
MAX_RATIO = 1e4
"""The default floor is the variance at which the Sharpe ratio reaches this value."""
MIN_FLOOR = 1e-24
"""The default floor if mean = `risk_free`. It keeps the ratio's gradient finite in float32."""


@dataclasses.dataclass(frozen=True)
class PenalizedMean(MomentMeasure):
    """The mean minus `variance_penalty` times the variance."""

    variance_penalty: NonNegative

    name = "utility"

    def compute_from_moments(self, moments: Moments) -> Numeric:
        return moments.mean - self.variance_penalty * moments.variance


@dataclasses.dataclass(frozen=True)
class Sharpe(MomentMeasure):
    """The Sharpe ratio (mean − `risk_free`) / √max(variance, `variance_floor`).

    Without the floor, a riskless policy whose mean exceeds `risk_free` would have an infinite
    ratio. If `variance_floor` is None, the floor caps the ratio at `MAX_RATIO`.
    """

    risk_free: Finite
    variance_floor: Positive | None = None

    power = 0

    def compute_from_moments(self, moments: Moments) -> Numeric:
        floor = self._compute_floor(moments)
        variance = get_namespace(moments, floor).maximum(moments.variance, floor)
        return (moments.mean - self.risk_free) * variance**-0.5

    def report(self, moments: Moments) -> dict[str, Numeric]:
        is_on_floor = moments.variance <= ON_FLOOR_FACTOR * self._compute_floor(moments)
        return super().report(moments) | {"on_floor": is_on_floor}

    def _compute_floor(self, moments: Moments) -> Numeric:
        if self.variance_floor is not None:
            return self.variance_floor
        excess_mean = moments.mean - self.risk_free
        return (excess_mean / MAX_RATIO) ** 2 + MIN_FLOOR * (excess_mean == 0)
