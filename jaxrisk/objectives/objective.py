"""The objective: a measure to optimize, subject to constraints on other measures."""

import dataclasses
import math
from collections.abc import Collection, Mapping
from typing import Any, Self, TypeVar

import numpy as np

from jaxrisk.core.cost_names import normalize_cost_name, resolve_cost_name
from jaxrisk.core.errors import InputError, wrap_user_errors
from jaxrisk.core.struct import register_pytree, static_field
from jaxrisk.core.tracers import is_traced
from jaxrisk.core.types import Numeric
from jaxrisk.measures import CVaR, Distribution, Mean, Measure, MomentMeasure, Variance
from jaxrisk.measures.base import Anchor, BaseMeasure
from jaxrisk.measures.registry import MOMENT_NAMES
from jaxrisk.objectives.constraint import Constraint
from jaxrisk.objectives.settings import ObjectiveSettings
from jaxrisk.objectives.statistics import (
    ReturnStatistics,
    Statistics,
    compute_positive_std,
    get_namespace,
    stack_last_axis,
)

M = TypeVar("M", bound=BaseMeasure)

STDS_PER_UNIT = 0.5
"""Under state augmentation, this many standard deviations are a relative violation of 1."""


@dataclasses.dataclass(frozen=True)
class Objective(ObjectiveSettings):
    """Optimize `measure` subject to `constraints`. It is a pytree.

    Learners use one of two update rules. If the objective depends only on the mean and the
    variance of the return and has at most one constraint, they apply the chain rule through those
    moments, and the methods below take `Moments`. Otherwise they augment the state with the
    accumulated return and maximize an expected utility, and the methods take `ReturnStatistics`.

    Its settings have flat names, such as `max_variance`, `min_cvar` and `tail`, and can be read
    as attributes.

    Attributes:
      measure: The measure to maximize, or to minimize if lower values of it are better.
      constraints: The constraints. Each has its own Lagrange multiplier. Those on costs are
        moved to the end.
      scale: Under the chain rule, the unit in which a violation of a bound on the mean is measured.
      margin: Under state augmentation, the amount added to every relative violation, which makes
        learners target stricter bounds. None means 0.
      shared_settings: Settings, such as `tail`, that all the measures have in common.
      augments_state: Selects state augmentation. If None, it is chosen as described above.

    Raises:
      InputError: If an argument has the wrong type, or the measures cannot be combined.
    """

    measure: Measure | MomentMeasure
    constraints: tuple[Constraint, ...] = ()
    scale: float | None = None
    margin: float | None = None
    shared_settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    augments_state: bool = static_field(default=None)

    def __post_init__(self) -> None:
        if self.augments_state is None:
            for name, value in _resolve_update_rule(self).items():
                object.__setattr__(self, name, value)

    @property
    def name(self) -> str:
        """The value of `maximize` or `minimize` that results record."""
        is_least_variance = type(self.measure) is Variance and not self.augments_state
        # "steadiness" is the stored name of the objective that minimizes the variance.
        return "steadiness" if is_least_variance else self.measure.name

    @property
    def is_constrained(self) -> bool:
        """Whether any bound is finite. The bounds must not be traced."""
        return any(constraint.is_active for constraint in self.constraints)

    @property
    def has_zero_bound(self) -> bool:
        """Whether a nonnegative measure, such as the variance, is required to be exactly 0."""
        return any(constraint.has_zero_bound for constraint in self.constraints)

    @property
    def is_variance_constrained_mean(self) -> bool:
        """Whether this maximizes the mean by the chain rule, under any bound on the variance."""
        measure_types = [type(measure) for measure in self.measures]
        return measure_types == [Mean, Variance] and not self.augments_state

    @property
    def has_only_cost_risk(self) -> bool:
        """Whether costs are constrained and the return enters only by its mean.

        A policy then gains nothing by observing the accumulated return.
        """
        is_linear = all(type(measure) is Mean for measure in self.measures)
        return is_linear and bool(self.cost_constraints)

    @property
    def has_cost_cvar(self) -> bool:
        """Whether the CVaR of a cost is constrained."""
        return any(type(constraint.measure) is CVaR for constraint in self.cost_constraints)

    @property
    def is_linear_program(self) -> bool:
        """Whether this maximizes the mean subject to bounds on expected costs."""
        return self.has_only_cost_risk and not self.has_cost_cvar

    @property
    def is_risk_neutral(self) -> bool:
        """Whether this maximizes the mean without a constraint. The bound must not be traced."""
        return self.is_variance_constrained_mean and not self.is_constrained

    @property
    def multiplier_unit(self) -> Numeric:
        """The natural size of the Lagrange multipliers, in their shape.

        Under the chain rule it is a scalar that scales with the rewards, and is 0 if there is no
        bound. Under state augmentation, the Lagrangian is normalized and the shape is
        [constraints]. An unconstrained objective has one unused multiplier, since JAX cannot batch
        an empty array on every back end.
        """
        if self.augments_state:
            return np.ones(len(self.constraints)) if self.constraints else np.zeros(1)
        (constraint,) = self.constraints
        power = constraint.measure.power
        exponent = (self.measure.power - power) / power
        xp = get_namespace(constraint.bound, self.scale)
        return xp.where(constraint.is_active, constraint.compute_unit(self.scale) ** exponent, 0.0)

    def validate(self) -> None:
        """Raise InputError if a measure has an invalid setting or a faulty utility."""
        for measure in self._list_all_measures():
            measure.validate()
            if isinstance(measure, Measure) and not measure.is_built_in():
                _check_utility(measure)

    def find_measure(self, cls: type[M]) -> M | None:
        """Return the first of `measures` whose type is exactly `cls`, or None."""
        return next((measure for measure in self.measures if type(measure) is cls), None)

    def remove_costs(self) -> Self:
        """Return the objective without its cost constraints, and with its own update rule."""
        if not self.cost_constraints:
            return self
        return type(self)(self.measure, self.return_constraints, None, None, self.shared_settings)

    def resolve_costs(self, cost_names: Collection[str]) -> Self:
        """Return a copy whose signals are among a problem's `cost_names`, or raise InputError."""
        resolved = (
            dataclasses.replace(
                constraint, signal=resolve_cost_name(constraint.cost_key.cost_name, cost_names)
            )
            for constraint in self.cost_constraints
        )
        return dataclasses.replace(self, constraints=(*self.return_constraints, *resolved))

    def list_signals(self, reward: Numeric, costs: Mapping[str, Numeric] | None) -> list[Numeric]:
        """Return `reward`, followed by the negated cost of each of `cost_constraints`."""
        costs = costs or {}
        constraints = self.resolve_costs(costs).cost_constraints
        return [reward, *(-costs[constraint.cost_key.cost_name] for constraint in constraints)]

    def tighten(self, margin: float) -> Self:
        """Return a copy whose bounds are stricter by `margin` units of violation."""
        if self.augments_state:
            return dataclasses.replace(self, margin=margin)
        (constraint,) = self.constraints
        shift = constraint.measure.sign * margin * constraint.compute_unit(self.scale)
        tightened = Constraint(constraint.measure, float(constraint.bound + shift))
        return dataclasses.replace(self, constraints=(tightened,))

    def summarize(self, returns: Distribution, *cost_returns: Distribution) -> ReturnStatistics:
        """Return the statistics of one policy, for an objective with `augments_state`.

        Args:
          returns: The distribution of the return.
          *cost_returns: For each of `cost_constraints`, the distribution of the negated cost.
        """
        xp = returns.xp
        signed_measures = [measure.sign * measure(returns) for measure in self.measures]
        for constraint, distribution in zip(self.cost_constraints, cost_returns, strict=True):
            signed_measures.append(constraint.measure(distribution))
        stds = (
            xp.stack([distribution.std for distribution in cost_returns]) if cost_returns else None
        )
        return ReturnStatistics(returns.mean, returns.std**2, xp.stack(signed_measures), stds)

    def compute_value(self, statistics: Statistics) -> Numeric:
        """Return the optimized measure, signed so that higher is better, shape [...]."""
        return self.list_signed_measures(statistics)[0]

    def compute_lagrangian(self, multiplier: Numeric, statistics: Statistics) -> Numeric:
        """Return the Lagrangian of the chain rule up to a constant, for a scalar `multiplier`."""
        value, constrained_value = self.list_signed_measures(statistics)
        return value + multiplier * constrained_value

    def compute_excess(self, statistics: Statistics, relative: bool = True) -> Numeric:
        """Return the violation of each constraint, which is negative inside its bound.

        Args:
          statistics: Arrays with any batch shape [...].
          relative: Whether to divide by the constraint's unit. An absent bound has a violation
            of −1 if `relative` is True, and 0 if not. State augmentation always divides.

        Returns:
          An array of shape [...] + `multiplier_unit.shape`.
        """
        if self.augments_state:
            excess = self._compute_relative_excess(statistics)
            return excess if relative or self.constraints else 0 * excess
        if relative:
            return self._compute_relative_excess(statistics)[..., 0]
        (constraint,) = self.constraints
        violation = constraint.signed_bound - self.list_signed_measures(statistics)[1]
        return get_namespace(violation).where(constraint.is_active, violation, 0.0)

    def compute_max_excess(self, statistics: Statistics) -> Numeric:
        """Return the largest relative violation of any constraint, shape [...]."""
        return self._compute_relative_excess(statistics).max(axis=-1)

    def compute_penalized_value(
        self, statistics: Statistics, multiplier: Numeric, max_slack: float = 0.0
    ) -> Numeric:
        """Return the value minus `multiplier` times each violation, shape [...].

        A relative slack of up to `max_slack` counts as a negative violation.
        """
        excess = np.maximum(self._compute_relative_excess(statistics), -max_slack)
        units = self.compute_units(compute_positive_std(statistics))
        if self.augments_state:
            penalty = units[..., 0] * np.sum(multiplier * excess, axis=-1)
        else:
            penalty = multiplier * excess[..., 0] * units[..., 1]
        return self.compute_value(statistics) - penalty

    def compute_units(self, std: Numeric, cost_stds: Numeric | None = None) -> Numeric:
        """Return the unit of relative change of every measure, shape [..., 1 + constraints].

        Args:
          std: The standard deviation of the return, shape [...].
          cost_stds: As in `ReturnStatistics`. If None, the costs count as constant.
        """
        return_scale = STDS_PER_UNIT * std if self.scale is None else self.scale
        units = self._list_constraint_units(return_scale, cost_stds)
        return stack_last_axis([return_scale**self.measure.power, *units])

    def weigh_measures(
        self, multiplier: Numeric, std: Numeric, cost_stds: Numeric | None
    ) -> Numeric:
        """Return the coefficients of a Lagrangian of order 1, shape [1 + constraints].

        Args:
          multiplier: The multipliers of a learner that augments the state.
          std: As for `compute_units`.
          cost_stds: As for `compute_units`.
        """
        fractions = get_namespace(multiplier).append(1, multiplier) / (1 + multiplier.sum())
        return fractions[: 1 + len(self.constraints)] / self.compute_units(std, cost_stds)

    def convert_multipliers(self, multiplier: Numeric, statistics: Statistics) -> np.ndarray:
        """Return a learner's multipliers in the measures' own units, shape [constraints]."""
        if not isinstance(statistics, ReturnStatistics):
            return np.reshape(multiplier, 1)
        std = compute_positive_std(statistics)
        weights = self.weigh_measures(np.asarray(multiplier), std, statistics.cost_stds)
        return weights[1:] / weights[0]

    def compute_utility(
        self, anchors: list[Anchor], weights: Numeric, mean_weight: Numeric, value: Numeric
    ) -> Numeric:
        """Return the weighted sum of the measures' signed utilities of the returns `value`.

        Args:
          anchors: The anchor of each of `measures`.
          weights: The weight of each of `measures`, shape [measures].
          mean_weight: The weight of the return itself, which breaks ties.
          value: Returns, in any shape.
        """
        return mean_weight * value + sum(
            weights[index] * measure.sign * measure.utility(value, anchors[index])
            for index, measure in enumerate(self.measures)
        )

    def is_feasible(self, *statistics: Statistics) -> np.ndarray:
        """Return whether all of `statistics` satisfy every constraint, up to rounding.

        Pass both ends of an interval to test the entire interval. The result has shape [...].
        """
        is_feasible = np.ones(np.shape(statistics[0].mean), bool)
        for point in statistics:
            _, *values = self.list_signed_measures(point)
            for constraint, value in zip(self.constraints, values, strict=True):
                is_feasible = is_feasible & (value >= constraint.compute_min_feasible(point.mean))
        return np.asarray(is_feasible)

    def report(self, statistics: Statistics) -> dict[str, np.ndarray]:
        """Return the measures, by label, that results show in addition to the two moments."""
        if self.augments_state:
            signs = [self.measure.sign, *(constraint.sign for constraint in self.constraints)]
            unsigned = map(np.multiply, signs, self.list_signed_measures(statistics))
            values = dict(zip(self.labels + self.cost_labels, unsigned, strict=True))
        else:
            values = self.measures[0].report(statistics)
        return {
            label: np.asarray(value) for label, value in values.items() if label not in MOMENT_NAMES
        }

    def list_signed_measures(self, statistics: Statistics) -> list[Numeric]:
        """Return the optimized and each constrained measure, signed so that higher is better."""
        if isinstance(statistics, ReturnStatistics):
            indices = range(1 + len(self.constraints))
            return [statistics.signed_measures[..., index] for index in indices]
        return [
            measure.sign * measure.compute_from_moments(statistics) for measure in self.measures
        ]

    def _list_constraint_units(
        self, return_scale: Numeric, cost_stds: Numeric | None
    ) -> list[Numeric]:
        units = [constraint.compute_unit(return_scale) for constraint in self.return_constraints]
        for index, constraint in enumerate(self.cost_constraints):
            std = 0.0 if cost_stds is None else cost_stds[..., index]
            units.append(constraint.compute_unit(STDS_PER_UNIT * std))
        return units

    def _compute_relative_excess(self, statistics: Statistics) -> Numeric:
        """Return each constraint's violation in its units, shape [..., max(1, constraints)]."""
        value, *values = self.list_signed_measures(statistics)
        if not self.constraints:
            return stack_last_axis([get_namespace(value).full(np.shape(value), -1.0)])
        return_scale = self.scale
        if self.augments_state:
            return_scale = STDS_PER_UNIT * compute_positive_std(statistics)
        excesses = []
        units = self._list_constraint_units(return_scale, getattr(statistics, "cost_stds", None))
        for constraint, constrained_value, unit in zip(
            self.constraints, values, units, strict=True
        ):
            excess = (constraint.sign * constraint.finite_bound - constrained_value) / unit
            excesses.append(get_namespace(excess).where(constraint.is_active, excess, -1.0))
        return stack_last_axis(excesses) + (0 if self.margin is None else self.margin)


# The order of the leaves is part of the hash that identifies a stored sweep.
register_pytree(
    Objective,
    data_names=["constraints", "measure", "scale", "margin", "shared_settings"],
    static_names=["augments_state"],
)


def _check_utility(measure: Measure) -> None:
    """Raise InputError unless a user-defined utility maps an array of returns elementwise."""
    returns = Distribution(np.array([-1.0, 0.0, 2.0]), np.full(3, 1 / 3))
    if is_traced(measure):
        return
    with wrap_user_errors(f"the measure '{measure.name}'"), np.errstate(all="ignore"):
        shape = np.shape(measure.utility(returns.values, measure.anchor(returns)))
    if shape != returns.values.shape:
        raise InputError(
            f"the utility of the measure '{measure.name}' must be elementwise; for values of shape "
            f"{returns.values.shape} it returned shape {shape}"
        )


def _validate_cost_constraint(constraint: Constraint) -> Constraint:
    if type(constraint.measure) not in (Mean, CVaR):
        raise InputError(
            f"a cost can be constrained in its Mean or its CVaR; got {constraint.measure!r} for "
            f"the signal {constraint.signal!r}"
        )
    return dataclasses.replace(constraint, signal=normalize_cost_name(constraint.signal))


def _resolve_update_rule(objective: Objective) -> dict[str, Any]:
    """Return the fields that select the update rule, after checking the arguments' types."""
    measure = objective.measure
    constraints = objective.constraints
    if not isinstance(measure, Measure | MomentMeasure):
        raise InputError(f"measure must be an instance of Measure; got {measure!r}")
    if not isinstance(constraints, tuple | list) or not all(
        isinstance(constraint, Constraint) and isinstance(constraint.measure, Measure)
        for constraint in constraints
    ):
        raise InputError(
            f"constraints must be a sequence of Constraint(Measure, bound); got {constraints!r}"
        )
    # A subclass of Mean or Variance may override the utility, which the chain rule would ignore.
    has_only_moments = all(
        type(term) in (Mean, Variance) or not isinstance(term, Measure)
        for term in objective.measures
    )
    cost_constraints = [
        _validate_cost_constraint(constraint)
        for constraint in constraints
        if constraint.signal is not None
    ]
    if not has_only_moments or len(constraints) > 1 or cost_constraints:
        if not isinstance(measure, Measure):
            raise InputError(
                f"the objective '{measure.name}' accepts one constraint, on the variance or the "
                f"mean; got {', '.join(objective.bound_keys)}"
            )
        return {
            "constraints": (*objective.return_constraints, *cost_constraints),
            "augments_state": True,
        }
    if objective.margin is not None:
        raise InputError("margin applies only under state augmentation; tighten the bound instead")
    # An infinite bound stands for no constraint, so that setting one needs no recompilation.
    inactive = Constraint(Variance(), math.inf)
    if isinstance(measure, Variance):
        inactive = Constraint(Mean(), -math.inf)
    (constraint,) = constraints or [inactive]
    needs_scale = constraint.measure.power == 1 and objective.scale is None
    scale = 1.0 if needs_scale else objective.scale
    return {"constraints": (constraint,), "scale": scale, "augments_state": False}
