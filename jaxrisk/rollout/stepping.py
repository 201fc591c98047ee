"""A single step of a policy on a problem, and the pre-sampled noise that drives it."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from jaxrisk.backends.indexing import INDEX_DTYPE
from jaxrisk.backends.random import quantize_probability, sample_uint32
from jaxrisk.core.types import ArrayTree, EnvState
from jaxrisk.envs.discounting import compute_offset_weight
from jaxrisk.envs.protocol import Problem, Transition, get_costs
from jaxrisk.policies.protocol import ParametricPolicy
from jaxrisk.rollout.types import RolloutNoise


def draw_noise(
    problem: Problem,
    policy: ParametricPolicy,
    key: Array,
    step_count: int,
    restart_probability: ArrayLike,
) -> RolloutNoise:
    """Draw the randomness of `step_count` steps, so that the inner loop needs no generator."""
    policy_key, problem_key, reset_key, restart_key = jax.random.split(key, 4)
    return RolloutNoise(
        policy.sample_noise(problem, policy_key, step_count),
        problem.noise(problem_key, step_count),
        problem.reset(reset_key, step_count),
        sample_uint32(restart_key, step_count) < quantize_probability(restart_probability),
    )


def step_env(
    problem: Problem,
    policy: ParametricPolicy,
    sampler: ArrayTree,
    return_offset: ArrayLike,
    env_state: EnvState,
    noise: RolloutNoise,
) -> tuple[EnvState, Transition]:
    """Take one step, and reset the problem if the step is terminal or forces a restart.

    A restart does not terminate the return: the transition keeps its true next state and its
    discount, so that a critic bootstraps from it.

    Args:
      problem: The problem to step.
      policy: The policy that selects the action.
      sampler: The policy's precomputed sampler for its current parameters.
      return_offset: Rewards are shifted so that every return, however it ends, decreases by exactly
        this value. Under the average-reward criterion the average reward does. The shift preserves
        the variance, and prevents large rewards from exhausting the precision of float32.
      env_state: The problem's current state.
      noise: The noise of one step, without the leading axis.

    Returns:
      The state to continue from, and the transition.
    """
    action = policy.select_action(sampler, problem.observe(env_state), noise.policy)
    return apply_action(problem, return_offset, env_state, action, noise)


def apply_action(
    problem: Problem,
    return_offset: ArrayLike,
    env_state: EnvState,
    action: Array,
    noise: RolloutNoise,
) -> tuple[EnvState, Transition]:
    """Return the result of `step_env` for a given `action`."""
    observation = problem.observe(env_state)
    outcome = problem.step(env_state, action, noise.problem)
    next_state, reward, terminal, *_ = outcome
    is_last = terminal | noise.restart
    state_after_reset = jax.tree.map(
        functools.partial(_select_branchless, is_last), noise.reset_state, next_state
    )
    if problem.average:
        discount = jnp.ones_like(reward)
        offset_weight = discount
        # The process never terminates: a terminal step leads back to an initial state.
        next_state = state_after_reset
    else:
        discount = problem.discount * (1 - terminal.astype(reward.dtype))
        offset_weight = compute_offset_weight(problem, env_state, next_state, terminal)
    reward -= offset_weight * return_offset
    transition = Transition(
        observation, action, reward, discount, problem.observe(next_state), is_last, offset_weight
    )
    return state_after_reset, transition._replace(costs=get_costs(outcome))


def _select_branchless(condition: Array, on_true: Array, on_false: Array) -> Array:
    if on_true.dtype != INDEX_DTYPE:
        return jnp.where(condition, on_true, on_false)
    # For indices, `where` compiles to a branch that the CPU cannot predict.
    return on_false + condition.astype(INDEX_DTYPE) * (on_true - on_false)
