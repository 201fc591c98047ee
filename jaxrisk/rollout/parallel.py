"""Rollouts of one policy in many parallel environments. γ is the discount factor."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, ArrayLike

from jaxrisk.core.types import ArrayTree, EnvState, Params
from jaxrisk.envs.host import NO_SESSION, is_on_host
from jaxrisk.envs.protocol import Problem, Transition, get_cost_names
from jaxrisk.policies.protocol import ParametricPolicy
from jaxrisk.rollout.host import attach_session, step_batch
from jaxrisk.rollout.stepping import draw_noise
from jaxrisk.rollout.types import RolloutNoise

NO_STEP_LIMIT = 2**31 - 1


class EpisodeProgress(NamedTuple):
    """The episodes in progress. Every leaf has a leading axis over the environments.

    Attributes:
      env_state: The problem's current state.
      earned: The discounted return accumulated so far.
      weight: The discount weight γᵗ of the next reward.
      remaining_steps: The number of steps after which the episode is truncated.
      spent: The discounted sum of every cost so far by name, or None if the problem has no costs.
      session: For a `HostSimulator`, the scalar id of its environments, and otherwise None.
    """

    env_state: EnvState
    earned: Array
    weight: Array
    remaining_steps: Array
    spent: dict[str, Array] | None = None
    session: Array | None = None


class ParallelSteps(NamedTuple):
    """Recorded steps. Every leaf has the leading axes [steps, environments].

    Attributes:
      transitions: The transitions. A truncated episode's last one keeps its next state and its
        discount, whereas a terminal one has a discount of 0.
      progress: The progress of the episode before every step.
      action_noise: The noise from which the policy selected every action.
      is_padding: For a `HostSimulator`, the steps that belong to no episode, and otherwise None.
    """

    transitions: Transition
    progress: EpisodeProgress
    action_noise: Array
    is_padding: Array | None = None

    @property
    def is_real(self) -> Array:
        """Whether each step belongs to an episode. It is a scalar if all of them do."""
        return jnp.bool(True) if self.is_padding is None else ~self.is_padding

    @property
    def next_earned(self) -> Array:
        """The discounted return accumulated after every step."""
        return self.progress.earned + self.progress.weight * self.transitions.reward

    @property
    def next_spent(self) -> dict[str, Array] | None:
        """The discounted costs accumulated after every step."""
        return jax.tree.map(
            lambda spent, cost: spent + self.progress.weight * cost,
            self.progress.spent,
            self.transitions.costs,
        )

    @property
    def next_weight(self) -> Array:
        """The discount weight after every step, which is 0 after a terminal one."""
        return self.progress.weight * self.transitions.discount


def start_episodes(
    problem: Problem, key: Array, env_count: int, group_size: int = 1
) -> EpisodeProgress:
    """Start an episode in each of `env_count` environments. See `collect_parallel_steps`."""
    env_state = _share_in_groups(problem.reset(key, env_count), env_count, group_size)
    step_limits = jnp.full(env_count, NO_STEP_LIMIT, jnp.int32)
    zeros = jnp.zeros(env_count)
    spent = dict.fromkeys(get_cost_names(problem), zeros) or None
    return EpisodeProgress(
        env_state,
        zeros,
        jnp.ones(env_count),
        step_limits,
        spent,
        jnp.int32(NO_SESSION) if is_on_host(problem) else None,
    )


def collect_parallel_steps(
    problem: Problem,
    policy: ParametricPolicy,
    params: Params,
    progress: EpisodeProgress,
    key: Array,
    step_count: int,
    step_limit: ArrayLike = NO_STEP_LIMIT,
    group_size: int = 1,
) -> tuple[EpisodeProgress, ParallelSteps]:
    """Advance every environment by `step_count` steps, and reset it whenever its episode ends.

    Args:
      step_limit: The number of steps after which a new episode is truncated.
      group_size: This many environments, at a stride of `env_count / group_size`, have common
        random numbers in the problem. Their action noise is independent.

    Returns:
      The progress from which the next rollout continues, and the steps.
    """
    shape = step_count, len(progress.earned)
    sampler = policy.build_sampler(params, problem)
    if progress.session is not None:
        progress = _attach(problem, progress, key)

    def take_step(
        progress: EpisodeProgress, noise: RolloutNoise
    ) -> tuple[EpisodeProgress, ParallelSteps]:
        shared = noise.problem, noise.reset_state
        problem_noise, reset_state = _share_in_groups(shared, shape[1], group_size)
        is_truncated = progress.remaining_steps <= 1
        noise = RolloutNoise(noise.policy, problem_noise, reset_state, is_truncated)
        session, env_state, transition, is_padding = step_batch(
            problem, policy, sampler, 0.0, progress.session, progress.env_state, noise
        )
        step = ParallelSteps(transition, progress, noise.policy, is_padding)
        is_last = transition.ends_episode
        next_progress = EpisodeProgress(
            env_state=env_state,
            earned=jnp.where(is_last, 0, step.next_earned),
            weight=jnp.where(is_last, 1, step.next_weight),
            remaining_steps=jnp.where(is_last, step_limit, progress.remaining_steps - 1),
            spent=jax.tree.map(lambda spent: jnp.where(is_last, 0, spent), step.next_spent),
            session=session,
        )
        return next_progress, step

    def split_leading_axis(leaf: Array) -> ArrayTree:
        return leaf.reshape(shape + leaf.shape[1:])

    noise = draw_noise(problem, policy, key, math.prod(shape), 0.0)
    return lax.scan(take_step, progress, jax.tree.map(split_leading_axis, noise))


def _attach(problem: Problem, progress: EpisodeProgress, key: Array) -> EpisodeProgress:
    """Continue a host's episodes if its environments still exist, and otherwise start new ones."""
    assert progress.session is not None
    initial = start_episodes(problem, key, len(progress.earned))
    session, env_state, is_reset = attach_session(
        problem, progress.session, initial.env_state, key, is_single_episode=False
    )
    initial = initial._replace(env_state=env_state, remaining_steps=progress.remaining_steps)
    return optax.tree.where(is_reset, initial, progress)._replace(session=session)


def _share_in_groups(tree: ArrayTree, env_count: int, group_size: int) -> ArrayTree:
    """Repeat the first `env_count / group_size` entries of every leaf."""
    return jax.tree.map(
        lambda leaf: jnp.concatenate([leaf[: env_count // group_size]] * group_size), tree
    )
