"""The names of a model's states and actions."""

from collections.abc import Sequence
from typing import NamedTuple


class Labels(NamedTuple):
    """The names of a model's states and actions.

    Attributes:
      states: The name of every state, in index order.
      actions: The name of every action, in index order.
    """

    states: Sequence[str]
    actions: Sequence[str]

    @classmethod
    def from_counts(cls, state_count: int, action_count: int) -> "Labels":
        """Create labels that name states and actions by their indices: "0", "1" and so on.

        Args:
          state_count: The number of states.
          action_count: The number of actions.
        """
        return cls(
            [str(index) for index in range(state_count)],
            [str(index) for index in range(action_count)],
        )

    def to_tuples(self) -> "Labels":
        """Return a copy that holds tuples, and so is hashable, as a static pytree field must be."""
        return Labels(tuple(self.states), tuple(self.actions))
