"""Reading a problem's initial state or initial distribution."""

from pathlib import Path

import numpy as np

from jaxrisk.core.errors import InputError, prefix_errors
from jaxrisk.envs.labels import Labels
from jaxrisk.envs.probabilities import normalize_probabilities
from jaxrisk.io.labels import LabelIndex
from jaxrisk.io.sheet import Sheet

COLUMN_ALIASES = {"state": ["idstate"], "probability": []}


def read_start(start: str, labels: Labels) -> int | np.ndarray:
    """Resolve the `start` setting of a model with `labels`.

    Args:
      start: A state label, or the path of a table with the columns `state` and `probability`. A
        label takes precedence over a file of the same name.
      labels: The model's labels.

    Returns:
      A state index, or the probability of every state, shape [states].
    """
    state_index = LabelIndex("state", labels.states)
    try:
        return state_index.find_index(start)
    except ValueError as error:
        if not (Path(start).is_file() or start.lower().endswith(".csv")):
            raise InputError(f"start: {error}") from None
    sheet = Sheet(Path(start), COLUMN_ALIASES)
    states = sheet.parse_indices("state", state_index)
    sheet.check_unique(states, "state")
    (probabilities,) = sheet.parse_numbers("probability")
    with prefix_errors(start):
        probabilities = normalize_probabilities(
            probabilities, np.zeros_like(states), lambda _: "the start"
        )
    return np.bincount(states, probabilities, len(labels.states))
