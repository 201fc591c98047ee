"""Heuristics that distinguish two spellings of one label from two similar labels."""

import math
import re
import string
import unicodedata
from collections.abc import Container, Iterable, Iterator, Sequence

import numpy as np

ROUNDING_TOLERANCE = 1e-12
"""Numbers within this relative distance differ only by float64 rounding error."""
MIN_COMPUTED_DIGITS = 12
"""A label with fewer significant digits is assumed to be hand-written, without rounding error."""
FLOAT32_TOLERANCE = 1e-6
"""Numbers within this relative distance may be one number before and after a cast to float32."""
MIN_FLOAT32_LENGTH = 8
"""A shorter label is assumed not to show float32 rounding error."""
MIN_TYPO_LENGTH = 5
"""Shorter labels that are one edit apart are usually different words."""

_DECIMAL = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d{1,3})?")
_SERIES_SUFFIX = re.compile(r"[\s_-]([A-Z]{1,4}|[ivx]+|\w)$")
"""The end of a label in a series, such as "Stage III" or "rating_BB"."""
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}([.,]\d{3})+")


def parse_decimal(label: str) -> float:
    """Return the value of `label`, or NaN if it is not unambiguously a number.

    The result is NaN for text, for a long integer (an ID), and for a number such as 1,500 that may
    contain a thousands separator.
    """
    is_thousands = _THOUSANDS.fullmatch(label) and ("," in label or label.endswith(".000"))
    is_long_id = _is_integer(label) and len(label) >= MIN_COMPUTED_DIGITS
    if is_thousands or is_long_id or not _DECIMAL.fullmatch(label):
        return math.nan
    return float(label.replace(",", "."))


def find_equal_numbers(labels: Sequence[str]) -> dict[str, str]:
    """Map every label that is the same number as a shorter label to the shortest such label."""
    if all(map(_is_integer, labels)):
        return {}
    values = np.array([parse_decimal(label) for label in labels])
    order = np.argsort(values)[: np.isfinite(values).sum()]
    if len(order) < 2:
        return {}
    ascending = values[order]
    is_computed = np.array(
        [_count_significant_digits(labels[index]) >= MIN_COMPUTED_DIGITS for index in order]
    )
    # The rounding error of a sum that should be 0 is relative to its terms, not to its value.
    scale = np.where(ascending[1:] * ascending[:-1] == 0, abs(ascending).max(), ascending[1:])
    tolerance = np.where(is_computed[1:] | is_computed[:-1], ROUNDING_TOLERANCE * np.abs(scale), 0)
    replacements: dict[str, str] = {}
    for group in np.split(order, np.flatnonzero(np.diff(ascending) > tolerance) + 1):
        shortest, *others = sorted((labels[index] for index in group), key=len)
        replacements |= dict.fromkeys(others, shortest)
    return replacements


def has_predecessor(label: str, labels: Container[str]) -> bool:
    """Return whether `label` continues a numbering in `labels`, as section 1.10 follows 1.9."""
    match = re.fullmatch(r"(.*[.,])([1-9]\d*)", label)
    return match is not None and f"{match[1]}{int(match[2]) - 1}" in labels


class SimilarLabelFinder:
    """A search among `labels` for one that another label may be a misspelling of."""

    def __init__(self, labels: Iterable[str]) -> None:
        self._labels = list(labels)
        self._label_by_key = {_build_comparison_key(label): label for label in self._labels}
        self._values = np.array([parse_decimal(label) for label in self._labels])
        self._order = np.argsort(self._values)
        self._sorted_values = self._values[self._order]

    def find_variant(self, label: str) -> str | None:
        """Return a label that differs only in case, accents, separators or float32 rounding."""
        value = parse_decimal(label)
        if math.isnan(value) or (_is_integer(label) and value == 0):
            return self._label_by_key.get(_build_comparison_key(label))
        position = self._sorted_values.searchsorted(value)
        for index in self._order[max(position - 1, 0) : position + 1]:
            neighbor = self._labels[index]
            is_long = max(len(label), len(neighbor)) >= MIN_FLOAT32_LENGTH
            may_be_rounded = is_long and "." in label + neighbor
            if may_be_rounded and abs(self._values[index] - value) <= FLOAT32_TOLERANCE * abs(
                value
            ):
                return neighbor
        return self._label_by_key.get(_build_comparison_key(label))

    def find_typo(self, label: str, is_lenient: bool) -> str | None:
        """Return a label that is one edit away from `label`, inside a word.

        Args:
          label: The possible misspelling.
          is_lenient: Whether to also match short words, and edits at either end of a word.
            Distinct labels such as "close" and "closed" then match, so the caller needs other
            evidence of a typo.
        """
        if _SERIES_SUFFIX.search(label):
            return None
        key = _build_comparison_key(label)
        min_letter_count = 3 if is_lenient else MIN_TYPO_LENGTH - 1
        if sum(map(str.isalpha, key)) < min_letter_count:
            return None
        for edited in _generate_edits(key, is_lenient):
            is_long_enough = is_lenient or max(len(edited), len(key)) >= MIN_TYPO_LENGTH
            if is_long_enough and edited != key and edited in self._label_by_key:
                return self._label_by_key[edited]
        return None


def find_variant_pair(labels: Iterable[str]) -> tuple[str, str] | None:
    """Return two of the distinct `labels` that differ only in case, accents or separators."""
    label_by_key: dict[str, str] = {}
    for label in labels:
        if (earlier := label_by_key.setdefault(_build_comparison_key(label), label)) != label:
            return earlier, label
    return None


def _generate_edits(key: str, is_lenient: bool) -> Iterator[str]:
    """Yield the results of inserting, deleting, transposing or substituting a letter of `key`."""
    for index in range(len(key) + 1):
        head = key[:index]
        tail = key[index:]
        is_inside_word = head[-1:].isalpha() and tail[:1].isalpha()
        if is_lenient or is_inside_word:
            yield from (head + letter + tail for letter in string.ascii_lowercase)
        if tail[:2].isalpha() and (is_lenient or (is_inside_word and len(tail) > 1)):
            yield head + tail[1:]
            yield head + tail[1:2] + tail[0] + tail[2:]
            if is_lenient or len(key) > MIN_TYPO_LENGTH:
                yield from (head + letter + tail[1:] for letter in string.ascii_lowercase)


def _is_integer(label: str) -> bool:
    return label.lstrip("-").isdigit()


def _count_significant_digits(label: str) -> int:
    mantissa = label.lower().partition("e")[0]
    return len(re.sub(r"\D", "", mantissa).strip("0"))


def _build_comparison_key(label: str) -> str:
    """Return `label` without case, Latin accents, separators and zero padding."""
    if not label.isascii():
        decomposed = unicodedata.normalize("NFKD", label)
        # Only Latin accents are removed. In other scripts a combining mark makes another letter.
        label = re.sub("(?<=[A-Za-z])[\u0300-\u036f]+", "", decomposed)
    comma_grouped = label.replace(" ", ",")
    if _THOUSANDS.fullmatch(comma_grouped):
        label = comma_grouped.removesuffix(".000").replace(",", "")
    # A separator between digits, or a sign before them, distinguishes labels and is kept.
    label = re.sub(r"(?<=[^\W\d])-(?=[^\W\d])|(?<!\d)[\s_]+|[\s_]+(?!\d)|[.]+$", "", label)
    return re.sub(r"(?<=[^\W\d])0+(?=\d)", "", label).casefold()
