"""Graph algorithms on an outcome table: reachability, recurrent classes and end components."""

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from jaxrisk.envs.reachability import mark_reachable
from jaxrisk.planning.outcome_table import OutcomeTable
from jaxrisk.planning.ranges import expand_ranges


def find_reachable(table: OutcomeTable, sources: np.ndarray) -> np.ndarray:
    """Return a mask of the states with a path from a state index in `sources`."""
    return mark_reachable(table.state, table.next_state, sources, table.state_count)


def find_ancestors(table: OutcomeTable, target_mask: np.ndarray) -> np.ndarray:
    """Return a mask of the states with a path to `target_mask`, the targets included."""
    return mark_reachable(
        table.next_state, table.state, np.flatnonzero(target_mask), table.state_count
    )


def find_reward_reaching_states(table: OutcomeTable) -> np.ndarray:
    """Return a mask of the states with a path to a reward that can differ from 0."""
    return find_ancestors(
        table, table.reduce_any_by_state(table.reduce_any_by_row(table.has_reward))
    )


def label_recurrent_classes(chain: OutcomeTable) -> np.ndarray:
    """Return each state's recurrent class label, or −1 if it is transient or has no outcomes."""
    labels = _label_components(chain)
    is_open = np.zeros(chain.state_count, bool)
    leaves_component = labels[chain.state] != labels[chain.next_state]
    is_open[labels[chain.state[leaves_component]]] = True
    return np.where(is_open[labels] | (chain.outcome_counts == 0), -1, labels)


def find_closed_rows(table: OutcomeTable, allowed: np.ndarray) -> np.ndarray:
    """Return the largest subset of the `allowed` rows whose next states all have a row in it."""
    allowed = allowed & (table.outcome_counts > 0)
    row_counts = np.bincount(table.row_state[allowed], minlength=table.state_count)
    removed_states = np.flatnonzero(row_counts == 0)
    if not len(removed_states):
        return allowed
    incoming_rows = table.row[np.argsort(table.next_state, kind="stable")]
    incoming_counts = np.bincount(table.next_state, minlength=table.state_count)
    offsets = incoming_counts.cumsum() - incoming_counts
    while len(removed_states):
        _, index = expand_ranges(offsets[removed_states], incoming_counts[removed_states])
        rows = np.unique(incoming_rows[index])
        rows = rows[allowed[rows]]
        allowed[rows] = False
        states = table.row_state[rows]
        np.subtract.at(row_counts, states, 1)
        removed_states = np.unique(states[row_counts[states] == 0])
    return allowed


def find_zero_reward_closed_rows(table: OutcomeTable) -> np.ndarray:
    """Return a mask of the rows from which some policy receives only rewards of 0 forever."""
    return find_closed_rows(table, ~table.reduce_any_by_row(table.has_reward))


def find_end_components(table: OutcomeTable, allowed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Find the maximal state sets that are closed and strongly connected under `allowed` rows.

    Returns:
      A label for each state, equal for two states only if they are in one end component, and a
      mask of the rows that stay within their component.
    """
    while True:
        allowed = find_closed_rows(table, allowed)
        labels = _label_components(table.select_rows(allowed))
        leaving = allowed & table.reduce_any_by_row(labels[table.state] != labels[table.next_state])
        if not leaving.any():
            return labels, allowed
        allowed = allowed & ~leaving


def find_terminating_rows(table: OutcomeTable) -> np.ndarray:
    """Return the rows after which some policy stops receiving rewards with probability 1."""
    idle_states = table.reduce_any_by_state(find_zero_reward_closed_rows(table))
    allowed = table.outcome_counts > 0
    while True:
        can_terminate = find_ancestors(table.select_rows(allowed), idle_states)
        if can_terminate[table.row_state[allowed]].all():
            return allowed
        allowed = find_closed_rows(table, allowed & can_terminate[table.row_state])


def route_to_targets(table: OutcomeTable, target_mask: np.ndarray) -> np.ndarray:
    """Return, for each state, the first row of a short and likely path to `target_mask`.

    The row is −1 for the targets and for states with no path.
    """
    # The nodes are the states, followed by the rows.
    row_node = table.state_count + np.arange(len(table.row_state))
    node_count = table.state_count + len(row_node)
    shape = node_count, node_count
    outcome_edges = sparse.csr_array(
        (table.probability, (table.next_state, row_node[table.row])), shape
    )
    # An edge costs 1 for the step, plus the negative log probability of the outcome.
    outcome_edges.data = 1 - np.log(outcome_edges.data)
    action_edges = sparse.csr_array((np.ones(len(row_node)), (row_node, table.row_state)), shape)
    _, predecessors, _ = csgraph.dijkstra(
        outcome_edges + action_edges,
        indices=np.flatnonzero(target_mask),
        min_only=True,
        return_predecessors=True,
    )
    return np.maximum(predecessors[: table.state_count] - table.state_count, -1).astype(np.intp)


def _label_components(table: OutcomeTable) -> np.ndarray:
    """Return the label of each state's strongly connected component."""
    edges = table.state, table.next_state
    adjacency = sparse.csr_array((np.ones(len(table.row)), edges), shape=(table.state_count,) * 2)
    return csgraph.connected_components(adjacency, connection="strong")[1]
