"""A near-optimal policy of a discounted model, by modified policy iteration on sparse matrices.

It needs no compilation, and an evaluation sweep reads only the selected actions' outcomes.
"""

import numpy as np

from jaxrisk.planning.bellman import BellmanOperator, GreedyPolicy, select_greedy_policy
from jaxrisk.planning.outcome_table import OutcomeTable
from jaxrisk.planning.policy_iteration import NO_ROW

SPAN_TOLERANCE = 1e-11
"""Iteration stops at this span (max − min) of the Bellman residual, over the median |reward|."""
MAX_IMPROVEMENTS = 60
MAX_EVALUATION_SWEEPS = 50
EVALUATION_SPAN_FRACTION = 0.05
"""Evaluation stops once a sweep's span is this fraction of the last improvement's span."""
MEDIAN_SAMPLE_SIZE = 1000
"""The median reward is estimated from about this many states."""


def approximate_optimum(table: OutcomeTable, discount: float) -> GreedyPolicy:
    """Return a near-optimal policy and its approximate values, with no error bound.

    Args:
      table: A table with one row for each pair, in order. States with no outcomes get `NO_ROW`.
      discount: The discount, which must be below 1.
    """
    operator = BellmanOperator.from_table(table, discount)
    is_active = table.reduce_any_by_state(table.outcome_counts > 0)
    active = slice(None) if is_active.all() else is_active
    sample_stride = 1 + table.state_count // MEDIAN_SAMPLE_SIZE
    values = np.zeros(table.state_count)
    rows = np.zeros(0, np.intp)
    for _ in range(MAX_IMPROVEMENTS):
        previous_rows = rows
        previous_values = values
        rows, values = select_greedy_policy(operator.compute_q(values), table.state_count)
        residual = (values - previous_values)[active]
        span = np.ptp(residual)
        tolerance = _compute_tolerance(operator.expected_rewards[rows[::sample_stride]])
        if span <= tolerance:
            break
        if not np.array_equal(previous_rows, rows):
            policy_transitions = operator.transitions[rows]
            policy_rewards = operator.expected_rewards[rows]
            tolerance = max(tolerance, EVALUATION_SPAN_FRACTION * span)
        for _ in range(MAX_EVALUATION_SWEEPS):
            previous_values = values
            values = policy_rewards + policy_transitions @ values
            if np.ptp((values - previous_values)[active]) <= tolerance:
                break
    # The optimal values exceed `values` by discount / (1 − discount) times a number between the
    # minimum and the maximum residual. The midpoint is the estimate.
    values[active] += discount / (1 - discount) * (residual.min() + residual.max()) / 2
    return GreedyPolicy(np.where(is_active, rows, NO_ROW), values)


def _compute_tolerance(rewards: np.ndarray) -> float:
    magnitudes = np.abs(rewards[rewards != 0])
    return SPAN_TOLERANCE * float(np.median(magnitudes)) if len(magnitudes) else 0.0
