"""The probability that the return falls below a level, as in a chance constraint."""

import dataclasses
from typing import Annotated

from annotated_types import Ge, Lt

from jaxrisk.core.ranges import Finite
from jaxrisk.core.types import Numeric
from jaxrisk.measures.base import Measure
from jaxrisk.measures.registry import register_measure


@register_measure("chance")
@dataclasses.dataclass(frozen=True)
class Chance(Measure):
    """The probability that the return is strictly below `level`.

    Attributes:
      level: The return to compare with.
    """

    level: Finite

    sign = -1
    power = 0
    bound_range = Annotated[float, Ge(0), Lt(1)]

    def utility(self, value: Numeric, anchor: None) -> Numeric:
        # A return that equals the level up to rounding does not count as below it. The relative
        # tolerance is a safety factor: 8 machine epsilons, and at least 1e-10.
        tolerance = max(8 * value.__array_namespace__().finfo(value.dtype).eps, 1e-10)
        return (value < self.level - tolerance * abs(self.level)).astype(value.dtype)
