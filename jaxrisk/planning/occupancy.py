"""The occupancy measure of a policy: the expected discounted number of visits to every pair."""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import bicgstab, spsolve

from jaxrisk.envs.horizon import KnownModel, strip_horizon
from jaxrisk.planning import graph
from jaxrisk.planning.linear import MAX_DENSE_STATES, MAX_KRYLOV_STEPS
from jaxrisk.planning.outcome_table import OutcomeTable

NEAR_UNIT_DISCOUNT = 1 - 2.0**-36
"""Replaces a discount of 1, so that a policy that never ends has a finite occupancy."""
KRYLOV_TOLERANCE = 1e-14


def compute_occupancy(problem: KnownModel, actions: np.ndarray) -> np.ndarray:
    """Return the occupancy of a deterministic policy, shape [times, states, actions].

    The expected return is its inner product with the expected rewards. For the average reward it
    holds the long-run frequencies. It has no error bound, and without a horizon it omits terminal
    states.

    Args:
      actions: The action in every state, shape [times, states]; times is the horizon, or 1.
    """
    mdp = strip_horizon(problem)
    table = OutcomeTable.from_mdp(mdp)
    policies = actions[..., None] == np.arange(mdp.action_mask.shape[1])
    visits: np.ndarray = np.bincount(mdp.start_state, mdp.start_probability, table.state_count)
    if problem.horizon:
        occupancy = np.empty(policies.shape)
        for time, policy in enumerate(policies):
            occupancy[time] = visits[:, None] * policy
            flows = occupancy[time].ravel()[table.row] * table.probability
            visits = mdp.discount * np.bincount(table.next_state, flows, table.state_count)
        return occupancy
    chain = table.build_chain(policies[0])
    is_visited = graph.find_reachable(chain, np.flatnonzero(visits))
    if mdp.terminal is not None:
        is_visited &= ~mdp.terminal
    discount = mdp.discount
    if discount == 1 and (graph.label_recurrent_classes(chain)[is_visited] >= 0).any():
        discount = NEAR_UNIT_DISCOUNT
    shape = table.state_count, table.state_count
    inflows = sparse.csr_array(
        (discount * chain.probability, (chain.next_state, chain.state)), shape
    )
    matrix = sparse.csr_array(sparse.eye_array(table.state_count) - inflows)
    initial_visits = visits[is_visited]
    visits = np.zeros(table.state_count)
    if is_visited.any():
        visits[is_visited] = _solve_flow(matrix[is_visited][:, is_visited], initial_visits)
    if mdp.average:
        visits /= visits.sum()
    return visits[:, None] * policies


def _solve_flow(matrix: sparse.csr_array, initial_visits: np.ndarray) -> np.ndarray:
    """Solve the flow equations. A Krylov method suits the chains whose LU factors would fill in."""
    if len(initial_visits) > MAX_DENSE_STATES:
        # Spreading the initial guess over all states keeps the method from breaking down.
        guess = np.full(len(initial_visits), initial_visits.sum() / matrix.sum())
        tolerance = KRYLOV_TOLERANCE * np.linalg.norm(guess)
        visits, status = bicgstab(
            matrix, initial_visits, guess, rtol=0, atol=tolerance, maxiter=MAX_KRYLOV_STEPS
        )
        if status == 0:
            return np.maximum(visits, 0)
    return np.maximum(spsolve(matrix.tocsc(), initial_visits), 0)
