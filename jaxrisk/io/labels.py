"""Normalization and lookup of the state and action labels in input files."""

import functools
import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from jaxrisk.core.csv_writer import INTEGER_PATTERN, escape_formula
from jaxrisk.core.errors import build_unknown_name_error
from jaxrisk.io.spelling import ROUNDING_TOLERANCE, parse_decimal


def normalize_label(text: str) -> str:
    """Return the canonical spelling of a label. For example, 7, 07 and 7.0 all become 7.

    Raises:
      ValueError: If `text` contains a control character.
    """
    text = unicodedata.normalize("NFC", " ".join(text.split()))
    # The zero-width non-joiner and joiner are allowed, because Persian and emoji need them.
    if not re.sub("[\u200c\u200d]", "", text).isprintable():
        raise ValueError("contains a control character")
    integer = INTEGER_PATTERN.fullmatch(text)
    return str(int(integer[1] + integer[2])) if integer else text


def get_leading_zeros(text: str) -> str:
    """Return the leading zeros of an integer label, which `normalize_label` removes."""
    digits = text.strip().lstrip("+-")
    integer = INTEGER_PATTERN.fullmatch(digits)
    return digits[: integer.start(2)] if integer else ""


def order_labels(labels: Sequence[str]) -> list[str]:
    """Return the unique labels: ascending if all are integers, or else in order of appearance."""
    unique_labels = list(dict.fromkeys(labels))
    if all(map(INTEGER_PATTERN.fullmatch, unique_labels)):
        return sorted(unique_labels, key=int)
    return unique_labels


class LabelIndex:
    """A lookup from a label, as a user typed it or `escape_formula` wrote it, to its index.

    Args:
      category: What the labels name, such as "state", for error messages.
      labels: The normalized labels, in the order of their indices.
    """

    def __init__(self, category: str, labels: Sequence[str]) -> None:
        self._category = category
        self._labels = labels
        self._indices = {label: index for index, label in enumerate(labels)}
        self._indices |= {escape_formula(label): index for index, label in enumerate(labels)}

    def find_index(self, text: str) -> int:
        """Return the index of the label that `text` spells.

        If no label matches exactly, a unique match by numeric value or ignoring case is accepted.

        Raises:
          InputError: If no label matches, or several do.
          ValueError: If `text` contains a control character.
        """
        label = normalize_label(text)
        if label in self._indices:
            return self._indices[label]
        is_equal = np.isclose(self._values, parse_decimal(label), rtol=ROUNDING_TOLERANCE, atol=0)
        if is_equal.sum() == 1:
            return int(is_equal.argmax())
        matches = self._indices_by_casefold.get(label.casefold(), [])
        if len(matches) != 1:
            raise build_unknown_name_error(self._category, label, self._labels)
        return matches[0]

    @functools.cached_property
    def _values(self) -> np.ndarray:
        return np.array([parse_decimal(label) for label in self._labels])

    @functools.cached_property
    def _indices_by_casefold(self) -> dict[str, list[int]]:
        groups: dict[str, list[int]] = {}
        for index, label in enumerate(self._labels):
            groups.setdefault(label.casefold(), []).append(index)
        return groups
