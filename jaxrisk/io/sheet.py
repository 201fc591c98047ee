"""Parsing named columns from tables, as users type them and spreadsheet programs save them."""

import csv
import io
import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import pandas as pd

from jaxrisk.core.errors import InputError
from jaxrisk.io.labels import LabelIndex
from jaxrisk.io.workbooks import read_tables

T = TypeVar("T")

SEPARATORS = ",;\t|"
MAX_HEADER_LINE = 100
"""The header is searched for in this many lines, so that a title may precede it."""

_PLAIN_NUMBER = r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?"
_NUMBER = re.compile(
    rf"(?P<numerator>{_PLAIN_NUMBER})\s*((?P<percent>%)|/\s*(?P<denominator>\d+))?"
)
_POSSIBLE_THOUSANDS = re.compile(r"[+\N{MINUS SIGN}-]?[1-9]\d{0,2}([.,]\d{3})+")
"""A number such as 1,500 or 1.500, whose comma or point may be a thousands separator."""


class _Header(NamedTuple):
    line_number: int
    separator: str
    headings: list[str]
    columns: list[str | None]
    """The column name for every heading, or None if the heading is not recognized."""


class Sheet:
    """The rows of a table, below the first line that names all the required columns.

    Args:
      source: A delimited text file, a workbook, a Parquet file or a DataFrame.
      column_aliases: The alternative headings of every column, by column name. Case, spaces and
        punctuation in a heading are ignored, and so are columns with other headings.
      optional_columns: The columns that may be absent.
      parse_heading: Returns the column name for any other heading, or None to ignore it.
      missing_column_hints: By column name, advice for the error if that column is absent.

    Attributes:
      name: The name of the source in error messages.
      headings: The heading of every recognized column, by column name.
      ignored_columns: The headings that were not recognized.

    Raises:
      InputError: If the source is unreadable, lacks a required column or has a malformed row.
    """

    def __init__(
        self,
        source: Path | pd.DataFrame,
        column_aliases: Mapping[str, Sequence[str]],
        optional_columns: Collection[str] = (),
        parse_heading: Callable[[str], str | None] = lambda heading: None,
        missing_column_hints: Mapping[str, str] | None = None,
    ) -> None:
        self.name = str(source) if isinstance(source, Path) else "the DataFrame"
        self._column_aliases = column_aliases
        self._parse_heading = parse_heading
        self._missing_column_hints = missing_column_hints or {}
        self._required_columns = [name for name in column_aliases if name not in optional_columns]
        text, header = self._find_table(source)
        cells = self._parse_rows(text, header)
        self._separator = header.separator
        self._cells = {
            column: cells[index] for index, column in enumerate(header.columns) if column
        }
        self.headings = {
            column: heading.strip()
            for heading, column in zip(header.headings, header.columns, strict=True)
            if column
        }
        self._line_numbers = cells.index.to_numpy()
        self.ignored_columns = [
            heading.strip()
            for heading, column in zip(header.headings, header.columns, strict=True)
            if heading.strip() and column is None
        ]

    def __len__(self) -> int:
        return len(self._line_numbers)

    def __contains__(self, column: str) -> bool:
        return column in self._cells

    def build_row_error(self, row: int, message: str) -> InputError:
        """Return an error that prefixes `message` with the source and the line number of `row`."""
        return InputError(f"{self.name}, line {self._line_numbers[row]}: {message}")

    def factorize_column(
        self, column: str, convert: Callable[[str], T]
    ) -> tuple[np.ndarray, list[T]]:
        """Convert every unique cell of a column once.

        Args:
          column: The column name.
          convert: Converts a cell's text. For an invalid cell it raises a ValueError whose message
            continues a sentence about the cell ("is not a number"), or a complete InputError.

        Returns:
          `(codes, values)`, where `values[codes[row]]` is the converted cell of `row`.

        Raises:
          InputError: If a cell is empty or invalid. The message has its line number.
        """
        codes, texts = pd.factorize(self._cells[column])
        values = []
        for code, text in enumerate(texts):
            try:
                if not text:
                    raise ValueError("is empty")
                values.append(convert(text))
            except ValueError as error:
                cell = f"{column} {text[:40]!r}" if text else column
                message = str(error) if isinstance(error, InputError) else f"{cell} {error}"
                raise self.build_row_error(int(np.argmax(codes == code)), message) from None
        return codes, values

    def parse_indices(self, column: str, label_index: LabelIndex) -> np.ndarray:
        """Return the index of every row's label in `column`, shape [rows]."""
        codes, indices = self.factorize_column(column, label_index.find_index)
        return np.array(indices)[codes]

    def parse_numbers(self, *columns: str) -> list[np.ndarray]:
        """Return `columns` as float arrays of shape [rows].

        The columns must agree on a decimal point or a decimal comma. A cell may also be a fraction,
        such as 1/3, or a percentage.
        """
        ambiguous_marks = self._find_ambiguous_marks(columns)
        return [self._parse_column(column, ambiguous_marks) for column in columns]

    def check_unique(self, keys: np.ndarray, description: str) -> None:
        """Raise InputError if two rows have equal `keys`, which the message calls `description`."""
        is_duplicate = pd.Index(keys).duplicated()
        if is_duplicate.any():
            row = int(np.argmax(is_duplicate))
            raise self.build_row_error(row, f"an earlier row has the same {description}")

    def _parse_column(self, column: str, ambiguous_marks: str) -> np.ndarray:
        cells = self._cells[column]
        # A log can have a million distinct numbers, which take seconds to parse one by one.
        if "." not in ambiguous_marks and cells.str.fullmatch(_PLAIN_NUMBER).all():
            numbers = cells.astype(float).to_numpy(copy=True)
            if np.isfinite(numbers).all():
                return numbers
        codes, values = self.factorize_column(
            column, lambda text: _parse_number(text, ambiguous_marks)
        )
        return np.array(values)[codes]

    def _find_ambiguous_marks(self, columns: Sequence[str]) -> str:
        """Return those of "." and "," that are not known to be the decimal mark of `columns`."""

        def iterate_cells_with(mark: str) -> Iterator[tuple[str, str]]:
            for column in columns:
                cells = self._cells[column]
                for text in cells[cells.str.contains(mark, regex=False)]:
                    yield column, text

        def is_decimal_mark(mark: str) -> bool:
            return any(
                column == "probability" or not _POSSIBLE_THOUSANDS.fullmatch(text)
                for column, text in iterate_cells_with(mark)
            )

        has_decimal_comma = is_decimal_mark(",")
        # If commas separate the cells, a point is a decimal mark.
        if self._separator == "," or is_decimal_mark("."):
            has_point = any(iterate_cells_with("."))
            return "" if has_decimal_comma and not has_point else ","
        return "." if has_decimal_comma else ".,"

    def _find_table(self, source: Path | pd.DataFrame) -> tuple[str, _Header]:
        """Return the text and the header of the only table in `source` that has the columns."""
        tables = {}
        errors = []
        for sheet_name, text in read_tables(source).items():
            try:
                tables[sheet_name] = (text, self._find_header(text))
            except InputError as error:
                errors.append(error)
        if len(tables) > 1:
            raise InputError(
                f"{self.name} has a table on each of the sheets {', '.join(tables)}; save the one "
                "to use as a separate file"
            )
        if not tables:
            raise errors[0] if errors else InputError(f"{self.name} has no sheets")
        return next(iter(tables.values()))

    def _find_header(self, text: str) -> _Header:
        """Return the first line and separator that together yield all the required columns."""
        column_by_heading = {
            _normalize_heading(heading): column
            for column, aliases in self._column_aliases.items()
            for heading in (column, *aliases)
        }
        fewest_missing = self._required_columns
        lines = enumerate(itertools.islice(io.StringIO(text), MAX_HEADER_LINE), start=1)
        for (line_number, line), separator in itertools.product(lines, SEPARATORS):
            headings = next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator), [])
            columns = [
                column_by_heading.get(_normalize_heading(heading)) or self._parse_heading(heading)
                for heading in headings
            ]
            missing = [column for column in self._required_columns if column not in columns]
            if missing:
                fewest_missing = min(fewest_missing, missing, key=len)
                continue
            duplicates = [
                column for column, count in Counter(columns).items() if column and count > 1
            ]
            if duplicates:
                raise InputError(
                    f"{self.name}, line {line_number}: two columns mean {duplicates[0]}; remove or "
                    "rename one of them"
                )
            return _Header(line_number, separator, headings, columns)
        expected = ", ".join(
            " or ".join([column, *self._column_aliases[column][:1]]) for column in fewest_missing
        )
        message = f"{self.name} needs a header row, and has no column for: {expected}"
        hints = filter(None, map(self._missing_column_hints.get, fewest_missing))
        raise InputError("; ".join([message, *hints]))

    def _parse_rows(self, text: str, header: _Header) -> pd.DataFrame:
        """Return the stripped cells of the nonblank rows below `header`, indexed by line number."""
        width = len(header.columns)

        def build_width_error(line_number: int) -> InputError:
            return InputError(
                f"{self.name}, line {line_number}: the row has more cells than the header's {width}"
            )

        try:
            cells = pd.read_csv(
                io.StringIO(text.split("\n", header.line_number - 1)[-1]),
                sep=header.separator,
                names=range(width + 1),  # The extra column allows a trailing separator.
                dtype=str,
                na_filter=False,
                skip_blank_lines=False,
                skipinitialspace=True,
            )
        except pd.errors.ParserError as error:
            match = re.search(r"fields in line (\d+)", str(error))
            if match:
                raise build_width_error(int(match[1]) + header.line_number - 1) from None
            raise InputError(f"{self.name}: {str(error).strip()}; is a quote left open?") from None
        cells.index += header.line_number
        cells = cells.iloc[1:].apply(lambda column: column.str.strip())
        cells = cells[(cells != "").any(axis=1)]
        if cells.empty:
            raise InputError(f"{self.name} has no rows under its header")
        has_extra_cell = cells[width] != ""
        if has_extra_cell.all() and _is_row_numbering(cells[0]):
            # R writes a column of row numbers without a heading.
            return cells.drop(columns=0).set_axis(range(width), axis=1)
        if has_extra_cell.any():
            raise build_width_error(cells.index[has_extra_cell][0])
        return cells


def _parse_number(text: str, ambiguous_marks: str) -> float:
    """Parse a decimal number, a fraction or a percentage, or raise ValueError."""
    if any(mark in text for mark in ambiguous_marks):
        raise ValueError("is ambiguous; use one decimal mark and no thousands separator")
    match = _NUMBER.fullmatch(text.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    value = math.nan
    if match:
        divisor = 100 if match["percent"] else float(match["denominator"] or 1)
        value = float(match["numerator"]) / divisor if divisor else math.nan
    if not math.isfinite(value):
        raise ValueError("is not a finite number")
    return value


def _is_row_numbering(cells: pd.Series) -> bool:
    return len(cells) > 1 and cells.tolist() == [str(row + 1) for row in range(len(cells))]


def _normalize_heading(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.casefold())
