"""Selects the state-action pairs of a known model that a search should consider."""

import functools
import itertools
from collections.abc import Iterable

import numpy as np

from jaxrisk.core.errors import InputError
from jaxrisk.envs.model import Model
from jaxrisk.planning import graph
from jaxrisk.planning.bounded_moments import compute_state_values_by_time
from jaxrisk.planning.optimum import NO_POLICY_TERMINATES_MESSAGE
from jaxrisk.planning.outcome_table import OutcomeTable

PENALTY_RATIO = 1e4
"""A reward is a penalty if it is below −PENALTY_RATIO times any other mean absolute reward."""
ACTION_MASKING_REWARD = -1e9
"""A penalty at or below this reward removes its action, even if no other policy is feasible."""


class ActionFilter:
    """Builds masks over the state-action pairs ("rows") of a known model.

    Every mask has shape [states · actions] and is closed: a policy that begins in an initial state
    never needs a row outside it.

    Args:
      model: The known model.
      optimal_probabilities: The risk-neutral optimum, shape [times · states, actions], or None if
        the mean is unbounded.
    """

    def __init__(self, model: Model, optimal_probabilities: np.ndarray | None) -> None:
        problem = model.problem
        self._problem = problem
        self._table = OutcomeTable.from_mdp(model.mdp)
        self._start_states = OutcomeTable.from_start(model.mdp).next_state
        self._is_total_reward = problem.discount == 1 and not (problem.horizon or problem.average)
        self._available_rows = model.action_mask.ravel()
        self._optimal_probabilities = optimal_probabilities
        self._optimal_rows: np.ndarray | None = None
        if optimal_probabilities is not None:
            by_time = optimal_probabilities.reshape(-1, len(self._available_rows))
            self._optimal_rows = by_time.max(axis=0) > 0

    def exclude_penalties(
        self, reference_values: Iterable[float], max_penalty_reward: float = 0.0
    ) -> np.ndarray:
        """Return the rows that avoid non-terminating states and every avoidable penalty.

        A penalty is relative to the scale of the remaining rewards. That scale starts from the
        optimum's rewards, and increases until it covers every reward that is still reachable.

        Args:
          reference_values: Other values in the rewards' units, which the scale must also cover.
          max_penalty_reward: A reward above this value is never a penalty.

        Raises:
          InputError: If the return is undiscounted and no policy terminates.
        """
        table = self._table
        magnitudes = table.compute_expectation(np.abs(table.reward) + np.sqrt(table.noise_variance))
        if self._optimal_rows is None:
            scale = table.compute_expectation(np.maximum(table.reward, 0)).max()
        else:
            scale = magnitudes[self._find_reachable_rows(self._optimal_rows)].max()
        scale = max([scale, *map(abs, reference_values)])
        while True:
            threshold = PENALTY_RATIO * scale
            is_penalty = (table.reward < -threshold) & (table.reward <= max_penalty_reward)
            rows = self._available_rows
            if is_penalty.any():
                # A penalty that is rare, or is compensated later, has a small regret and is kept.
                penalty_free_rows = graph.find_closed_rows(
                    table, ~table.reduce_any_by_row(is_penalty)
                )
                rows = rows & (penalty_free_rows | (self._regret <= threshold))
            closed_rows = self._find_closed_subset(rows)
            if closed_rows is None:
                if not is_penalty.any():
                    raise InputError(NO_POLICY_TERMINATES_MESSAGE)
                # Some penalty is unavoidable, so the smallest one becomes an ordinary reward.
                scale = -table.reward[is_penalty].max()
                continue
            max_magnitude = magnitudes[self._find_reachable_rows(closed_rows)].max()
            if max_magnitude <= scale:
                return closed_rows
            scale = max_magnitude

    def exclude_exits(self, rows: np.ndarray, in_all_states: bool) -> np.ndarray:
        """Remove from `rows` the actions that leave an end component, which are called exits.

        An end component is a set of states that some policy never leaves. A softmax policy assigns
        every action positive probability, so it remains in one only if the exits are removed.

        Args:
          rows: A closed mask.
          in_all_states: Whether to remove every end component's exits. Otherwise they are removed
            only in states that are recurrent under the optimal policy and, for an undiscounted
            return, only where they would keep the return from converging.
        """
        table = self._table.select_rows(rows)
        if self._problem.average:
            _, internal_rows = graph.find_end_components(table, rows)
            should_remove_exits = np.ones(table.state_count, bool)
        elif self._is_total_reward:
            internal_rows = graph.find_zero_reward_closed_rows(table)
            chain = table.build_chain(rows)
            classes = graph.label_recurrent_classes(chain)
            rewarded_classes = classes[chain.state[chain.has_reward]]
            should_remove_exits = (classes >= 0) & np.isin(classes, rewarded_classes)
        else:
            return rows
        if self._optimal_rows is not None:
            optimal_chain = self._table.build_chain(self._optimal_rows)
            should_remove_exits &= graph.label_recurrent_classes(optimal_chain) >= 0
        should_remove_exits = (should_remove_exits | in_all_states) & table.reduce_any_by_state(
            internal_rows
        )
        return rows & (internal_rows | ~should_remove_exits[table.row_state])

    def list_riskless_masks(self) -> list[np.ndarray]:
        """Return two masks: deterministic reward and successor, and deterministic reward alone.

        A mask is omitted if it has no closed subset that covers the initial states.
        """
        table = self._table
        row_start = table.row.searchsorted(table.row)
        has_random_reward = (table.reward != table.reward[row_start]) | (table.noise_variance > 0)
        # All states from which no reward is reachable count as one successor.
        reaches_reward = graph.find_reward_reaching_states(table)
        successor = np.where(reaches_reward[table.next_state], table.next_state, -1)
        has_random_successor = successor != successor[row_start]
        masks = [
            self._find_closed_subset(self._available_rows & ~table.reduce_any_by_row(is_random))
            for is_random in (has_random_reward | has_random_successor, has_random_reward)
        ]
        return [mask for mask in masks if mask is not None]

    def _find_closed_subset(self, rows: np.ndarray) -> np.ndarray | None:
        """Return the `rows` that a policy never has to leave; None if an initial state has none."""
        rows = graph.find_closed_rows(self._table, rows)
        if self._is_total_reward:
            rows = graph.find_terminating_rows(self._table.select_rows(rows))
        return rows if self._table.reduce_any_by_state(rows)[self._start_states].all() else None

    def _find_reachable_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return those of `rows` that a policy which takes only `rows` can reach."""
        is_reachable = graph.find_reachable(self._table.select_rows(rows), self._start_states)
        return rows & is_reachable[self._table.row_state]

    @functools.cached_property
    def _regret(self) -> np.ndarray:
        """The optimal state value minus the optimal action value of every row, minimized over time.

        Without an optimum, or for the average reward, it is the negated expected reward.
        """
        table = self._table
        probabilities = self._optimal_probabilities
        if probabilities is None or self._problem.average:
            return -table.compute_expectation(table.reward)
        by_time = probabilities.reshape(-1, table.state_count, probabilities.shape[-1])
        stage_values = list(compute_state_values_by_time(self._problem, by_time))
        if len(stage_values) == 1:
            stage_values.append(stage_values[0])  # A stationary stage is followed by itself.
        regret = np.full(len(table.row_state), np.inf)
        for values, next_values in itertools.pairwise(stage_values):
            targets = table.reward + self._problem.discount * next_values[table.next_state]
            regret = np.minimum(
                regret, values[table.row_state] - table.compute_expectation(targets)
            )
        return regret
