"""The rollouts of a perturbation estimator, which share one iteration's random numbers.

The nominal rollout simulates the policy's parameters θ themselves. A branch is a perturbed rollout
that starts from a copy of the nominal rollout's state and critic.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from jaxrisk import rollout
from jaxrisk.backends.reductions import sum_leading_axis
from jaxrisk.backends.rows import Rows, Table, select_rows
from jaxrisk.core.moments import Moments
from jaxrisk.core.types import ArrayTree, Params
from jaxrisk.critics.error_sums import ErrorSums
from jaxrisk.critics.variance import VarianceCritic
from jaxrisk.envs.protocol import Problem
from jaxrisk.estimators.episode_statistics import (
    CriticEvaluation,
    EpisodeStatistics,
    update_return_offset,
    update_statistics,
)
from jaxrisk.estimators.occupancy import Occupancies
from jaxrisk.estimators.start_distribution import predict_start_moments
from jaxrisk.policies.protocol import ParametricPolicy
from jaxrisk.rollout import BatchedRolloutState, EpisodeState, RolloutNoise


class PerturbationState(NamedTuple):
    """The state of a `Perturbation` estimator.

    Attributes:
      nominal: The state of the nominal rollout, without a batch axis.
      perturbed: The states of the perturbed rollouts, or None if they are branches.
      return_offset: The critics learn the return minus this value.
      timestep: The number of steps since the nominal rollout's episode started.
      statistics: The estimates from the nominal rollout's TD errors. None without branches, where
        the critic's prediction is reported, as in the published algorithm.
      occupancies: The nominal rollout's occupancies, or None unless the differences are local.
      hessian: The running Hessian estimate of a `NewtonEstimator`; otherwise None.
    """

    nominal: BatchedRolloutState
    perturbed: BatchedRolloutState | None
    return_offset: Array
    timestep: Array
    statistics: EpisodeStatistics | None
    occupancies: Occupancies | None
    hessian: Array | None = None


class CommonRollouts(NamedTuple):
    """Simulates rollouts that differ only in the policy's parameters.

    Attributes:
      problem: The problem to simulate.
      policy: The parametric policy.
      critic: The critic of every rollout.
      state: The estimator's state at the start of the iteration.
      noise: The randomness of the steps.
      start_observations: A sample of the start distribution, on which the critics are evaluated.
    """

    problem: Problem
    policy: ParametricPolicy
    critic: VarianceCritic
    state: PerturbationState
    noise: RolloutNoise
    start_observations: Array

    def train_critics(
        self, batched_params: Params, states: BatchedRolloutState, step_sizes: Array
    ) -> tuple[BatchedRolloutState, Moments]:
        """Train a critic on each rollout, and predict the offset return's moments from each."""
        states = self._simulate(
            self.critic, lambda params: params, batched_params, states, step_sizes
        )
        predict = jax.vmap(predict_start_moments, (None, 0, None))
        return states, predict(self.critic, states.critic_params, self.start_observations)

    def sum_branch_errors(self, params: Table, offsets: Array, rows: Rows) -> Moments:
        """Sum the nominal critic's TD errors by state along branches, shape [rollouts, rows].

        Each state's mean error over all branches is subtracted. Otherwise a critic that has not
        converged would turn a difference in the number of visits into a difference of the sums.

        Args:
          params: The table of logits θ.
          offsets: What each branch adds to `rows` of θ, shape [rollouts, rows, actions].
          rows: The states to perturb, and to sum the errors in.
        """
        env_state, critic_params = self.state.nominal
        initial_state = BatchedRolloutState(env_state, jnp.zeros((rows.count, 3)))
        _, sums = self._simulate(
            ErrorSums(self.critic, critic_params, rows),
            functools.partial(rows.add, params),
            offsets,
            replicate_tree(initial_state, len(offsets)),
            jnp.zeros(len(self.noise.restart)),
        )
        *error_sums, visit_counts = jnp.unstack(sums, axis=-1)
        visit_fractions = visit_counts / jnp.maximum(sum_leading_axis(visit_counts), 1)

        def center(total: Array) -> Array:
            deviation = total - visit_fractions * sum_leading_axis(total)
            # Adam would scale a deviation that is only rounding error up to a full step.
            rounding_error = jnp.finfo(total.dtype).eps ** 0.5 * jnp.abs(total)
            return jnp.where(jnp.abs(deviation) > rounding_error, deviation, 0)

        return Moments(*map(center, error_sums))

    def advance_nominal(
        self, params: Params, restart_rate: ArrayLike, centre: bool, iteration: ArrayLike
    ) -> tuple[PerturbationState, Rows | None]:
        """Record the nominal rollout, and update the critic and the statistics from it.

        Returns:
          The next state, and the rows whose occupancies were updated, if there are occupancies.
        """
        problem, policy, critic, state, noise, start_observations = self
        assert state.statistics is not None
        env_state, critic_params = state.nominal
        trajectory = rollout.collect_trajectory(
            problem,
            policy,
            params,
            EpisodeState(env_state, state.timestep),
            noise,
            state.return_offset,
            critic_update=rollout.OnlineCriticUpdate(critic, critic_params, critic.step(iteration)),
        )
        assert trajectory.critic_output is not None
        next_critic_params, (td_errors, _) = trajectory.critic_output
        evaluation = CriticEvaluation(
            critic, critic_params, state.return_offset, start_observations, td_errors
        )
        statistics, weights = update_statistics(
            state.statistics, problem, trajectory, evaluation, restart_rate, iteration
        )
        rows = None
        if state.occupancies is not None:
            states = trajectory.transitions.state
            rows = select_rows(params, states, len(problem.action_mask))
            updated = rows.take(state.occupancies).update(rows.locate(states), weights, statistics)
            state = state._replace(occupancies=rows.put(state.occupancies, updated))
        if centre:
            offset = update_return_offset(state.return_offset, trajectory.transitions, td_errors)
            state = state._replace(return_offset=offset)
        state = state._replace(
            nominal=BatchedRolloutState(trajectory.final_state.env_state, next_critic_params),
            timestep=trajectory.final_state.timestep,
            statistics=statistics,
        )
        return state, rows

    def _simulate(
        self,
        critic: VarianceCritic | ErrorSums,
        build_params: Callable[[ArrayTree], Params],
        batch: ArrayTree,
        states: BatchedRolloutState,
        step_sizes: Array,
    ) -> BatchedRolloutState:
        """Simulate one rollout for `build_params` of each element of `batch`."""

        def simulate(element: ArrayTree, state: BatchedRolloutState) -> BatchedRolloutState:
            return rollout.train_critic_online(
                self.problem,
                self.policy,
                critic,
                build_params(element),
                state,
                self.noise,
                step_sizes,
                self.state.return_offset,
            )

        return jax.vmap(simulate)(batch, states)


def replicate_tree(tree: ArrayTree, count: int) -> ArrayTree:
    """Return `count` copies of `tree` along a new leading axis."""
    return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (count, *jnp.shape(leaf))), tree)
