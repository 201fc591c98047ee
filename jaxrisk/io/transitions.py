"""Reading a transition table, which has one row for every outcome of an MDP."""

from pathlib import Path

import numpy as np
import pandas as pd

from jaxrisk.core.cost_names import COST_PREFIX, DEFAULT_COST, parse_cost_heading
from jaxrisk.core.errors import InputError, prefix_errors
from jaxrisk.core.ranges import Fraction
from jaxrisk.envs.labels import Labels
from jaxrisk.envs.model import Model
from jaxrisk.envs.outcomes import from_outcomes
from jaxrisk.io.labels import LabelIndex, get_leading_zeros, normalize_label, order_labels
from jaxrisk.io.sheet import Sheet
from jaxrisk.io.spelling import SimilarLabelFinder, find_equal_numbers, has_predecessor

COLUMN_ALIASES = {
    "state": ["idstatefrom", "from", "from_state"],
    "action": ["idaction"],
    "next_state": ["idstateto", "to", "to_state"],
    "probability": ["prob"],
    "reward": [],
    "cost": [],
    "reward_noise": [
        "reward_std",
        "reward_sd",
        "reward_stdev",
        "reward_stddev",
        "cost_std",
        "cost_sd",
    ],
    "model": ["idoutcome"],
}
OPTIONAL_COLUMNS = ("reward", "cost", "reward_noise", "model")
MISSING_COLUMN_HINTS = {
    "probability": "if its rows are observed transitions, read it as a log (from_log)"
}
NUMERIC_COLUMNS = ("probability", "reward", "cost", "reward_noise")


class TransitionTable:
    """The outcomes of one or several MDPs, read once from a file or a DataFrame.

    Attributes:
      model_names: The labels in the `model` column, or ["0"] if there is no such column.
      ignored_columns: The headings that were not recognized.
    """

    def __init__(self, source: Path | pd.DataFrame) -> None:
        sheet = Sheet(
            source, COLUMN_ALIASES, OPTIONAL_COLUMNS, parse_cost_heading, MISSING_COLUMN_HINTS
        )
        self._source_name = sheet.name
        self.ignored_columns = sheet.ignored_columns

        (states, next_states), state_labels = encode_labels(sheet, "state", "next_state")
        (actions,), action_labels = encode_labels(sheet, "action")
        self._labels = Labels(state_labels, action_labels)
        _check_terminal_spellings(sheet, states, next_states, state_labels)
        check_unreachable_spellings(sheet, states, next_states, state_labels)

        self._columns, self._costs = parse_signals(sheet)
        self._columns |= {"state": states, "action": actions, "next_state": next_states}

        self._model_indices = np.zeros_like(states)
        self.model_names = ["0"]
        if "model" in sheet:
            (self._model_indices,), self.model_names = encode_labels(sheet, "model")

    def build_model(self, discount: Fraction, model: int | str | None = None) -> Model:
        """Build the model named `model`, which may be None if the table contains only one."""
        names = self.model_names
        with prefix_errors(self._source_name):
            if model is None and len(names) > 1:
                raise InputError(
                    f"the table contains {len(names)} models, {names[0]} to {names[-1]}; set model "
                    "(problem.model in a config) to one of them"
                )
            model_index = 0 if model is None else LabelIndex("model", names).find_index(str(model))
            row_mask = self._model_indices == model_index
            columns = {name: column[row_mask] for name, column in self._columns.items()}
            start = columns["state"].min()
            costs = {name: column[row_mask] for name, column in self._costs.items()}
            mdp = from_outcomes(
                **columns, discount=discount, start=start, labels=self._labels, costs=costs
            )
        return Model(mdp, self._labels)


def parse_signals(sheet: Sheet) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Return the numeric columns other than costs, which include "reward", and the costs."""
    _check_signal_columns(sheet)
    names = [
        name for name in sheet.headings if name in NUMERIC_COLUMNS or name.startswith(COST_PREFIX)
    ]
    columns = dict(zip(names, sheet.parse_numbers(*names), strict=True))
    if "reward" not in sheet:
        # Negation would turn a cost of 0 into a reward of -0.0.
        columns["reward"] = 0 - columns.pop("cost")
    costs = {
        name.removeprefix(COST_PREFIX): columns.pop(name)
        for name in list(columns)
        if name.startswith(DEFAULT_COST)
    }
    return columns, costs


def _check_signal_columns(sheet: Sheet) -> None:
    """Raise InputError if the table has no reward, or its columns of costs are ambiguous."""
    if "reward" not in sheet and "cost" not in sheet:
        raise InputError(f"{sheet.name} needs a column for either reward or cost, and has neither")
    if "reward" not in sheet or "cost" not in sheet:
        return
    for column in ("reward_noise", COST_PREFIX + DEFAULT_COST):
        heading = sheet.headings.get(column, "")
        if heading.casefold().startswith(DEFAULT_COST):
            raise InputError(
                f"{sheet.name}: beside reward, the column cost is a cost signal, so {heading} is "
                "ambiguous; name the reward's noise reward_noise, and list a random cost as "
                "several outcomes"
            )


def encode_labels(sheet: Sheet, *columns: str) -> tuple[list[np.ndarray], list[str]]:
    """Encode `columns` as indices into one list of labels, merging spellings of the same number.

    Returns:
      An index array of shape [rows] for every column, and the labels.

    Raises:
      InputError: If two spellings of a number may be different labels, as 1 and 01 or 1.1 and 1.10
        may be.
    """
    spelling_by_label: dict[str, str] = {}

    def parse_label(text: str) -> str:
        label = normalize_label(text)
        earlier_text = spelling_by_label.setdefault(label, text)
        if get_leading_zeros(earlier_text) != get_leading_zeros(text):
            raise ValueError(
                f"and '{earlier_text}' may be one id or two; spell them identically, or give them "
                "distinct names"
            )
        return label

    factorized = [sheet.factorize_column(column, parse_label) for column in columns]
    replacements = find_equal_numbers(list(spelling_by_label))
    leading_column_labels = set(factorized[0][1])
    for label, replacement in replacements.items():
        # Only a pair that differs in trailing zeros, such as 1.1 and 1.10, may be two labels.
        if label.rstrip("0") != replacement:
            continue
        both_have_rows = {label, replacement} <= leading_column_labels
        if both_have_rows or has_predecessor(label, spelling_by_label):
            codes, values = next((codes, values) for codes, values in factorized if label in values)
            raise sheet.build_row_error(
                int(np.argmax(codes == values.index(label))),
                f"'{label}' and '{replacement}' are one number, but may be two names; spell them "
                "identically, or give them distinct names",
            )

    factorized = [
        (codes, [replacements.get(label, label) for label in values])
        for codes, values in factorized
    ]
    labels = order_labels([label for _, values in factorized for label in values])
    index_by_label = {label: index for index, label in enumerate(labels)}
    indices = [
        np.array([index_by_label[label] for label in values])[codes] for codes, values in factorized
    ]
    return indices, labels


def _check_terminal_spellings(
    sheet: Sheet, states: np.ndarray, next_states: np.ndarray, labels: list[str]
) -> None:
    """Raise InputError if a state without rows, which would end episodes, may be a misspelling."""
    terminal_states = np.setdiff1d(next_states, states)
    if not len(terminal_states):
        return
    nonterminal = SimilarLabelFinder(labels[state] for state in np.unique(states))
    # The lowest index is the initial state, which needs no incoming transition.
    entered_states = np.append(next_states[next_states != states], states.min())
    unreachable = SimilarLabelFinder(
        labels[state] for state in np.setdiff1d(states, entered_states)
    )
    for state in terminal_states:
        label = labels[state]
        similar_label = (
            nonterminal.find_variant(label)
            or nonterminal.find_typo(label, is_lenient=False)
            or unreachable.find_typo(label, is_lenient=True)
        )
        if similar_label:
            raise sheet.build_row_error(
                int(np.argmax(next_states == state)),
                f"next_state '{label}' has no rows, but '{similar_label}' has; spell them "
                f"identically, or if '{label}' is terminal, give it a row that leads to itself "
                "with reward 0",
            )


def check_unreachable_spellings(
    sheet: Sheet, states: np.ndarray, next_states: np.ndarray, labels: list[str]
) -> None:
    """Raise InputError if a state that no row leads to may be a misspelling."""
    unreachable_states = np.setdiff1d(states, next_states)
    if not len(unreachable_states):
        return
    successors = SimilarLabelFinder(labels[state] for state in np.unique(next_states))
    for state in unreachable_states:
        similar_label = successors.find_variant(labels[state])
        if similar_label:
            raise sheet.build_row_error(
                int(np.argmax(states == state)),
                f"no row leads to state '{labels[state]}', only to '{similar_label}'; spell them "
                "identically",
            )
