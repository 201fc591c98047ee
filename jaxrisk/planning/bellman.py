"""The Bellman optimality backup, the greedy step and backward induction, on the host.

These need no compilation. `backward_induction.py` has the compiled form, for dynamic programs
whose values are too large or too costly for NumPy.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from jaxrisk.planning.outcome_table import OutcomeTable


class BellmanOperator(NamedTuple):
    """The map from state values v to action values, Q = r + γ P v.

    Attributes:
      expected_rewards: r for each state-action pair, shape [pairs]. It is −∞ for an unavailable
        action, and 0 for all actions of a state that has no outcomes.
      transitions: γ P, the discount times the transition matrix, shape [pairs, states].
    """

    expected_rewards: np.ndarray
    transitions: sparse.csr_array

    @classmethod
    def from_table(cls, table: OutcomeTable, discount: float) -> Self:
        """Build the operator of a table with one row for each pair, and outcomes sorted by row."""
        offsets = np.append(0, table.outcome_counts.cumsum()).astype(np.int32)
        transitions = sparse.csr_array(
            (discount * table.probability, table.next_state.astype(np.int32), offsets),
            shape=(len(table.row_state), table.state_count),
        )
        has_outcomes = table.outcome_counts > 0
        is_unavailable = ~has_outcomes & table.reduce_any_by_state(has_outcomes)[table.row_state]
        return cls(
            np.where(is_unavailable, -np.inf, table.compute_expectation(table.reward)), transitions
        )

    def compute_q(self, next_values: np.ndarray) -> np.ndarray:
        """Return the action values, shape [pairs]."""
        return self.expected_rewards + self.transitions @ next_values


class GreedyPolicy(NamedTuple):
    """A deterministic policy and its values.

    Attributes:
      rows: The selected pair, state · action_count + action, shape [states].
      values: The action values of `rows`, shape [states].
    """

    rows: np.ndarray
    values: np.ndarray


def select_greedy_policy(q: np.ndarray, state_count: int) -> GreedyPolicy:
    """Maximize `q`, of shape [pairs], in each state. Ties go to the lowest action index."""
    actions = q.reshape(state_count, -1).argmax(axis=1)
    rows = np.arange(0, len(q), len(q) // state_count) + actions
    return GreedyPolicy(rows, q[rows])


def iterate_greedy_stages(
    compute_q: Callable[[np.ndarray], np.ndarray], state_count: int, stage_count: int
) -> Iterator[GreedyPolicy]:
    """Run backward induction from terminal values of 0, and yield the stages in reverse order.

    Args:
      compute_q: Maps the next stage's values [states] to action values [pairs].
      state_count: The number of states.
      stage_count: The number of backups.
    """
    values = np.zeros(state_count)
    for _ in range(stage_count):
        greedy = select_greedy_policy(compute_q(values), state_count)
        values = greedy.values
        yield greedy
