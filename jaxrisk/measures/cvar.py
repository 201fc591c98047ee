"""Conditional value at risk (Rockafellar and Uryasev 2000)."""

import dataclasses

from jaxrisk.core.ranges import PositiveFraction
from jaxrisk.core.types import Numeric
from jaxrisk.measures.base import Measure
from jaxrisk.measures.distribution import Distribution
from jaxrisk.measures.registry import register_measure

DEFAULT_TAIL = 0.1


@register_measure("cvar")
@dataclasses.dataclass(frozen=True)
class CVaR(Measure):
    """The mean of the lowest `tail` fraction of returns.

    CVaR = max over ν of ν − E (ν − G)₊ / tail, where G is the return and (x)₊ = max(x, 0). The
    maximizing threshold ν is the `tail` quantile.

    Attributes:
      tail: The fraction of lowest returns, in (0, 1].
    """

    tail: PositiveFraction = DEFAULT_TAIL

    def anchor(self, returns: Distribution) -> Numeric:
        return returns.quantile(self.tail)

    def utility(self, value: Numeric, anchor: Numeric) -> Numeric:
        return anchor + (value - anchor).clip(max=0) / self.tail
