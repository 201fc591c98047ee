"""A model's outcomes as NumPy arrays, and the Bellman residual with a bound on its rounding."""

import dataclasses
import functools
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from jaxrisk.envs.tabular import TabularMDP
from jaxrisk.planning.compensated import (
    EPSILON,
    CompensatedFloat,
    add_exactly,
    bound_relative_rounding,
)

UNDERFLOW_ERROR = 1e-300
"""Bounds the absolute error of the operations in one row that underflow."""


class Residual(NamedTuple):
    """The result of `OutcomeTable.compute_residual`."""

    td_error: np.ndarray
    """δ = r + γ v(s′) − v(s) for each outcome, with the reward r, discount γ and state values v."""
    td_rounding: np.ndarray
    """Bounds the component of the rounding error of δ that is not proportional to δ."""
    mean: np.ndarray
    """E δ for each row."""
    error_bound: np.ndarray
    """Bounds the error of `mean`, including the rounding of the stored probabilities."""


@dataclasses.dataclass(frozen=True)
class OutcomeTable:
    """Rows of outcomes. A row is a state-action pair of an MDP, or a state of a Markov chain.

    An outcome is one possible transition: a next state, its probability, and its reward's mean and
    noise variance. A state whose rows have no outcomes is absorbing and has the value 0.
    """

    state_count: int
    row_state: np.ndarray
    """The source state of each row."""
    row: np.ndarray
    """The row of each outcome. The remaining arrays also have one entry for each outcome."""
    next_state: np.ndarray
    probability: np.ndarray
    reward: np.ndarray
    noise_variance: np.ndarray

    @classmethod
    def from_mdp(cls, mdp: TabularMDP) -> Self:
        """Return the table with one row for each pair, at index state · action_count + action."""
        state_count, action_count = mdp.action_mask.shape
        noise = np.zeros(len(mdp.pair)) if mdp.reward_noise is None else mdp.reward_noise
        table = cls(
            state_count,
            row_state=np.arange(state_count * action_count) // action_count,
            row=np.asarray(mdp.pair, np.intp),
            next_state=np.asarray(mdp.next_state, np.intp),
            probability=np.asarray(mdp.probability, np.float64),
            reward=np.asarray(mdp.reward, np.float64),
            noise_variance=np.asarray(noise, np.float64) ** 2,
        )
        return table.select_outcomes(table.probability > 0)

    @classmethod
    def from_start(cls, mdp: TabularMDP) -> Self:
        """Return a single row whose outcomes are the start distribution, with no reward."""
        is_possible = np.asarray(mdp.start_probability) > 0
        zeros = np.zeros(is_possible.sum())
        return cls(
            1,
            row_state=np.zeros(1, np.intp),
            row=zeros.astype(np.intp),
            next_state=np.asarray(mdp.start_state, np.intp)[is_possible],
            probability=np.asarray(mdp.start_probability, np.float64)[is_possible],
            reward=zeros,
            noise_variance=zeros,
        )

    @functools.cached_property
    def state(self) -> np.ndarray:
        """The source state of each outcome."""
        return self.row_state[self.row]

    @functools.cached_property
    def outcome_counts(self) -> np.ndarray:
        """The number of outcomes in each row."""
        return np.bincount(self.row, minlength=len(self.row_state))

    @functools.cached_property
    def relative_error_bound(self) -> np.ndarray:
        """Bounds the relative error of `compute_expectation` on nonnegative terms, for each row."""
        return bound_relative_rounding(self.outcome_counts)

    @property
    def has_reward(self) -> np.ndarray:
        """Whether each outcome's reward can differ from 0."""
        return (self.reward != 0) | (self.noise_variance > 0)

    def compute_expectation(self, outcome_values: ArrayLike) -> np.ndarray:
        """Return the expectation of `outcome_values` in each row."""
        total = np.bincount(self.row, self.probability * outcome_values, len(self.row_state))
        return total.astype(np.float64, copy=False)

    def compute_mean_square(self, deviation: np.ndarray) -> np.ndarray:
        """Return E (deviation + reward noise)² for each outcome."""
        return deviation**2 + self.noise_variance

    def reduce_any_by_row(self, outcome_mask: np.ndarray) -> np.ndarray:
        """Return whether each row has an outcome in `outcome_mask`."""
        return np.bincount(self.row[outcome_mask], minlength=len(self.row_state)) > 0

    def reduce_any_by_state(self, row_mask: np.ndarray) -> np.ndarray:
        """Return whether each state has a row in `row_mask`."""
        return np.bincount(self.row_state[row_mask], minlength=self.state_count) > 0

    def select_outcomes(self, outcome_mask: np.ndarray) -> Self:
        """Return the table with only the outcomes in `outcome_mask`. Row indices do not change."""
        if outcome_mask.all():
            return self
        index = np.flatnonzero(outcome_mask)
        names = "row", "next_state", "probability", "reward", "noise_variance"
        return dataclasses.replace(self, **{name: getattr(self, name)[index] for name in names})

    def select_rows(self, row_mask: np.ndarray) -> Self:
        """Return the table in which the rows outside `row_mask` have no outcomes."""
        return self.select_outcomes(row_mask[self.row])

    def build_chain(self, row_probabilities: np.ndarray) -> Self:
        """Return the Markov chain of a policy that selects rows with `row_probabilities`."""
        weights = np.ravel(row_probabilities)
        support = self.select_rows(weights > 0)
        # A product that underflows must still mark its transition as possible.
        probability = np.maximum(weights[support.row] * support.probability, np.finfo(float).tiny)
        return dataclasses.replace(
            support,
            row_state=np.arange(self.state_count),
            row=support.state,
            probability=probability,
        )

    def compute_residual(
        self,
        reward: np.ndarray,
        discount: CompensatedFloat,
        values: CompensatedFloat,
        next_values: CompensatedFloat,
    ) -> Residual:
        """Compute E[r + γ next_values(s′) − values(s)] for each row.

        The rounding error is proportional to the TD errors, and not to the values. A large
        common offset or a probability near 1 therefore costs no accuracy.

        Args:
          reward: r, shape [outcomes].
          discount: γ, a scalar.
          values: The values of the source states, shape [states].
          next_values: The values of the next states, shape [states].
        """
        discounted = next_values.multiply(discount)
        difference = add_exactly(discounted.high[self.next_state], -values.high[self.state])
        small_terms = difference.low + discounted.low[self.next_state] - values.low[self.state]
        td_error = (difference.high + reward) + small_terms
        next_magnitude = np.abs(discounted.low) + np.abs(next_values.low)
        if discount.low:
            next_magnitude += EPSILON * np.abs(next_values.high)
        magnitude = np.abs(difference.low) + next_magnitude[self.next_state]
        # The 4 is a safety factor for the several operations on the low-order terms.
        td_rounding = 4 * EPSILON * (magnitude + np.abs(values.low)[self.state])
        rounding = self.relative_error_bound * self.compute_expectation(np.abs(td_error))
        rounding += self.compute_expectation(td_rounding) + UNDERFLOW_ERROR * (
            self.outcome_counts > 0
        )
        return Residual(td_error, td_rounding, self.compute_expectation(td_error), rounding)
