"""Bounds on the worst case and on the entropic risk of a policy's remaining return.

Both satisfy a Bellman equation, so backward induction bounds them without the return distribution,
and includes outcomes that are too rare to enumerate. Where a state has several decision rules, a
lower bound takes the worst rule and an upper bound takes the best one.
"""

import dataclasses
import functools
import math

import numpy as np

from jaxrisk.envs.discounting import compute_effective_horizon
from jaxrisk.evaluation.decision_process import DecisionProcess
from jaxrisk.planning import graph
from jaxrisk.planning.entropic_bounds import back_up_entropic, bound_total_entropic
from jaxrisk.planning.outcome_table import OutcomeTable

MAX_WORST_CASE_SWEEPS = 256


class RemainderBounds:
    """Bounds on the remainder of `process`. They have shape [states], discounted to time 0."""

    def __init__(self, process: DecisionProcess) -> None:
        self._process = process
        self._discount = process.discount
        self._horizon = process.model.problem.horizon

    def bound_worst_case(self, time: int) -> np.ndarray:
        """Return a lower bound on every possible remainder from `time`."""
        process = self._process
        zeros = np.zeros(process.support.state_count)
        if self._discount**time == 0:
            return zeros
        values = zeros if self._horizon else self._stationary_worst_case
        for step_time in reversed(range(time, self._horizon or process.last_time)):
            values = self._back_up_worst_case(process.build_reachable_table(step_time), values)
        return self._discount**time * values

    def list_truncation_times(
        self, time: int, aversion: float, tolerance: float, max_steps: int
    ) -> list[int]:
        """Return increasing values of `end_time` to try in `bound_entropic`.

        The last one has a truncation error under `tolerance`, if `max_steps` allows it.
        """
        earliest = max(time, self._process.last_time)
        if self._discount == 1:
            return [self._horizon or earliest]
        # At this discount weight, the penalty in `_bound_truncated_entropic` is below `tolerance`.
        weight = math.sqrt(tolerance / (aversion * self._variance_proxy + tolerance))
        problem = self._process.model.problem
        latest = max(time, int(compute_effective_horizon(problem, max(weight, 1e-300) / 2)))
        if self._horizon:
            return [latest]
        times = [earliest]
        # Shorter recursions are tried first, if they cost under a quarter of the full one.
        for step_count in (8, 64, 512, 4096):
            if step_count <= max_steps and 4 * step_count < latest - earliest:
                times.append(earliest + step_count)
        if 0 < latest - earliest <= max_steps:
            times.append(latest)
        return times

    def bound_entropic(
        self, time: int, end_time: int, aversion: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Bound the entropic risk of the remainder from `time`, by induction from `end_time`."""
        low, high = self._bound_truncated_entropic(end_time, aversion)
        for step_time in reversed(range(time, end_time)):
            table = self._process.build_reachable_table(step_time)
            weight = self._discount**step_time
            discounted = dataclasses.replace(
                table, reward=weight * table.reward, noise_variance=weight**2 * table.noise_variance
            )
            lower = back_up_entropic(discounted, low, aversion)
            upper = back_up_entropic(discounted, high, aversion)
            low = _minimize_by_state(table, table.row_state, lower.value - lower.error_bound)
            high = -_minimize_by_state(table, table.row_state, -upper.value - upper.error_bound)
        return low, high

    @functools.cached_property
    def _stationary_worst_case(self) -> np.ndarray:
        """A lower bound under the stationary rules, by value iteration.

        Every iterate is a lower bound, since the initial one is and the backup is monotone.
        """
        table = self._process.build_reachable_table(self._process.last_time)

        def find_states_reaching(outcome_mask: np.ndarray) -> np.ndarray:
            return graph.find_ancestors(
                table, table.reduce_any_by_state(table.reduce_any_by_row(outcome_mask))
            )

        reaches_noise = find_states_reaching(table.noise_variance > 0)
        reaches_loss = find_states_reaching(table.reward < 0)
        min_return = table.reward.min() / (1 - self._discount) if self._discount < 1 else -np.inf
        values = np.where(reaches_noise, -np.inf, np.where(reaches_loss, min_return, 0))
        for _ in range(MAX_WORST_CASE_SWEEPS):
            previous = values
            values = np.maximum(values, self._back_up_worst_case(table, values))
            if np.array_equal(values, previous):
                break
        return values

    @functools.cached_property
    def _variance_proxy(self) -> float:
        """The sub-Gaussian variance proxy of any discounted return, by Hoeffding's lemma."""
        support = self._process.support
        duration = self._process.max_duration
        return_range = np.ptp(np.append(support.reward, 0)) * duration
        return float(return_range**2 / 4 + support.noise_variance.max() * duration)

    def _back_up_worst_case(self, table: OutcomeTable, next_values: np.ndarray) -> np.ndarray:
        reward = np.where(table.noise_variance > 0, -np.inf, table.reward)
        continuation = self._discount * next_values[table.next_state] if self._discount else 0.0
        return _minimize_by_state(table, table.state, reward + continuation)

    def _bound_truncated_entropic(
        self, time: int, aversion: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Bound the entropic risk from `time` without induction. The mean is an upper bound."""
        process = self._process
        remainder = process.get_remainder(time)
        high = remainder.mean + remainder.bias
        is_markov = ~process.is_adaptive(time) & np.isfinite(remainder.variance + remainder.bias)
        if self._discount < 1 or self._horizon:
            penalty = aversion * self._discount ** (2 * time) * self._variance_proxy / 2
            is_random = remainder.variance > 0
            low = remainder.mean - remainder.bias - penalty * is_random
        else:
            chain = process.build_stationary_chain(is_markov)
            low, stationary_high = bound_total_entropic(chain, aversion, high)
            high = np.where(is_markov, stationary_high, high)
        low = np.where(is_markov, low, -np.inf)
        if not self._horizon:
            low = np.maximum(low, self.bound_worst_case(time))
        return low, high


def _minimize_by_state(table: OutcomeTable, states: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the minimum of `values`, grouped by `states`. A state with no outcomes gets 0."""
    minimum = np.where(table.reduce_any_by_state(table.outcome_counts > 0), np.inf, 0)
    np.minimum.at(minimum, states, values)
    return minimum
