"""The style and the file formats of all plots."""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter

from jaxrisk.core.files import write_atomically

PLOT_FORMATS = "png", "pdf"

# Matplotlib's type for the keys is private, and differs between versions.
_RC_PARAMS: dict[Any, object] = {
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.formatter.useoffset": False,
    "figure.constrained_layout.use": True,
    "font.size": 9,
    "grid.color": "0.92",
    "legend.frameon": False,
    "pdf.fonttype": 42,  # TrueType. Publishers reject the default, Type 3.
    "savefig.dpi": 160,
    "text.parse_math": False,  # A user's label with two dollar signs is not a formula.
}


@contextlib.contextmanager
def create_figure() -> Iterator[Figure]:
    """Yield an empty figure. The style applies only in the block, so draw and save it there."""
    with mpl.rc_context(_RC_PARAMS), warnings.catch_warnings():
        # Characters that the font lacks are drawn as boxes. Tables still show the label correctly.
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        yield Figure(figsize=(5.5, 3.6))


def list_plot_files(stem: str) -> list[str]:
    """Return the names of the files that `save_figure` writes for `stem`."""
    return [f"{stem}.{file_format}" for file_format in PLOT_FORMATS]


def save_figure(figure: Figure, directory: Path, stem: str) -> None:
    """Save `figure` in `directory` in all of `PLOT_FORMATS`, with the file name `stem`."""
    for file_format, file_name in zip(PLOT_FORMATS, list_plot_files(stem), strict=True):
        with write_atomically(directory / file_name) as temporary_path:
            figure.savefig(temporary_path, format=file_format)


class _DecimalLogFormatter(LogFormatter):
    """Labels the ticks that `LogFormatter` labels, but as decimals."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        return f"{x:g}" if super().__call__(x, pos) else ""


def set_log_y_scale(axes: Axes) -> None:
    """Make the y-axis logarithmic. Its default labels are math text, which the style disables."""
    axes.set_yscale("log")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter(_DecimalLogFormatter())


def get_series_color(index: int) -> str:
    """Return the color at `index` in Matplotlib's color cycle."""
    return f"C{index}"
