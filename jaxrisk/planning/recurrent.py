"""Long-run averages over a Markov chain, with checked bounds on their errors.

This runs on the host. `average_reward.py` has the differentiable form, which has no bounds.
"""

import dataclasses
import functools

import numpy as np

from jaxrisk.planning import graph
from jaxrisk.planning.compensated import EPSILON
from jaxrisk.planning.linear import UNDISCOUNTED, LinearSystem
from jaxrisk.planning.outcome_table import OutcomeTable

ANCHOR_SEARCH_STEPS = 128


class RecurrentStructure:
    """Long-run averages (gains) over `chain`, by the renewal-reward theorem.

    Each recurrent class has one anchor state, and a cycle runs between two visits to it. The gain
    is the expected reward of a cycle divided by its expected length.
    """

    def __init__(self, chain: OutcomeTable) -> None:
        self._chain = chain
        self.labels = graph.label_recurrent_classes(chain)
        """Each state's recurrent class, or −1 if it is transient or has no outcomes."""
        self._is_recurrent = self.labels >= 0
        self.anchor = _find_anchors(chain, self.labels)
        """For a recurrent state, a frequently visited state of its class."""
        recurrent = chain.select_rows(self._is_recurrent)
        # Returning to an anchor leads to an extra absorbing state.
        ends_cycle = recurrent.next_state == self.anchor[recurrent.state]
        cycles = dataclasses.replace(
            recurrent,
            state_count=chain.state_count + 1,
            row_state=np.arange(chain.state_count + 1),
            next_state=np.where(ends_cycle, chain.state_count, recurrent.next_state),
        )
        self._cycle_system = LinearSystem(cycles, UNDISCOUNTED)
        self._cycle_length, self._cycle_length_error = self._sum_over_cycle(np.ones(len(chain.row)))

    @np.errstate(divide="ignore", invalid="ignore")
    def compute_class_gain(self, reward: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the long-run average of `reward` from each recurrent state, and its error."""
        total, total_error = self._sum_over_cycle(reward)
        gain = np.where(self._is_recurrent, total / self._cycle_length, 0)
        min_length = np.maximum(self._cycle_length - self._cycle_length_error, 1)
        error = (total_error + np.abs(gain) * self._cycle_length_error) / min_length
        error = np.where(np.isnan(error), np.inf, error + 2 * EPSILON * np.abs(gain))
        return np.nan_to_num(gain), np.where(self._is_recurrent, error, 0)

    def compute_gain(self, reward: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the long-run average of `reward` from every state, and its error."""
        gain, error = self.compute_class_gain(reward)
        transient = self._transient_system.chain
        values, residual = self._transient_system.solve(gain[transient.next_state])
        cost = np.abs(residual.mean) + residual.error_bound
        cost += transient.compute_expectation(error[transient.next_state])
        return gain + values.high, error + self._transient_system.bound_total(cost)

    @functools.cached_property
    def _transient_system(self) -> LinearSystem:
        return LinearSystem(self._chain.select_rows(~self._is_recurrent), UNDISCOUNTED)

    def _sum_over_cycle(self, reward: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values, residual = self._cycle_system.solve(reward[self._is_recurrent[self._chain.state]])
        return values.high[self.anchor], self._cycle_system.bound_error(residual)[self.anchor]


def _find_anchors(chain: OutcomeTable, labels: np.ndarray) -> np.ndarray:
    """Return, for each recurrent state, an estimate of the most visited state of its class.

    A rarely visited anchor would make the linear system for the cycles ill-conditioned.
    """
    mass = (labels >= 0).astype(float)
    for _ in range(ANCHOR_SEARCH_STEPS):
        inflow = np.bincount(chain.next_state, chain.probability * mass[chain.state], len(mass))
        mass = (mass + inflow) / 2  # Averaging makes the power iteration converge if periodic.
    order = np.argsort(mass, kind="stable")
    max_rank = np.zeros(chain.state_count + 1, np.intp)  # The last entry is for the label −1.
    np.maximum.at(max_rank, labels[order], np.arange(len(order)))
    return order[max_rank[labels]]
