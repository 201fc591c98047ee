"""The plots of a sweep's report.

Every `plot_*` function resizes and draws on an empty figure, and returns the caption. It returns
None if the plot does not apply to the sweep. A configuration's score is the interquartile mean of
its objective over seeds (the column `iqm`), and `keeps_limit` is whether it is feasible.
"""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxrisk.report.layout import (
    FIGURE_WIDTH_INCHES,
    add_legend,
    add_panels,
    format_label,
    select_ticks,
    set_image_ticks,
)
from jaxrisk.report.style import get_series_color, set_log_y_scale
from jaxrisk.report.sweep_data import SweepData
from jaxrisk.sweeps.summary import get_values_by_cell, list_swept_settings

MAX_PANELS = 6
MAX_POINTS = 4000
"""A plot uses at most this many runs or configurations."""
MAX_TICKS = 12
MAX_POLICY_TICKS = 30
MAX_BOUND_LINES = 12
MAX_HEAT_MAP_SIZE = 64
MAX_CATEGORICAL_VALUES = 4
"""A numeric setting with no more values than this gets a categorical axis."""
LOG_SCALE_RATIO = 8
"""A positive setting whose values span a larger ratio than this gets a logarithmic axis."""
MAX_ANNOTATED_SIZE = 24
"""A policy with more states or actions than this is drawn without its numbers."""
MIN_ANNOTATED_PROBABILITY = 0.005
HISTOGRAM_BIN_COUNT = 50
BAND_QUANTILES = [0.1, 0.5, 0.9]
HISTORY_TITLES = {"history_mean": "mean", "history_variance": "variance", "history_multiplier": "λ"}
"""The panel title of every learning curve. λ is the Lagrange multiplier."""


def plot_learning_curves(figure: Figure, sweep: SweepData) -> str | None:
    """Plot the learners' estimates and Lagrange multipliers against the transitions."""
    variance_bounds = sweep.results["max_variance"]
    panels = dict(zip(HISTORY_TITLES, add_panels(figure, len(HISTORY_TITLES)), strict=True))
    for cell, highlight in sweep.highlights.items():
        # If no setting is swept, the grid has one cell and no dimensions.
        grid_index = np.unravel_index(cell, variance_bounds.shape or 1)
        indexers = dict(zip(variance_bounds.dims, grid_index, strict=False))
        runs = sweep.results.isel(indexers | {"seed": slice(MAX_POINTS)})
        million_transitions = runs["transitions"].to_numpy() / 1e6
        marker = "o" if len(million_transitions) == 1 else ""
        color = highlight.color
        for name, axes in panels.items():
            history = pd.DataFrame(runs[name].to_numpy())
            low, median, high = history.quantile(BAND_QUANTILES, interpolation="nearest").to_numpy()
            axes.plot(million_transitions, median, color=color, linewidth=1.2, marker=marker)
            axes.fill_between(million_transitions, low, high, color=color, alpha=0.15, linewidth=0)
            axes.set(xlabel="million transitions", title=HISTORY_TITLES[name])
        bound = float(runs["max_variance"])
        if math.isfinite(bound):
            panels["history_variance"].axhline(bound, color=color, linestyle="--", linewidth=0.9)
    add_legend(figure, sweep.legend_labels)
    return (
        "The learners' estimates during training: the median over seeds, in a band from the 10th "
        "to the 90th percentile. Dashed lines are the variance bounds."
    )


def plot_pareto_frontier(figure: Figure, sweep: SweepData) -> str | None:
    """Plot the mean of every run against its standard deviation, with one panel per problem."""
    variances = get_values_by_cell(sweep.results, "variance")
    variance_bounds = sweep.results["max_variance"].to_numpy().ravel()
    problem_settings = [
        name for name in list_swept_settings(sweep.results) if name.startswith("problem")
    ]
    problems = (
        list(itertools.islice(sweep.table.groupby(problem_settings, sort=False), MAX_PANELS))
        if problem_settings
        else [((), sweep.table)]
    )
    panels = add_panels(figure, len(problems))
    for axes, (setting_values, rows) in zip(panels, problems, strict=True):
        bounds = np.sqrt(np.unique(variance_bounds[rows.index]))
        _draw_trade_off(axes, sweep, np.sqrt(variances), rows.index, bounds)
        title = ", ".join(map(format_label, setting_values))
        axes.set(xlabel="standard deviation", ylabel="mean", title=title)
    add_legend(figure, sweep.legend_labels)
    return (
        "The trained policies, with one dot per run. The solid line is the Pareto frontier. "
        "Circles are medians over seeds, and dashed lines are the variance bounds."
    )


def plot_costs(figure: Figure, sweep: SweepData) -> str | None:
    """Plot the mean of every run against each constrained cost."""
    bound_keys = dict(itertools.islice(sweep.cost_bound_keys.items(), MAX_PANELS))
    if not bound_keys:
        return None
    for axes, label in zip(add_panels(figure, len(bound_keys)), bound_keys, strict=True):
        costs = get_values_by_cell(sweep.results, label)
        bounds = np.array(sweep.list_setting_values(bound_keys[label]))
        _draw_trade_off(axes, sweep, costs, sweep.table.index, bounds)
        axes.set(xlabel=label, ylabel="mean")
    add_legend(figure, sweep.legend_labels)
    return (
        "The trained policies' costs, with one dot per run. Circles are medians over seeds, and "
        "dashed lines are the bounds."
    )


def plot_return_distributions(figure: Figure, sweep: SweepData) -> str | None:
    """Plot a histogram and a CDF of the sampled returns of every highlighted configuration."""
    if "example_returns" not in sweep.results:
        return None
    samples = [row[np.isfinite(row)] for row in sweep.results["example_returns"].to_numpy()]
    if not any(sample.size for sample in samples):
        return None
    histogram_axes, cdf_axes = add_panels(figure, 2)
    # Rounding to float32 merges returns that are too close for the bins to separate.
    pooled_returns = np.concatenate(samples).astype(np.float32).astype(float)
    edges = np.histogram_bin_edges(pooled_returns, HISTOGRAM_BIN_COUNT)
    for index, sample in enumerate(samples):
        if sample.size:
            color = get_series_color(index)
            counts, _ = np.histogram(sample.clip(edges[0], edges[-1]), edges)
            histogram_axes.stairs(counts / sample.size, edges, color=color)
            cdf_axes.ecdf(sample, color=color, linewidth=1.2)
    quantity = sweep.results.attrs["quantity"]
    histogram_axes.set(xlabel=quantity, ylabel="relative frequency")
    cdf_axes.set(xlabel=quantity, ylabel="cumulative frequency")
    set_log_y_scale(cdf_axes)
    add_legend(figure, sweep.legend_labels)
    return (
        "Samples from the median policy of the top-ranked configurations. The logarithmic scale "
        "shows the lower tail."
    )


def plot_heat_maps(figure: Figure, sweep: SweepData) -> str | None:
    """Plot the best score for every pair of values of two swept settings."""
    grid = sweep.results["max_variance"]
    swept_names = list_swept_settings(sweep.results)
    dimensions = [
        str(name)
        for name in grid.dims
        if 1 < grid.sizes[name] <= MAX_HEAT_MAP_SIZE and name in swept_names
    ]
    pairs = list(itertools.combinations(dimensions, 2))[:MAX_PANELS]
    if not pairs:
        return None
    scores = grid.copy(data=sweep.table["iqm"].to_numpy().reshape(grid.shape))
    is_feasible = grid.copy(data=sweep.table["keeps_limit"].to_numpy().reshape(grid.shape))
    for axes, (y_name, x_name) in zip(add_panels(figure, len(pairs)), pairs, strict=True):
        other_dimensions = [name for name in grid.dims if name not in (y_name, x_name)]
        has_feasible = is_feasible.any(other_dimensions)
        best_scores = scores.where(is_feasible | ~has_feasible, -np.inf).max(other_dimensions)
        opacity = np.where(has_feasible, 1, 0.3)
        image = axes.imshow(best_scores, aspect="auto", origin="lower", alpha=opacity)
        figure.colorbar(image, label=sweep.score_label)
        infeasible_rows, infeasible_columns = np.nonzero(~has_feasible.to_numpy())
        axes.plot(infeasible_columns, infeasible_rows, "x", color="black")
        set_image_ticks(axes, grid[x_name], grid[y_name], MAX_TICKS)
        axes.set(xlabel=x_name, ylabel=y_name)
    return (
        "The best feasible configuration over the remaining settings. A cross means that none is "
        "feasible."
    )


def plot_setting_effects(figure: Figure, sweep: SweepData) -> str | None:
    """Plot the score of every configuration, with one panel per swept setting."""
    names = list_swept_settings(sweep.results)[:MAX_PANELS]
    if not names:
        return None
    table = sweep.table.sample(min(len(sweep.table), MAX_POINTS), random_state=0).sort_index()
    face_colors = np.where(table["keeps_limit"], "C0", "none")
    for axes, name in zip(add_panels(figure, len(names)), names, strict=True):
        positions = _configure_setting_axis(axes, table[name])
        axes.scatter(
            positions, table["iqm"], s=16, facecolors=face_colors, edgecolors="C0", linewidths=0.7
        )
        axes.set(xlabel=name, ylabel=sweep.score_label)
    return "One dot per configuration, which is filled if the configuration is feasible."


def plot_policy(figure: Figure, sweep: SweepData) -> str | None:
    """Plot the action probabilities of the top-ranked configuration's median policy."""
    if "example_policy" not in sweep.results or not sweep.results["example_policy"].size:
        return None
    probabilities = sweep.results["example_policy"].T
    figure.set_size_inches(FIGURE_WIDTH_INCHES, 1.6 + min(0.3 * len(probabilities), 5))
    axes = figure.subplots()
    image = axes.imshow(probabilities, aspect="auto", cmap="Blues", vmin=0, vmax=1)
    figure.colorbar(image, label="probability")
    axes.set_facecolor("0.8")
    if max(probabilities.shape) <= MAX_ANNOTATED_SIZE:
        for (row, column), probability in np.ndenumerate(probabilities):
            if probability >= MIN_ANNOTATED_PROBABILITY:
                font = {"color": "white" if probability > 0.6 else "black", "fontsize": 7}
                axes.text(column, row, f"{probability:.2f}", font, ha="center", va="center")
    set_image_ticks(
        axes, probabilities["example_state"], probabilities["example_action"], MAX_POLICY_TICKS
    )
    axes.set(xlabel="state", ylabel="action")
    return (
        "The median policy of configuration A at time 0, in the first states. Gray marks an "
        "unavailable action."
    )


class PlotSpec(NamedTuple):
    """One plot of the report: its heading, its file name without a suffix, and its function."""

    title: str
    file_stem: str
    draw: Callable[[Figure, SweepData], str | None]


PLOTS = (
    PlotSpec("Learning curves", "learning-curves", plot_learning_curves),
    PlotSpec("Frontier", "frontier", plot_pareto_frontier),
    PlotSpec("Costs", "costs", plot_costs),
    PlotSpec("Return distributions", "return-distributions", plot_return_distributions),
    PlotSpec("Heat maps", "heat-maps", plot_heat_maps),
    PlotSpec("Sensitivity to settings", "each-setting", plot_setting_effects),
    PlotSpec("Policy", "policy", plot_policy),
)


def _draw_trade_off(
    axes: Axes, sweep: SweepData, risks: np.ndarray, cells: pd.Index, bounds: np.ndarray
) -> None:
    """Draw the runs of `cells` by their `risks` [cell_count, seed_count] and their means."""
    means = get_values_by_cell(sweep.results, "mean")
    _draw_runs(axes, risks[cells].ravel(), means[cells].ravel())
    for bound in bounds[np.isfinite(bounds)][:MAX_BOUND_LINES]:
        axes.axvline(bound, color="0.4", linestyle="--", linewidth=0.8)
    for cell, highlight in sweep.highlights.items():
        if cell in cells:
            medians = np.median(risks[cell]), np.median(means[cell])
            axes.plot(*medians, "o", color=highlight.color, markeredgecolor="white", markersize=7)


def _draw_runs(axes: Axes, risks: np.ndarray, means: np.ndarray) -> None:
    """Draw a random subset of the runs as dots, and the Pareto frontier of all of them."""
    subset = np.random.default_rng(0).permutation(len(risks))[:MAX_POINTS]
    axes.plot(risks[subset], means[subset], ".", color="0.7", markersize=3, rasterized=True)
    order = np.lexsort((-means, risks))
    undominated = order[means[order] >= np.maximum.accumulate(means[order])]
    axes.step(risks[undominated], means[undominated], where="post", color="0.15", linewidth=0.9)


def _configure_setting_axis(axes: Axes, values: pd.Series) -> np.ndarray:
    """Make the x-axis categorical, logarithmic or linear, and return the positions of `values`."""
    is_numeric = values.dtype.kind in "if" and np.isfinite(values).all()
    if not is_numeric or values.nunique() <= MAX_CATEGORICAL_VALUES:
        codes, categories = pd.factorize(values)
        ticks, labels = select_ticks(categories.to_numpy(), MAX_TICKS)
        axes.set_xticks(ticks, labels, rotation=30, ha="right")
        axes.margins(x=0.15)
        return codes
    if values.min() > 0 and values.max() > LOG_SCALE_RATIO * values.min():
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
    return values.to_numpy()
