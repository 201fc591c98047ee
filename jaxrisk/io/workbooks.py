"""Conversion of workbooks, Parquet files and DataFrames to the text that `Sheet` parses."""

import warnings
from pathlib import Path

import pandas as pd

from jaxrisk.io.text import check_archive_size, check_file_size, read_text, wrap_read_errors

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
PARQUET_SUFFIXES = (".parquet", ".pq")
BYTES_PER_CELL = 4
"""The approximate minimum size of a cell as text, to estimate a Parquet file's expanded size."""


def read_tables(source: Path | pd.DataFrame) -> dict[str, str]:
    """Return every table in `source` as delimited text, by sheet name.

    Only a workbook has named sheets. Any other source has one table, whose name is "".
    """
    if not isinstance(source, Path):
        return {"": source.to_csv(lineterminator="\n")}
    if source.suffix.lower() in WORKBOOK_SUFFIXES:
        return _read_workbook(source)
    if source.suffix.lower() in PARQUET_SUFFIXES:
        return read_tables(_read_parquet(source))
    return {"": read_text(source)}


def _read_workbook(path: Path) -> dict[str, str]:
    # openpyxl raises KeyError for a missing archive member, and SyntaxError for corrupt XML.
    with wrap_read_errors(path, KeyError, SyntaxError), warnings.catch_warnings(action="ignore"):
        check_archive_size(path)
        sheets = pd.read_excel(
            path, sheet_name=None, header=None, dtype=object, na_filter=False, engine="openpyxl"
        )
    return {
        name: cells.to_csv(header=False, index=False, lineterminator="\n")
        for name, cells in sheets.items()
    }


def _read_parquet(path: Path) -> pd.DataFrame:
    from pyarrow import ArrowException, parquet

    with wrap_read_errors(path, ArrowException):
        check_file_size(path, path.stat().st_size)
        metadata = parquet.read_metadata(path)
        check_file_size(path, BYTES_PER_CELL * metadata.num_rows * metadata.num_columns)
        return pd.read_parquet(path)
