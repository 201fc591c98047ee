"""Saves a return distribution as a table and a plot."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from jaxrisk.core.csv_writer import write_csv
from jaxrisk.evaluation.returns import HISTOGRAM_TAIL, IntervalEstimate, ReturnDistribution
from jaxrisk.measures.registry import MEASURES
from jaxrisk.report.style import (
    create_figure,
    get_series_color,
    list_plot_files,
    save_figure,
    set_log_y_scale,
)

FILE_NAMES = ["distribution.csv", *list_plot_files("distribution")]
BIN_COUNT = 80
CDF_POINT_COUNT = 10 * BIN_COUNT
MAX_LEGEND_COLUMNS = 5


def save_distribution(
    returns: ReturnDistribution, estimates: Mapping[str, IntervalEstimate], directory: Path
) -> None:
    """Write `FILE_NAMES` to `directory`.

    Args:
      returns: The distribution.
      estimates: Measures of `returns`, by name. The plot marks those in the units of the return.
      directory: An existing directory.
    """
    values, probabilities = returns.distribution
    rows = zip(values.tolist(), probabilities.tolist(), strict=True)
    write_csv(directory / "distribution.csv", ["return", "probability"], rows)
    with create_figure() as figure:
        plot_distributions(figure, {"": returns}, _select_markers(estimates))
        save_figure(figure, directory, "distribution")


def _select_markers(estimates: Mapping[str, IntervalEstimate]) -> dict[str, float]:
    """Return the finite estimates that are in the units of the return, by plot label."""
    # A measure has the units of the return raised to `power`, so only power 1 fits the x-axis.
    labels = {name: cls.__name__ for name, cls in MEASURES.items() if cls.power == 1}
    # "var" is the value at risk, not the variance. It is a quantile, not a registered measure.
    labels["var"] = "VaR"
    return {
        label: estimates[name].value
        for name, label in labels.items()
        if name in estimates and np.isfinite(estimates[name].value)
    }


def plot_distributions(
    figure: Figure, distributions: Mapping[str, ReturnDistribution], markers: Mapping[str, float]
) -> None:
    """Draw histograms and CDFs by label, with a vertical line for every marker."""
    figure.set_size_inches(9, 3.4)
    histogram_axes, cdf_axes = figure.subplots(1, 2, sharex=True)
    included_values = [
        returns.distribution.quantile(probability)
        for returns in distributions.values()
        for probability in (HISTOGRAM_TAIL, 1 - HISTOGRAM_TAIL)
    ]
    included_values += markers.values()
    for index, (name, returns) in enumerate(distributions.items()):
        color = get_series_color(index) if name else "0.2"
        bin_probabilities, edges = returns.histogram(BIN_COUNT, included_values)
        histogram_axes.stairs(
            bin_probabilities, edges, fill=True, color=color, alpha=0.55, label=name
        )
        values, probabilities = returns.distribution
        grid = np.linspace(edges[0], edges[-1], CDF_POINT_COUNT)
        # The CDF is 0 below the lowest return, which a log scale cannot show.
        cumulative = np.append(np.nan, probabilities.cumsum())
        # `values` is sorted in ascending order, so this counts the values up to every grid point.
        cdf = cumulative[values.searchsorted(grid, side="right")]
        cdf_axes.step(grid, cdf, where="post", color=color, linewidth=1.2)
    histogram_axes.set(xlabel="return", ylabel="probability")
    cdf_axes.set(xlabel="return", ylabel="cumulative probability")
    set_log_y_scale(cdf_axes)

    for index, (label, value) in enumerate(markers.items()):
        line_style = {"color": get_series_color(index), "linestyle": "--", "linewidth": 1}
        histogram_axes.axvline(value, label=f"{label} {value:.5g}", **line_style)
        cdf_axes.axvline(value, **line_style)
    if markers or any(distributions):
        figure.legend(loc="outside lower center", ncols=MAX_LEGEND_COLUMNS)
