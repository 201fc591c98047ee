"""Policy iteration for the entropic risk of an undiscounted return.

The aversion does not decay at discount 1, so a stationary policy is optimal.
"""

from collections.abc import Iterable

import numpy as np

from jaxrisk.envs.tabular import TabularMDP
from jaxrisk.planning import graph
from jaxrisk.planning.bounded_moments import iterate_stages
from jaxrisk.planning.entropic_bounds import back_up_entropic, bound_total_entropic
from jaxrisk.planning.outcome_table import OutcomeTable
from jaxrisk.planning.policy_iteration import NO_ROW, select_first_rows, switch_rows

MAX_ITERATIONS = 256


def optimize_total_entropic(
    mdp: TabularMDP, aversion: float, initial_actions: Iterable[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Run policy iteration from the statewise best of several initial policies.

    A single improvement step cannot escape a value of −∞, nor detect the value of a cycle with no
    reward, so the initial policy matters.

    Args:
      mdp: The model, with discount 1.
      aversion: The entropic risk's aversion parameter.
      initial_actions: Deterministic policies, each with an action for every state.

    Returns:
      A lower bound on each state's entropic risk under the final policy, and its actions.
    """
    table = OutcomeTable.from_mdp(mdp)
    state_count, action_count = mdp.action_mask.shape
    row_offsets = np.arange(state_count) * action_count
    rows, *alternatives = (row_offsets + actions for actions in initial_actions)
    avoids_all_rewards = graph.find_zero_reward_closed_rows(table)
    zero_return_rows = select_first_rows(table, avoids_all_rewards)
    alternatives.append(np.where(zero_return_rows == NO_ROW, rows, zero_return_rows))
    low, high = _bound_policy_risk(mdp, table, rows, aversion)
    for alternative in alternatives:
        if np.array_equal(alternative, rows):
            continue
        alternative_low, _ = _bound_policy_risk(mdp, table, alternative, aversion)
        is_better = alternative_low > high
        if is_better.any():
            rows = np.where(is_better, alternative, rows)
            low, high = _bound_policy_risk(mdp, table, rows, aversion)
    for _ in range(MAX_ITERATIONS):
        backup = back_up_entropic(table, low, aversion)
        q = backup.value - backup.error_bound
        is_better = (q > high[table.row_state]) & (table.outcome_counts > 0)
        if not is_better.any():
            break
        # `switch_rows` requires positive scores, so it receives the ranks of `q`, from 1.
        rank = q.argsort().argsort() + 1
        rows = switch_rows(table, rows, np.where(is_better, rank, 0))
        low, high = _bound_policy_risk(mdp, table, rows, aversion)
    return low, rows % action_count


def _bound_policy_risk(
    mdp: TabularMDP, table: OutcomeTable, rows: np.ndarray, aversion: float
) -> tuple[np.ndarray, np.ndarray]:
    """Bound a policy's risk in each state. Both bounds are −∞ where the lower one is infinite."""
    policy = np.bincount(rows, minlength=mdp.action_mask.size).reshape(1, *mdp.action_mask.shape)
    _, _, moments = next(iterate_stages(mdp, policy)).to_intervals()
    is_finite = np.isfinite(moments.mean + moments.variance)
    chain = table.build_chain(policy).select_rows(is_finite)
    low, high = bound_total_entropic(chain, aversion, moments.mean)
    is_finite &= np.isfinite(low)
    return np.where(is_finite, low, -np.inf), np.where(is_finite, high, -np.inf)
