"""Entropic risk: the certainty equivalent of the return G under an exponential utility."""

import dataclasses

from jaxrisk.core.ranges import Positive
from jaxrisk.core.types import Numeric
from jaxrisk.measures.base import Measure
from jaxrisk.measures.distribution import Distribution
from jaxrisk.measures.registry import register_measure


@register_measure("entropic")
@dataclasses.dataclass(frozen=True)
class Entropic(Measure):
    """The entropic risk −log(E exp(−βG)) / β, where β is `aversion`.

    Attributes:
      aversion: The risk aversion β > 0, in inverse reward units.
    """

    aversion: Positive

    def anchor(self, returns: Distribution) -> Numeric:
        """Return the measure itself, computed relative to the lowest return to avoid overflow."""
        xp = returns.xp
        gaps = (returns.values - returns.minimum).clip(min=0)
        exponents = -xp.asarray(self.aversion)[..., None] * gaps
        mean_exp = returns.compute_expectation(xp.exp(exponents))
        mean_expm1 = returns.compute_expectation(xp.expm1(exponents))
        return returns.minimum - compute_log_mean_exp(mean_exp, mean_expm1) / self.aversion

    def utility(self, value: Numeric, anchor: Numeric) -> Numeric:
        xp = value.__array_namespace__()
        # Capping exp at the 8th root of the largest float keeps a learner's sums of squared
        # utilities finite. The 8 is a safety factor.
        max_exponent = xp.log(xp.finfo(value.dtype).max) / 8
        exponent = (self.aversion * (anchor - value)).clip(max=max_exponent)
        return anchor - xp.expm1(exponent) / self.aversion

    def _evaluate_unbatched(self, returns: Distribution) -> Numeric:
        return self.anchor(returns)


def compute_log_mean_exp(mean_exp: Numeric, mean_expm1: Numeric) -> Numeric:
    """Return log E exp(x) from E exp(x) and E expm1(x), using the more accurate of the two."""
    xp = mean_exp.__array_namespace__()
    # log1p is more accurate near 1. The clip keeps it finite where it is not selected.
    return xp.where(mean_exp > 0.5, xp.log1p(mean_expm1.clip(min=-0.5)), xp.log(mean_exp))
