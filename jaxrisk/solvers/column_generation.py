"""Solves any tail objective in a known model by column generation.

A column is a deterministic policy that depends on the accumulated return. The master problem finds
the best mixture of the columns so far, with a Lagrange multiplier for each constraint. The pricing
problem, a dynamic program, then adds the policy that maximizes the Lagrangian. A *repair* solves
the master problem again with tighter constraints, if the mixture's error bounds violate them.
"""

import contextlib
import dataclasses
import functools
import math
import weakref
from collections.abc import MutableMapping
from typing import NamedTuple, cast

import numpy as np

from jaxrisk.core.concurrency import map_in_threads
from jaxrisk.core.errors import InputError
from jaxrisk.evaluation.atoms import TooLargeError
from jaxrisk.evaluation.bounded import DEFAULT_WORK, BoundedReturnDistribution
from jaxrisk.evaluation.policy_return import PolicyReturn
from jaxrisk.measures import Chance, CVaR, Distribution, Entropic, EVaR, Mean
from jaxrisk.objectives import Objective, ReturnStatistics
from jaxrisk.planning.utility_dp import UtilityLattice
from jaxrisk.policies.adaptive import AdaptivePolicy
from jaxrisk.solvers.dynamic_programming import (
    DynamicProgrammingSolver,
    estimate_signed_costs,
)
from jaxrisk.solvers.master_problem import MasterProblem, Mixture
from jaxrisk.solvers.selection import (
    Candidate,
    get_bounded_value,
    is_candidate_feasible,
    select_by_bounds,
)

MAX_ROUNDS = 12
MAX_REPAIRS = 4
MAX_COLUMNS = 24
"""Older columns are dropped, unless the mixture uses them or they are one of the first two."""
CONVERGENCE_TOLERANCES = 2e-4, 0.02
APPROXIMATE_TOLERANCES = 4e-3, 0.2
"""The changes in the loss, and relatively in the multipliers, at which the rounds end."""
TIE_BREAK_WEIGHT = 1e-5
"""The relative weight of the mean, which decides among actions that do not affect the tail."""
LEVEL_CLEARANCES = 0, 2, 8
"""Margins above a chance constraint's level, in grid points, to absorb discretization error."""
MIN_SLACK = 1e-6
"""A repair tightens a bound by at least this many units, which the linear program can resolve."""
AVERSION_FACTORS = 1, 0.3, 0.1, 0.03
"""Factors on the risk aversion, each of which gives a Markov candidate that maximizes entropic
risk."""
MAX_STRICT_CHANCE = 1e-3
"""Markov policies are also tried if a chance constraint's bound is at most this probability."""
MARKOV_INTERPOLATIONS = 9
REPAIR_INTERPOLATIONS = 2
"""The root-finding iterations when mixing two Markov policies, and two repair attempts."""
TARGET_SLACK_FRACTION = 1e-3
"""Interpolation aims to keep this fraction of the feasible endpoint's slack."""
NEGLIGIBLE_LOSS = 1e-3
"""A repair that loses less than this, in the objective's units, is not refined."""
TARGET_OFFSETS = np.array([-0.2, -0.03, 0.03])
"""The offsets from the variance's best target, in standard deviations, of the initial columns. The
lowest leaves room for a repair."""
THOROUGH_INDUCTION_FACTOR = 8


class _Column(NamedTuple):
    policy: AdaptivePolicy
    returns: Distribution


class _Endpoint(NamedTuple):
    weights: np.ndarray
    candidate: Candidate


class ColumnGenerationSolver:
    """Finds mixtures of history-dependent policies. Its columns are reused across objectives."""

    def __init__(
        self, markov_solver: DynamicProgrammingSolver, level: float | None, is_thorough: bool
    ) -> None:
        """Build the grid of accumulated returns.

        Args:
          level: The `Chance` threshold, or None.
          is_thorough: Whether to spend more work on narrow bounds for the solution's statistics.
        """
        self._induction_factor = THOROUGH_INDUCTION_FACTOR if is_thorough else 1
        self._markov_solver = markov_solver
        self._model = markov_solver.model
        self._return_scale = markov_solver.return_scale
        self._lattice = UtilityLattice(
            self._model,
            markov_solver.neutral_policy.probabilities,
            markov_solver.clipped_model.problem,
            markov_solver.clipped_returns,
            self._return_scale,
            level,
        )
        self._uses_bounds = not markov_solver.is_approximate
        self._signed_costs: MutableMapping[AdaptivePolicy, np.ndarray] = weakref.WeakKeyDictionary()
        self._bounded_returns: dict[AdaptivePolicy, PolicyReturn] = {}
        self._columns = [_Column(self._lattice.neutral_policy, markov_solver.neutral_returns)]
        # Generated columns become risk-neutral at late steps, which a strict bound may not allow.
        with contextlib.suppress(InputError):  # Its return may not converge.
            maximin_policy = self._lattice.build_maximin_policy()
            self._columns.append(
                _Column(maximin_policy, markov_solver.estimate_returns(maximin_policy))
            )

    def solve(self, objective: Objective, target: float | None = None) -> Candidate:
        """Return the best policy found, with the bounds on its return distribution.

        Args:
          target: If not None, the search starts from policies that minimize E (return − y)², for
            values y near this one.
        """
        if target is not None:
            actions, _ = self._lattice.maximize_utility(
                lambda value: -((value - target) ** 2), None
            )
            self._columns += self._build_columns(
                self._shift_policy(actions, self._return_scale * TARGET_OFFSETS), False
            )
        mixture = self._generate_columns(objective)
        candidate = self._repair_mixture(objective, mixture)
        # Only Markov policies have tight bounds on exponential measures and on a tiny probability.
        has_exponential = any(
            isinstance(measure, Entropic | EVaR) for measure in objective.measures
        )
        is_strict = any(bound <= MAX_STRICT_CHANCE for bound in _list_chance_bounds(objective))
        if has_exponential or is_strict or not is_candidate_feasible(objective, candidate):
            candidates = [candidate, *self._mix_markov_policies(objective)]
            candidate = select_by_bounds(objective, candidates)
        return candidate._replace(
            multipliers=mixture.measure_weights[1:] / mixture.measure_weights[0]
        )

    def _generate_columns(self, objective: Objective) -> Mixture:
        """Alternate between the master and the pricing problem until the mixture converges."""
        starts = [column.returns for column in self._columns]
        mixture = self._build_master_problem(objective).solve(starts)
        # One pass finds the CVaR's best threshold, and a probability has no anchor to update.
        is_single_pass = not objective.constraints and type(objective.measure) in (CVaR, Chance)
        is_approximate = self._markov_solver.is_approximate
        loss_tolerance, weight_tolerance = (
            APPROXIMATE_TOLERANCES if is_approximate else CONVERGENCE_TOLERANCES
        )
        for _ in range(1 if is_single_pass else MAX_ROUNDS):
            is_neutral = mixture.weights[0] == 1 and not mixture.measure_weights[1:].any()
            if type(objective.measure) is Mean and is_neutral:
                break
            policies = self._solve_pricing_problem(objective, mixture)
            new_columns = self._build_columns(policies, is_single_pass)
            oldest_index = len(self._columns) - MAX_COLUMNS
            self._columns = [
                column
                for index, column in enumerate(self._columns)
                if not 1 < index < oldest_index or mixture.weights[index]
            ] + new_columns
            previous = mixture
            starts = [previous.returns, *(column.returns for column in new_columns)]
            mixture = self._build_master_problem(objective).solve(starts)
            if previous.loss - mixture.loss < loss_tolerance and np.allclose(
                previous.measure_weights, mixture.measure_weights, rtol=weight_tolerance, atol=0
            ):
                break
        return mixture

    def _solve_pricing_problem(
        self, objective: Objective, mixture: Mixture
    ) -> list[AdaptivePolicy]:
        """Return policies that maximize the Lagrangian, at the mixture's and shifted anchors."""
        lattice = self._lattice
        returns = mixture.returns
        if not lattice.points[0] <= returns.mean:  # No anchor below the lattice can be resolved.
            returns = self._markov_solver.neutral_returns
        anchors = [measure.anchor(returns) for measure in objective.measures]
        weights = mixture.measure_weights
        units = objective.compute_units(self._return_scale)
        mean_weight = TIE_BREAK_WEIGHT * weights @ units / self._return_scale
        utility = functools.partial(objective.compute_utility, anchors, weights, mean_weight)
        weights, cost_weights = np.split(weights, [len(anchors)])
        penalties = None
        if objective.cost_constraints:
            _, *signals = objective.list_signals(None, self._model.mdp.costs)
            penalties = -cost_weights @ signals
        actions, values = lattice.maximize_utility(utility, penalties)
        if objective.find_measure(Chance):
            shifts = list(lattice.spacing * np.array(LEVEL_CLEARANCES))
        else:
            # Adding a constant to the return adds it to every measure that has reward units, so
            # the values at the other grid points give the optimum for every shifted anchor.
            slope = mean_weight + weights @ [measure.power == 1 for measure in objective.measures]
            offsets = lattice.points - self._markov_solver.clipped_returns.mean
            shifts = [offsets[np.argmax(values - slope * offsets)]]
            if shifts[0] and objective.constraints:
                shifts.append(0.0)
        return self._shift_policy(actions, -np.array(shifts))

    def _shift_policy(self, actions: np.ndarray, shifts: np.ndarray) -> list[AdaptivePolicy]:
        """Return the policies that take `actions` as if the anchors were higher by each shift."""
        neutral = self._lattice.neutral_policy
        return [
            dataclasses.replace(neutral, row_indices=actions, thresholds=neutral.thresholds + shift)
            for shift in shifts
        ]

    def _repair_mixture(self, objective: Objective, mixture: Mixture) -> Candidate:
        """Tighten the constraints until the mixture's error bounds satisfy the original ones."""
        slack = np.zeros(len(objective.constraints))
        bounds = np.array([constraint.signed_bound for constraint in objective.constraints])
        units = objective.compute_units(self._return_scale)
        policies = [column.policy for column in self._columns]
        attempts = []
        for repairs_left in reversed(range(MAX_REPAIRS)):
            candidate = self._evaluate_mixture(objective, policies, mixture.weights)
            attempts.append(_Endpoint(mixture.weights, candidate))
            lows = cast(ReturnStatistics, candidate.statistics.low).signed_measures[1:]
            is_feasible = is_candidate_feasible(objective, candidate)
            if is_feasible or not repairs_left or not np.isfinite(lows).all():
                break
            estimates = mixture.signed_measures[1:]
            # Tighten by the observed evaluation error, with a safety factor of 1.2.
            required = 1.2 * (np.maximum(estimates, bounds) - lows) + MIN_SLACK * units[1:]
            slack = np.where(lows < bounds, np.maximum(2 * slack, required), slack)
            previous = mixture
            mixture = self._build_master_problem(objective, slack).solve([mixture.returns])
            if np.array_equal(previous.weights, mixture.weights):
                break
        # Columns differ in their errors, so the slack that one needs may be too much for another.
        initial_value = get_bounded_value(objective, attempts[0].candidate)
        loss = initial_value - get_bounded_value(objective, candidate)
        if is_feasible and loss > NEGLIGIBLE_LOSS * units[0]:
            candidates = self._interpolate_mixtures(
                objective, policies, attempts[-1], attempts[-2], REPAIR_INTERPOLATIONS
            )
            return select_by_bounds(objective, candidates)
        return candidate

    def _mix_markov_policies(self, objective: Objective) -> list[Candidate]:
        """Return the best of several Markov policies, and its mixtures with a riskier one."""
        candidates = {}
        for policy in self._list_markov_policies(objective):
            with contextlib.suppress(InputError):  # Its return may not converge.
                candidates[policy] = self._evaluate_mixture(objective, [policy], np.ones(1))
        best = select_by_bounds(objective, list(candidates.values()))
        if not is_candidate_feasible(objective, best):
            return [best]
        safe_policy = next(policy for policy, candidate in candidates.items() if candidate is best)
        slack = -_compute_excess(objective, best)

        def predict_gain(policy: AdaptivePolicy) -> float:
            candidate = candidates[policy]
            gain = get_bounded_value(objective, candidate) - get_bounded_value(objective, best)
            return gain * slack / (slack + _compute_excess(objective, candidate)) if gain > 0 else 0

        risky_policy = max(candidates, key=predict_gain)
        if not predict_gain(risky_policy) > 0:
            return [best]
        return self._interpolate_mixtures(
            objective,
            [safe_policy, risky_policy],
            _Endpoint(np.array([1.0, 0.0]), best),
            _Endpoint(np.array([0.0, 1.0]), candidates[risky_policy]),
            MARKOV_INTERPOLATIONS,
        )

    def _list_markov_policies(self, objective: Objective) -> list[AdaptivePolicy]:
        """Return the risk-neutral and the maximin policy, and entropic optima in between."""
        entropic = objective.find_measure(Entropic)
        # The default aversion of 3 per unit of `_return_scale` is an empirical choice.
        aversion = 3 / self._return_scale if entropic is None else entropic.aversion
        measures: list[Entropic | EVaR] = [
            Entropic(aversion * factor) for factor in AVERSION_FACTORS
        ]
        if evar := objective.find_measure(EVaR):
            measures.append(evar)
        tables = [
            table
            for measure in measures
            for table in self._markov_solver.list_optimal_policies(measure)
        ]
        if _list_chance_bounds(objective):
            # An entropic optimum becomes risk-neutral at late steps. Repeating its first step's
            # rule gives a stationary policy that stays risk-averse, which limits the worst case.
            tables += [table[: len(self._model.action_mask)] for table in tables]
        distinct_tables = {table.tobytes(): table for table in tables}.values()
        lattice = self._lattice
        return [
            lattice.neutral_policy,
            lattice.build_maximin_policy(),
            *map(lattice.build_markov_policy, distinct_tables),
        ]

    def _interpolate_mixtures(
        self,
        objective: Objective,
        policies: list[AdaptivePolicy],
        feasible: _Endpoint,
        infeasible: _Endpoint,
        step_count: int,
    ) -> list[Candidate]:
        """Search between two mixtures for the constraint boundary, and return all that it tries."""
        from scipy.optimize import brentq  # Slow to import.

        candidates = {0.0: feasible.candidate, 1.0: infeasible.candidate}
        target = TARGET_SLACK_FRACTION * _compute_excess(objective, feasible.candidate)

        def compute_gap(fraction: float) -> float:
            if fraction not in candidates:
                weights = (1 - fraction) * feasible.weights + fraction * infeasible.weights
                candidates[fraction] = self._evaluate_mixture(objective, policies, weights)
            return _compute_excess(objective, candidates[fraction]) - target

        if compute_gap(0.0) < 0 < compute_gap(1.0) < math.inf:
            brentq(compute_gap, 0.0, 1.0, xtol=1e-4, maxiter=step_count, disp=False)
        return list(candidates.values())

    def _evaluate_mixture(
        self, objective: Objective, policies: list[AdaptivePolicy], weights: np.ndarray
    ) -> Candidate:
        policies = [policy for policy, weight in zip(policies, weights, strict=True) if weight > 0]
        weights = weights[weights > 0]
        solver = self._markov_solver
        if policies == [self._lattice.neutral_policy]:
            return solver.evaluate(objective, solver.neutral_policy)
        mixture = AdaptivePolicy.from_components(policies, weights)
        if self._uses_bounds:
            try:
                distribution = BoundedReturnDistribution(
                    map_in_threads(self._bound_return, policies), weights
                )
                return solver.evaluate(objective, mixture, distribution)
            except TooLargeError:
                self._uses_bounds = False
        return solver.evaluate(objective, mixture, is_too_large=True)

    def _build_columns(self, policies: list[AdaptivePolicy], is_final: bool) -> list[_Column]:
        def build_column(policy: AdaptivePolicy) -> _Column | None:
            with contextlib.suppress(InputError):  # Its return may not converge.
                return self._build_column(policy, is_final)
            return None

        return list(filter(None, map_in_threads(build_column, policies)))

    def _build_column(self, policy: AdaptivePolicy, is_final: bool) -> _Column:
        """Return `policy` with its returns, at full accuracy if it is likely to be the solution."""
        if is_final and self._uses_bounds:
            with contextlib.suppress(TooLargeError):
                return _Column(policy, self._bound_return(policy).distribution)
        return _Column(policy, self._markov_solver.estimate_returns(policy))

    def _bound_return(self, policy: AdaptivePolicy) -> PolicyReturn:
        if policy not in self._bounded_returns:
            self._bounded_returns[policy] = PolicyReturn(
                self._model,
                policy,
                DEFAULT_WORK,
                allows_coarse=False,
                induction_factor=self._induction_factor,
            )
        return self._bounded_returns[policy]

    def _build_master_problem(
        self, objective: Objective, slack: np.ndarray | float = 0.0
    ) -> MasterProblem:
        returns = [column.returns for column in self._columns]
        signed_costs = np.array(
            [self._get_costs(objective, column.policy) for column in self._columns]
        )
        return MasterProblem(objective, returns, signed_costs, self._return_scale, slack)

    def _get_costs(self, objective: Objective, policy: AdaptivePolicy) -> np.ndarray:
        """Return the negated expected costs. A solver serves only one set of cost constraints."""
        if policy not in self._signed_costs:
            is_neutral = policy is self._lattice.neutral_policy
            evaluated = self._markov_solver.neutral_policy if is_neutral else policy
            self._signed_costs[policy] = estimate_signed_costs(self._model, evaluated, objective)
        return self._signed_costs[policy]


def _list_chance_bounds(objective: Objective) -> list[float]:
    return [
        constraint.bound
        for constraint in objective.constraints
        if isinstance(constraint.measure, Chance)
    ]


def _compute_excess(objective: Objective, candidate: Candidate) -> float:
    """Return the largest relative violation at the lower bounds of the constrained measures."""
    estimate = cast(ReturnStatistics, candidate.statistics.value)
    low = cast(ReturnStatistics, candidate.statistics.low)
    return float(
        objective.compute_max_excess(estimate._replace(signed_measures=low.signed_measures))
    )
