"""The base class of tabular estimators that keep a mean TD error for every state-action pair."""

import abc
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxrisk import rollout
from jaxrisk.backends.rows import Rows, Table
from jaxrisk.backends.scan import scatter_add
from jaxrisk.core.moments import Moments
from jaxrisk.core.schedules import Schedule
from jaxrisk.core.struct import pytree_dataclass
from jaxrisk.core.types import ArrayTree, Params
from jaxrisk.critics.protocol import ValueCritic
from jaxrisk.envs.protocol import Problem, Transition
from jaxrisk.estimators.base import AnyCritic, Estimate
from jaxrisk.estimators.episode_statistics import update_return_offset
from jaxrisk.estimators.occupancy import Occupancies
from jaxrisk.estimators.on_policy import OnPolicyState
from jaxrisk.estimators.score import ScoreFunctionEstimator
from jaxrisk.policies.gibbs import Gibbs, take_policy_rows
from jaxrisk.policies.protocol import ParametricPolicy
from jaxrisk.rollout import Trajectory

MAX_WEIGHTED_STEP_SIZE = 0.5
"""Caps the critic's step size after it is multiplied by an importance weight."""


class FactorizedAccumulators(NamedTuple):
    """The tables of a `FactorizedEstimator`.

    Attributes:
      error_sums: Exponentially decayed sums of 1, δ and ε for every state-action pair.
      occupancies: The policy's state occupancies.
      exploration: The subclass's state.
    """

    error_sums: Float[Array, "states actions 3"]
    occupancies: Occupancies
    exploration: ArrayTree


class ExtraTransitions(NamedTuple):
    """Transitions that do not belong to the policy's trajectory.

    Attributes:
      transitions: The transitions, with a leading axis over them.
      critic_weights: The importance weights with which the critic trains on them. If there are
        fewer weights than transitions, it trains on the first ones only.
      rows: The rows to update, which include the states of these and of the policy's transitions.
    """

    transitions: Transition
    critic_weights: Array
    rows: Rows


@pytree_dataclass
class FactorizedEstimator(ScoreFunctionEstimator):
    """Sums the score-function gradient over all actions instead of the sampled one.

    The policy's trajectory gives the occupancies of `estimators.occupancy`. The mean TD errors
    δ(s, a) and ε(s, a) can come from any sample, so a subclass adds transitions that discover
    distant rewards and keep the errors current for actions that the policy no longer takes.

    Attributes:
      step: The schedule of the decay rate: an iteration multiplies the sums of errors by 1 − step.
    """

    step: Schedule = Schedule(1.0, exponent=0.7, delay=30.0)

    target_iterations = 1500

    @property
    def fast_schedules(self) -> dict[str, Schedule]:
        """The decay schedule of the sums of errors."""
        return {"gradient.step": self.step}

    def suggest_settings(
        self, problem: Problem, policy: ParametricPolicy, critic: AnyCritic
    ) -> dict[str, float]:
        """Suggest a short memory, since the errors shrink quickly as the policy improves."""
        return {"actor.memory": 0.85, "actor.reach_growth": 0.015}

    def estimate_run_bytes(self, pair_count: int, parameter_count: int) -> int:
        """Estimate the memory of one run: twice the base estimate, for the extra tables."""
        return 2 * super().estimate_run_bytes(pair_count, parameter_count)

    @abc.abstractmethod
    def _init_exploration(self, problem: Problem) -> ArrayTree:
        """Create the initial `FactorizedAccumulators.exploration`."""

    @abc.abstractmethod
    def _explore(
        self,
        problem: Problem,
        policy: Gibbs,
        params: Table,
        state: OnPolicyState,
        trajectory: Trajectory,
        key: Array,
    ) -> tuple[ArrayTree, ExtraTransitions]:
        """Sample the extra transitions, and also return the next state of the exploration."""

    def _init_accumulators(
        self, problem: Problem, critic: ValueCritic, params: Params
    ) -> FactorizedAccumulators:
        state_count, action_count = jnp.shape(problem.action_mask)
        return FactorizedAccumulators(
            error_sums=jnp.zeros((state_count, action_count, 3)),
            occupancies=Occupancies.zeros(state_count),
            exploration=self._init_exploration(problem),
        )

    def _build_critic_update(
        self, critic: ValueCritic, state: OnPolicyState, iteration: ArrayLike
    ) -> None:
        """Disable online updates: all of an iteration's errors must come from the same critic."""

    def _process_trajectory(
        self,
        problem: Problem,
        policy: ParametricPolicy,
        critic: AnyCritic,
        params: Params,
        state: OnPolicyState,
        trajectory: Trajectory,
        start_observations: Array,
        key: Array,
        iteration: ArrayLike,
    ) -> tuple[OnPolicyState, Estimate]:
        assert isinstance(policy, Gibbs)
        exploration, extra = self._explore(problem, policy, params, state, trajectory, key)
        rows = extra.rows
        tables = state.accumulators.error_sums, state.accumulators.occupancies
        error_sums, occupancies = rows.take(tables)
        transitions = concatenate_trees(trajectory.transitions, extra.transitions)
        step_size = critic.step(iteration)
        errors = jax.vmap(critic.compute_td_errors, (None, 0, None))(
            state.critic_params, transitions, step_size
        )
        indices = rows.locate(transitions.state)
        error_sums = scatter_add(
            (1 - self.step(iteration)) * error_sums.reshape(-1, 3),
            indices * error_sums.shape[1] + transitions.action,
            jnp.stack([jnp.ones_like(errors.mean), *errors], axis=1),
        ).reshape(error_sums.shape)

        trajectory_errors = errors.mean[: self.step_count]
        state, weights = self._update_statistics(
            problem, critic, state, trajectory, start_observations, trajectory_errors, iteration
        )
        assert state.statistics is not None
        occupancies = occupancies.update(indices[: self.step_count], weights, state.statistics)
        sample_counts, *sums = error_sums.T
        # A pseudo-observation of 0 prevents extreme estimates for actions with few samples.
        mean_errors = Moments(*(total / (sample_counts + 1) for total in sums))
        row_params, row_problem = take_policy_rows(rows, params, problem)
        jacobian = Moments(
            *(
                policy.compute_ascent_direction(row_params, row_problem, gradient.T)
                for gradient in occupancies.weight_errors(mean_errors)
            )
        )

        return_offset = state.return_offset
        if self.centre:
            return_offset = update_return_offset(
                return_offset, trajectory.transitions, trajectory_errors
            )
        error_sums, occupancies = rows.put(tables, (error_sums, occupancies))
        next_state = state._replace(
            critic_params=_train_critic(critic, state, trajectory, extra, step_size),
            return_offset=return_offset,
            accumulators=FactorizedAccumulators(error_sums, occupancies, exploration),
        )
        return next_state, Estimate(state.statistics.moments, jacobian, rows)


def concatenate_trees(*trees: ArrayTree) -> ArrayTree:
    """Concatenate the corresponding leaves of `trees` along their leading axes."""
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *trees)


def _train_critic(
    critic: AnyCritic,
    state: OnPolicyState,
    trajectory: Trajectory,
    extra: ExtraTransitions,
    step_size: Array,
) -> ArrayTree:
    """Train on the extra transitions first, so that the less noisy on-policy updates come last."""
    extra_count = len(extra.critic_weights)
    extra_transitions = jax.tree.map(lambda leaf: leaf[:extra_count], extra.transitions)
    step_sizes = concatenate_trees(
        jnp.minimum(step_size * extra.critic_weights, MAX_WEIGHTED_STEP_SIZE),
        jnp.full(len(trajectory.timesteps), step_size),
    )
    transitions = concatenate_trees(extra_transitions, trajectory.transitions)
    return rollout.train_critic(critic, state.critic_params, transitions, step_sizes)
