"""Reading a log, which has one row for every observed transition."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from jaxrisk.core.cost_names import parse_cost_heading
from jaxrisk.core.errors import InputError, prefix_errors
from jaxrisk.core.ranges import Fraction
from jaxrisk.envs.labels import Labels
from jaxrisk.envs.log import LogRows, TransitionLog
from jaxrisk.envs.model import Model
from jaxrisk.envs.outcomes import check_table_size, from_outcomes
from jaxrisk.io import transitions
from jaxrisk.io.labels import LabelIndex
from jaxrisk.io.load import ModelSource
from jaxrisk.io.sheet import Sheet
from jaxrisk.io.spelling import find_variant_pair

COLUMN_ALIASES = {
    **{name: transitions.COLUMN_ALIASES[name] for name in ("state", "action", "next_state")},
    "reward": [],
    "cost": [],
    "terminal": ["terminated"],
    "done": [],
    "truncated": ["timeout"],
    "probability": ["prob", "count"],
}
OPTIONAL_COLUMNS = tuple(COLUMN_ALIASES)[3:]
FLAG_VALUES = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
END_LABEL = "(end)"
"""The state after a row that terminates in a state from which other rows continue."""
MAX_STATES = 100_000


def from_log(
    source: str | os.PathLike[str] | pd.DataFrame,
    *,
    discount: float | None = None,
    horizon: int | None = None,
    average: bool = False,
    start: str | int | os.PathLike[str] | None = None,
    terminal: str | int | Sequence[str | int] = (),
) -> TransitionLog:
    """Read observed transitions, from which `solve` allows for the error of their frequencies.

    Args:
      source: A DataFrame or the path of a table, with the columns `state`, `action`, `reward` and
        `next_state`, and optionally costs and `terminal`. docs/logs.md describes them.
      discount: As for `load`.
      horizon: As for `load`.
      average: As for `load`.
      start: As for `load`.
      terminal: The labels of states that end an episode. Merely having no rows does not make a
        state terminal.

    Returns:
      The log. An action is available in the states where it was logged.

    Raises:
      InputError: If the table is unreadable or malformed, or a setting is missing or out of range.
    """
    if not (isinstance(source, str | os.PathLike) or hasattr(source, "to_csv")):
        raise InputError(f"source must be a path or a DataFrame; got {type(source).__name__}")
    source = Path(source) if isinstance(source, str | os.PathLike) else source
    sheet = Sheet(source, COLUMN_ALIASES, OPTIONAL_COLUMNS, parse_cost_heading)
    _check_is_log(sheet)
    (state, next_state), state_labels = transitions.encode_labels(sheet, "state", "next_state")
    (action,), action_labels = transitions.encode_labels(sheet, "action")
    transitions.check_unreachable_spellings(sheet, state, next_state, state_labels)
    for category, labels in (("states", state_labels), ("actions", action_labels)):
        # Unlike a table, a log has no probabilities whose sum would reveal a misspelled row.
        if variants := find_variant_pair(labels):
            raise InputError(
                f"{sheet.name}: the {category} '{variants[0]}' and '{variants[1]}' may be one or "
                "two; spell them identically, or give them distinct names"
            )
    columns, costs = transitions.parse_signals(sheet)

    is_terminal = np.zeros(len(state_labels), bool)
    names = terminal if isinstance(terminal, list | tuple | set) else [terminal]
    state_index = LabelIndex("terminal state", state_labels)
    is_terminal[[state_index.find_index(str(name)) for name in names]] = True
    terminates = _parse_terminations(sheet)
    # A state is terminal itself if every row that involves it terminates there.
    continuing_states = np.union1d(state, next_state[~terminates])
    is_terminal[np.setdiff1d(next_state[terminates], continuing_states)] = True
    if (is_diverted := terminates & ~is_terminal[next_state]).any():
        next_state = np.where(is_diverted, len(state_labels), next_state)
        state_labels = [*state_labels, END_LABEL]
        is_terminal = np.append(is_terminal, True)

    check_table_size(len(state_labels), len(action_labels))
    signals = np.column_stack([columns["reward"], *costs.values()])
    rows = LogRows(state * len(action_labels) + action, next_state, signals)
    rows = LogRows(*(column[~is_terminal[state]] for column in rows))
    if len(rows.pair) < 2:
        raise InputError(f"{sheet.name} needs at least 2 rows from nonterminal states")

    def build_template(discount: Fraction) -> Model:
        labels = Labels(state_labels, action_labels)
        with prefix_errors(sheet.name):
            return _build_template(rows, is_terminal, labels, list(costs), discount)

    template = ModelSource(build_template).load(
        discount=discount, horizon=horizon, average=average, start=start
    )
    log = TransitionLog(rows, is_terminal, template, tuple(sheet.ignored_columns))
    if log.must_terminate and not is_terminal.any():
        raise InputError(
            f"with discount=1, episodes must end, but {sheet.name} marks no state as terminal; add "
            "a column terminal, or set terminal to their labels (--set terminal=LABEL)"
        )
    return log


def _check_is_log(sheet: Sheet) -> None:
    if "probability" in sheet:
        raise InputError(
            f"{sheet.name} has the column {sheet.headings['probability']}, but in a log every row "
            "is one observed transition; rename the column, or load the table as a model"
        )
    if (state_count := len(sheet.factorize_column("state", str)[1])) > MAX_STATES:
        raise InputError(
            f"{sheet.name} has {state_count:,} distinct states, past the limit of {MAX_STATES:,}; "
            "round continuous states into bins"
        )


def _parse_terminations(sheet: Sheet) -> np.ndarray:
    """Return whether each row terminates its episode, and does not merely reach a time limit."""

    def parse_flag(text: str) -> bool:
        text = text.casefold().removesuffix(".0").removesuffix(",0")
        if text not in FLAG_VALUES:
            raise ValueError("is neither true nor false; write 1 or 0")
        return FLAG_VALUES[text]

    def parse_flags(column: str) -> np.ndarray:
        if column not in sheet:
            return np.zeros(len(sheet), bool)
        codes, values = sheet.factorize_column(column, parse_flag)
        return np.array(values)[codes]

    if "terminal" in sheet:
        return parse_flags("terminal")
    return parse_flags("done") & ~parse_flags("truncated")


def _build_template(
    rows: LogRows, is_terminal: np.ndarray, labels: Labels, cost_names: list[str], discount: float
) -> Model:
    """Return a model in which every available pair is a self-loop with the largest signals.

    A state without rows gets the log's most frequent action.
    """
    action_count = len(labels.actions)
    pairs = np.unique(rows.pair)
    unobserved_states = np.setdiff1d(np.flatnonzero(~is_terminal), pairs // action_count)
    default_action = np.bincount(rows.pair % action_count).argmax()
    start = pairs[0] // action_count
    pairs = np.append(pairs, unobserved_states * action_count + default_action)
    state, action = np.divmod(pairs, action_count)
    reward, *costs = np.maximum(abs(rows.signals).max(axis=0), 1)
    mdp = from_outcomes(
        state,
        action,
        state,
        1.0,
        reward,
        discount=discount,
        start=start,
        labels=labels,
        costs=dict(zip(cost_names, costs, strict=True)),
    )
    return Model(mdp, labels)
