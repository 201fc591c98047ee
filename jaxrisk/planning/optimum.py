"""The risk-neutral optimal policy of a known model, and a checked upper bound on its mean."""

import collections
import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxrisk.core.errors import InputError
from jaxrisk.core.precision import EXACT_TOLERANCE
from jaxrisk.envs.horizon import KnownModel, strip_horizon
from jaxrisk.envs.tabular import TabularMDP
from jaxrisk.planning import graph
from jaxrisk.planning.average_optimum import optimize_components
from jaxrisk.planning.bellman import BellmanOperator, iterate_greedy_stages
from jaxrisk.planning.compensated import CompensatedFloat
from jaxrisk.planning.linear import UNDISCOUNTED
from jaxrisk.planning.modified_policy_iteration import approximate_optimum
from jaxrisk.planning.outcome_table import OutcomeTable
from jaxrisk.planning.policy_iteration import (
    NO_ROW,
    Quotient,
    bound_optimum,
    iterate_policy,
    select_first_rows,
)

NO_POLICY_TERMINATES_MESSAGE = (
    "with discount=1, every policy has a positive probability that the return never ends; "
    "set discount < 1 or a horizon"
)


class Optimum(NamedTuple):
    """The result of `compute_risk_neutral_optimum`."""

    probabilities: np.ndarray
    """A deterministic policy, shape [times · states, actions]; times is the horizon, or 1."""
    upper_bound: float
    """A certified bound on any policy's expected return, or infinity if none was found."""


class _StateOptimum(NamedTuple):
    """For each state, the selected `OutcomeTable` row (or `NO_ROW`) and a bound on its value."""

    rows: np.ndarray
    upper_bounds: np.ndarray


def compute_risk_neutral_optimum(problem: KnownModel) -> Optimum | None:
    """Return the optimum, or None if a policy's undiscounted return grows without bound.

    Only states reachable from the start affect the bound. The other states also get optimal
    actions, where those exist.

    Raises:
      InputError: If the discount is 1 and nonzero rewards may continue forever under every policy.
    """
    mdp = strip_horizon(problem)
    table = OutcomeTable.from_mdp(mdp)
    start = OutcomeTable.from_start(mdp)
    action_count = mdp.action_mask.shape[1]
    if problem.horizon:
        rows, upper_bounds = _optimize_horizon(table, float(mdp.discount), problem.horizon)
    else:
        is_reachable = graph.find_reachable(table, start.next_state)
        reachable_optimum = _optimize_states(mdp, table, is_reachable)
        if reachable_optimum is None:
            return None
        rows, upper_bounds = reachable_optimum
        if (rows[start.next_state] == NO_ROW).any():
            raise InputError(NO_POLICY_TERMINATES_MESSAGE)
        has_several_actions = mdp.action_mask.sum(axis=1) > 1
        if (has_several_actions & ~is_reachable).any():
            global_optimum = _optimize_states(mdp, table, np.ones_like(is_reachable))
            if global_optimum is not None:
                rows = np.where(is_reachable, rows, global_optimum.rows)
        rows = np.where(rows == NO_ROW, select_first_rows(table, table.outcome_counts > 0), rows)
    start_bounds = upper_bounds[start.next_state]
    bound = start.compute_expectation(
        start_bounds
    ) + start.relative_error_bound * start.compute_expectation(abs(start_bounds))
    probabilities = np.arange(action_count) == (rows % action_count).reshape(-1, 1)
    return Optimum(probabilities.astype(float), float(bound[0]))


def bound_state_values(problem: KnownModel, table: OutcomeTable) -> np.ndarray:
    """Bound every policy's mean from every state, with the outcomes of `table` as the model.

    Returns:
      Upper bounds, which may be infinite, shape [horizon + 1, states] or [1, states].
    """
    mdp = strip_horizon(problem)
    if problem.horizon:
        operator = _build_merged_operator(table, float(mdp.discount))
        stages = _iterate_stage_bounds(table, operator, problem.horizon)
        return np.array([np.zeros(table.state_count), *stages][::-1])
    optimum = _optimize_states(mdp, table, np.ones(table.state_count, bool))
    return (
        np.full((1, table.state_count), np.inf) if optimum is None else optimum.upper_bounds[None]
    )


def _optimize_states(
    mdp: TabularMDP, table: OutcomeTable, state_mask: np.ndarray
) -> _StateOptimum | None:
    table = table.select_outcomes(state_mask[table.state])
    if mdp.average:
        return _optimize_average(table)
    if mdp.discount == 1:
        return _optimize_total(table)
    return _optimize_discounted(table, float(mdp.discount), mdp.start_state)


def _optimize_discounted(
    table: OutcomeTable, discount: float, start_states: np.ndarray
) -> _StateOptimum:
    rows, approximate_values = approximate_optimum(table, discount)
    exact_discount = CompensatedFloat.from_float(discount)
    values = CompensatedFloat.from_float(approximate_values)
    residual = table.compute_residual(table.reward, exact_discount, values, values)
    # The optimal values and those of `rows` are each a V that satisfies
    # min_residual ≤ (1 − discount) (V − values) ≤ max_residual. The 4 below is a safety factor.
    max_residual = (residual.mean + residual.error_bound)[table.outcome_counts > 0].max()
    min_residual = (residual.mean - residual.error_bound)[rows[rows != NO_ROW]].min()
    min_start_value = np.abs(approximate_values[start_states]).min()
    if max_residual - min_residual <= EXACT_TOLERANCE / 4 * (1 - discount) * min_start_value:
        upper_bounds = approximate_values + max_residual / (1 - discount)
        return _StateOptimum(rows, np.nextafter(upper_bounds, np.inf))
    rows = iterate_policy(table, exact_discount, rows).rows
    return _StateOptimum(rows, bound_optimum(table, exact_discount, rows))


def _optimize_total(table: OutcomeTable) -> _StateOptimum | None:
    """Optimize an undiscounted return over the policies whose rewards stop with probability 1."""
    terminating = graph.find_terminating_rows(table)
    if _has_positive_cycle(table, (table.outcome_counts > 0) & ~terminating):
        return None
    table = table.select_rows(terminating)
    labels, internal = graph.find_end_components(table, ~table.reduce_any_by_row(table.has_reward))
    quotient = Quotient(table, labels, internal, np.zeros(table.state_count))
    rows, is_unbounded = iterate_policy(
        quotient.table, UNDISCOUNTED, quotient.build_absorbing_policy()
    )
    if is_unbounded:
        return None
    return _StateOptimum(
        quotient.lift_policy(rows, select_first_rows(table, internal)),
        quotient.lift_values(bound_optimum(quotient.table, UNDISCOUNTED, rows)),
    )


def _has_positive_cycle(table: OutcomeTable, row_mask: np.ndarray) -> bool:
    """Return whether the rows of `row_mask` hold an end component with a positive mean reward."""
    if not (table.reward[row_mask[table.row]] > 0).any():
        return False
    labels, internal = graph.find_end_components(table, row_mask)
    if not internal.any():
        return False
    # Every state may stop for a reward of 0, so only a cycle with a positive mean is selected.
    no_rows = np.full(len(labels), NO_ROW)
    return iterate_policy(table.select_rows(internal), UNDISCOUNTED, no_rows).is_unbounded


def _optimize_average(table: OutcomeTable) -> _StateOptimum:
    """Optimize each end component, and then the choice of the component to stay in."""
    labels, internal = graph.find_end_components(table, table.outcome_counts > 0)
    staying_rows, gain, gain_bound = optimize_components(table.select_rows(internal), labels)
    reward_free_table = dataclasses.replace(table, reward=np.zeros_like(table.reward))
    quotient = Quotient(reward_free_table, labels, internal, gain)
    rows = iterate_policy(quotient.table, UNDISCOUNTED, quotient.build_absorbing_policy()).rows
    upper_quotient = Quotient(reward_free_table, labels, internal, gain_bound)
    return _StateOptimum(
        quotient.lift_policy(rows, staying_rows),
        quotient.lift_values(bound_optimum(upper_quotient.table, UNDISCOUNTED, rows)),
    )


def _optimize_horizon(table: OutcomeTable, discount: float, horizon: int) -> _StateOptimum:
    """Return the rows at each time, of shape [horizon, states], and the bounds at time 0."""
    operator = _build_merged_operator(table, discount)
    rows = np.empty((horizon, table.state_count), np.intp)
    stages = iterate_greedy_stages(operator.compute_q, table.state_count, horizon)
    for time, stage in zip(reversed(range(horizon)), stages, strict=True):
        rows[time] = stage.rows
    bounds = _iterate_stage_bounds(table, operator, horizon)
    return _StateOptimum(rows, collections.deque(bounds, maxlen=1).pop())


def _build_merged_operator(table: OutcomeTable, discount: float) -> BellmanOperator:
    operator = BellmanOperator.from_table(table, discount)
    operator.transitions.sum_duplicates()  # Merging repeated next states speeds up every stage.
    return operator


def _iterate_stage_bounds(
    table: OutcomeTable, operator: BellmanOperator, horizon: int
) -> Iterator[np.ndarray]:
    """Yield the upper bounds on the states' values at every time, in reverse order."""
    transitions = operator.transitions
    reward_rounding = table.relative_error_bound * table.compute_expectation(np.abs(table.reward))
    upper_operator = BellmanOperator(operator.expected_rewards + reward_rounding, transitions)

    def compute_q_upper_bound(next_bounds: np.ndarray) -> np.ndarray:
        value_rounding = table.relative_error_bound * (transitions @ np.abs(next_bounds))
        return upper_operator.compute_q(next_bounds) + value_rounding

    stages = iterate_greedy_stages(compute_q_upper_bound, table.state_count, horizon)
    return (stage.values for stage in stages)
