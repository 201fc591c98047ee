"""Maximizes the mean subject to expected costs: the linear program of Altman (1999).

Its variables are occupancy measures, and its vertices are deterministic policies. A simplex method
on the flow equations slows down sharply once their factors fill in, so the program is decomposed
(Dantzig and Wolfe 1960). HiGHS finds the best mixture of the policies so far, which are the
*columns*. The risk-neutral optimum of reward − Σ multiplier · cost is then the next column.
"""

import contextlib
import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxrisk.core.errors import InputError
from jaxrisk.envs.horizon import KnownModel, replace_mdp, strip_horizon
from jaxrisk.envs.signals import scalarize_table
from jaxrisk.planning.compensated import EPSILON
from jaxrisk.planning.occupancy import NEAR_UNIT_DISCOUNT, compute_occupancy
from jaxrisk.planning.optimum import compute_risk_neutral_optimum

MAX_ROUNDS = 2000
CONVERGENCE_TOLERANCE = 1e-12
"""Generation stops once a new column would improve the program by this relative amount."""
MIN_UNIT = 1e-6
"""A violation is relative to its bound, or to this fraction of the largest cost if that is more."""
MIN_BOUND_FRACTION = 1e-4
"""A smaller unit, from a column that lies on its bound, would make HiGHS drop the other columns."""
HIGHS_OPTIONS: Any = {"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10}
MULTIPLIER_FACTORS = 1, 1 + 1e-9, 1 + 1e-5
"""At discount 1, the optimal multipliers can leave a cycle with no net reward, on which no bound
can be verified. Slightly larger ones make its reward negative."""


class CostMixture(NamedTuple):
    """A solution of the program over the columns.

    Attributes:
      weights: The probability of every column, shape [columns].
      value: The mean or, while feasibility is sought, minus the largest relative violation.
      reward_weight: The weight of the reward in the Lagrangian: 1, or 0 for a violation.
      multipliers: The weight of every cost in the Lagrangian, shape [constraints].
    """

    weights: np.ndarray
    value: float
    reward_weight: float
    multipliers: np.ndarray


class CostProgram:
    """The program for the costs `names`, which may repeat. Columns are reused across bounds.

    Attributes:
      actions: Every column's policy, shape [times, states].
    """

    def __init__(self, problem: KnownModel, names: Sequence[str]) -> None:
        self._problem = problem
        self._names = names
        mdp = strip_horizon(problem)
        self._is_total_reward = mdp.discount == 1 and not (problem.horizon or mdp.average)
        signals = [mdp.reward, *(mdp.costs[name] for name in names)]
        self._expected_signals = np.array(
            [np.bincount(mdp.pair, mdp.probability * row, mdp.action_mask.size) for row in signals]
        )
        self.actions: list[np.ndarray] = []
        self._values = np.zeros((0, len(signals)))
        """The mean and the expected costs of every column."""
        self._add_column(1.0, np.zeros(len(names)))

    def solve(self, bounds: np.ndarray) -> tuple[CostMixture, CostMixture]:
        """Return the best mixture among the least infeasible, and the last step toward feasibility.

        The second has a negative `value` if no mixture satisfies the `bounds`.
        """
        units = np.maximum(
            np.abs(bounds), MIN_UNIT * np.abs(self._expected_signals[1:]).max(axis=1)
        )
        units[units == 0] = 1
        for _ in range(MAX_ROUNDS):
            feasibility = self._minimize_violation(bounds, units)
            if feasibility.value >= 0 or not self._improve(feasibility, bounds):
                break
        bounds = np.maximum(
            bounds, feasibility.weights @ self._values[: len(feasibility.weights), 1:]
        )
        best = feasibility._replace(multipliers=np.full(len(bounds), np.nan))
        for _ in range(MAX_ROUNDS):
            mixture = self._maximize_mean(bounds)
            best = mixture or best
            if mixture is None or not self._improve(mixture, bounds):
                break
        return best, feasibility

    def bound_mean(self, bounds: np.ndarray) -> float:
        """Return a checked bound on the mean of every feasible policy, or −∞ if there is none."""
        best, feasibility = self.solve(bounds)
        if feasibility.value < 0 and self._bound_lagrangian(feasibility, bounds) < 0:
            return -math.inf
        return self._bound_lagrangian(best, bounds) if best.reward_weight else math.inf

    def mix_columns(self, weights: np.ndarray) -> np.ndarray:
        """Return the Markov policy with a mixture's occupancy, shape [times · states, actions]."""
        indices = np.flatnonzero(weights)
        occupancy = np.sum(
            [
                weights[index] * compute_occupancy(self._problem, self.actions[index])
                for index in indices
            ],
            axis=0,
        )
        totals = occupancy.sum(axis=-1, keepdims=True)
        default = self.actions[weights.argmax()][..., None] == np.arange(occupancy.shape[-1])
        policy = np.divide(occupancy, totals, out=default.astype(float), where=totals > 0)
        return policy.reshape(-1, occupancy.shape[-1])

    def find_feasible_column(self, bounds: np.ndarray) -> int:
        """Return the index of the best column that satisfies `bounds`, or 0 if there is none."""
        is_feasible = (self._values[:, 1:] <= bounds).all(axis=1)
        return int(np.argmax(np.where(is_feasible, self._values[:, 0], -np.inf)))

    def _improve(self, mixture: CostMixture, bounds: np.ndarray) -> bool:
        """Add the best column for the mixture's multipliers, and return whether it helps."""
        if not self._add_column(mixture.reward_weight, mixture.multipliers):
            return False
        mean, *costs = self._values[-1]
        lagrangian = mixture.reward_weight * mean - mixture.multipliers @ (costs - bounds)
        return lagrangian - mixture.value > CONVERGENCE_TOLERANCE * abs(mixture.value)

    def _add_column(self, reward_weight: float, multipliers: np.ndarray) -> bool:
        """Add the policy that maximizes the Lagrangian, and return whether it is new."""
        problem = self._scalarize(reward_weight, multipliers)
        if self._is_total_reward:  # A policy that never ends is then a column with huge values.
            problem = problem.with_discount(NEAR_UNIT_DISCOUNT)
        optimum = compute_risk_neutral_optimum(problem)
        assert optimum is not None
        state_count, action_count = strip_horizon(problem).action_mask.shape
        actions = optimum.probabilities.argmax(axis=1).reshape(-1, state_count)
        occupancy = compute_occupancy(self._problem, actions)
        values = self._expected_signals @ occupancy.sum(axis=0).ravel()
        if (self._values == values).all(axis=1).any():
            return False
        self.actions.append(actions.astype(np.min_scalar_type(action_count)))
        self._values = np.vstack([self._values, values])
        return True

    def _minimize_violation(self, bounds: np.ndarray, units: np.ndarray) -> CostMixture:
        violations = (self._values[:, 1:] - bounds) / units
        result = _solve_master(np.zeros(len(violations)), violations, is_elastic=True)
        if result is None:
            raise InputError("HiGHS could not solve the linear program; rescale the costs")
        weights, duals = result
        return CostMixture(weights, -float((weights @ violations).max()), 0.0, duals / units)

    def _maximize_mean(self, bounds: np.ndarray) -> CostMixture | None:
        # Columns accumulate near the optimum, so these units shrink as more precision is needed.
        means = sorted(self._values[:, 0], key=abs)
        differences = self._values - np.append(means[(len(means) - 1) // 2], bounds)
        units = np.array(list(map(_choose_unit, np.abs(differences.T))))
        units[1:] = np.maximum(units[1:], MIN_BOUND_FRACTION * abs(bounds))
        scales = np.abs(differences[:, 1:] / units[1:]).max(axis=1, initial=1)
        units[0] = _choose_unit(np.abs(differences[:, 0]) / scales)
        normalized = differences / units
        result = _solve_master(normalized[:, 0], normalized[:, 1:], is_elastic=False)
        if result is None:
            return None
        weights, duals = result
        return CostMixture(weights, weights @ self._values[:, 0], 1.0, duals * units[0] / units[1:])

    def _bound_lagrangian(self, mixture: CostMixture, bounds: np.ndarray) -> float:
        """Bound the Lagrangian of every policy, for the mixture's multipliers."""
        for factor in MULTIPLIER_FACTORS:
            multipliers = factor * mixture.multipliers
            with contextlib.suppress(InputError):  # No policy's Lagrangian return may end.
                problem = self._scalarize(mixture.reward_weight, multipliers, rounds_up=True)
                optimum = compute_risk_neutral_optimum(problem)
                if optimum is not None and math.isfinite(optimum.upper_bound):
                    terms = np.append(multipliers * bounds, optimum.upper_bound)
                    return float(terms.sum() + (len(terms) - 1) * EPSILON * np.abs(terms).sum())
        return math.inf

    def _scalarize(
        self, reward_weight: float, multipliers: np.ndarray, rounds_up: bool = False
    ) -> KnownModel:
        weights = {name: multipliers[np.equal(self._names, name)].sum() for name in self._names}
        problem = scalarize_table(self._problem, reward_weight, weights)
        if not rounds_up:
            return problem
        mdp = strip_horizon(self._problem)
        magnitude = reward_weight * abs(mdp.reward)
        magnitude += sum(weight * abs(mdp.costs[name]) for name, weight in weights.items())
        scalarized = strip_horizon(problem)
        reward = scalarized.reward + (1 + len(multipliers)) * EPSILON * magnitude
        return replace_mdp(problem, dataclasses.replace(scalarized, reward=reward))


def _choose_unit(magnitudes: np.ndarray) -> float:
    """Return the lower median of the positive `magnitudes`, which ignores a huge outlier."""
    if not magnitudes.any():
        return 1.0
    return max(
        np.quantile(magnitudes[magnitudes > 0], 0.5, method="lower"), EPSILON * magnitudes.max()
    )


def _solve_master(
    values: np.ndarray, violations: np.ndarray, is_elastic: bool
) -> tuple[np.ndarray, np.ndarray] | None:
    """Maximize the mixture's value such that its violations are at most 0.

    Args:
      values: The value of every column, shape [columns].
      violations: Their violations, shape [columns, constraints].
      is_elastic: Whether the violations may instead be at most any number, which is minimized.

    Returns:
      The weights and the dual variables, or None if HiGHS finds no solution.
    """
    from scipy.optimize import linprog  # Slow to import.

    # Scaling keeps a column with huge values, whose weight is tiny, within the solver's range.
    scales = np.maximum(np.abs(np.column_stack([values, violations])).max(axis=1), 1)
    result: Any = linprog(
        np.append(-values / scales, 1),
        A_ub=np.column_stack([violations.T / scales, np.full(violations.shape[1], -1)]),
        b_ub=np.zeros(violations.shape[1]),
        A_eq=np.append(scales.min() / scales, 0)[None],
        b_eq=[1],
        bounds=[(0, None)] * len(values) + [(-1, None) if is_elastic else (0, 0)],
        method="highs-ds",
        options=HIGHS_OPTIONS,
    )
    if not result.success:
        return None
    weights = np.maximum(result.x[:-1], 0) / scales
    return weights / weights.sum(), np.maximum(-result.ineqlin.marginals, 0)
