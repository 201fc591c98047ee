"""`TransitionLog`: observed transitions, whose probabilities are unknown."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from jaxrisk.envs.model import Model

MIN_PAIR_ROWS = 30
"""A state-action pair with fewer rows is thinly observed."""


class LogRows(NamedTuple):
    """Transitions, along a leading axis.

    Attributes:
      pair: `state * action_count + action`.
      next_state: The index of the resulting state.
      signals: The reward, followed by the costs, shape [rows, 1 + costs].
    """

    pair: np.ndarray
    next_state: np.ndarray
    signals: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class TransitionLog:
    """Logged transitions, as `jaxrisk.from_log` returns them.

    `solve`, `distribution`, `evaluate_costs` and `load_policy` take it in place of a model.

    Attributes:
      rows: The transitions from nonterminal states.
      is_terminal: Whether each state ends an episode, shape [states].
      template: A model with the log's labels, available actions, costs, criterion and initial
        state. Its probabilities are placeholders.
      ignored_columns: The headings that were not recognized.
    """

    rows: LogRows
    is_terminal: np.ndarray
    template: Model
    ignored_columns: tuple[str, ...] = ()

    not_a_problem_reason = (
        "a log has no known probabilities, so only solve, distribution, evaluate_costs and "
        "load_policy take one; the commands are solve, evaluate and export"
    )

    @functools.cached_property
    def counts(self) -> np.ndarray:
        """The number of rows of every pair, shape [states, actions]."""
        mask = self.template.action_mask
        return np.bincount(self.rows.pair, minlength=mask.size).reshape(mask.shape)

    @property
    def must_terminate(self) -> bool:
        """Whether the return is an undiscounted sum without a horizon."""
        problem = self.template.problem
        return problem.discount == 1 and not (problem.horizon or problem.average)

    def list_thin_pairs(self) -> list[tuple[str, str, int]]:
        """Return (state, action, row count) for the pairs with 1 to 29 rows, the rarest first."""
        states, actions = self.template.labels
        pairs = np.argwhere((self.counts > 0) & (self.counts < MIN_PAIR_ROWS))
        entries = [(states[s], actions[a], int(self.counts[s, a])) for s, a in pairs]
        return sorted(entries, key=lambda entry: entry[-1])

    def list_unobserved_states(self) -> list[str]:
        """Return the states that have no rows and are not marked as terminal."""
        indices = np.flatnonzero(~self.counts.any(axis=1) & ~self.is_terminal)
        return [self.template.labels.states[index] for index in indices.tolist()]

    def __repr__(self) -> str:
        return f"TransitionLog({len(self.rows.pair):,} rows, {len(self.counts):,} states)"


def get_structure(model: object) -> Model:
    """Return a `Model` with the states, actions and criterion of a model, a problem or a log."""
    return model.template if isinstance(model, TransitionLog) else Model.from_problem(model)
