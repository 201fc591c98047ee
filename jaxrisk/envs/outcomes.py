"""Construction of a `TabularMDP` from a validated list of outcomes."""

import dataclasses
from collections.abc import Mapping
from typing import TypedDict

import numpy as np
from numpy.typing import ArrayLike

from jaxrisk.core.cost_names import key_by_cost_name
from jaxrisk.core.errors import InputError, check_feature_shape
from jaxrisk.core.ranges import Fraction
from jaxrisk.core.settings import validate_value
from jaxrisk.envs import search_tree
from jaxrisk.envs.labels import Labels
from jaxrisk.envs.probabilities import normalize_probabilities
from jaxrisk.envs.protocol import Features, check_is_problem
from jaxrisk.envs.reachability import mark_reachable
from jaxrisk.envs.tabular import TabularMDP

MAX_PAIRS = 20_000_000
"""The maximum number of state-action pairs in a table, counted over all time steps."""
MAX_REWARD = 1e15
"""The largest reward magnitude. Learners square returns in float32, whose maximum is 3e38."""


class _StartFields(TypedDict):
    """The fields of `TabularMDP` that describe its initial state distribution."""

    start_state: np.ndarray
    start_probability: np.ndarray
    start_tree: search_tree.SearchTree


def from_outcomes(
    state: ArrayLike,
    action: ArrayLike,
    next_state: ArrayLike,
    probability: ArrayLike,
    reward: ArrayLike,
    *,
    discount: float,
    start: ArrayLike = 0,
    reward_noise: ArrayLike = 0.0,
    labels: Labels | None = None,
    features: Features | None = None,
    costs: Mapping[str, ArrayLike] | ArrayLike | None = None,
) -> TabularMDP:
    """Build a tabular MDP from a list of outcomes.

    `state`, `action`, `next_state`, `probability`, `reward`, `reward_noise` and the costs are
    broadcast to a common shape, and every element of that shape is one outcome. An action is
    available in a state if the pair has an outcome, and a state without outcomes is terminal.
    Several outcomes of a pair may have the same next state and different rewards.

    Args:
      state: The index, from 0, of the state in which the action is taken.
      action: The index, from 0, of the action.
      next_state: The index of the resulting state.
      probability: The probability of the outcome, conditional on its state and action. The
        probabilities of a pair must sum to 1 up to rounding, and are rescaled.
      reward: The outcome's mean reward, at most 1e15 in magnitude.
      discount: The discount factor, in [0, 1].
      start: The index of the initial state, or the initial state distribution, shape [states].
      reward_noise: The standard deviation of Gaussian noise that is added to the reward.
      labels: Names for the states and actions in error messages. Their lengths set the numbers of
        states and actions, which otherwise follow from the largest indices.
      features: The default linear features of policies and critics, or None for tables.
      costs: The outcome's costs by name, or one cost, which is named "cost".

    Returns:
      The MDP, without the outcomes of probability 0.

    Raises:
      InputError: If the arrays do not broadcast, a value is out of range, a distribution does not
        sum to 1, `start`, `labels` or `features` do not match the numbers of states and actions,
        or there are more than 20 million state-action pairs.
    """
    costs = key_by_cost_name(costs)
    state, action, next_state, probability, *signals = _validate_columns(
        state=state,
        action=action,
        next_state=next_state,
        probability=probability,
        reward=reward,
        reward_noise=reward_noise,
        **{f"cost {name}": cost for name, cost in costs.items()},
    )
    state_count, action_count = _count_states_and_actions(state, action, next_state, labels)
    check_table_size(state_count, action_count)
    names = labels or Labels.from_counts(state_count, action_count)
    pair = (state * action_count + action).astype(np.int64)
    next_state = next_state.astype(np.int64)

    def describe_pair(pair_index: int) -> str:
        state_index, action_index = divmod(pair_index, action_count)
        return f"state {names.states[state_index]}, action {names.actions[action_index]}"

    probability = normalize_probabilities(probability, pair, describe_pair)

    # A state without actions gets a self-loop, so that a policy and `step` are defined everywhere.
    absorbing_states = np.setdiff1d(np.arange(state_count), pair // action_count)
    pair = np.append(pair, absorbing_states * action_count)
    next_state = np.append(next_state, absorbing_states)
    probability = np.append(probability, np.ones(len(absorbing_states)))
    signals = [np.pad(signal, (0, len(absorbing_states))) for signal in signals]

    order = np.argsort(pair, kind="stable")
    order = order[probability[order] > 0]
    pair, next_state, probability, *signals = (
        column[order] for column in (pair, next_state, probability, *signals)
    )
    reward, reward_noise, *cost_columns = signals
    outcome_counts = np.bincount(pair, minlength=state_count * action_count)

    # Search backward from the nonzero signals: a state that reaches none of them is terminal.
    state = pair // action_count
    terminal = ~mark_reachable(next_state, state, state[np.any(signals, axis=0)], state_count)

    discount = validate_value("discount", Fraction, discount)
    if features is not None:
        features = _validate_features(features, state_count, action_count)
    return TabularMDP(
        pair=pair.astype(np.uint32),
        next_state=next_state.astype(np.uint32),
        probability=probability,
        reward=reward,
        reward_noise=reward_noise if reward_noise.any() else None,
        outcome_tree=search_tree.build_tree(probability, outcome_counts),
        action_mask=outcome_counts.reshape(state_count, action_count) > 0,
        terminal=terminal if terminal.any() else None,
        discount=discount,
        features=features,
        costs=dict(zip(costs, cost_columns, strict=True)),
        **_build_start_fields(start, state_count),
    )


def with_start(mdp: TabularMDP, start: ArrayLike) -> TabularMDP:
    """Replace the initial state distribution of a tabular MDP.

    Args:
      mdp: A tabular MDP without a horizon.
      start: The index of the initial state, or the initial state distribution, shape [states].

    Returns:
      A copy of `mdp` that starts from `start`.

    Raises:
      InputError: If `mdp` is not a `TabularMDP`, or `start` is neither a state index nor a
        distribution over the states.
    """
    check_is_problem(mdp)
    if not isinstance(mdp, TabularMDP):
        raise InputError(
            f"mdp must be a TabularMDP; got {type(mdp).__name__}. Call with_start before "
            "with_horizon, and set a simulator's initial state in its reset function"
        )
    return dataclasses.replace(mdp, **_build_start_fields(start, len(mdp.action_mask)))


def check_table_size(state_count: int, action_count: int) -> None:
    """Raise `InputError` if a table would have more than `MAX_PAIRS` state-action pairs."""
    if state_count * action_count > MAX_PAIRS:
        raise InputError(
            f"a table of {state_count:,} states × {action_count:,} actions is past the limit of "
            f"{MAX_PAIRS:,} state-action pairs"
        )


def _validate_columns(**arguments: ArrayLike) -> list[np.ndarray]:
    """Broadcast the outcome arrays, check their ranges, and return them as float64 vectors."""
    try:
        arrays = np.broadcast_arrays(
            *(np.asarray(argument, np.float64) for argument in arguments.values())
        )
    except ValueError as error:
        raise InputError(
            f"{', '.join(arguments)} must be numeric arrays that broadcast together: {error}"
        ) from None
    columns = {name: array.ravel() for name, array in zip(arguments, arrays, strict=True)}
    if not columns["state"].size:
        raise InputError("an MDP needs at least one outcome, but the outcome arrays are empty")

    def check_column(name: str, is_valid: np.ndarray, rule: str) -> None:
        if not is_valid.all():
            raise InputError(f"{name} {columns[name][np.argmin(is_valid)]:g} is not {rule}")

    for name in ("state", "action", "next_state"):
        index = columns[name]
        is_index = (index >= 0) & (index == np.floor(index)) & np.isfinite(index)
        check_column(name, is_index, "an index (a non-negative integer)")
    for name in ("reward", *(name for name in columns if name.startswith("cost "))):
        check_column(name, np.abs(columns[name]) <= MAX_REWARD, f"within ±{MAX_REWARD:g}")
    std = columns["reward_noise"]
    check_column("reward_noise", (std >= 0) & (std <= MAX_REWARD), f"between 0 and {MAX_REWARD:g}")
    return list(columns.values())


def _count_states_and_actions(
    state: np.ndarray, action: np.ndarray, next_state: np.ndarray, labels: Labels | None
) -> tuple[int, int]:
    state_count = int(max(state.max(), next_state.max())) + 1
    action_count = int(action.max()) + 1
    if labels is None:
        return state_count, action_count
    if state_count > len(labels.states) or action_count > len(labels.actions):
        raise InputError(
            f"labels must name at least {state_count} states and {action_count} actions; got "
            f"{len(labels.states)} and {len(labels.actions)}"
        )
    return len(labels.states), len(labels.actions)


def _validate_features(features: Features, state_count: int, action_count: int) -> Features:
    def validate_array(name: str, values: ArrayLike, leading_shape: tuple[int, ...]) -> np.ndarray:
        array = np.asarray(values, np.float64)
        check_feature_shape(name, array.shape, leading_shape)
        if not np.isfinite(array).all():
            raise InputError(f"{name} features must be finite; got {array[~np.isfinite(array)][0]}")
        return array

    critic = features.critic
    if critic is not None:
        critic = validate_array("critic", critic, (state_count,))
    return Features(validate_array("policy", features.policy, (state_count, action_count)), critic)


def _build_start_fields(start: ArrayLike, state_count: int) -> _StartFields:
    start = np.asarray(start, np.float64)
    if start.ndim == 0 and 0 <= start < state_count and start % 1 == 0:
        probability = np.where(np.arange(state_count) == start, 1.0, 0.0)
    elif start.shape == (state_count,):
        probability = start
    else:
        actual = f"an array of shape {start.shape}" if start.ndim else f"{start:g}"
        raise InputError(
            f"start must be a state from 0 to {state_count - 1}, or {state_count} probabilities; "
            f"got {actual}"
        )
    probability = normalize_probabilities(
        probability, np.zeros(state_count, int), lambda _: "the start distribution"
    )
    support = np.flatnonzero(probability)
    return _StartFields(
        start_state=support.astype(np.uint32),
        start_probability=probability[support],
        start_tree=search_tree.build_tree(probability[support], np.array([len(support)])),
    )
