"""The default estimator of `score`, which explores a table with ordinary episodes."""

import dataclasses
import functools
from typing import Annotated

import jax.numpy as jnp
from annotated_types import Ge, Le
from jaxtyping import Array, Float

from jaxrisk import rollout
from jaxrisk.backends.reductions import reduce_rows
from jaxrisk.backends.rows import (
    Table,
    has_sparse_visits,
    is_lazy,
    map_rows,
    read_table_rows,
    select_rows,
)
from jaxrisk.backends.scan import scatter_add
from jaxrisk.core.struct import pytree_dataclass, static_field
from jaxrisk.critics.protocol import ValueCritic
from jaxrisk.critics.td import is_tabular_critic
from jaxrisk.envs.protocol import Problem
from jaxrisk.estimators.base import Estimator
from jaxrisk.estimators.factorized import ExtraTransitions, FactorizedEstimator
from jaxrisk.estimators.on_policy import OnPolicyState
from jaxrisk.estimators.score import ScoreFunctionEstimator
from jaxrisk.policies.gibbs import Gibbs, is_tabular_policy, take_policy_rows
from jaxrisk.policies.protocol import ParametricPolicy
from jaxrisk.rollout import Trajectory

NOVELTY_DISCOUNT = 0.95
"""The discount of the exploration policy's own objective."""
LOGIT_RANGE = 3.0
"""In every state, the logits of the most and the least novel action differ by this amount."""
RESTART_FACTOR = 0.5
"""Exploration episodes restart less often than the policy's by this factor, to reach further."""

PairTable = Float[Array, "states actions"]


@pytree_dataclass
class ExploringEstimator(FactorizedEstimator):
    """A tabular score-function estimator with a second, count-based policy for exploration.

    After every rollout, that policy simulates episodes from the start distribution. It seeks the
    novelty Q(s, a) = 1 / √(1 + n(s, a)) + 0.95 E[max Q(s′, ·)], where n counts recent visits.
    Its transitions improve the mean TD errors and the critic, and never enter the occupancies, so
    exploration does not bias the gradient.

    It needs tables for the policy and the critic. Otherwise, or if `decay` or `compatible` is set
    or `exploration` is 0, `on` returns a `ScoreFunctionEstimator` with the same settings.

    Attributes:
      exploration: The number of exploration transitions, as a fraction of `rollout_length`.
    """

    exploration: Annotated[float, Ge(0), Le(16)] = static_field(default=0.25)

    def on(
        self, problem: Problem, policy: ParametricPolicy, critic: ValueCritic
    ) -> tuple[Estimator, ValueCritic]:
        """Return this estimator if it applies, and the critic; see `Estimator.on`."""
        has_plain_table = is_tabular_critic(critic, problem) and critic.trace is None
        is_requested = self.exploration > 0 and self.decay is None and self.compatible is None
        if is_tabular_policy(policy, problem) and has_plain_table and is_requested:
            return self, critic
        fields = dataclasses.fields(ScoreFunctionEstimator)
        settings = {field.name: getattr(self, field.name) for field in fields}
        return ScoreFunctionEstimator(**settings).on(problem, policy, critic)

    def accepts_lazy_table(
        self, problem: Problem, policy: ParametricPolicy, critic: ValueCritic
    ) -> bool:
        """Return whether a rollout visits few of the states; see `Estimator.accepts_lazy_table`."""
        return has_sparse_visits(len(problem.action_mask), self.step_count)

    def count_transitions(self, iteration_count: int) -> int:
        """Count the transitions of both policies."""
        exploration_count = self._exploration_step_count * iteration_count
        return super().count_transitions(iteration_count) + exploration_count

    @property
    def _exploration_step_count(self) -> int:
        return max(1, round(self.exploration * self.step_count))

    def _init_exploration(self, problem: Problem) -> PairTable:
        """Create the table of E[max Q(s′, ·)], at its upper bound."""
        return jnp.full(jnp.shape(problem.action_mask), 1 / (1 - NOVELTY_DISCOUNT), float)

    def _explore(
        self,
        problem: Problem,
        policy: Gibbs,
        params: Table,
        state: OnPolicyState,
        trajectory: Trajectory,
        key: Array,
    ) -> tuple[PairTable, ExtraTransitions]:
        error_sums, _, successor_novelty = state.accumulators
        mask = jnp.asarray(problem.action_mask)
        lazy = is_lazy(params)
        novelty = map_rows(_compute_novelty, error_sums, successor_novelty, mask, lazy=lazy)
        highest = map_rows(functools.partial(reduce_rows, jnp.maximum), novelty, lazy=lazy)
        logits = map_rows(_compute_logits, novelty, highest, mask, lazy=lazy)

        restart_probability = RESTART_FACTOR * self._compute_restart_probability(problem)
        noise = rollout.draw_noise(
            problem, policy, key, self._exploration_step_count, restart_probability
        )
        transitions = rollout.collect_trajectory(
            problem, policy, logits, noise.initial_state, noise, state.return_offset
        ).transitions

        states = jnp.append(trajectory.transitions.state, transitions.state)
        rows = select_rows(params, states, len(mask))
        pairs = rows.locate(transitions.state) * mask.shape[1] + transitions.action
        next_novelty = read_table_rows(highest, transitions.next_state)[:, 0]
        next_novelty = jnp.where(transitions.discount > 0, next_novelty, 0)
        terms = jnp.stack([jnp.ones_like(next_novelty), next_novelty], axis=1)
        sums = scatter_add(jnp.zeros((rows.count * mask.shape[1], 2)), pairs, terms)
        counts, novelty_sums = sums.T.reshape(2, rows.count, -1)
        divisors = jnp.maximum(counts, 1)
        updated = jnp.where(counts > 0, novelty_sums / divisors, rows.take(successor_novelty))

        # Dividing by the observed frequencies instead of the probabilities lowers the variance.
        ratios = policy.compute_probabilities(*take_policy_rows(rows, params, problem)) / divisors
        importance_weights = (ratios * reduce_rows(jnp.add, counts)).ravel()[pairs]
        extra = ExtraTransitions(transitions, importance_weights, rows)
        return rows.put(successor_novelty, updated), extra


def _compute_novelty(error_sums: Array, successor_novelty: PairTable, mask: Array) -> PairTable:
    """Return Q, which is 0 for an unavailable action."""
    novelty = 1 / jnp.sqrt(1 + error_sums[..., 0]) + NOVELTY_DISCOUNT * successor_novelty
    return jnp.where(mask, novelty, 0)


def _compute_logits(novelty: PairTable, highest: Array, mask: Array) -> PairTable:
    gaps = jnp.where(mask, highest - novelty, 0)
    largest_gap = reduce_rows(jnp.maximum, gaps)
    return -LOGIT_RANGE * gaps / jnp.where(largest_gap > 0, largest_gap, 1)
