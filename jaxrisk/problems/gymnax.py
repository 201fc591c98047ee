"""An adapter from gymnax environments to simulators."""

import functools
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.tree_util import Partial

from jaxrisk.core.errors import InputError, wrap_user_errors
from jaxrisk.core.ranges import Fraction
from jaxrisk.core.types import ArrayTree, EnvState
from jaxrisk.envs.simulator import Simulator
from jaxrisk.envs.spaces import Box
from jaxrisk.problems.from_functions import simulator

GymnaxEnv: TypeAlias = Any
"""A gymnax `Environment`. gymnax is an optional dependency, so its types are not imported."""
GymnaxParams: TypeAlias = Any
"""A gymnax `EnvParams`."""
GymnaxState: TypeAlias = tuple[ArrayTree, EnvState]
"""An observation and the gymnax state that it belongs to."""


def from_gymnax(
    environment: GymnaxEnv | str,
    params: GymnaxParams | None = None,
    *,
    discount: float | None = None,
) -> Simulator:
    """Build a simulator from a gymnax environment.

    Args:
      environment: A gymnax environment with `Discrete` or `Box` actions, or its registered name.
      params: The environment's parameters. The default is `environment.default_params`.
      discount: The discount factor, in [0, 1]. If it is set, only termination ends the return: the
        time limit is a truncation, and the return continues past it. If it is None, the return is
        undiscounted and `params.max_steps_in_episode` is the horizon.

    Returns:
      A simulator whose state is the pair (observation, gymnax state), and whose features are the
      standardized observation.

    Raises:
      InputError: If `environment` is a name that is unknown or gymnax is not installed, the action
        space is not supported, or the environment fails the checks of `jaxrisk.simulator`.
    """
    env = _make_environment(environment) if isinstance(environment, str) else environment
    params = env.default_params if params is None else params
    space = env.action_space(params)
    if hasattr(space, "n"):
        actions: int | Box = int(space.n)
    elif hasattr(space, "low"):
        actions = Box(
            np.broadcast_to(space.low, space.shape), np.broadcast_to(space.high, space.shape)
        )
    else:
        raise InputError(
            f"environment must have Discrete or Box actions; {env.name} has {type(space).__name__}"
        )
    # `functools.partial` keeps `params` static, because some of them determine array shapes.
    return simulator(
        Partial(functools.partial(_reset, env, params)),
        Partial(functools.partial(_step, env, params)),
        _get_observation,
        actions=actions,
        discount=discount,
        horizon=int(params.max_steps_in_episode) if discount is None else None,
        time_limit=int(params.max_steps_in_episode),
    )


def load_gymnax(name: str, discount: Fraction | None = None) -> Simulator:
    """Build the simulator for `gymnax/NAME`. `load` validates settings against this signature."""
    return from_gymnax(name, discount=discount)


def _make_environment(name: str) -> GymnaxEnv:
    try:
        import gymnax
    except ImportError:
        raise InputError(f"gymnax/{name} needs gymnax: pip install 'jaxrisk[gymnax]'") from None
    with wrap_user_errors(f"gymnax/{name}"):
        return gymnax.make(name)[0]


def _reset(env: GymnaxEnv, params: GymnaxParams, key: jax.Array) -> GymnaxState:
    return tuple(env.reset_env(key, params))


def _step(
    env: GymnaxEnv, params: GymnaxParams, state: GymnaxState, action: jax.Array, key: jax.Array
) -> tuple[GymnaxState, jax.Array, jax.Array]:
    _, env_state = state
    # Unlike `step`, `step_env` does not reset the environment at the time limit.
    observation, env_state, reward, terminated, _ = env.step_env(key, env_state, action, params)
    return (observation, env_state), reward, terminated


def _get_observation(state: GymnaxState) -> ArrayTree:
    return state[0]
