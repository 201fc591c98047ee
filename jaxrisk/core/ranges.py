"""Annotations that state the valid range of a setting. This module does not import JAX."""

import math
from typing import Annotated

from annotated_types import Ge, Gt, Le, Lt

Finite = Annotated[float, Gt(-math.inf), Lt(math.inf)]
Positive = Annotated[float, Gt(0), Lt(math.inf)]
NonNegative = Annotated[float, Ge(0), Lt(math.inf)]
Fraction = Annotated[float, Ge(0), Le(1)]
PositiveFraction = Annotated[float, Gt(0), Le(1)]
Seed = Annotated[int, Ge(0), Le(2**32 - 1)]
