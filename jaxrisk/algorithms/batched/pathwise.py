"""Pathwise policy gradients: backpropagation through a differentiable simulator."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxrisk.algorithms.batched.base import BatchedLearner, BatchedState
from jaxrisk.algorithms.batched.utility import Utility
from jaxrisk.algorithms.batched.visits import VisitStatistics, measure_visits, pool_visits
from jaxrisk.core.errors import InputError, wrap_user_errors
from jaxrisk.core.struct import pytree_dataclass, static_field
from jaxrisk.core.tracers import is_traced
from jaxrisk.core.types import ArrayTree
from jaxrisk.envs.discounting import compute_effective_horizon
from jaxrisk.envs.protocol import Problem, get_costs
from jaxrisk.envs.spaces import Box
from jaxrisk.rollout import RolloutLength
from jaxrisk.rollout.discounting import TRAINING_TRUNCATION_WEIGHT
from jaxrisk.rollout.parallel import EpisodeProgress, collect_parallel_steps, start_episodes

DEFAULT_EPISODE_LENGTH = 256
"""The rollout length if neither a horizon nor a concrete discount bounds an episode."""
TARGET_ITERATIONS = 1000
MIN_ENV_COUNT = 16


@pytree_dataclass
class Pathwise(BatchedLearner):
    """Differentiates the expected utility through the simulator. See `BatchedLearner`.

    An iteration simulates one episode in every environment, for at most `rollout_length` steps. By
    default that is the horizon, or the number of steps until `discount ** t` is 0.001. The gradient
    is biased where the reward, the dynamics or the termination jump with the action.

    Attributes:
      segment_length: A longer rollout is split into segments of at most this many steps, which the
        backward pass recomputes one at a time. Memory then holds one segment's activations.
    """

    segment_length: RolloutLength = static_field(default=64)

    def check(self, problem: Problem) -> None:
        if not isinstance(getattr(problem, "actions", None), Box):
            raise InputError(
                "pathwise differentiates with respect to the action, so it needs a simulator whose "
                "actions are a Box; for discrete actions use ppo"
            )
        super().check(problem)
        with wrap_user_errors("differentiating the simulator, as pathwise requires,"):
            jax.eval_shape(_differentiate_step, problem)

    def count_transitions(self, iterations: int) -> int:
        if self.env_count is None or self.rollout_length is None:
            return super().count_transitions(iterations)
        return iterations * self.env_count * math.prod(self._split_rollout())

    def _split_rollout(self) -> tuple[int, int]:
        """Return the number of segments and their length."""
        length = self.rollout_length or DEFAULT_EPISODE_LENGTH
        segment_count = math.ceil(length / self.segment_length)
        return segment_count, math.ceil(length / segment_count)

    def _count_stored_steps(self) -> int:
        return (self.env_count or MIN_ENV_COUNT) * sum(self._split_rollout())

    def _suggest_settings(self, problem: Problem, transitions: int) -> dict[str, Any]:
        length = self.rollout_length or _choose_episode_length(problem)
        env_count = 2 ** round(math.log2(transitions / (length * TARGET_ITERATIONS)))
        return {
            "rollout_length": length,
            "env_count": max(env_count, MIN_ENV_COUNT),
            "learning_rate": 0.15,
            "noise": 0.0,
            "final_noise": 0.0,
        }

    def _init_estimator(self, problem: Problem, key: Array) -> None:
        return None

    def _improve_policy(
        self, problem: Problem, state: BatchedState, key: Array
    ) -> tuple[BatchedState, VisitStatistics]:
        def simulate(weights: ArrayTree) -> tuple[Array, VisitStatistics]:
            return self._simulate_episodes(problem, state.params._replace(network=weights), key)

        weights = state.params.network
        returns, returns_vjp, visits = jax.vjp(simulate, weights, has_aux=True)
        episode_count = returns.shape[1]
        state, utilities = self._track_returns(state, returns, jnp.ones(episode_count, bool))
        slopes = jnp.stack(list(map(Utility.compute_slope, utilities, returns)))
        (gradient,) = returns_vjp(-slopes / episode_count)
        weights, optimizer_state = self._descend(
            self.policy, weights, state.optimizer_state, gradient, state.iteration
        )
        params = state.params._replace(network=weights)
        return state._replace(params=params, optimizer_state=optimizer_state), visits

    def _simulate_episodes(
        self, problem: Problem, params: ArrayTree, key: Array
    ) -> tuple[Array, VisitStatistics]:
        """Return the first episodes' returns [signals, environments], and their visits."""
        assert self.env_count is not None
        segment_count, segment_length = self._split_rollout()

        def simulate_segment(
            carry: tuple[EpisodeProgress, Array], key: Array
        ) -> tuple[tuple[EpisodeProgress, Array], tuple[Array, Array, VisitStatistics]]:
            progress, is_active = carry
            progress, steps = collect_parallel_steps(
                problem, self.policy, params, progress, key, segment_length
            )
            has_ended = jnp.cumsum(steps.transitions.ends_episode, axis=0) > 0
            is_first_episode = is_active & jnp.vstack([is_active, ~has_ended[:-1]])
            weights = jnp.where(is_first_episode, steps.progress.weight, 0)
            signals = self.risk.list_signals(steps.transitions.reward, steps.transitions.costs)
            rewards = jnp.sum(weights * jnp.stack(signals), axis=1)
            # The constant keeps the weights positive after every episode has ended.
            weights = lax.stop_gradient(weights) + 1e-12
            visits = measure_visits(problem, lax.stop_gradient(steps), weights)
            return (progress, is_active & ~has_ended[-1]), (rewards, weights.sum(), visits)

        body: Any = simulate_segment
        if segment_count > 1:
            body = jax.checkpoint(simulate_segment, prevent_cse=False)
        keys = jax.random.split(key, 1 + segment_count)
        carry = start_episodes(problem, keys[0], self.env_count), jnp.ones(self.env_count, bool)
        _, (rewards, weights, visits) = lax.scan(body, carry, keys[1:])
        return rewards.sum(axis=0), pool_visits(visits, weights / weights.sum())


def _differentiate_step(problem: Any) -> ArrayTree:
    """Return the gradient of two rewards, which needs every derivative of the dynamics."""

    def sum_rewards(action: Array) -> Array:
        batch = problem.reset(jax.random.key(0), 1), problem.noise(jax.random.key(0), 1)
        state, noise = jax.tree.map(lambda leaf: leaf[0], batch)
        outcome = problem.step(state, action, noise)
        next_reward = problem.step(outcome.next_state, action, noise).reward
        costs = sum((get_costs(outcome) or {}).values())
        return outcome.reward + costs + next_reward + problem.observe(outcome.next_state).sum()

    return jax.grad(sum_rewards)(jnp.zeros(problem.actions.shape))


def _choose_episode_length(problem: Problem) -> int:
    length = problem.horizon or getattr(problem, "time_limit", None) or math.inf
    if not is_traced(problem.discount):
        length = min(length, compute_effective_horizon(problem, TRAINING_TRUNCATION_WEIGHT))
    return DEFAULT_EPISODE_LENGTH if math.isinf(length) else int(length)
