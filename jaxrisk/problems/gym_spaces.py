"""Converts Gymnasium's observation and action spaces."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from jaxrisk.core.errors import InputError
from jaxrisk.core.types import ArrayTree
from jaxrisk.envs.spaces import ActionSpace, Box, Choices


def encode_observation(space: spaces.Space, observation: Any) -> ArrayTree:
    """Return the features of one observation: its numbers, with discrete ones one-hot."""
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        return jnp.asarray(observation, float)
    if isinstance(space, spaces.Discrete):
        return jax.nn.one_hot(observation - int(space.start), int(space.n))
    if isinstance(space, spaces.MultiDiscrete):
        indices = jnp.ravel(observation - space.start.astype(np.int32))
        return jnp.concatenate(list(map(jax.nn.one_hot, indices, space.nvec.ravel().tolist())))
    if isinstance(space, spaces.Dict):
        return {key: encode_observation(space[key], observation[key]) for key in space}
    if isinstance(space, spaces.Tuple):
        return tuple(map(encode_observation, space, observation))
    raise InputError(
        "the observation space must consist of Box, Discrete, MultiDiscrete and MultiBinary "
        f"spaces; got {space}. Convert it with gymnasium.wrappers.TransformObservation"
    )


def convert_action_space(
    space: spaces.Space,
) -> tuple[ActionSpace, Callable[[np.ndarray], np.ndarray]]:
    """Return the equivalent action space, and a function that maps its actions into `space`."""
    if isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating):
        actions: ActionSpace = Box(space.low, space.high)
    elif isinstance(space, spaces.Discrete):
        actions = Choices(int(space.n))
    elif isinstance(space, spaces.MultiBinary):
        actions = Choices(2, space.shape)
    elif isinstance(space, spaces.MultiDiscrete) and np.ptp(space.nvec) == 0:
        actions = Choices(int(space.nvec.max()), space.shape)
    else:
        raise InputError(
            "the action space must be a floating-point Box, Discrete, MultiBinary, or "
            f"MultiDiscrete with equal sizes; got {space}. Convert it with "
            "gymnasium.wrappers.TransformAction"
        )
    start = getattr(space, "start", 0)
    return actions, lambda values: np.asarray(values + start, space.dtype)
