"""Writes the report of a sweep: a self-contained HTML page, and its plots as separate files."""

import json
import math
from collections.abc import Hashable
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.colors import to_hex

from jaxrisk.io.outputs import OutputSet
from jaxrisk.report.html import PAGE_FILE_NAME, EmbeddedPlot, write_page
from jaxrisk.report.style import create_figure, list_plot_files, save_figure
from jaxrisk.report.sweep_data import SweepData
from jaxrisk.report.sweep_plots import PLOTS
from jaxrisk.sweeps.stored import open_results, wrap_results_errors
from jaxrisk.sweeps.summary import (
    MIN_FEASIBLE_FRACTION,
    compute_bootstrap_interval,
    compute_run_statistics,
    get_values_by_cell,
    list_swept_settings,
    list_task_settings,
)

PLOT_DIRECTORY = "figures"
MAX_RANKINGS = 12
MAX_RANKING_ROWS = 10


class RankingRow(NamedTuple):
    """One configuration in a ranking.

    Attributes:
      record: Its row of summary.csv, by column name.
      interval: The 95% bootstrap interval of its interquartile mean.
      letter: Its identifier in the plots, or None if they do not highlight it.
      color: Its CSS color in the plots, or None if they do not highlight it.
    """

    record: dict[Hashable, Any]
    interval: list[float]
    letter: str | None
    color: str | None


class Ranking(NamedTuple):
    """The best configurations of one task, which is a problem with an objective.

    Attributes:
      task_keys: The settings whose values identify the task.
      tuning_keys: The other swept settings, which distinguish the rows.
      rows: At most `MAX_RANKING_ROWS` configurations, in rank order.
      total_count: The number of configurations in the task.
    """

    task_keys: list[str]
    tuning_keys: list[str]
    rows: list[RankingRow]
    total_count: int


def build_report_outputs(directory: Path) -> OutputSet:
    """Return the set of files that a report may write to `directory`."""
    plot_files = [
        f"{PLOT_DIRECTORY}/{name}" for plot in PLOTS for name in list_plot_files(plot.file_stem)
    ]
    return OutputSet(directory, "report", [PAGE_FILE_NAME, *plot_files])


def write_report(source: Path) -> Path:
    """Write report.html and figures/ beside a sweep's results, and return the page's path.

    Args:
      source: The results file, or the directory that holds it.

    Raises:
      InputError: If the results cannot be read, or the report would replace a user's file.
    """
    output_directory = source.parent if source.is_file() else source
    outputs = build_report_outputs(output_directory)
    with open_results(source) as results:
        outputs.check_writable()
        with outputs.replace_files() as directory, wrap_results_errors(source):
            sweep = SweepData.from_results(results)
            plots = _save_plots(sweep, directory / PLOT_DIRECTORY)
            _write_sweep_page(directory, sweep, output_directory.resolve().name, plots)
    return output_directory / PAGE_FILE_NAME


def _save_plots(sweep: SweepData, directory: Path) -> list[EmbeddedPlot]:
    """Create `directory`, and save in it every plot that applies to `sweep`."""
    directory.mkdir()
    plots = []
    for plot in PLOTS:
        with create_figure() as figure:
            caption = plot.draw(figure, sweep)
            if caption is None:
                continue
            save_figure(figure, directory, plot.file_stem)
        png_bytes = (directory / f"{plot.file_stem}.png").read_bytes()
        plots.append(EmbeddedPlot.from_png(plot.title, caption, figure, png_bytes))
    return plots


def _write_sweep_page(
    directory: Path, sweep: SweepData, title: str, plots: list[EmbeddedPlot]
) -> None:
    attributes = dict(sweep.results.attrs)
    pooled_statistics = compute_run_statistics(sweep.results, pooled=True)
    versions = {
        key.removesuffix("_version"): version
        for key, version in attributes.items()
        if key.endswith("_version")
    }
    write_page(
        directory / PAGE_FILE_NAME,
        "page.html",
        title=title,
        attributes=attributes,
        is_minimized=sweep.is_minimized,
        seed_count=sweep.results.sizes["seed"],
        configuration_count=len(sweep.table),
        pooled={name: value.item() for name, value in pooled_statistics.items()},
        min_feasible_fraction=MIN_FEASIBLE_FRACTION,
        task_count=sweep.table["task"].nunique(),
        rankings=_build_rankings(sweep),
        cost_labels=list(sweep.cost_bound_keys),
        plots=plots,
        settings=json.loads(attributes["settings"]),
        versions=versions,
    )


def _build_rankings(sweep: SweepData) -> list[Ranking]:
    """Return the rankings of the first `MAX_RANKINGS` tasks."""
    swept_task_keys = list_task_settings(sweep.results)
    tuning_keys = [
        name for name in list_swept_settings(sweep.results) if name not in swept_task_keys
    ]
    objective_values = get_values_by_cell(sweep.results, "objective")
    rankings = []
    for _, task_table in sweep.table[sweep.table["task"] < MAX_RANKINGS].groupby("task"):
        top_rows = task_table.nsmallest(MAX_RANKING_ROWS, "rank")
        rows = []
        for cell, record in zip(top_rows.index, top_rows.to_dict("records"), strict=True):
            interval = compute_bootstrap_interval(objective_values[cell]).tolist()
            highlight = sweep.highlights.get(cell)
            if highlight is None:
                rows.append(RankingRow(record, interval, letter=None, color=None))
            else:
                rows.append(RankingRow(record, interval, highlight.letter, to_hex(highlight.color)))
        task_keys = list(swept_task_keys)
        if "risk.max_variance" not in task_keys and math.isfinite(rows[0].record["max_variance"]):
            task_keys.append("max_variance")
        rankings.append(Ranking(task_keys, tuning_keys, rows, len(task_table)))
    return rankings
