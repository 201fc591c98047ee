"""The policy with the maximum expected utility of the return, by dynamic programming.

The state is augmented with the expected total return: the return so far plus the discounted
risk-neutral value of the current state. Step t adds γᵗδ to it, where γ is the discount and δ the
TD error of the risk-neutral values. That increment does not depend on the total, so on a uniform
lattice every outcome reads one contiguous slice of its next state's values. Starting from another
lattice point is equivalent to shifting the utility's threshold, so one pass solves CVaR for every
threshold (Bäuerle and Ott 2011).
"""

import collections
import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxrisk.backends.indexing import INDEX_DTYPE, read_row, write_row
from jaxrisk.core.precision import call_in_float64
from jaxrisk.core.types import Numeric
from jaxrisk.envs.horizon import KnownModel
from jaxrisk.envs.model import Model
from jaxrisk.measures import Distribution
from jaxrisk.planning.backward_induction import (
    StageSchedule,
    scan_backward_induction,
)
from jaxrisk.planning.bellman import iterate_greedy_stages
from jaxrisk.planning.bounded_moments import compute_state_values_by_time
from jaxrisk.planning.discretization import MAX_NOISE_STDS, DiscreteOutcomes
from jaxrisk.policies.adaptive import AdaptivePolicy

TRUNCATION_WEIGHT = 1e-3
"""The dynamic program ends once `discount ** t` falls below this value."""
MIN_POINTS = 128
"""This takes precedence over the three budgets below."""
MAX_POINTS = 2048
MAX_STORED_ACTIONS = 3e7
"""The maximum of decision stages × states × lattice points."""
MAX_ACTION_VALUES = 6e6
"""The maximum of state-action pairs × lattice points."""
MAX_VALUE_READS = 4e9
"""The maximum of stages × outcomes × lattice points."""
MIN_EXTENT_STDS = 6
MAX_EXTENT_STDS = 40
"""The lattice extends at most this many standard deviations on either side of the mean."""
TAIL_PROBABILITY = 1e-5
"""The lattice aims to cover the risk-neutral return except for this probability in either tail."""
EXTENT_MARGIN = 1.1
"""A safety factor on the distance from the mean to the returns that the lattice must cover."""
NOISE_BINS = 8
BLOCK_SIZE = 4
"""The number of outcomes of one pair that an iteration of the inner loop adds."""


class OutcomeBlocks(NamedTuple):
    """Outcomes in zero-padded blocks that belong to one pair each.

    `pair` has the shape [blocks], and the other fields [blocks, BLOCK_SIZE].
    """

    pair: Numeric
    next_state: Numeric
    probability: Numeric
    reward: Numeric


class _LatticeInputs(NamedTuple):
    """The arrays of one dynamic program. Returns are in units of the lattice spacing."""

    blocks: OutcomeBlocks
    start_blocks: OutcomeBlocks
    """The start distribution as pair 0. A reward is the state's value minus the mean value."""
    action_mask: Numeric
    reward_weights: Numeric
    """γᵗ / spacing, shape [times]."""
    discounted_values: Numeric
    """γᵗ V_t(s) / spacing for the risk-neutral values V, shape [times, states]."""
    terminal_utility: Numeric
    """The utility of each lattice point, shape [points]."""
    penalties: Numeric | None
    """The expected penalty of every pair, times the spacing, shape [pairs, 1]."""


class UtilityLattice:
    """A dynamic program over states and a uniform lattice of expected total returns.

    Args:
      model: A known model.
      neutral_probabilities: The risk-neutral optimum, shape [times · states, actions].
      scale_problem: The problem of `model`, or a copy with outlier rewards clipped. Its values
        define the expected total return.
      returns: The return distribution of `neutral_probabilities` on `scale_problem`.
      std: The scale of the return, which `MIN_EXTENT_STDS` and `MAX_EXTENT_STDS` multiply.
      level: The return level of a chance constraint, or None if there is none. The lattice covers
        it if `MAX_EXTENT_STDS` allows.

    Attributes:
      points: The expected total returns on the lattice, shape [points].
      spacing: The distance between adjacent points.
      neutral_policy: The risk-neutral optimum, as a policy on this lattice.
    """

    def __init__(
        self,
        model: Model,
        neutral_probabilities: np.ndarray,
        scale_problem: KnownModel,
        returns: Distribution,
        std: float,
        level: float | None,
    ) -> None:
        self._mdp = model.mdp
        schedule = StageSchedule.from_problem(
            model.problem, neutral_probabilities, TRUNCATION_WEIGHT
        )
        self._schedule = schedule
        self._blocks = _pack_blocks(DiscreteOutcomes.from_mdp(self._mdp, NOISE_BINS, dilate=False))
        stage_count = schedule.decision_count + schedule.lookahead_count

        point_count = self._choose_point_count(stage_count)
        lower_extent, upper_extent = _compute_extents(returns, std, level)
        self.spacing = (lower_extent + upper_extent) / (point_count - 1)
        # The mean lies on a point, so that rounding cannot move the start into another cell.
        offsets = np.arange(point_count) - round(lower_extent / self.spacing)
        self.points = returns.mean + self.spacing * offsets

        times = np.arange(stage_count + 1)
        self._discount_factors = self._mdp.discount**times
        stage_means = compute_state_values_by_time(scale_problem, schedule.default_policy)
        values = stage_means.take(times, axis=0, mode="clip")
        self._discounted_values = self._discount_factors[:, None] * values
        self.neutral_policy = self._build_neutral_policy(model, returns.mean, offsets)

    def build_maximin_policy(self) -> AdaptivePolicy:
        """Return the stationary policy that maximizes the worst-case return."""
        mdp = self._mdp
        state_count, action_count = mdp.action_mask.shape
        max_noise = 0 if mdp.reward_noise is None else MAX_NOISE_STDS * mdp.reward_noise
        min_reward = mdp.reward - max_noise
        pairs, pair_offsets = np.unique(mdp.pair, return_index=True)

        def compute_worst_case_q(next_values: np.ndarray) -> np.ndarray:
            outcome_values = min_reward + mdp.discount * next_values[mdp.next_state]
            q = np.full(mdp.action_mask.size, -np.inf)
            q[pairs] = np.minimum.reduceat(outcome_values, pair_offsets)
            return q

        stage_count = self._schedule.decision_count
        stages = iterate_greedy_stages(compute_worst_case_q, state_count, stage_count)
        initial_stage = collections.deque(stages, maxlen=1).pop()
        return self._build_deterministic_policy(initial_stage.rows % action_count)

    def build_markov_policy(self, preferences: np.ndarray) -> AdaptivePolicy:
        """Return the greedy policy for `preferences`, of shape [times · states, actions]."""
        return self._build_deterministic_policy(preferences.argmax(axis=1))

    def maximize_utility(
        self, utility: Callable[[np.ndarray], np.ndarray], penalties: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Maximize the expectation of `utility`, an elementwise function of the return.

        Args:
          penalties: A cost of every outcome, whose discounted sum is subtracted, or None.

        Returns:
          The actions that replace those of `neutral_policy`, shape
          [1, decision stages + 1, states, points], and the expected utility, up to a constant, if
          the mean expected total return starts at each lattice point, shape [points].
        """
        mdp = self._mdp
        discounted_values = self._discounted_values / self.spacing
        start_values = discounted_values[0, mdp.start_state]
        start_outcomes = DiscreteOutcomes(
            np.zeros(len(start_values), np.uint32),
            mdp.start_state,
            mdp.start_probability,
            start_values - start_values @ mdp.start_probability,
        )
        utilities = utility(self.points)
        if penalties is not None:
            expected = np.bincount(mdp.pair, mdp.probability * penalties, mdp.action_mask.size)
            penalties = self.spacing * expected[:, None]
        inputs = _LatticeInputs(
            self._blocks,
            _pack_blocks(start_outcomes),
            mdp.action_mask,
            self._discount_factors / self.spacing,
            discounted_values,
            utilities - np.median(utilities),
            penalties,
        )
        values, actions = call_in_float64(_solve_lattice, inputs, *self._schedule)
        return np.concatenate([actions, self.neutral_policy.row_indices[0, -1:]])[None], values

    def _choose_point_count(self, stage_count: int) -> int:
        action_mask = self._mdp.action_mask
        point_count = min(
            MAX_POINTS,
            MAX_STORED_ACTIONS // (self._schedule.decision_count * len(action_mask)),
            MAX_ACTION_VALUES // action_mask.size,
            MAX_VALUE_READS // (stage_count * self._blocks.reward.size),
        )
        return int(max(point_count, MIN_POINTS))

    def _build_neutral_policy(
        self, model: Model, mean: float, offsets: np.ndarray
    ) -> AdaptivePolicy:
        state_count, action_count = self._mdp.action_mask.shape
        time_count = self._schedule.decision_count + 1
        stage_policies = self._schedule.default_policy[:time_count]
        # Row a takes action a. The remaining rows are those of the risk-neutral policy.
        rows = np.vstack([np.eye(action_count), stage_policies.reshape(-1, action_count)])
        times = np.minimum(np.arange(time_count), len(stage_policies) - 1)
        row_index = action_count + times[:, None] * state_count + np.arange(state_count)
        row_index = row_index.astype(np.min_scalar_type(len(rows)))[None, ..., None]
        return AdaptivePolicy(
            mixture_weights=np.ones(1),
            thresholds=np.array([mean]),
            row_indices=np.broadcast_to(row_index, (1, time_count, state_count, len(offsets))),
            probabilities=rows,
            discounted_values=self._discounted_values[:time_count],
            scale=np.ones(1),
            surplus_edges=self.spacing * (offsets[1:] - 0.5),  # Midway between lattice points.
            labels=model.labels.to_tuples(),
        )

    def _build_deterministic_policy(self, actions: np.ndarray) -> AdaptivePolicy:
        """Return the policy that takes `actions` [times · states] on all lattice points."""
        template = self.neutral_policy.row_indices
        _, time_count, state_count, _ = template.shape
        actions = actions.astype(template.dtype).reshape(-1, state_count, 1)
        actions = actions.take(range(time_count), axis=0, mode="clip")
        return dataclasses.replace(
            self.neutral_policy, row_indices=np.broadcast_to(actions, template.shape)
        )


def _compute_extents(returns: Distribution, std: float, level: float | None) -> np.ndarray:
    """Return the distances from the mean to the lower and the upper end of the lattice."""
    covered = [
        returns.quantile(TAIL_PROBABILITY),
        returns.quantile(1 - TAIL_PROBABILITY),
        returns.mean if level is None else level,
    ]
    extents = np.array([returns.mean - min(covered), max(covered) - returns.mean])
    return np.clip(EXTENT_MARGIN * extents / std, MIN_EXTENT_STDS, MAX_EXTENT_STDS) * std


def _pack_blocks(outcomes: DiscreteOutcomes) -> OutcomeBlocks:
    outcome_counts = np.bincount(outcomes.pair)
    block_counts = (outcome_counts + BLOCK_SIZE - 1) // BLOCK_SIZE
    padding = BLOCK_SIZE * block_counts - outcome_counts
    padded_index = np.arange(len(outcomes.pair)) + (padding.cumsum() - padding)[outcomes.pair]

    def pad_column(column: np.ndarray) -> np.ndarray:
        padded = np.zeros(block_counts.sum() * BLOCK_SIZE, column.dtype)
        padded[padded_index] = column
        return padded.reshape(-1, BLOCK_SIZE)

    return OutcomeBlocks(
        np.repeat(np.arange(len(block_counts), dtype=np.uint32), block_counts),
        pad_column(outcomes.next_state),
        pad_column(outcomes.probability),
        pad_column(outcomes.reward),
    )


@functools.partial(jax.jit, static_argnames=("decision_count", "lookahead_count"))
def _solve_lattice(
    inputs: _LatticeInputs, default_policy: Array, decision_count: int, lookahead_count: int
) -> tuple[Array, Array]:
    """Return the start values [points] and the actions [decision_count, states, points]."""
    blocks, start_blocks, action_mask, reward_weights, discounted_values, *_ = inputs
    state_count, action_count = action_mask.shape

    def compute_q(next_values: Array, time: Array) -> Array:
        state_value = discounted_values[time, blocks.pair // action_count, None]
        reward = reward_weights[time] * blocks.reward
        shift = reward + discounted_values[time + 1, blocks.next_state] - state_value
        q = _expect_shifted_values(next_values, blocks, shift, action_mask.size)
        if inputs.penalties is not None:
            q -= reward_weights[time] * inputs.penalties
        return q.reshape(state_count, action_count, -1)

    def aggregate_q(q: Array, policy: Array, time: Array) -> Array:
        return jnp.sum(policy * q, axis=1)

    values, actions = scan_backward_induction(
        compute_q,
        aggregate_q,
        jnp.tile(inputs.terminal_utility, (state_count, 1)),
        action_mask,
        default_policy,
        decision_count,
        lookahead_count,
    )
    return _expect_shifted_values(values, start_blocks, start_blocks.reward, 1)[0], actions


def _expect_shifted_values(
    values: Array, blocks: OutcomeBlocks, shift: Array, pair_count: int
) -> Array:
    """Return E values[s′, point + shift] for each pair and point, shape [pair_count, points].

    `values` [states, points] is interpolated linearly, and extrapolated linearly beyond its ends.
    """
    point_count = values.shape[1]
    distance = jnp.arange(1, point_count + 1)
    lower_padding = values[:, :1] - distance[::-1] * (values[:, 1:2] - values[:, :1])
    upper_padding = values[:, -1:] + distance * (values[:, -1:] - values[:, -2:-1])
    padded = jnp.hstack([lower_padding, values, upper_padding]).ravel()
    integer_shift = jnp.clip(jnp.floor(shift), -point_count, point_count - 1)
    # In `padded`, a state has 3 · point_count entries: lower padding, values and upper padding.
    unshifted_start = blocks.next_state * 3 * point_count + point_count
    lower_start = (unshifted_start + integer_shift).astype(INDEX_DTYPE)
    upper_weight = blocks.probability * (shift - integer_shift)
    slice_starts = jnp.hstack([lower_start, lower_start + 1])
    slice_weights = jnp.hstack([blocks.probability - upper_weight, upper_weight])

    def add_block(q: Array, block: tuple[Array, Array, Array]) -> tuple[Array, None]:
        pair, starts, weights = block
        slices = (
            lax.dynamic_slice_in_dim(padded, start, point_count, allow_negative_indices=False)
            for start in starts
        )
        updated_row = read_row(q, pair) + sum(map(jnp.multiply, weights, slices))
        return write_row(q, pair, updated_row), None

    initial_q = jnp.zeros((pair_count, point_count))
    q, _ = lax.scan(add_block, initial_q, (blocks.pair, slice_starts, slice_weights))
    return q
