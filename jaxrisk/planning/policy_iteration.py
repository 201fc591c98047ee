"""Policy iteration that switches an action only if a checked bound shows an improvement.

A deterministic policy is an array `rows` that holds one `OutcomeTable` row index for each state.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from jaxrisk.planning import graph
from jaxrisk.planning.compensated import CompensatedFloat
from jaxrisk.planning.linear import LinearSystem
from jaxrisk.planning.outcome_table import OutcomeTable

MAX_BOUND_ITERATIONS = 64
NO_ROW = -1
"""The row of a state in which a deterministic policy takes no action."""


class IterationResult(NamedTuple):
    rows: np.ndarray
    """The row that each state takes, or `NO_ROW` if it has none."""
    is_unbounded: bool
    """Whether an improvement created a cycle at discount 1. Its average reward is then positive."""


def iterate_policy(
    table: OutcomeTable, discount: CompensatedFloat, rows: np.ndarray
) -> IterationResult:
    """Improve the policy `rows`, which must reach an absorbing state if `discount` is 1."""
    while True:
        system = LinearSystem(build_deterministic_chain(table, rows), discount)
        values, residual = system.solve(system.chain.reward)
        min_advantage = _bound_advantage(
            table, table.reward, discount, values, system.bound_error(residual)
        )
        improved = switch_rows(table, rows, min_advantage)
        if np.array_equal(improved, rows):
            return IterationResult(rows, is_unbounded=False)
        if _has_cycle(table, discount, improved):
            return IterationResult(rows, is_unbounded=True)
        rows = improved


@np.errstate(invalid="ignore")
def bound_optimum(table: OutcomeTable, discount: CompensatedFloat, rows: np.ndarray) -> np.ndarray:
    """Return an upper bound on every policy's value in each state, or infinity if the check fails.

    The bound is a function that no action's Bellman backup increases. Policy iteration searches
    for it from `rows`, on rewards that are increased by a few times their rounding error.
    """
    for _ in range(MAX_BOUND_ITERATIONS):
        system = LinearSystem(build_deterministic_chain(table, rows), discount)
        values = system.bound_values(system.chain.reward)
        residual = table.compute_residual(table.reward, discount, values, values)
        excess = residual.mean + residual.error_bound
        if (excess <= 0).all():
            return values.high + np.abs(values.low)
        improved = switch_rows(table, rows, excess)
        if np.array_equal(improved, rows) or _has_cycle(table, discount, improved):
            break
        rows = improved
    return np.full(table.state_count, np.inf)


@np.errstate(invalid="ignore")
def _bound_advantage(
    table: OutcomeTable,
    reward: np.ndarray,
    discount: CompensatedFloat,
    values: CompensatedFloat,
    error: np.ndarray,
) -> np.ndarray:
    """Return a lower bound on each row's advantage, for `values` that are within `error`."""
    residual = table.compute_residual(reward, discount, values, values)
    state_error = error[table.state]
    td_bound = np.where(
        table.next_state == table.state,
        (1 - discount.high) * state_error,
        state_error + error[table.next_state],
    )
    return residual.mean - residual.error_bound - table.compute_expectation(td_bound)


def switch_rows(table: OutcomeTable, rows: np.ndarray, advantage: np.ndarray) -> np.ndarray:
    """Switch each state to its row with the maximum `advantage`, if that is positive.

    Ties go to the lowest row index.
    """
    candidates = np.flatnonzero(advantage > 0)
    candidates = candidates[np.argsort(-advantage[candidates], kind="stable")]
    states, first_index = np.unique(table.row_state[candidates], return_index=True)
    improved = rows.copy()
    improved[states] = candidates[first_index]
    return improved


def build_deterministic_chain(table: OutcomeTable, rows: np.ndarray) -> OutcomeTable:
    """Return the Markov chain of the policy that selects `rows`, shape [states]."""
    return table.build_chain(np.bincount(rows[rows != NO_ROW], minlength=len(table.row_state)))


def select_first_rows(table: OutcomeTable, row_mask: np.ndarray) -> np.ndarray:
    """Return each state's first row in `row_mask`, or `NO_ROW`."""
    return switch_rows(table, np.full(table.state_count, NO_ROW), row_mask.astype(float))


class Quotient:
    """`table` with each end component merged into one state, which can stop for a reward.

    Args:
      table: The original table.
      labels: The component labels from `graph.find_end_components`, shape [states].
      internal: A mask of the rows within the components. They must have no reward.
      stop_reward: The value of staying in each state's component forever, shape [states].

    Attributes:
      table: The quotient MDP. Its last state is absorbing, and every component has an additional
        row that stops by moving there.
    """

    def __init__(
        self, table: OutcomeTable, labels: np.ndarray, internal: np.ndarray, stop_reward: np.ndarray
    ) -> None:
        self._original = table
        self._labels = labels
        self._internal = internal
        members = np.flatnonzero(table.reduce_any_by_state(internal))
        components, first_index = np.unique(labels[members], return_index=True)
        self._stop_rows = len(table.row_state) + np.arange(len(components))
        self._components = components
        external = table.select_rows(~internal)
        sink = table.state_count
        self.table = dataclasses.replace(
            table,
            state_count=sink + 1,
            row_state=np.append(labels[table.row_state], components),
            row=np.append(external.row, self._stop_rows),
            next_state=np.append(labels[external.next_state], np.full(len(components), sink)),
            probability=np.append(external.probability, np.ones(len(components))),
            reward=np.append(external.reward, stop_reward[members[first_index]]),
            noise_variance=np.zeros(len(external.row) + len(components)),
        )

    def build_absorbing_policy(self) -> np.ndarray:
        """Return rows of `table` that stop in every component, and otherwise lead to one."""
        is_sink = np.arange(self.table.state_count) == self._original.state_count
        rows = graph.route_to_targets(self.table, is_sink)
        rows[self._components] = self._stop_rows
        return rows

    def lift_policy(self, rows: np.ndarray, staying_rows: np.ndarray) -> np.ndarray:
        """Return the original table's rows for `rows`. States that stop take `staying_rows`."""
        original = self._original
        exits = rows[(rows != NO_ROW) & (rows < len(original.row_state))]
        is_exit = np.zeros(original.state_count, bool)
        is_exit[original.row_state[exits]] = True
        routes = graph.route_to_targets(original.select_rows(self._internal), is_exit)
        lifted = np.where(routes != NO_ROW, routes, staying_rows)
        lifted[original.row_state[exits]] = exits
        return lifted

    def lift_values(self, values: np.ndarray) -> np.ndarray:
        """Return the original states' values for `values` of the quotient's states."""
        return values[self._labels]


def _has_cycle(table: OutcomeTable, discount: CompensatedFloat, rows: np.ndarray) -> bool:
    """Return whether `discount` is 1 and the policy `rows` has a recurrent class."""
    if discount.high < 1:
        return False
    return bool((graph.label_recurrent_classes(build_deterministic_chain(table, rows)) >= 0).any())
