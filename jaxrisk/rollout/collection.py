"""Collection of transitions, along a trajectory or from chosen states."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike

from jaxrisk.backends.cpu_fusion import HAS_PER_CALL_FUSION
from jaxrisk.backends.indexing import INDEX_DTYPE
from jaxrisk.backends.rows import is_lazy
from jaxrisk.backends.scan import scan
from jaxrisk.core.moments import Moments
from jaxrisk.core.types import ArrayTree, CriticParams, EnvState, Params
from jaxrisk.critics.td import Critic
from jaxrisk.envs.protocol import Problem, Transition, has_discrete_observations
from jaxrisk.policies.protocol import ParametricPolicy
from jaxrisk.rollout.stepping import apply_action, draw_noise, step_env
from jaxrisk.rollout.types import EpisodeState, OnlineCriticUpdate, RolloutNoise, Trajectory


class _LoopConstants(NamedTuple):
    problem: Problem
    policy: ParametricPolicy
    sampler: ArrayTree
    return_offset: ArrayLike
    max_episode_steps: ArrayLike | None
    critic: Critic | None
    step_size: Array | None


class _StepOutput(NamedTuple):
    transition: Transition | None
    """None if the transitions are recomputed after the loop."""
    episode_state: EpisodeState
    action: Array
    td_errors: Moments | None
    """None unless a critic is trained online."""


def collect_trajectory(
    problem: Problem,
    policy: ParametricPolicy,
    params: Params,
    initial_state: EpisodeState,
    noise: RolloutNoise,
    return_offset: ArrayLike,
    *,
    max_episode_steps: ArrayLike | None = None,
    critic_update: OnlineCriticUpdate | None = None,
) -> Trajectory:
    """Simulate and record one rollout.

    Args:
      problem: The problem to simulate.
      policy: The policy that selects the actions.
      params: The policy's parameters.
      initial_state: The state to start from, which may be in the middle of an episode.
      noise: The rollout's randomness. The leading axis sets the number of steps.
      return_offset: The value subtracted from every return; see `step_env`.
      max_episode_steps: If not None, an episode restarts after this many steps.
      critic_update: If not None, this critic is trained on the rollout.
    """
    # Without per-call fusion (see `cpu_fusion`), XLA cannot fuse a loop that also trains the
    # critic, because it is too large.
    is_linear = critic_update is not None and isinstance(critic_update.critic, Critic)
    online_update = critic_update if is_linear and HAS_PER_CALL_FUSION else None
    critic, critic_params, step_size = online_update or (None, None, None)
    sampler = policy.build_sampler(params, problem, len(noise.restart))
    (final_state, critic_params), (transitions, episode_states, actions, td_errors) = scan(
        _collect_step,
        _LoopConstants(
            problem, policy, sampler, return_offset, max_episode_steps, critic, step_size
        ),
        (initial_state, critic_params),
        noise,
        interleave=has_discrete_observations(problem),
    )
    env_states, timesteps = episode_states
    if transitions is None:
        replay_step = functools.partial(apply_action, problem, return_offset)
        _, transitions = jax.vmap(replay_step)(env_states, actions, noise)
    is_last = jnp.append(timesteps[1:], final_state.timestep) == 0
    transitions = transitions._replace(ends_episode=is_last)
    critic_output = None if online_update is None else (critic_params, td_errors)
    if critic_update is not None and online_update is None:
        critic, critic_params, step_size = critic_update
        critic_output = critic.update_on_trajectory(critic_params, transitions, step_size)
    return Trajectory(final_state, transitions, timesteps, env_states, critic_output)


def sample_transitions(
    problem: Problem,
    policy: ParametricPolicy,
    params: Params,
    env_states: EnvState,
    key: Array,
    return_offset: ArrayLike,
) -> tuple[EnvState, Transition]:
    """Take one independent step from every state in the batch `env_states`.

    Returns:
      The states to continue from, and the transitions, which are all marked as `ends_episode`.
    """
    state_count = len(jax.tree.leaves(env_states)[0])
    sampler = policy.build_sampler(params, problem)
    noise = draw_noise(problem, policy, key, state_count, 0.0)
    take_step = functools.partial(step_env, problem, policy, sampler, return_offset)
    next_states, transitions = jax.vmap(take_step)(env_states, noise)
    return next_states, transitions._replace(ends_episode=jnp.ones(state_count, bool))


def estimate_pilot_mean(
    problem: Problem, policy: ParametricPolicy, params: Params, noise: RolloutNoise
) -> Array:
    """Estimate the mean return from one rollout, as the constant whose TD errors sum to 0."""
    trajectory = collect_trajectory(problem, policy, params, noise.initial_state, noise, 0.0)
    transitions = trajectory.transitions
    total_weight = jnp.sum(transitions.shift_weight)
    return jnp.sum(transitions.reward) / jnp.where(total_weight > 0, total_weight, 1)


def _collect_step(
    constants: _LoopConstants, carry: tuple[EpisodeState, CriticParams], noise: RolloutNoise
) -> tuple[tuple[EpisodeState, CriticParams], _StepOutput]:
    problem, policy, sampler, return_offset, max_episode_steps, critic, step_size = constants
    episode_state, critic_params = carry
    env_state, timestep = episode_state
    if max_episode_steps is not None:
        noise = noise._replace(restart=noise.restart | (timestep + 1 >= max_episode_steps))
    next_state, transition = step_env(problem, policy, sampler, return_offset, env_state, noise)
    next_timestep = (timestep + 1) * (1 - jnp.asarray(transition.ends_episode, INDEX_DTYPE))
    td_errors = None
    if critic is not None and step_size is not None:
        # The barrier completes these reads before the write. Otherwise XLA copies the table.
        critic_params, td_errors = lax.optimization_barrier(
            (critic_params, critic.compute_td_errors(critic_params, transition, step_size))
        )
        critic_params = critic.update(critic_params, transition, step_size)
    # The transitions of a table that fits in the cache are not stored. They are recomputed after
    # the loop in one vectorized pass, from which XLA removes the fields that are never read.
    is_recomputed = has_discrete_observations(problem) and not is_lazy(sampler)
    stored_transition = None if is_recomputed else transition
    output = _StepOutput(stored_transition, episode_state, transition.action, td_errors)
    return (EpisodeState(next_state, next_timestep), critic_params), output
