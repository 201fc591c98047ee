"""Exact forward enumeration of the paths of a known model.

Paths that have the same state and accumulated return are merged, and interval arithmetic tracks the
rounding of the returns. The enumeration stops when all paths have ended, or when the distinct
(state, return) pairs become too many. The unfinished paths are the *frontier*.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from jaxrisk.core.errors import InputError
from jaxrisk.evaluation.decision_process import DecisionProcess, expand_outcomes
from jaxrisk.planning.compensated import EPSILON
from jaxrisk.planning.evaluation import NON_TERMINATION_MESSAGE

NEGLIGIBLE_WEIGHT = 1e-30
"""The enumeration is complete at the time t when the frontier's *weight*, its probability times
`discount ** (2 * t)`, falls to this value."""
STEP_OVERHEAD = 1000
"""The fixed cost of one step, in expanded outcomes (transitions of the model)."""
DECAY_CHECK_INTERVAL = 128
"""The number of steps over which `DecayMonitor` measures a rate."""
MAX_STEP_FRACTION = 0.2
"""The fraction of the work limit that one step may take."""


class Paths(NamedTuple):
    """Sets of paths that have the same state and, up to rounding, the same accumulated return."""

    state: np.ndarray
    low: np.ndarray
    high: np.ndarray
    """The accumulated discounted return of every path in a set is between `low` and `high`."""
    mass: np.ndarray
    """The total probability of each set."""

    @property
    def accumulated_return(self) -> np.ndarray:
        return (self.low + self.high) / 2

    def round_returns(self) -> np.ndarray:
        """Return a number with few decimal digits in each interval, so that 0.1 + 0.2 gives 0.3."""
        midpoint = self.accumulated_return
        # 10²² is the largest power of 10 that is exact in float64, and 1e-300 avoids log10(0).
        digits = np.clip(-np.floor(np.log10(self.high - self.low + 1e-300)), -22, 22)
        factor = 10 ** np.abs(digits)
        fractional = (midpoint * factor).round() / factor
        rounded = np.where(digits > 0, fractional, (midpoint / factor).round() * factor)
        return np.where((self.low <= 0) & (self.high >= 0), 0, rounded.clip(self.low, self.high))

    def select(self, index: np.ndarray) -> "Paths":
        return Paths(*(column[index] for column in self))


class Enumeration(NamedTuple):
    """The result of `enumerate_paths`."""

    finished: Paths
    """The paths whose total return is known, in ascending order of that return."""
    frontier: Paths
    """The other paths, at `time`."""
    time: int
    is_complete: bool
    """Whether the frontier's weight is negligible."""


class DecayMonitor:
    """Detects a positive quantity that decays too slowly to reach its target within the budget."""

    def __init__(self) -> None:
        self._previous_value = math.inf

    def has_stalled(
        self, time: int, value: float, steps_left: float, required_factor: float
    ) -> bool:
        """Return whether `value` would, at its recent rate, fall by less than `required_factor`."""
        if time % DECAY_CHECK_INTERVAL:
            return False
        rate = math.log(self._previous_value / value) / DECAY_CHECK_INTERVAL
        self._previous_value = value
        return rate * steps_left < math.log(required_factor)


def enumerate_paths(process: DecisionProcess, max_work: float) -> Enumeration:
    """Advance all paths until they end, reach reward noise, or exceed `max_work` outcomes.

    Raises:
      InputError: If a path reaches a state from which nonzero rewards may continue forever.
    """
    zeros = np.zeros(len(process.start.row))
    paths = Paths(process.start.next_state, zeros, zeros, process.start.probability)
    finished_by_time = []
    monitor = DecayMonitor()
    work_left = max_work
    for time in itertools.count():
        mean, bias, variance = (column[paths.state] for column in process.get_remainder(time))
        if np.isinf(variance).any():
            raise InputError(f"under this policy {NON_TERMINATION_MESSAGE}")
        radius = bias + np.sqrt(variance)
        # The remainder may be constant if `radius` is within a safety factor of rounding error.
        is_known = radius <= 8 * EPSILON * np.abs(mean) + 1e-100
        is_known[is_known] = process.is_deterministic(time, paths.state[is_known])
        finished = _add_reward(paths.select(is_known), mean[is_known], radius[is_known])
        finished_by_time.append(finished)
        paths = paths.select(~is_known)
        weight = paths.mass.sum() * process.discount ** (2 * time)
        is_complete = weight <= NEGLIGIBLE_WEIGHT
        if is_complete:
            break
        steps_left = work_left / (STEP_OVERHEAD + len(paths.state))
        is_stationary = time > process.last_time and not process.model.problem.horizon
        required_factor = weight / NEGLIGIBLE_WEIGHT
        if is_stationary and monitor.has_stalled(time, weight, steps_left, required_factor):
            break
        max_outcomes = min(work_left, MAX_STEP_FRACTION * max_work)
        next_paths = _advance_paths(process, paths, time, max_outcomes)
        if next_paths is None:
            break
        work_left -= len(next_paths.state) + STEP_OVERHEAD
        paths = _merge_equal_paths(next_paths)
    finished = Paths(*map(np.concatenate, zip(*finished_by_time, strict=True)))
    finished = _merge_equal_paths(finished._replace(state=np.zeros_like(finished.state)))
    return Enumeration(finished, paths, time, is_complete)


def enumerate_expected_cost(
    process: DecisionProcess, name: str, max_work: float
) -> tuple[float, float] | None:
    """Return the mean of the cost `name` and its error bound, or None beyond `max_work`."""
    mdp = process.model.mdp
    expected_cost, magnitude = (
        np.bincount(mdp.pair, mdp.probability * cost, mdp.action_mask.size)
        for cost in (mdp.costs[name], abs(mdp.costs[name]))
    )
    zeros = np.zeros(len(process.start.row))
    paths = Paths(process.start.next_state, zeros, zeros, process.start.probability)
    total = total_magnitude = work = 0.0
    for time in itertools.count():
        paths = paths.select(~process.model.terminal_mask[paths.state])
        weight = process.discount**time
        if time == process.model.problem.horizon or not (len(paths.state) and weight):
            break
        rows = process.get_policy_rows(paths.state, time, paths.accumulated_return)
        path, pair, probability = process.expand_actions(paths.state, rows)
        total += weight * (paths.mass[path] * probability) @ expected_cost[pair]
        total_magnitude += weight * (paths.mass[path] * probability) @ magnitude[pair]
        next_paths = _advance_paths(process, paths, time, MAX_STEP_FRACTION * max_work)
        if next_paths is None or work > max_work:
            return None
        work += len(next_paths.state) + STEP_OVERHEAD
        paths = _merge_equal_paths(next_paths)
    # No term passes through more operations than there were outcomes.
    return float(total), float(EPSILON * work * total_magnitude)


def _advance_paths(
    process: DecisionProcess, paths: Paths, time: int, max_outcomes: float
) -> Paths | None:
    """Return the paths one step later, or None if that step is too large or has reward noise."""
    rows = process.get_policy_rows(paths.state, time, paths.accumulated_return)
    table, rule = process.build_distinct_table(paths.state, rows)
    if table.outcome_counts[rule].sum() > max_outcomes or table.noise_variance.any():
        return None
    path, outcome = expand_outcomes(table, rule)
    mass = paths.mass[path] * table.probability[outcome]
    next_paths = Paths(table.next_state[outcome], paths.low[path], paths.high[path], mass)
    return _add_reward(next_paths, process.discount**time * table.reward[outcome], 0.0)


def _add_reward(paths: Paths, reward: np.ndarray, radius: np.ndarray | float) -> Paths:
    """Add `reward` ± `radius` to the accumulated returns, and widen them by the rounding error."""
    radius = radius + EPSILON * (2 * np.abs(reward) + np.abs(paths.low) * (reward != 0))
    return paths._replace(low=paths.low + reward - radius, high=paths.high + reward + radius)


def _merge_equal_paths(paths: Paths) -> Paths:
    """Merge the paths of one state whose intervals overlap, if that widens them only slightly."""
    if not len(paths.state):
        return paths
    paths = paths.select(np.lexsort((paths.accumulated_return, paths.state)))
    width = paths.high - paths.low
    min_width = np.minimum(width[1:], width[:-1])
    is_distinct = (np.diff(paths.state) != 0) | (np.diff(paths.accumulated_return) > min_width / 2)
    # Intervals of very different widths stay separate, so that the narrow one stays precise.
    is_distinct |= np.maximum(width[1:], width[:-1]) > 64 * min_width
    starts = np.flatnonzero(np.append(True, is_distinct))
    return Paths(
        paths.state[starts],
        np.minimum.reduceat(paths.low, starts),
        np.maximum.reduceat(paths.high, starts),
        # A mass that underflows must still mark its paths as possible.
        np.maximum(np.add.reduceat(paths.mass, starts), np.finfo(float).tiny),
    )
