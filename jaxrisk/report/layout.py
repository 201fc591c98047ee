"""Lays out the panels, ticks and legends of a sweep's plots."""

import math
from collections.abc import Collection

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from jaxrisk.report.style import get_series_color

FIGURE_WIDTH_INCHES = 9.0
MAX_LABEL_LENGTH = 24
MAX_COLUMNS = 3
LEGEND_WIDTH_CHARACTERS = 130
LEGEND_HANDLE_CHARACTERS = 8
"""The width of a legend entry's line and padding."""


def format_label(value: object) -> str:
    """Format `value` for a tick. Long text keeps its end, which distinguishes file paths."""
    text = f"{value:.4g}" if isinstance(value, float) else str(value)
    return text if len(text) <= MAX_LABEL_LENGTH else "…" + text[1 - MAX_LABEL_LENGTH :]


def add_panels(figure: Figure, panel_count: int) -> list[Axes]:
    """Resize `figure` for a grid of `panel_count` subplots, and return their axes."""
    column_count = 2 if panel_count == 4 else min(panel_count, MAX_COLUMNS)
    row_count = math.ceil(panel_count / column_count)
    height_inches = 3.6 if panel_count == 1 else 3.2 * row_count
    figure.set_size_inches(FIGURE_WIDTH_INCHES, height_inches)
    return [figure.add_subplot(row_count, column_count, index + 1) for index in range(panel_count)]


def add_legend(figure: Figure, labels: Collection[str]) -> None:
    """Add a legend below the panels, with `labels` in the order of the color cycle.

    A single series gets no legend.
    """
    if len(labels) <= 1:
        return
    handles = [Line2D([], [], color=get_series_color(index)) for index in range(len(labels))]
    entry_width = LEGEND_HANDLE_CHARACTERS + max(map(len, labels))
    column_count = int(np.clip(LEGEND_WIDTH_CHARACTERS // entry_width, 1, MAX_COLUMNS))
    figure.legend(handles, labels, loc="outside lower center", ncols=column_count)


def select_ticks(values: np.ndarray, max_ticks: int) -> tuple[np.ndarray, list[str]]:
    """Return at most `max_ticks` evenly spaced indices into `values`, and their labels."""
    indices = np.arange(0, len(values), math.ceil(len(values) / max_ticks))
    return indices, [format_label(value) for value in values[indices].tolist()]


def set_image_ticks(
    axes: Axes, x_coordinate: xr.DataArray, y_coordinate: xr.DataArray, max_ticks: int
) -> None:
    """Label the columns and rows of an image with the values of two coordinates."""
    x_ticks, x_labels = select_ticks(x_coordinate.to_numpy(), max_ticks)
    y_ticks, y_labels = select_ticks(y_coordinate.to_numpy(), max_ticks)
    axes.set_xticks(x_ticks, x_labels, rotation=45, ha="right", rotation_mode="anchor")
    axes.set_yticks(y_ticks, y_labels)
    axes.grid(visible=False)
