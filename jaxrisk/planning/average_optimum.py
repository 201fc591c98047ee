"""The optimal long-run average reward within each end component of a model.

An end component is a strongly connected set of states that some policy never leaves. The gain is
the long-run average reward. A policy is an array that holds one `OutcomeTable` row for each state.
"""

import numpy as np

from jaxrisk.planning import graph
from jaxrisk.planning.compensated import EPSILON, CompensatedFloat
from jaxrisk.planning.linear import UNDISCOUNTED, LinearSystem
from jaxrisk.planning.outcome_table import OutcomeTable
from jaxrisk.planning.policy_iteration import (
    NO_ROW,
    build_deterministic_chain,
    iterate_policy,
    select_first_rows,
    switch_rows,
)
from jaxrisk.planning.recurrent import RecurrentStructure

WARM_START_DISCOUNT = CompensatedFloat.from_float(1 - 1e-5)
"""The initial policy is optimal for this discount. An arbitrary one can mix too slowly."""
MAX_ITERATIONS = 256


@np.errstate(invalid="ignore")
def optimize_components(
    table: OutcomeTable, labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Run policy iteration in all end components at once.

    Args:
      table: A table with only the rows that stay within a component.
      labels: The component label of each state, shape [states].

    Returns:
      For each state: the final policy's row and gain, and an upper bound on any policy's gain.
    """
    rows = select_first_rows(table, table.outcome_counts > 0)
    rows = iterate_policy(table, WARM_START_DISCOUNT, rows).rows
    visited = set()
    for _ in range(MAX_ITERATIONS):
        rows, gain, is_anchor = _route_to_best_class(table, labels, rows)
        system = LinearSystem(
            build_deterministic_chain(table, np.where(is_anchor, NO_ROW, rows)), UNDISCOUNTED
        )
        bias, _ = system.solve(system.chain.reward - gain[system.chain.state])
        deviation = table.reward - gain[table.state]
        residual = table.compute_residual(deviation, UNDISCOUNTED, bias, bias)
        rounding = residual.error_bound + EPSILON * table.compute_expectation(np.abs(deviation))
        # The 16 is a safety factor on the rounding error of the gain.
        error = np.abs(residual.mean) + rounding + 16 * EPSILON * np.abs(gain[table.row_state])
        min_advantage = residual.mean - rounding - error[rows[table.row_state]]
        improved = switch_rows(table, rows, min_advantage)
        visited.add(rows.tobytes())
        if improved.tobytes() in visited:
            break
        rows = improved
    # For any state values h, here `bias`, no policy's gain exceeds the largest
    # E[reward + h(s′) − h(s)] (Odoni 1969).
    excess = np.zeros(table.state_count)
    np.maximum.at(excess, labels[table.row_state], residual.mean + rounding)
    return rows, gain, gain + excess[labels] + EPSILON * np.abs(gain)


def _route_to_best_class(
    table: OutcomeTable, labels: np.ndarray, rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Route all states of a component to its recurrent class with the maximum gain.

    Returns:
      For each state: its new row, its gain, and whether it is the anchor (the reference state in
      `RecurrentStructure`) of a selected class.
    """
    chain = build_deterministic_chain(table, rows)
    structure = RecurrentStructure(chain)
    gain, _ = structure.compute_class_gain(chain.reward)
    anchors = np.unique(structure.anchor[structure.labels >= 0])
    anchors = anchors[np.argsort(-gain[anchors], kind="stable")]
    components, best_index = np.unique(labels[anchors], return_index=True)
    component_gain = np.zeros(table.state_count)
    component_gain[components] = gain[anchors[best_index]]
    is_anchor = np.isin(np.arange(table.state_count), anchors[best_index])
    reaches_anchor = graph.find_ancestors(chain, is_anchor)
    rows = np.where(reaches_anchor, rows, graph.route_to_targets(table, reaches_anchor))
    return rows, component_gain[labels], is_anchor
