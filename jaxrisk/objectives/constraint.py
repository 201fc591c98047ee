"""A bound on one measure of the return, or of a cost."""

from jaxrisk.core.struct import pytree_dataclass, static_field
from jaxrisk.core.types import Numeric
from jaxrisk.measures import Measure
from jaxrisk.measures.registry import get_bound_key
from jaxrisk.objectives.costs import CostKey
from jaxrisk.objectives.statistics import get_namespace

ROUNDING_TOLERANCE = 1e-12
"""A measure may exceed its bound by this fraction of the bound and still be feasible."""
RISKLESS_TOLERANCE = 1e-15
"""A standard deviation below this fraction of the mean is the rounding error of a constant."""
ZERO_BOUND_UNIT = 1e-9
"""The unit of violation of a bound of 0."""
MIN_COST_UNIT = 0.02
"""The smallest unit of violation of a bound on a cost, as a fraction of that bound."""


@pytree_dataclass
class Constraint:
    """A bound on a measure of the return, or of the discounted sum of a cost.

    Attributes:
      measure: The constrained measure.
      bound: A lower bound if higher values of the measure are better, as for the CVaR, and
        otherwise an upper bound, as for the variance. It is a scalar, and may be traced.
      signal: The name of a cost, or None for the reward. For a cost, `measure` is `Mean` or `CVaR`,
        the CVaR averages the highest costs, and `bound` is an upper bound.
    """

    measure: Measure
    bound: float
    signal: str | None = static_field(default=None)

    @property
    def sign(self) -> int:
        """1 if `bound` is a lower bound, and −1 if it is an upper bound."""
        return self.measure.sign if self.signal is None else -1

    @property
    def cost_key(self) -> CostKey:
        """The cost and the measure that a constraint with a `signal` bounds."""
        assert self.signal is not None
        return CostKey(self.signal, self.measure.name)

    @property
    def bound_key(self) -> str:
        """The setting that holds the bound, such as "min_cvar" or "max_cost.fuel"."""
        return get_bound_key(self.measure) if self.signal is None else self.cost_key.bound_key

    @property
    def signed_bound(self) -> Numeric:
        """The lower bound on `sign` times the measure."""
        return self.sign * self.bound

    @property
    def is_active(self) -> Numeric:
        """Whether the bound is finite."""
        return get_namespace(self.bound).isfinite(self.bound)

    @property
    def finite_bound(self) -> Numeric:
        """The bound, or 1 in place of an infinite one, which would make gradients NaN."""
        return get_namespace(self.bound).where(self.is_active, self.bound, 1.0)

    @property
    def has_zero_bound(self) -> bool:
        """Whether a nonnegative measure, such as the variance, is required to be exactly 0."""
        return self.measure.sign < 0 and isinstance(self.bound, int | float) and self.bound == 0

    def compute_unit(self, return_scale: Numeric) -> Numeric:
        """Return the unit of violation: the divisor that turns a violation into a relative one.

        It is `return_scale` for a measure in reward units, whose bound has no natural zero, and
        the absolute value of the bound for any other measure. For a cost, `return_scale` is the
        cost's own scale, which vanishes for a constant cost and exceeds the bound for a rare one,
        so the unit is kept near the bound.
        """
        if self.signal is not None:
            xp = get_namespace(self.bound, return_scale)
            magnitude = abs(self.finite_bound)
            unit = xp.clip(return_scale, MIN_COST_UNIT * magnitude, magnitude)
            return xp.where(magnitude > 0, unit, return_scale + (return_scale == 0))
        if self.measure.power == 1:
            return return_scale
        return abs(self.finite_bound) + ZERO_BOUND_UNIT * (self.bound == 0)

    def compute_min_feasible(self, mean: Numeric) -> Numeric:
        """Return the lowest signed value that is feasible after allowing for rounding."""
        tolerance = ROUNDING_TOLERANCE * abs(self.finite_bound)
        if self.measure.power == 2:
            xp = get_namespace(self.bound, mean)
            tolerance = xp.where(self.bound == 0, (RISKLESS_TOLERANCE * mean) ** 2, tolerance)
        return self.signed_bound - tolerance
