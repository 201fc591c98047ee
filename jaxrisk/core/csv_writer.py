"""CSV output that is safe to open in a spreadsheet."""

import csv
import itertools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from jaxrisk.core.files import write_atomically

INTEGER_PATTERN = re.compile(r"\+?(-?)0*(\d{1,30})([.,]0{1,2}|[.,]0{4,})?")
"""Matches an integer such as `7`, `-07` or `7.0`, capturing its minus sign and significant digits.

It excludes `7.000`, whose zeros could be a group of thousands.
"""
_FORMULA_PREFIXES = tuple("=+-@'")


def escape_formula(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet could evaluate it as a formula."""
    needs_escape = text.startswith(_FORMULA_PREFIXES) and not INTEGER_PATTERN.fullmatch(text)
    return f"'{text}" if needs_escape else text


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Write a CSV file atomically, with numbers in full precision and formulas escaped."""
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", newline="") as file,
    ):
        csv.writer(file, lineterminator="\n").writerows(
            [escape_formula(cell) if isinstance(cell, str) else cell for cell in row]
            for row in itertools.chain([header], rows)
        )
