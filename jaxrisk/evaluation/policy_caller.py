"""Adapters through which rollouts simulate any callable policy, such as a user's function."""

import math
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxrisk.backends.indexing import INDEX_DTYPE
from jaxrisk.core.errors import InputError
from jaxrisk.core.struct import pytree_dataclass
from jaxrisk.core.types import EnvNoise, EnvState
from jaxrisk.envs.history import HistoryEnv, HistoryState
from jaxrisk.envs.protocol import AnyOutcome, Problem, has_discrete_observations
from jaxrisk.envs.simulator import Simulator
from jaxrisk.envs.spaces import Box
from jaxrisk.policies.spec import PolicySpec
from jaxrisk.policies.trained import TrainedPolicy


class PolicyArguments(NamedTuple):
    """The observation of a `CallingEnv`. `HistoryState` documents the fields."""

    state: EnvState
    time: Array
    earned: Array
    episode_seed: Array


@pytree_dataclass
class CallingEnv(HistoryEnv):
    """A problem that is observed through a policy's arguments, and takes its actions unconverted.

    A continuous action is clipped to the `Box`. An invalid action makes the reward NaN.
    """

    action_mask = None

    def observe(self, state: HistoryState) -> PolicyArguments:
        return PolicyArguments(self.get_policy_state(state), *state[1:])

    def convert_action(self, action: Array) -> Array:
        """Return the nearest action in a simulator's action space."""
        space = self.problem.actions
        action = _reshape_action(action, space.shape)
        if isinstance(space, Box):
            return jnp.clip(action.astype(float), space.low, space.high)
        return jnp.clip(action.astype(jnp.int32), 0, space.count - 1)

    def _step_inner(self, state: EnvState, action: Array, noise: EnvNoise) -> AnyOutcome:
        problem = self.problem
        if has_discrete_observations(problem):
            mask = jnp.asarray(problem.action_mask)[problem.observe(state)]
            is_chosen = _reshape_action(action, ()) == jnp.arange(len(mask))
            is_valid = (mask & is_chosen).any()
            outcome = problem.step(state, jnp.argmax(is_chosen).astype(INDEX_DTYPE), noise)
        else:
            if not isinstance(problem, Simulator):
                raise InputError(
                    "a policy function needs a table or a jaxrisk.simulator; got "
                    f"{type(problem).__name__}"
                )
            action = _reshape_action(action, problem.actions.shape)
            converted = self.convert_action(action)
            is_box = isinstance(problem.actions, Box)
            is_valid = (~jnp.isnan(action) if is_box else converted == action).all()
            outcome = problem.apply_action(state, converted, noise)
        return outcome._replace(reward=jnp.where(is_valid, outcome.reward, jnp.nan))


@pytree_dataclass
class PolicyCaller:
    """The sampling methods of `ParametricPolicy`, with a `TrainedPolicy` as the parameters."""

    def build_sampler(
        self, params: TrainedPolicy, problem: Problem, sample_count: float = math.inf
    ) -> TrainedPolicy:
        return params

    def sample_noise(self, problem: Problem, key: Array, count: int) -> Array:
        return jax.random.split(key, count)

    def select_action(
        self, sampler: TrainedPolicy, observation: PolicyArguments, noise: Array
    ) -> Array:
        policy = sampler.for_episode(jax.random.key(observation.episode_seed))
        return policy(observation.state, noise, observation.time, observation.earned)


def build_calling_spec(problem: Problem, policy: TrainedPolicy) -> PolicySpec:
    """Return a spec that calls `policy`. All such specs of a problem share its random numbers."""
    return PolicySpec(cast(Any, CallingEnv(problem)), cast(Any, PolicyCaller()), policy)


def _reshape_action(action: Array, shape: tuple[int, ...]) -> Array:
    if jnp.squeeze(action).shape != tuple(size for size in shape if size != 1):
        raise InputError(f"the policy must return an action of shape {shape}; got {action.shape}")
    return action.reshape(shape)
