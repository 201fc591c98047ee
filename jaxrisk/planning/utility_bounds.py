"""Upper bounds on the expected utility of every policy, including those that use the history.

`utility_dp.py` approximates the same dynamic program in order to find a policy. Here every
approximation errs upward instead. The position x on the lattice is the return so far, plus an upper
bound on the mean of the rest, minus the utility's anchor, in units of the lattice spacing. One pass
therefore gives the bound for every anchor.

- Between two points, a bound follows from the utility's curvature or from its range of slopes.
- Beyond the lattice, and after the last stage, Jensen's inequality gives the *cap*.
- Every value is at most 0, so shrinking the probabilities covers the rounding errors.
"""

import dataclasses
import fractions
import functools
import math
from typing import NamedTuple, Protocol

import numpy as np
from scipy import sparse

from jaxrisk.envs.horizon import KnownModel, strip_horizon
from jaxrisk.planning import graph
from jaxrisk.planning.backward_induction import count_stages
from jaxrisk.planning.compensated import EPSILON
from jaxrisk.planning.discretization import add_discrete_noise
from jaxrisk.planning.optimum import bound_state_values
from jaxrisk.planning.outcome_table import OutcomeTable

TRUNCATION_WEIGHT = 1e-4
"""The cap replaces the stages after `discount ** t` falls below this value."""
NOISE_BINS = 4
MAX_DENOMINATOR = 1000
MAX_DISTINCT_REWARDS = 10_000
"""Limits on the search for a common divisor of the rewards."""


class Lattice(NamedTuple):
    """The consecutive integers `positions`, in units of `spacing`."""

    spacing: float
    positions: np.ndarray


class _Neighbors(NamedTuple):
    """The next stage's values at the two lattice points between which every outcome falls.

    Attributes:
      table: The outcomes, with their shifts of the position as the rewards.
      rows: Distinct shifted values, shape [rows, points + 1]. Entries j and j + 1 are the two
        neighbors for the point j.
      row_index: The row of every outcome.
      fraction: Every outcome's distance from its lower neighbor, in [0, 1].
      factor: The factor on every outcome's values that covers their rounding error.
    """

    table: OutcomeTable
    rows: np.ndarray
    row_index: np.ndarray
    fraction: np.ndarray
    factor: np.ndarray

    def expect_rows(self, weights: np.ndarray) -> np.ndarray:
        """Return the expectation of `weights` times the rows, shape [pairs, points + 1]."""
        table = self.table
        offsets = np.append(0, table.outcome_counts.cumsum())
        shape = len(table.row_state), len(self.rows)
        entries = table.probability * self.factor * weights, self.row_index, offsets
        return sparse.csr_array(entries, shape) @ self.rows


class _Utility(Protocol):
    def compute_cap(self, position: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """Bound the value if the position's expected change is between `low` and `high` ≤ 0."""

    def interpolate(self, neighbors: _Neighbors, error: np.ndarray) -> np.ndarray:
        """Bound the action values [pairs, points], for shifts that are within `error`."""


class SquaredError:
    """The utility −x². A value plus x² is a maximum of linear functions, so a chord bounds it."""

    def compute_cap(self, position: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        return -(np.maximum(np.maximum(position + low, -(position + high)), 0) ** 2)

    def interpolate(self, neighbors: _Neighbors, error: np.ndarray) -> np.ndarray:
        table = neighbors.table
        fraction = neighbors.fraction
        q = neighbors.expect_rows(1 - fraction)[:, :-1]
        q += neighbors.expect_rows(fraction)[:, 1:]
        # `noise_variance` is the variance that discretizing the reward's noise has added.
        q += table.compute_expectation(fraction * (1 - fraction) + table.noise_variance + error)[
            :, None
        ]
        return q


class Shortfall(NamedTuple):
    """The utility min(x, 0), plus `mean_weight` times the change in x. Its slope is in [0, 1]."""

    mean_weight: float

    def compute_cap(self, position: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        return self.mean_weight * high + np.minimum(position + high, 0)

    def interpolate(self, neighbors: _Neighbors, error: np.ndarray) -> np.ndarray:
        table = neighbors.table
        fraction = neighbors.fraction
        q = table.compute_expectation(self.mean_weight * (table.reward + error) + error)[:, None]
        # Grouping the outcomes by their nearer neighbor makes the error vanish with the shifts.
        for is_member in (fraction < 0.5, fraction >= 0.5):
            values = neighbors.expect_rows(is_member)
            rise = table.compute_expectation(is_member * fraction)[:, None]
            q = q + np.minimum(values[:, :-1] + rise, values[:, 1:])
        return q


class UtilityBounds:
    """The bounding dynamic programs of one model with a discount or a horizon.

    Attributes:
      stage_count: The number of stages of a pass.
      has_noise: Whether a reachable reward has Gaussian noise, which `Shortfall` does not support.
    """

    def __init__(self, problem: KnownModel) -> None:
        self._problem = problem
        self._mdp = mdp = strip_horizon(problem)
        table = OutcomeTable.from_mdp(mdp)
        if mdp.discount == 1 and not problem.horizon:
            table = table.select_rows(graph.find_terminating_rows(table))
        self._start = OutcomeTable.from_start(mdp)
        is_reachable = graph.find_reachable(table, self._start.next_state)
        self._table = table.select_outcomes(is_reachable[table.state])
        self.has_noise = bool(self._table.noise_variance.any())
        self.stage_count = self._count_stages()

    @property
    def outcome_count(self) -> int:
        """The number of outcomes of a stage, after the noise is discretized."""
        return len(self._table.row) + NOISE_BINS * int(np.count_nonzero(self._table.noise_variance))

    @property
    def is_bounded(self) -> bool:
        """Whether every reachable state has a finite bound on its mean, as a pass requires."""
        return bool(np.isfinite(self._high).all())

    @functools.cached_property
    def reward_divisor(self) -> float:
        """A number of which every return is a multiple, or 0 if none is found."""
        rewards = np.unique(self._table.reward)
        if self._mdp.discount != 1 or self.has_noise or len(rewards) > MAX_DISTINCT_REWARDS:
            return 0.0
        ratios = [
            fractions.Fraction(reward).limit_denominator(MAX_DENOMINATOR) for reward in rewards
        ]
        if not np.allclose(np.array(ratios, float), rewards, rtol=4 * EPSILON, atol=0):
            return 0.0
        denominator = math.lcm(*(ratio.denominator for ratio in ratios))
        return math.gcd(*(int(ratio * denominator) for ratio in ratios)) / denominator

    def bound_min_mean(self) -> float:
        """Return a lower bound on the mean of every policy."""
        start = self._start
        values = self._get_discounted(self._low, 0)[start.next_state]
        margins = start.relative_error_bound * np.abs(values)
        return float(start.compute_expectation(values - margins)[0])

    def bound_utility(self, utility: _Utility, lattice: Lattice) -> tuple[float, np.ndarray]:
        """Return a center c, and the bounds [points] for the anchors c − spacing · positions.

        The bounds are in the lattice's units, and the position's change is measured from c.
        """
        table = add_discrete_noise(self._table, NOISE_BINS)
        state_count, action_count = self._mdp.action_mask.shape
        is_available = (table.outcome_counts > 0).reshape(state_count, action_count, 1)
        centers, low, high = self._get_centers(self.stage_count, lattice.spacing)
        values = utility.compute_cap(lattice.positions, low, high)
        for time in reversed(range(self.stage_count)):
            weight = self._mdp.discount**time / lattice.spacing
            next_stage = values, centers, low, high
            centers, low, high = self._get_centers(time, lattice.spacing)
            stage = dataclasses.replace(
                table, reward=weight * table.reward, noise_variance=weight**2 * table.noise_variance
            )
            q = _back_up(utility, lattice, stage, centers, *next_stage)
            q = q.reshape(state_count, action_count, -1)
            values = np.minimum(q.max(axis=1, where=is_available, initial=-np.inf), 0)
        center = np.ceil(self._start.compute_expectation(centers[self._start.next_state]))
        start_values = _back_up(utility, lattice, self._start, center, values, centers, low, high)
        return float(center[0] * lattice.spacing), start_values[0]

    def bound_entropic(self, aversion: float) -> float:
        """Return an upper bound on the entropic risk, whose optimum needs no lattice."""
        table = self._table
        rows, offsets = np.unique(table.row, return_index=True)
        row_index = rows.searchsorted(table.row)
        values = self._get_discounted(self._high, self.stage_count)
        for time in reversed(range(self.stage_count)):
            weight = self._mdp.discount**time
            terms = [
                weight * table.reward,
                values[table.next_state],
                -aversion / 2 * weight**2 * table.noise_variance,
            ]
            q = _bound_soft_minimum(terms, table.probability, offsets, row_index, aversion)
            values = np.full(table.state_count, -np.inf)
            np.maximum.at(values, table.row_state[rows], q)
        start = self._start
        terms = [values[start.next_state]]
        return float(_bound_soft_minimum(terms, start.probability, [0], start.row, aversion)[0])

    @functools.cached_property
    def _high(self) -> np.ndarray:
        return bound_state_values(self._problem, self._table)

    @functools.cached_property
    def _low(self) -> np.ndarray:
        negated = dataclasses.replace(self._table, reward=-self._table.reward)
        return -bound_state_values(self._problem, negated)

    def _get_discounted(self, values: np.ndarray, time: int) -> np.ndarray:
        weight = self._mdp.discount**time
        return weight * values[min(time, len(values) - 1)] if weight else np.zeros(values.shape[1])

    def _get_centers(self, time: int, spacing: float) -> tuple[np.ndarray, ...]:
        """Return the states' centers, and the bounds [states, 1] on their means' offsets."""
        low, high = (
            self._get_discounted(values, time) / spacing for values in (self._low, self._high)
        )
        low = low - 4 * EPSILON * np.abs(low)
        high = high + 4 * EPSILON * np.abs(high)
        # With rewards on the lattice, integer centers avoid interpolation. Otherwise the mean is
        # the better center, since the shifts then vanish with the discount weight.
        is_aligned = self.reward_divisor >= spacing
        centers = np.ceil(high) if is_aligned else high
        return centers, (low - centers)[:, None], (high - centers)[:, None]

    def _count_stages(self) -> int:
        """Return the stages until truncation, or until every policy has terminated."""
        table = self._table
        is_terminal = ~graph.find_reward_reaching_states(table)
        is_possible = np.isin(np.arange(table.state_count), self._start.next_state)
        max_count, _ = count_stages(self._problem, TRUNCATION_WEIGHT)
        for time in range(min(max_count, table.state_count)):
            if is_terminal[is_possible].all():
                return time
            previous = is_possible
            is_possible = np.bincount(table.next_state, previous[table.state], len(previous)) > 0
            if np.array_equal(previous, is_possible):
                break
        return max_count


def _back_up(
    utility: _Utility,
    lattice: Lattice,
    table: OutcomeTable,
    centers: np.ndarray,
    next_values: np.ndarray,
    next_centers: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
) -> np.ndarray:
    """Return the bounds [pairs, points] from the next stage's values, centers and mean offsets."""
    terms = table.reward, next_centers[table.next_state], -centers[table.state]
    shift = terms[0] + terms[1] + terms[2]
    error = 8 * EPSILON * np.abs(terms).sum(axis=0) + 2 * table.relative_error_bound[table.row]
    point_count = len(lattice.positions)
    is_near = np.abs(shift) < point_count
    lower = np.floor(shift[is_near]).astype(np.intp)
    pad = 1 + np.abs(lower).max(initial=0)
    positions = lattice.positions[0] + np.arange(-pad, point_count + pad)
    padded = np.hstack(
        [
            utility.compute_cap(positions[:pad], low, high),
            next_values,
            utility.compute_cap(positions[-pad:], low, high),
        ]
    )
    starts = table.next_state[is_near] * len(positions) + pad + lower
    starts, near_index = np.unique(starts, return_inverse=True)
    rows = np.lib.stride_tricks.sliding_window_view(padded.ravel(), point_count + 1)[starts]
    row_index = len(rows) + np.cumsum(~is_near) - 1
    row_index[is_near] = near_index
    if not is_near.all():
        far_states = table.next_state[~is_near]
        far_positions = shift[~is_near, None] + positions[pad : pad + point_count + 1]
        rows = np.vstack(
            [rows, utility.compute_cap(far_positions, low[far_states], high[far_states])]
        )
    fraction = np.where(is_near, shift - np.floor(shift), 0)
    # A position's error e changes a value v by at most e · (1 + |v|).
    factor = np.maximum(1 - 2 * error, 0)
    neighbors = _Neighbors(
        dataclasses.replace(table, reward=shift), rows, row_index, fraction, factor
    )
    return utility.interpolate(neighbors, error)


def _bound_soft_minimum(
    terms: list[np.ndarray],
    probability: np.ndarray,
    offsets: np.ndarray | list[int],
    row_index: np.ndarray,
    aversion: float,
) -> np.ndarray:
    """Bound −log(E exp(−`aversion` · Σ `terms`)) / `aversion` in the rows at `offsets`."""
    values = np.sum(terms, axis=0) + 4 * EPSILON * np.abs(terms).sum(axis=0)
    minimum = np.minimum.reduceat(values, offsets)
    excess = aversion * (values - minimum[row_index])
    rounding = 4 * EPSILON * (2 + np.bincount(row_index))
    # Near 1, the expectation is more accurate as its difference from 1.
    deficit = np.add.reduceat(probability * -np.expm1(-excess), offsets) * (1 + rounding)
    total = np.add.reduceat(probability * np.exp(-excess * (1 + 4 * EPSILON)), offsets)
    gain = np.where(deficit < 0.5, -np.log1p(-np.minimum(deficit, 0.5)), rounding - np.log(total))
    return minimum + gain * (1 + rounding) / aversion + EPSILON * np.abs(minimum)
