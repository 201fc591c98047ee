"""A return distribution without error bounds, for a search whose result is judged elsewhere."""

from jaxrisk.evaluation.returns import IntervalEstimate, ReturnDistribution
from jaxrisk.measures import Distribution, Measure


class ApproximateReturnDistribution(ReturnDistribution):
    """Treats `distribution` as the true one. Its intervals are points, which no result reports."""

    def __init__(self, distribution: Distribution) -> None:
        self.distribution = distribution

    def _estimate_measure(self, measure: Measure) -> IntervalEstimate:
        value = float(measure(self.distribution))
        return IntervalEstimate(value, value, value)

    def _estimate_quantile(self, probability: float) -> IntervalEstimate:
        value = float(self.distribution.quantile(probability))
        return IntervalEstimate(value, value, value)
