"""Validation and defaults for the arguments of the exact evaluation and gradient functions."""

import numpy as np
from numpy.typing import ArrayLike

from jaxrisk.core.errors import InputError
from jaxrisk.core.types import Numeric
from jaxrisk.envs.horizon import KnownModel
from jaxrisk.envs.model import Model, get_problem
from jaxrisk.envs.protocol import Problem

PROBABILITY_SUM_TOLERANCE = 1e-4
"""Action probabilities whose sum is this close to 1 are accepted, and normalized."""


def require_known_model(problem: Problem | Model) -> KnownModel:
    """Return `problem`, unwrapped if it is a `Model`. Raise `InputError` if it is not tabular."""
    unwrapped = get_problem(problem)
    if not isinstance(unwrapped, KnownModel):
        raise InputError(
            f"problem must be a known model for an exact result; got {type(unwrapped).__name__}. "
            "Use jaxrisk.distribution to evaluate a policy by sampling"
        )
    return unwrapped


def build_uniform_policy(problem: KnownModel) -> np.ndarray:
    """Return equal probabilities for each state's available actions, shape [states, actions]."""
    action_mask = np.asarray(problem.action_mask)
    return action_mask / action_mask.sum(axis=-1, keepdims=True)


def resolve_probabilities(problem: KnownModel, probabilities: ArrayLike | None) -> np.ndarray:
    """Return the validated `probabilities`, or the uniform policy if they are None."""
    if probabilities is None:
        return build_uniform_policy(problem)
    if callable(probabilities):
        raise InputError(
            f"probabilities must be an array; got a callable {type(probabilities).__name__}. "
            "Pass the policy's probabilities, or pass the policy to jaxrisk.distribution"
        )
    return validate_probabilities(np.asarray(problem.action_mask), probabilities)


def validate_probabilities(action_mask: np.ndarray, probabilities: ArrayLike) -> np.ndarray:
    """Return `probabilities` in float64, normalized to sum to 1 in each state.

    Args:
      action_mask: The available actions, shape [states, actions].
      probabilities: One or more policies, shape [..., states, actions].

    Raises:
      InputError: If the shape is wrong, or a row is not a distribution over the available actions.
    """
    policies = np.asarray(probabilities, np.float64)
    if policies.shape[-2:] != action_mask.shape:
        raise InputError(
            f"policy probabilities must have shape {action_mask.shape} (states, actions); "
            f"got {policies.shape}"
        )
    total = policies.sum(axis=-1, keepdims=True)
    is_normalized = np.abs(total - 1) <= PROBABILITY_SUM_TOLERANCE
    is_valid = (policies >= 0) & (action_mask | (policies == 0)) & is_normalized
    if not is_valid.all():
        row_index = tuple(np.argwhere(~is_valid)[0, :-1])
        state = row_index[-1]
        raise InputError(
            f"policy probabilities in state {state} must be nonnegative and sum to 1 over the "
            f"available actions {np.flatnonzero(action_mask[state])}; got {policies[row_index]}"
        )
    return policies / total


def validate_shape(name: str, value: ArrayLike, shape: tuple[int, ...]) -> Numeric:
    """Return `value` in float64. Raise an `InputError` that cites `name` unless it has `shape`."""
    if np.shape(value) != shape:
        raise InputError(f"{name} must have shape {shape}; got {np.shape(value)}")
    return np.asarray(value, np.float64)
