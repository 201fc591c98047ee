"""Constructors for the common objectives. Each returns an `Objective`.

Their arguments are scalars that may be traced. Ranges are checked when training or solving starts.
"""

# ruff: noqa: N802

import math
from typing import Any

from jaxrisk.core.errors import build_unknown_name_error
from jaxrisk.core.settings import replace_fields
from jaxrisk.measures import Mean, Variance
from jaxrisk.measures.cvar import DEFAULT_TAIL
from jaxrisk.measures.registry import make_measure
from jaxrisk.objectives.constraint import Constraint
from jaxrisk.objectives.costs import flatten_cost_bounds, parse_cost_key
from jaxrisk.objectives.moment_measures import PenalizedMean, Sharpe
from jaxrisk.objectives.objective import Objective
from jaxrisk.objectives.settings import list_measure_settings


def VarianceLimit(max_variance: float = math.inf) -> Objective:
    """Maximize the mean subject to variance ≤ `max_variance`.

    Args:
      max_variance: The bound. Infinity means no constraint.

    Returns:
      `Objective(Mean(), [Constraint(Variance(), max_variance)])`.
    """
    return Objective(Mean(), (Constraint(Variance(), max_variance),))


def SharpeRatio(
    max_variance: float = math.inf, risk_free: float = 0.0, variance_floor: float | None = None
) -> Objective:
    """Maximize the Sharpe ratio (mean − `risk_free`) / √max(variance, `variance_floor`).

    Args:
      max_variance: A bound on the variance. Infinity means no constraint.
      risk_free: The return that is subtracted from the mean.
      variance_floor: Keeps the ratio of a riskless policy finite. If None, the ratio is capped at
        10,000.

    Returns:
      An objective that uses the chain rule through the moments.
    """
    return Objective(Sharpe(risk_free, variance_floor), (Constraint(Variance(), max_variance),))


def VariancePenalty(max_variance: float = math.inf, variance_penalty: float = 1.0) -> Objective:
    """Maximize mean − `variance_penalty` · variance.

    Args:
      max_variance: A bound on the variance. Infinity means no constraint.
      variance_penalty: The nonnegative weight of the variance.

    Returns:
      An objective that uses the chain rule through the moments.
    """
    return Objective(PenalizedMean(variance_penalty), (Constraint(Variance(), max_variance),))


def LeastVariance(min_mean: float = -math.inf, scale: float = 1.0) -> Objective:
    """Minimize the variance subject to mean ≥ `min_mean`.

    Args:
      min_mean: The bound. Minus infinity means no constraint.
      scale: A typical standard deviation of the return, which is the unit of a violation. `solve`
        takes it from the problem.

    Returns:
      An objective that uses the chain rule through the moments.
    """
    return Objective(Variance(), (Constraint(Mean(), min_mean),), scale=scale)


def TailGoal(
    maximize: str = "cvar",
    tail: float = DEFAULT_TAIL,
    aversion: float | None = None,
    level: float | None = None,
    **settings: Any,
) -> Objective:
    """Optimize a registered measure subject to bounds on any others, by state augmentation.

    Args:
      maximize: The name of the measure. It is minimized if lower values are better.
      tail: The fraction of lowest returns, for the CVaR and the EVaR.
      aversion: The risk aversion of the entropic risk, in inverse reward units.
      level: The threshold of the measure `chance`, which is P(return < `level`).
      **settings: Bounds (`min_mean`, `max_variance`, `min_cvar`, `min_evar`, `min_entropic`,
        `max_semivariance`, `max_chance`), `max_cost` and `max_cost_cvar` as for `solve`, `margin`,
        and the bounds and settings of any measure that was added with `register_measure`.

    Returns:
      An objective whose measures share these settings.

    Raises:
      InputError: If `maximize` or the name of a setting is unknown.
    """
    values = {"tail": tail, "aversion": aversion, "level": level}
    shared = {setting.name: setting.value for setting in list_measure_settings(values)}
    objective = Objective(
        make_measure(maximize, shared), shared_settings=shared, augments_state=True
    )
    settings = flatten_cost_bounds(settings)
    for name in settings:
        if name not in objective.settings and not parse_cost_key(name):
            raise build_unknown_name_error("setting", name, objective.settings)
    return replace_fields(objective, settings)
