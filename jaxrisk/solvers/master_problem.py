"""The master problem of column generation: the best mixture of a few policies.

A measure is the expectation of a utility that depends on an *anchor*, a statistic of the return
such as the quantile in CVaR. At fixed anchors, every measure is linear in the mixture weights. A
linear program then gives the weights and the Lagrange multipliers, and the anchors are updated from
the mixture until they converge.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxrisk.core.errors import InputError
from jaxrisk.evaluation.policy_return import mix_distributions
from jaxrisk.measures import Distribution
from jaxrisk.objectives import Objective

VIOLATION_PENALTY = 1e4
"""The cost of one unit of violation. It makes the program solvable when no mixture is feasible."""
MAX_ITERATIONS = 40
CONVERGENCE_TOLERANCE = 1e-7
REFINED_START_COUNT = 3
"""The anchors are iterated to convergence for this many of the best initial mixtures."""


class Mixture(NamedTuple):
    """A solution of the master problem.

    Attributes:
      weights: The probability of each policy, shape [policies].
      returns: The mixture's return distribution.
      signed_measures: Its optimized and constrained measures, shape [1 + constraints].
      measure_weights: Their coefficients in the Lagrangian.
      loss: The penalty for any violation minus the objective value, in the objective's units.
    """

    weights: np.ndarray
    returns: Distribution
    signed_measures: np.ndarray
    measure_weights: np.ndarray
    loss: float


class MasterProblem:
    """Optimizes `objective` over mixtures of policies with the given return distributions."""

    def __init__(
        self,
        objective: Objective,
        returns: Sequence[Distribution],
        signed_costs: np.ndarray,
        return_scale: float,
        slack: np.ndarray | float,
    ) -> None:
        """Tighten each bound by `slack`, and measure violations in units of `return_scale`.

        Args:
          signed_costs: The policies' negated expected costs, shape [policies, cost constraints].
        """
        self._objective = dataclasses.replace(objective, constraints=objective.return_constraints)
        self._signed_costs = signed_costs
        self._returns = returns
        self._scales = objective.compute_units(return_scale)
        bounds = np.array([constraint.signed_bound for constraint in objective.constraints])
        reference_value = self._objective.compute_value(self._objective.summarize(returns[0]))
        self._offsets = np.append(reference_value, bounds + slack)

    def solve(self, starts: Sequence[Distribution]) -> Mixture:
        """Return the best mixture found from the anchors of the distributions `starts`."""
        mixtures = sorted(map(self._solve_linear_program, starts), key=lambda mixture: mixture.loss)
        refined = map(self._refine, mixtures[:REFINED_START_COUNT])
        return min(refined, key=lambda mixture: mixture.loss)

    def _refine(self, mixture: Mixture) -> Mixture:
        for _ in range(MAX_ITERATIONS):
            previous = mixture
            mixture = self._solve_linear_program(previous.returns)
            if mixture.loss > previous.loss - CONVERGENCE_TOLERANCE:
                return mixture if mixture.loss < previous.loss + CONVERGENCE_TOLERANCE else previous
        return mixture

    def _solve_linear_program(self, reference: Distribution) -> Mixture:
        """Return the best mixture at the anchors of `reference`."""
        from scipy.optimize import linprog  # Slow to import.

        measures = self._objective.measures
        anchors = [measure.anchor(reference) for measure in measures]
        signed_measures = [
            [
                measure.sign * returns.compute_expectation(measure.utility(returns.values, anchor))
                for measure, anchor in zip(measures, anchors, strict=True)
            ]
            for returns in self._returns
        ]
        # Clipping keeps the linear program's coefficients finite and within the solver's range.
        for label, values in zip(
            self._objective.labels, np.transpose(signed_measures), strict=True
        ):
            if np.isnan(values).any():
                raise InputError(
                    f"the utility of the measure '{label}' is NaN for some policy; it must be "
                    "defined for every distribution, including that of a constant return"
                )
        table = np.hstack([signed_measures, self._signed_costs])
        normalized_measures = np.clip(self._normalize(table).T, -1e6, 1e6)
        constraint_count = len(normalized_measures) - 1
        policy_count = len(self._returns)
        # The variables are the weights, followed by each constraint's violation.
        result: Any = linprog(
            np.append(-normalized_measures[0], np.full(constraint_count, VIOLATION_PENALTY)),
            A_ub=-np.hstack([normalized_measures[1:], np.eye(constraint_count)]),
            b_ub=np.zeros(constraint_count),
            A_eq=[[1] * policy_count + [0] * constraint_count],
            b_eq=[1],
        )
        # Weights up to 1e-12 and violations up to 1e-9 are treated as rounding error.
        if not result.success:
            raise InputError(f"the linear program over policy mixtures failed: {result.message}")
        weights = np.where(result.x[:policy_count] > 1e-12, result.x[:policy_count], 0)
        weights /= weights.sum()
        returns = mix_distributions(self._returns, weights)
        mixed = np.append(
            self._objective.summarize(returns).signed_measures, weights @ self._signed_costs
        )
        value, *constraint_margins = self._normalize(mixed)
        loss = -value - VIOLATION_PENALTY * np.minimum(np.add(constraint_margins, 1e-9), 0).sum()
        return Mixture(
            weights, returns, mixed, np.append(1, -result.ineqlin.marginals) / self._scales, loss
        )

    def _normalize(self, signed_measures: np.ndarray) -> np.ndarray:
        return (signed_measures - self._offsets) / self._scales
