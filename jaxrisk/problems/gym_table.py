"""Tabular models of Gymnasium's toy-text environments, which expose their transition tables."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from jaxrisk.core.errors import InputError
from jaxrisk.envs.discounting import MISSING_DISCOUNT_MESSAGE
from jaxrisk.envs.labels import Labels
from jaxrisk.envs.model import Model
from jaxrisk.envs.outcomes import from_outcomes

if TYPE_CHECKING:
    import gymnasium

GymTable: TypeAlias = Mapping[int, Mapping[int, Sequence[tuple[float, int, float, bool]]]]
"""`table[state][action]` lists outcomes as (probability, next_state, reward, terminated)."""

CHECK_STEPS = 20_000
"""The number of simulated steps that are compared with the table."""
CHECK_RESET_INTERVAL = 500
"""The number of steps between forced resets during that comparison."""


def has_table(environment: "gymnasium.Env") -> bool:
    """Return whether `environment` exposes its transitions and its initial state distribution."""
    return all(hasattr(environment.unwrapped, name) for name in ("P", "initial_state_distrib"))


def build_table_model(name: str, environment: "gymnasium.Env", discount: float | None) -> Model:
    """Build a tabular model, without the time limit, from an environment that `has_table`.

    Raises:
      InputError: If `discount` is None, or simulating gives an outcome that the table lacks.
    """
    if discount is None:
        raise InputError(MISSING_DISCOUNT_MESSAGE)
    unwrapped: Any = environment.unwrapped
    table = unwrapped.P
    start = unwrapped.initial_state_distrib
    _check_table(name, environment, table)
    # Termination belongs to an outcome rather than its next state, so it needs a separate state.
    state_count = len(table)
    terminal_state = state_count
    outcomes = [
        (state, action, terminal_state if terminated else next_state, probability, reward)
        for state, outcomes_by_action in table.items()
        for action, action_outcomes in outcomes_by_action.items()
        for probability, next_state, reward, terminated in action_outcomes
    ]
    state_names, action_names = Labels.from_counts(state_count, len(table[0]))
    labels = Labels([*state_names, "end"], action_names)
    columns = zip(*outcomes, strict=True)
    mdp = from_outcomes(*columns, discount=discount, start=np.append(start, 0), labels=labels)
    return Model(mdp, labels)


def _check_table(name: str, environment: "gymnasium.Env", table: GymTable) -> None:
    """Take random actions, and raise `InputError` at an outcome of probability 0 in `table`."""
    state, _ = environment.reset(seed=0)
    actions = np.random.default_rng(0).integers(len(table[0]), size=CHECK_STEPS)
    for step, action in enumerate(actions.tolist(), 1):
        next_state, reward, terminated, _, _ = environment.step(action)
        support = [outcome for probability, *outcome in table[state][action] if probability > 0]
        if [next_state, reward, terminated] not in support:
            raise InputError(
                f"gym/{name} produced an outcome that its table lacks: action {action} in state "
                f"{state} gave state {next_state} and reward {reward}; disable the option or the "
                "wrapper that causes it, or write the model as a table"
            )
        needs_reset = terminated or step % CHECK_RESET_INTERVAL == 0
        state = environment.reset()[0] if needs_reset else next_state
