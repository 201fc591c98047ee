"""A known model under a fixed policy, in the form that the bounds on its return need.

The policy is represented by decision rules. A rule is an action distribution that applies in one
state, at one time, to an interval of the accumulated return. A Markov policy has one rule for each
state. The *remainder* is the discounted return from a time onward; its moments come from policy
evaluation wherever the policy is Markov.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import numpy as np
from scipy import sparse

from jaxrisk.envs.model import Model
from jaxrisk.planning import graph
from jaxrisk.planning.bounded_moments import iterate_stages
from jaxrisk.planning.compensated import EPSILON
from jaxrisk.planning.linear import UNDISCOUNTED
from jaxrisk.planning.outcome_table import OutcomeTable
from jaxrisk.planning.policy_iteration import bound_optimum, iterate_policy, select_first_rows
from jaxrisk.planning.ranges import expand_ranges
from jaxrisk.policies.adaptive import AdaptivePolicy
from jaxrisk.policies.tabular import TabularPolicy


class DecisionRules(NamedTuple):
    """The decision rules of one time, sorted by state and then by level."""

    state: np.ndarray
    level: np.ndarray
    """The lowest level (bin index) of the accumulated return that a rule covers. The rule applies
    up to the level of the state's next rule."""
    row: np.ndarray
    """An index into the policy's `probabilities`."""

    def select(self, index: np.ndarray) -> "DecisionRules":
        return DecisionRules(*(column[index] for column in self))


class Remainder(NamedTuple):
    """The return from some time onward, discounted to time 0, as `mean` + bias + noise.

    Every array has shape [states].
    """

    mean: np.ndarray
    bias: np.ndarray
    """Bounds the root mean square of the bias term, whose mean and sign are unknown."""
    variance: np.ndarray
    """Bounds the variance of the noise term, whose mean is 0. It is infinite if nonzero rewards may
    continue forever."""


class DecisionProcess:
    """A known model under a `TabularPolicy`, or under one component of an `AdaptivePolicy`.

    A (time, state) is *adaptive* if the accumulated return can affect the action there or later.
    Everywhere else the policy is Markov, and the moments of the remainder are known.

    Attributes:
      model: The known model.
      policy: The policy, which is not a mixture.
      discount: The model's discount γ.
      start: The start distribution, as a table with one row.
      last_time: The last time that has distinct rules. They apply at all later times.
      reference_policy: The Markov policy [times, states, actions] that acts as `policy` does at a
        normalized surplus of 0 (see `AdaptivePolicy`).
      support: The outcomes that can occur at some time.
    """

    def __init__(self, model: Model, policy: TabularPolicy | AdaptivePolicy) -> None:
        self.model = model
        self.policy = policy
        self.discount = float(model.mdp.discount)
        self.start = OutcomeTable.from_start(model.mdp)
        self._action_probabilities = sparse.csr_array(policy.probabilities)
        self._mdp_table = OutcomeTable.from_mdp(model.mdp)
        self._rules, reference_rows = _extract_rules(policy, model)
        self.last_time = len(self._rules) - 1
        self.reference_policy = policy.probabilities[reference_rows]
        self._pair_mask = self._find_possible_pairs()
        support = self._mdp_table.select_rows(self._pair_mask.max(axis=0))
        self._is_reachable = graph.find_reachable(support, self.start.next_state)
        self.support = support.select_outcomes(self._is_reachable[support.state])
        self._adaptive_mask = self._find_adaptive_states()
        self._reference_moments = self._evaluate_reference_policy()
        self._stationary_table: OutcomeTable | None = None

    def get_rules(self, time: int) -> DecisionRules:
        return self._rules[min(time, self.last_time)]

    def is_adaptive(self, time: int) -> np.ndarray:
        """Return whether each state is adaptive at `time`."""
        is_before_horizon = time < (self.model.problem.horizon or math.inf)
        return self._adaptive_mask[min(time, self.last_time)] & is_before_horizon

    def get_remainder(self, time: int) -> Remainder:
        """Return the remainder under `policy`. In adaptive states, `bias` covers all of it."""
        reference = self.get_reference_remainder(time)
        weight = self.discount**time
        is_adaptive = self.is_adaptive(time)
        if not weight or not is_adaptive.any():
            return reference
        adaptive_bias = np.abs(reference.mean) + weight * self._return_rms_bound
        return Remainder(
            reference.mean,
            np.where(is_adaptive, adaptive_bias, reference.bias),
            np.where(is_adaptive, 0, reference.variance),
        )

    def get_reference_remainder(self, time: int) -> Remainder:
        """Return the remainder under `reference_policy`."""
        mean, error, variance = self._reference_moments[min(time, len(self._reference_moments) - 1)]
        weight = self.discount**time
        if not weight:
            return Remainder(*np.zeros((3, len(mean))))
        return Remainder(weight * mean, weight * error, weight * (weight * variance))

    def is_deterministic(self, time: int, states: np.ndarray) -> np.ndarray:
        """Return whether the remainder from each of `states` is the same on every possible path."""
        has_ended = self.model.terminal_mask[states] | (self.discount**time == 0)
        if has_ended.all():
            return has_ended
        is_random = self._random_mask[min(time, len(self._random_mask) - 1)]
        return has_ended | ~is_random[states]

    def get_policy_rows(
        self, states: np.ndarray, time: int, accumulated_returns: np.ndarray
    ) -> np.ndarray:
        """Return the rows of the policy's `probabilities` that apply to these arguments."""
        return self.policy.get_row_index(states, np.intp(time), accumulated_returns).astype(np.intp)

    def expand_actions(
        self, states: np.ndarray, rows: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """List the possible actions in `states`, under the policy's corresponding `rows`.

        Returns:
          For every action: its index into `states`, its state-action pair, and its probability.
        """
        matrix = self._action_probabilities
        offsets = matrix.indptr[rows]
        index, entry = expand_ranges(offsets, matrix.indptr[rows + 1] - offsets)
        return index, states[index] * matrix.shape[1] + matrix.indices[entry], matrix.data[entry]

    def build_table(self, states: np.ndarray, rows: np.ndarray) -> OutcomeTable:
        """Return a table with a row for each rule, which mixes the outcomes of the rule's actions.

        Args:
          states: The state of each rule.
          rows: The row of the policy's `probabilities` of each rule.
        """
        source = self._mdp_table
        rule, pair, action_probability = self.expand_actions(states, rows)
        action, outcome = expand_ranges(self._outcome_offsets[pair], source.outcome_counts[pair])
        probability = action_probability[action] * source.probability[outcome]
        return OutcomeTable(
            source.state_count,
            states,
            rule[action],
            source.next_state[outcome],
            np.maximum(probability, np.finfo(float).tiny),
            source.reward[outcome],
            source.noise_variance[outcome],
        )

    def build_distinct_table(
        self, states: np.ndarray, rows: np.ndarray
    ) -> tuple[OutcomeTable, np.ndarray]:
        """Return `build_table` without duplicate rules, and the table's row for each input rule."""
        row_count = self._action_probabilities.shape[0]
        keys, inverse = np.unique(states * row_count + rows, return_inverse=True)
        return self.build_table(keys // row_count, keys % row_count), inverse

    def build_reachable_table(self, time: int) -> OutcomeTable:
        """Return the table of the distinct rules of the reachable states at `time`."""
        is_stationary = time >= self.last_time
        if is_stationary and self._stationary_table is not None:
            return self._stationary_table
        rules = self.get_rules(time)
        rules = rules.select(self._is_reachable[rules.state])
        table, _ = self.build_distinct_table(rules.state, rules.row)
        if is_stationary:
            self._stationary_table = table
        return table

    def build_stationary_chain(self, state_mask: np.ndarray) -> OutcomeTable:
        """Return the chain of `reference_policy[-1]` on the reachable states in `state_mask`."""
        chain = self._mdp_table.build_chain(self.reference_policy[-1])
        return chain.select_rows(state_mask & self._is_reachable)

    @functools.cached_property
    def max_duration(self) -> float:
        """An upper bound on the expected discounted number of rewards, under any of the rules."""
        horizon = self.model.problem.horizon or math.inf
        if self.discount < 1:
            return min(horizon, 1 / (1 - self.discount))
        if math.isfinite(horizon):
            return horizon
        table = self.support.select_outcomes(~self.model.terminal_mask[self.support.state])
        if graph.find_closed_rows(table, table.outcome_counts > 0).any():
            return math.inf
        table = dataclasses.replace(table, reward=np.ones(len(table.row)))
        initial_rows = select_first_rows(table, table.outcome_counts > 0)
        rows = iterate_policy(table, UNDISCOUNTED, initial_rows).rows
        return float(bound_optimum(table, UNDISCOUNTED, rows).max())

    @functools.cached_property
    def _random_mask(self) -> np.ndarray:
        """Whether a TD error beyond rounding can occur from each (time, state) onward."""
        means = self._reference_moments[:, 0]
        final_time = len(means) - 1
        is_random = np.zeros((final_time + 1, self.support.state_count), bool)
        for time in reversed(range(self.model.problem.horizon or final_time + 1)):
            table = self.support.select_rows(self._pair_mask[min(time, self.last_time)])
            next_time = min(time + 1, final_time)
            next_mean = self.discount * means[next_time, table.next_state]
            mean = means[time, table.state]
            rounding = 4 * EPSILON * (np.abs(next_mean) + np.abs(mean))  # 4 is a safety factor.
            is_random_outcome = np.abs(table.reward + next_mean - mean) > rounding
            is_random_outcome |= (table.noise_variance > 0) | is_random[next_time, table.next_state]
            is_random[time] = table.reduce_any_by_state(table.reduce_any_by_row(is_random_outcome))
            if time == final_time:
                is_random[time] = graph.find_ancestors(table, is_random[time])
        return is_random

    @functools.cached_property
    def _return_rms_bound(self) -> float:
        # A duration whose mean is at most N from every state has a mean square of at most 2N².
        max_reward_rms = np.sqrt(self.support.reward**2 + self.support.noise_variance).max()
        return math.sqrt(2) * self.max_duration * max_reward_rms

    @functools.cached_property
    def _outcome_offsets(self) -> np.ndarray:
        return compute_offsets(self._mdp_table.outcome_counts)

    def _evaluate_reference_policy(self) -> np.ndarray:
        """Return the mean, its error bound and the variance bound, as [times, 3, states]."""
        states = np.flatnonzero(self._is_reachable)
        moments = []
        for stage in iterate_stages(self.model.problem, self.reference_policy, states):
            estimate, _, high = stage.to_intervals()
            variance = np.nan_to_num(high.variance, nan=np.inf, posinf=np.inf)
            moments.append((estimate.mean, high.mean - estimate.mean, variance))
        return np.array(moments[::-1])

    def _find_possible_pairs(self) -> np.ndarray:
        """Return whether some rule takes each state-action pair, with shape [times, pairs]."""
        is_possible = self.reference_policy > 0
        for time, rules in enumerate(self._rules):
            if len(rules.state) > is_possible.shape[1]:
                rule, action = np.nonzero(self.policy.probabilities[rules.row])
                is_possible[time, rules.state[rule], action] = True
        return is_possible.reshape(len(is_possible), -1)

    def _find_adaptive_states(self) -> np.ndarray:
        """Return whether a state with several rules is reachable, with shape [times, states]."""
        table = self._mdp_table
        is_adaptive = np.array([np.bincount(rules.state) > 1 for rules in self._rules])
        is_adaptive &= ~self.model.terminal_mask
        if not is_adaptive.any():
            return is_adaptive
        stationary_support = table.select_rows(self._pair_mask[-1])
        is_adaptive[-1] = graph.find_ancestors(stationary_support, is_adaptive[-1])
        for time in reversed(range(self.last_time)):
            has_adaptive_successor = table.reduce_any_by_row(
                is_adaptive[time + 1][table.next_state]
            )
            is_adaptive[time] |= table.reduce_any_by_state(
                has_adaptive_successor & self._pair_mask[time]
            )
        return is_adaptive


def compute_offsets(counts: np.ndarray) -> np.ndarray:
    """Return the start index of each of the consecutive segments whose lengths are `counts`."""
    return counts.cumsum() - counts


def expand_outcomes(table: OutcomeTable, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """List the outcomes of `rows`. Return their indices into `rows`, and those into `table`."""
    return expand_ranges(compute_offsets(table.outcome_counts)[rows], table.outcome_counts[rows])


def _extract_rules(
    policy: TabularPolicy | AdaptivePolicy, model: Model
) -> tuple[list[DecisionRules], np.ndarray]:
    """Return the rules of each time, and the rows [times, states] of the reference policy."""
    states = np.arange(len(model.labels.states))
    horizon = model.problem.horizon
    if isinstance(policy, TabularPolicy):
        rows = np.arange(len(policy.probabilities)).reshape(-1, len(states))[:horizon]
        return [DecisionRules(states, np.zeros_like(states), row) for row in rows], rows
    # Rows with equal probabilities are one rule.
    probabilities = np.ascontiguousarray(policy.probabilities)
    row_bytes = probabilities.view(f"V{probabilities[0].nbytes}").ravel()
    _, distinct_rows, inverse = np.unique(row_bytes, return_index=True, return_inverse=True)
    canonical_rows = distinct_rows[inverse].astype(np.int32)
    rules = []
    reference_rows = []
    for time, rows in enumerate(policy.row_indices[0, :horizon]):
        if time == 0 and policy.row_indices.shape[1] > 1:  # The accumulated return is still 0.
            rows = policy.get_row_index(states, np.intp(0), 0.0)[:, None]
        rows = canonical_rows[rows]
        state, level = np.nonzero(np.diff(rows, axis=1, prepend=-1))
        rules.append(DecisionRules(state, level, rows[state, level]))
        reference_rows.append(rows.take(policy.surplus_edges.searchsorted(0), axis=1, mode="clip"))
    return rules, np.array(reference_rows)
