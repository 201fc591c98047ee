"""A trained Markov policy, stored as a table of action probabilities."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import numpy as np
from jaxtyping import Bool, Float

from jaxrisk.core.csv_writer import write_csv
from jaxrisk.core.struct import callable_pytree_dataclass, static_field
from jaxrisk.core.types import Numeric
from jaxrisk.envs.labels import Labels
from jaxrisk.envs.model import Model
from jaxrisk.envs.protocol import Problem
from jaxrisk.policies.lookup import LookupPolicy

LATER_TIME_LABEL = "later"
"""In policy.csv, the time of the rows that apply after all the numbered time steps."""


@callable_pytree_dataclass
class TabularPolicy(LookupPolicy):
    """The probability of every action in every state, which may also depend on the time step.

    Create one with `from_probabilities`. Call it as `policy(state, key, time=0)` to sample an
    action index, and write it to a .csv file with `save`.

    Attributes:
      probabilities: π(a|s, t), shape [times * states, actions], with state s at time t in row
        t * states + s. The rows of the last time also apply at all later times.
      saved_pair_mask: The state-action pairs that have a row in the saved file, shape
        [states, actions]: all available pairs, except the single action of a terminal state.
      labels: The names of the states and actions, in the order of their indices.
      horizon: The model's horizon, or None if it has none.
    """

    probabilities: Float[np.ndarray, "times*states actions"]
    saved_pair_mask: Bool[np.ndarray, "states actions"]
    labels: Labels = static_field()
    horizon: int | None = static_field()

    suffix = ".csv"
    observes_return = False

    @classmethod
    def from_probabilities(
        cls, model: Model | Problem, probabilities: Float[np.ndarray, "times*states actions"]
    ) -> Self:
        """Create a policy for `model` from a table of action probabilities.

        Args:
          model: A tabular model or problem, which provides the labels and the horizon.
          probabilities: Shape [states, actions], or [times * states, actions] for a policy that
            depends on the time step. The values are not validated.

        Returns:
          The policy. If `model` has a horizon, the table is truncated to that many time steps, or
          extended by repeating the last one.

        Raises:
          InputError: If `model` is neither a model nor a problem.
        """
        model = Model.from_problem(model)
        action_mask = model.action_mask
        horizon = model.problem.horizon
        is_trivial_state = model.terminal_mask & (action_mask.sum(axis=1) == 1)
        saved_pair_mask = action_mask & ~is_trivial_state[:, None]
        policy = cls(probabilities, saved_pair_mask, model.labels.to_tuples(), horizon)
        if horizon in (None, policy.time_count):
            return policy
        by_time = np.reshape(probabilities, (-1, *action_mask.shape))
        by_time = by_time.take(range(horizon), axis=0, mode="clip")
        return dataclasses.replace(policy, probabilities=by_time.reshape(-1, action_mask.shape[1]))

    @property
    def time_count(self) -> int:
        """The number of time steps in `probabilities`; 1 for a stationary policy."""
        return len(self.probabilities) // len(self.saved_pair_mask)

    @property
    def is_time_dependent(self) -> bool:
        """Whether the policy has a horizon or several time steps, and so a `time` column."""
        return bool(self.horizon) or self.time_count > 1

    def iterate_rows(self) -> Iterator[tuple]:
        """Iterate over the rows of the saved file.

        Yields:
          (state label, action label, probability) for every pair in `saved_pair_mask`, preceded by
          a time label if `is_time_dependent`.
        """
        states, actions = self.labels
        time_labels = build_time_labels(self.time_count, self.horizon)
        by_time = np.reshape(self.probabilities, (-1, *self.saved_pair_mask.shape))
        for time_label, probabilities in zip(time_labels, by_time, strict=True):
            for state, action in np.argwhere(self.saved_pair_mask):
                row = (states[state], actions[action], float(probabilities[state, action]))
                yield (time_label, *row) if self.is_time_dependent else row

    def get_row_index(self, state: Numeric, time: Numeric, earned: Numeric) -> Numeric:
        """Return the index of the row of `probabilities` that applies.

        Args:
          state: State indices.
          time: Steps since the start of the episode, as a NumPy or JAX value.
          earned: Unused.

        Returns:
          Row indices, with the broadcast shape of `state` and `time`.
        """
        return state + time.clip(max=self.time_count - 1) * len(self.saved_pair_mask)

    def _write_file(self, path: Path) -> None:
        header = ["state", "action", "probability"]
        if self.is_time_dependent:
            header.insert(0, "time")
        write_csv(path, header, self.iterate_rows())

    def __repr__(self) -> str:
        states, actions = self.labels
        return f"TabularPolicy({len(states)} states, {len(actions)} actions)"


def build_time_labels(time_count: int, horizon: int | None) -> list[str]:
    """Return the labels of the `time` column. Without a horizon, the last one is "later"."""
    labels = [str(time) for time in range(time_count)]
    if not horizon:
        labels[-1] = LATER_TIME_LABEL
    return labels
