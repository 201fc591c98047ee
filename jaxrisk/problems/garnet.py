"""Garnet problems: randomly generated tabular MDPs."""

import math
from typing import Annotated

import numpy as np
from annotated_types import Ge, Le

from jaxrisk.core.errors import InputError
from jaxrisk.core.ranges import Fraction, NonNegative
from jaxrisk.envs.labels import Labels
from jaxrisk.envs.model import Model
from jaxrisk.envs.outcomes import MAX_PAIRS, from_outcomes
from jaxrisk.envs.protocol import Features

Count = Annotated[int, Ge(1)]


def garnet(
    states: Count = 30,
    actions: Count = 4,
    outcomes: Count = 2,
    reward_noise: NonNegative = 0.1,
    seed: Annotated[int, Ge(0)] = 0,
    discount: Fraction = 0.9,
    bits: Annotated[int, Ge(0), Le(64)] = 0,
    ones: Count = 3,
) -> Model:
    """Generate a random MDP, as in Bhatnagar et al. (2009).

    The probabilities of a state-action pair are the gaps between uniform cut points in [0, 1]. The
    mean reward of every outcome is a standard normal sample.

    Args:
      states: The number of states.
      actions: The number of actions.
      outcomes: The number of distinct next states of every state-action pair.
      reward_noise: The standard deviation of the Gaussian noise on every reward.
      seed: The seed from which the MDP is generated.
      discount: The discount factor.
      bits: If positive, learners observe every state as a distinct binary vector of this length,
        and the policy has one block of parameters per action.
      ones: The number of ones in every binary vector.

    Raises:
      InputError: If `outcomes` exceeds `states`, there are fewer binary vectors than states, or the
        model is too large.
    """
    if outcomes > states:
        raise InputError(f"garnet: outcomes must be at most states ({states}); got {outcomes}")
    outcome_count = states * actions * outcomes
    if outcome_count > MAX_PAIRS:
        raise InputError(
            f"garnet: states × actions × outcomes must be at most {MAX_PAIRS:,}; "
            f"got {outcome_count:,}"
        )
    rng = np.random.default_rng(seed)
    shape = (states, actions, outcomes)
    next_state = _sample_next_states(rng, shape)
    cut_points = np.sort(rng.random((states, actions, outcomes - 1)), axis=-1)
    state, action, _ = np.indices(shape, sparse=True)
    mdp = from_outcomes(
        state,
        action,
        next_state,
        probability=np.diff(cut_points, prepend=0, append=1),
        reward=rng.normal(size=shape),
        reward_noise=reward_noise,
        discount=discount,
        features=_sample_binary_features(rng, states, actions, bits, ones) if bits else None,
    )
    return Model(mdp, Labels.from_counts(states, actions))


def _sample_next_states(rng: np.random.Generator, shape: tuple[int, int, int]) -> np.ndarray:
    """Sample next states without replacement by Floyd's algorithm, for all pairs at once."""
    state_count, action_count, outcome_count = shape
    next_state = np.empty(shape, int)
    for index, max_state in enumerate(range(state_count - outcome_count, state_count)):
        candidate = rng.integers(max_state + 1, size=(state_count, action_count))
        is_duplicate = (next_state[..., :index] == candidate[..., None]).any(axis=-1)
        next_state[..., index] = np.where(is_duplicate, max_state, candidate)
    return next_state


def _sample_binary_features(
    rng: np.random.Generator, state_count: int, action_count: int, bits: int, ones: int
) -> Features:
    """Assign every state a distinct binary vector of length `bits` with `ones` ones."""
    vector_count = math.comb(bits, ones)
    if vector_count < state_count:
        raise InputError(
            f"garnet: bits={bits} and ones={ones} give {vector_count} distinct feature vectors, "
            f"fewer than states={state_count}"
        )
    policy_feature_size = state_count * action_count**2 * bits
    if policy_feature_size > MAX_PAIRS:
        raise InputError(
            "garnet: the size of the policy's features, states × actions² × bits, must be at most "
            f"{MAX_PAIRS:,}; got {policy_feature_size:,}"
        )
    rank = rng.choice(vector_count, state_count, replace=False)
    state_features = np.zeros((state_count, bits))
    remaining_ones = np.full(state_count, ones)
    # The combinatorial number system maps distinct ranks to distinct sets of bits.
    for bit in reversed(range(bits)):
        binomials = np.array([math.comb(bit, count) for count in range(ones + 1)])
        min_rank = binomials[remaining_ones]
        is_set = rank >= min_rank
        state_features[:, bit] = is_set
        rank = np.where(is_set, rank - min_rank, rank)
        remaining_ones = remaining_ones - is_set
    policy_features = np.einsum("sf,ab->sabf", state_features, np.eye(action_count))
    return Features(policy_features.reshape(state_count, action_count, -1), state_features)
