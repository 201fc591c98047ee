"""Reading recorded price paths for `hedging`."""

import contextlib
import datetime
import math
from pathlib import Path

import numpy as np
import pandas as pd

from jaxrisk.core.errors import InputError
from jaxrisk.io.sheet import Sheet

COLUMN_ALIASES = {
    "price": ["close"],
    "path": [],
    "time": ["step", "day", "date", "datetime", "timestamp"],
}


def read_price_paths(source: Path | pd.DataFrame) -> np.ndarray:
    """Read a table with the column `price`, and optionally `path` and `time`.

    A time is a number or an ISO 8601 date. Without that column, the rows are taken in their order.

    Returns:
      Without `path`, one series. Otherwise shape [paths, prices], in order of first appearance.

    Raises:
      InputError: If the table is malformed, or the paths have different lengths.
    """
    sheet = Sheet(source, COLUMN_ALIASES, optional_columns=("path", "time"))
    (prices,) = sheet.parse_numbers("price")
    if (prices <= 0).any():
        raise sheet.build_row_error(int(np.argmax(prices <= 0)), "price must be positive")
    path_indices = np.zeros(len(prices), int)
    labels = [""]
    if "path" in sheet:
        path_indices, labels = sheet.factorize_column("path", str)
    time_ranks = np.arange(len(prices))
    if "time" in sheet:
        codes, times = sheet.factorize_column("time", _parse_time)
        time_ranks = np.unique(times, return_inverse=True)[1][codes]
        sheet.check_unique(path_indices * len(prices) + time_ranks, "path and time")
    prices = prices[np.lexsort((time_ranks, path_indices))]
    lengths = np.bincount(path_indices)
    if (lengths != lengths[0]).any():
        index = np.argmax(lengths != lengths[0])
        raise InputError(
            f"{sheet.name}: path {labels[index]!r} has {lengths[index]} prices, but path "
            f"{labels[0]!r} has {lengths[0]}; give every path the same number"
        )
    return prices.reshape(len(labels), -1) if len(labels) > 1 else prices


def _parse_time(text: str) -> float:
    """Return a number that orders the times."""
    with contextlib.suppress(ValueError):
        if math.isfinite(number := float(text)):
            return number
    try:
        # With the year first, the order of a date's fields is not ambiguous.
        moment = datetime.datetime.fromisoformat(text.replace("/", "-"))
    except ValueError:
        raise ValueError("is neither a number nor a date of the form 2026-01-31") from None
    return moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp()
