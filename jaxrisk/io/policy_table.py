"""Reading policy.csv, whose columns are `state`, `action`, `probability` and optionally `time`."""

from pathlib import Path

import numpy as np

from jaxrisk.core.errors import InputError, prefix_errors
from jaxrisk.envs.model import Model
from jaxrisk.envs.outcomes import check_table_size
from jaxrisk.envs.probabilities import normalize_probabilities
from jaxrisk.io.labels import LabelIndex, normalize_label
from jaxrisk.io.sheet import Sheet
from jaxrisk.policies.tabular import LATER_TIME_LABEL, build_time_labels

COLUMN_ALIASES = {"state": ["idstate"], "action": ["idaction"], "probability": [], "time": []}


def read_policy_table(path: Path | str, model: Model) -> np.ndarray:
    """Return the probabilities in a policy file for `model`, shape [times * states, actions].

    An omitted action has probability 0. A state may be omitted if it is terminal or has only one
    action, and then gets the uniform distribution.

    Raises:
      InputError: If the file is malformed or does not match the model's states and actions.
    """
    sheet = Sheet(Path(path), COLUMN_ALIASES, optional_columns=["time"])
    labels = model.labels
    action_mask = model.action_mask
    state_count, action_count = action_mask.shape
    states = sheet.parse_indices("state", LabelIndex("state", labels.states))
    actions = sheet.parse_indices("action", LabelIndex("action", labels.actions))
    (probabilities,) = sheet.parse_numbers("probability")
    is_unavailable = ~action_mask[states, actions] & (probabilities != 0)
    if is_unavailable.any():
        row = int(np.argmax(is_unavailable))
        raise sheet.build_row_error(
            row, f"state {labels.states[states[row]]} has no action {labels.actions[actions[row]]}"
        )

    time_count = 1
    policy_rows = states
    if "time" in sheet:
        time_labels = _infer_time_labels(sheet, model.problem.horizon)
        time_count = len(time_labels)
        check_table_size(time_count * state_count, action_count)
        times = sheet.parse_indices("time", LabelIndex("time", time_labels))
        policy_rows = times * state_count + states
    sheet.check_unique(policy_rows * action_count + actions, "state and action")

    def describe_row(policy_row: int) -> str:
        time, state = divmod(policy_row, state_count)
        description = f"state {labels.states[state]}"
        return f"{description} at time {time_labels[time]}" if "time" in sheet else description

    policy = np.tile(action_mask / action_mask.sum(axis=1, keepdims=True), (time_count, 1))
    policy[policy_rows] = 0
    with prefix_errors(path):
        policy[policy_rows, actions] = normalize_probabilities(
            probabilities, policy_rows, describe_row
        )
        is_required = (action_mask.sum(axis=1) > 1) & ~model.terminal_mask
        missing_rows = np.setdiff1d(np.flatnonzero(np.tile(is_required, time_count)), policy_rows)
        if len(missing_rows):
            raise InputError(f"there is no row for {describe_row(missing_rows[0])}")
    return policy


def _infer_time_labels(sheet: Sheet, horizon: int | None) -> list[str]:
    """Return the labels that the `time` column must contain, in chronological order."""
    _, labels = sheet.factorize_column("time", lambda text: normalize_label(text).lower())
    if LATER_TIME_LABEL in labels:
        return build_time_labels(len(set(labels)), horizon=None)
    if horizon is None:
        raise InputError(
            f"{sheet.name} has a time column without the time '{LATER_TIME_LABEL}', so it needs a "
            "horizon; set horizon on the model"
        )
    return build_time_labels(horizon, horizon)
