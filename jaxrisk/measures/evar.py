"""Entropic value at risk (Ahmadi-Javid 2012)."""

import dataclasses
import math

from jaxrisk.core.ranges import PositiveFraction
from jaxrisk.core.types import Numeric
from jaxrisk.measures.base import Measure
from jaxrisk.measures.cvar import DEFAULT_TAIL
from jaxrisk.measures.distribution import Distribution
from jaxrisk.measures.entropic import Entropic
from jaxrisk.measures.registry import register_measure

GRID_SIZE = 17
"""The number of values of the risk aversion β that one refinement of the search evaluates."""


@register_measure("evar")
@dataclasses.dataclass(frozen=True)
class EVaR(Measure):
    """The maximum over β of the entropic risk plus log(`tail`) / β. It is at most the CVaR.

    Attributes:
      tail: The fraction of lowest returns, in (0, 1].
    """

    tail: PositiveFraction = DEFAULT_TAIL

    def anchor(self, returns: Distribution) -> tuple[Numeric, Numeric]:
        """Return the maximizing β and the entropic risk at it.

        The maximand is unimodal, so a grid over log β is refined around its best point. The number
        of refinements depends only on the dtype, which lets JAX trace the search.
        """
        xp = returns.xp
        log_precision = -math.log(xp.finfo(returns.values.dtype).eps)
        std = xp.where(returns.std > 0, returns.std, math.exp(-log_precision))
        center = -xp.log(std)
        # In log β, the search starts at 1 / std with a radius of 0.7 log(1 / eps), and stops at a
        # radius of e² eps^(1/3), where eps is the machine epsilon. The constants are heuristic.
        radius = 0.7 * log_precision
        while radius > math.exp(2 - log_precision / 3):
            aversions = xp.exp(center + radius * xp.linspace(-1, 1, GRID_SIZE))
            entropic_risks = Entropic(aversions)(returns)
            best_index = xp.argmax(entropic_risks + xp.log(self.tail) / aversions)
            center = xp.log(aversions[best_index])
            radius = 2 * radius / (GRID_SIZE - 1)
        return aversions[best_index], entropic_risks[best_index]

    def utility(self, value: Numeric, anchor: tuple[Numeric, Numeric]) -> Numeric:
        aversion, entropic_risk = anchor
        penalty = value.__array_namespace__().log(self.tail) / aversion
        return Entropic(aversion).utility(value, entropic_risk) + penalty

    def _evaluate_unbatched(self, returns: Distribution) -> Numeric:
        aversion, entropic_risk = self.anchor(returns)
        # As β grows without bound, the maximand tends to the lowest return.
        value = entropic_risk + returns.xp.log(self.tail) / aversion
        return returns.xp.maximum(value, returns.minimum)
