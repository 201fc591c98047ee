"""Prints text, tables and JSON to standard output, and errors to standard error."""

import json
from collections.abc import Iterable, Mapping

from rich import box
from rich.console import Console
from rich.table import Column, Table

MAX_TABLE_ROWS = 40


def print_json(document: Mapping[str, object]) -> None:
    """Print `document` as strict JSON, in which NaN and infinities become null."""
    finite_document = json.loads(json.dumps(document), parse_constant=lambda _: None)
    print(json.dumps(finite_document))


def print_error(message: str) -> None:
    """Print `message` to standard error, without wrapping it."""
    _build_console(stderr=True).print(f"error: {message}", soft_wrap=True)


def print_lines(lines: Iterable[str]) -> None:
    """Print `lines` without wrapping them."""
    _build_console().print("\n".join(lines), soft_wrap=True)


def print_table(table: Table) -> None:
    """Print `table`, fitted to the width of the terminal."""
    _build_console().print(table)


def build_table(headings: Iterable[str]) -> Table:
    """Return an empty table with right-aligned columns."""
    columns = [Column(heading, justify="right", overflow="fold") for heading in headings]
    return Table(*columns, box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False)


def _build_console(stderr: bool = False) -> Console:
    # Labels and paths come from the user, so they must not be interpreted as markup.
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)
