"""What to optimize, and under which constraints."""

from jaxrisk.objectives.constraint import Constraint
from jaxrisk.objectives.constructors import (
    LeastVariance,
    SharpeRatio,
    TailGoal,
    VarianceLimit,
    VariancePenalty,
)
from jaxrisk.objectives.objective import Objective
from jaxrisk.objectives.statistics import ReturnStatistics, Statistics

__all__ = [
    "Constraint",
    "LeastVariance",
    "Objective",
    "ReturnStatistics",
    "SharpeRatio",
    "Statistics",
    "TailGoal",
    "VarianceLimit",
    "VariancePenalty",
]
