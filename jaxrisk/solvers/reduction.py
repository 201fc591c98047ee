"""Restricts a known model to a subset of its actions, and converts policies in both directions."""

import dataclasses

import numpy as np

from jaxrisk.envs.average_reward import with_average_reward
from jaxrisk.envs.horizon import with_horizon
from jaxrisk.envs.labels import Labels
from jaxrisk.envs.model import Model
from jaxrisk.envs.outcomes import from_outcomes
from jaxrisk.planning import graph
from jaxrisk.planning.outcome_table import OutcomeTable
from jaxrisk.policies.adaptive import AdaptivePolicy
from jaxrisk.policies.tabular import TabularPolicy


class Reduction:
    """A model without its excluded actions and unreachable states, which then cannot bias a search.

    Args:
      original: The known model.
      row_mask: The allowed state-action pairs, shape [states · actions]. Only those that are
        reachable from an initial state through allowed pairs are kept.

    Attributes:
      model: The reduced model, whose states and actions are renumbered.
      is_identity: Whether nothing was removed, in which case `model` is `original`.
    """

    def __init__(self, original: Model, row_mask: np.ndarray) -> None:
        self._original = original
        mdp = original.mdp
        table = OutcomeTable.from_mdp(mdp).select_rows(row_mask)
        is_reachable = graph.find_reachable(table, OutcomeTable.from_start(mdp).next_state)
        action_mask = row_mask.reshape(mdp.action_mask.shape) & is_reachable[:, None]
        self.is_identity = np.array_equal(action_mask, mdp.action_mask)
        if self.is_identity:
            self._kept_states = np.arange(action_mask.shape[0])
            self._kept_actions = np.arange(action_mask.shape[1])
            self.model = original
        else:
            self._kept_states = np.flatnonzero(action_mask.any(axis=1))
            self._kept_actions = np.flatnonzero(action_mask.any(axis=0))
            self.model = self._build_model(table.select_rows(action_mask.ravel()))

    def restrict_probabilities(self, probabilities: np.ndarray) -> np.ndarray | None:
        """Return a policy's probabilities in `model`, or None if it takes a removed action."""
        by_time = probabilities.reshape(-1, *self._original.action_mask.shape)
        restricted = by_time[:, self._kept_states][..., self._kept_actions] * self.model.action_mask
        if not np.allclose(restricted.sum(axis=-1), 1):
            return None
        return restricted.reshape(-1, len(self._kept_actions))

    def lift_policy(
        self, policy: TabularPolicy | AdaptivePolicy, fallback_probabilities: np.ndarray
    ) -> TabularPolicy | AdaptivePolicy:
        """Convert a policy of `model` to a policy of the original model.

        Args:
          policy: The policy of the reduced model.
          fallback_probabilities: A policy of the original model that applies in the removed
            states, shape [times · states, actions].
        """
        if self.is_identity:
            return policy
        state_count, action_count = self._original.action_mask.shape
        fallback = fallback_probabilities.reshape(-1, state_count, action_count)
        rows = np.zeros((len(policy.probabilities), action_count))
        rows[:, self._kept_actions] = policy.probabilities
        if isinstance(policy, TabularPolicy):
            lifted = fallback.take(range(policy.time_count), axis=0, mode="clip")
            lifted[:, self._kept_states] = rows.reshape(policy.time_count, -1, action_count)
            probabilities = lifted.reshape(-1, action_count)
            return TabularPolicy.from_probabilities(self._original, probabilities)

        # The fallback's rows are appended to the policy's, and the removed states index them.
        component_count, time_count, _, level_count = policy.row_indices.shape
        dtype = np.min_scalar_type(len(rows) + state_count)
        row_indices = np.empty((component_count, time_count, state_count, level_count), dtype)
        row_indices[:] = len(rows) + np.arange(state_count)[:, None]
        row_indices[:, :, self._kept_states] = policy.row_indices
        discounted_values = np.zeros((len(policy.discounted_values), state_count))
        discounted_values[:, self._kept_states] = policy.discounted_values
        return dataclasses.replace(
            policy,
            row_indices=row_indices,
            probabilities=np.vstack([rows, fallback[0]]),
            discounted_values=discounted_values,
            labels=self._original.labels.to_tuples(),
        )

    def _build_model(self, table: OutcomeTable) -> Model:
        mdp = self._original.mdp
        state_names, action_names = self._original.labels
        labels = Labels(
            [state_names[index] for index in self._kept_states.tolist()],
            [action_names[index] for index in self._kept_actions.tolist()],
        )
        start_probabilities = np.bincount(mdp.start_state, mdp.start_probability, table.state_count)
        problem = from_outcomes(
            self._kept_states.searchsorted(table.state),
            self._kept_actions.searchsorted(table.row % len(action_names)),
            self._kept_states.searchsorted(table.next_state),
            table.probability,
            table.reward,
            reward_noise=np.sqrt(table.noise_variance),
            discount=mdp.discount,
            start=start_probabilities[self._kept_states],
            labels=labels,
        )
        horizon = self._original.problem.horizon
        if horizon:
            return Model(with_horizon(problem, horizon), labels)
        return Model(with_average_reward(problem) if mdp.average else problem, labels)
