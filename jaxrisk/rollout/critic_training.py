"""Inner loops that train a critic and record nothing."""

from jaxtyping import Array, ArrayLike

from jaxrisk.backends.scan import scan
from jaxrisk.core.types import ArrayTree, CriticParams, Params
from jaxrisk.critics.error_sums import ErrorSums
from jaxrisk.critics.td import Critic
from jaxrisk.envs.protocol import Problem, Transition
from jaxrisk.policies.protocol import ParametricPolicy
from jaxrisk.rollout.stepping import step_env
from jaxrisk.rollout.types import BatchedRolloutState, RolloutNoise


def train_critic_online(
    problem: Problem,
    policy: ParametricPolicy,
    critic: Critic | ErrorSums,
    params: Params,
    rollout_state: BatchedRolloutState,
    noise: RolloutNoise,
    step_sizes: Array,
    return_offset: ArrayLike,
) -> BatchedRolloutState:
    """Simulate a rollout and train a critic on it. Under `vmap`, a CPU interleaves the rollouts.

    Args:
      problem: The problem to simulate.
      policy: The policy that selects the actions.
      critic: The critic to train.
      params: The policy's parameters.
      rollout_state: The state and the critic weights to start from.
      noise: The rollout's randomness.
      step_sizes: The critic's step size for every transition, shape [rollout_length].
      return_offset: The value subtracted from every return; see `step_env`.

    Returns:
      The state and the critic weights after the last step.
    """
    sampler = policy.build_sampler(params, problem, len(step_sizes))
    constants = (problem, policy, sampler, return_offset, critic)
    final_state, _ = scan(
        _step_and_update_critic, constants, rollout_state, (noise, step_sizes), interleave=True
    )
    return final_state


def train_critic(
    critic: Critic, critic_params: CriticParams, transitions: Transition, step_sizes: Array
) -> CriticParams:
    """Update `critic_params` on `transitions` in order, with one step size per transition."""
    critic_params, _ = scan(_update_critic, critic, critic_params, (transitions, step_sizes))
    return critic_params


def _step_and_update_critic(
    constants: tuple[Problem, ParametricPolicy, ArrayTree, ArrayLike, Critic | ErrorSums],
    rollout_state: BatchedRolloutState,
    inputs: tuple[RolloutNoise, Array],
) -> tuple[BatchedRolloutState, None]:
    problem, policy, sampler, return_offset, critic = constants
    noise, step_size = inputs
    env_state, transition = step_env(
        problem, policy, sampler, return_offset, rollout_state.env_state, noise
    )
    critic_params = critic.update(rollout_state.critic_params, transition, step_size)
    return BatchedRolloutState(env_state, critic_params), None


def _update_critic(
    critic: Critic, critic_params: CriticParams, inputs: tuple[Transition, Array]
) -> tuple[CriticParams, None]:
    transition, step_size = inputs
    return critic.update(critic_params, transition, step_size), None
