"""Summarizes and prints a sweep's results and its resource estimate."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

from rich.filesize import decimal as format_bytes
from rich.table import Table

from jaxrisk.cli.console import MAX_TABLE_ROWS, build_table, print_lines, print_table
from jaxrisk.cli.formatting import (
    STATISTIC_DIGITS,
    Summary,
    format_assumptions,
    format_number,
    format_output_path,
    format_row,
)
from jaxrisk.core.cost_names import DEFAULT_COST
from jaxrisk.measures.registry import MOMENT_NAMES, list_tail_measures

if TYPE_CHECKING:
    import xarray as xr

MAX_SUMMARY_GROUPS = 10_000
"""The remaining rows of a larger sweep are only in summary.csv."""


def summarize_sweep(results: "xr.Dataset") -> Summary:
    """Return statistics over all runs and, in "groups", over the seeds of every configuration."""
    import numpy as np

    from jaxrisk.sweeps.summary import build_summary, compute_run_statistics, list_swept_settings

    table = build_summary(results)
    swept_names = list_swept_settings(results)
    groups = []
    for row in table.head(MAX_SUMMARY_GROUPS).to_dict("records"):
        settings = {name: row.pop(name) for name in swept_names}
        groups.append({"settings": settings, **row})
    pooled_statistics = compute_run_statistics(results, pooled=True)
    variance_bounds = np.unique(results["max_variance"])
    return {
        **{name: value.item() for name, value in pooled_statistics.items()},
        "max_variance": float(variance_bounds[0]) if len(variance_bounds) == 1 else None,
        "quantity": results.attrs["quantity"],
        "transitions": int(results.attrs["simulated_transitions"]),
        "episodes": int(results.attrs.get("episodes", 0)),
        "backend": results.attrs.get("backend"),
        "cells": len(table),
        "groups": groups,
    }


def print_sweep(sweep_summary: Summary) -> None:
    """Print a table with a row per configuration, followed by the totals."""
    print_table(_build_group_table(sweep_summary))
    lines = []
    omitted_count = sweep_summary["cells"] - MAX_TABLE_ROWS
    if omitted_count > 0:
        lines.append(f"... and {omitted_count:,} more rows; --out saves them all in summary.csv.")
    lines += format_assumptions(sweep_summary)
    lines.append(_format_table_caption(sweep_summary))
    floor_fraction = sweep_summary.get("on_floor_share")
    if floor_fraction:
        lines.append(f"{floor_fraction:.1%} of the runs are at the Sharpe ratio's variance floor.")
    lines.append(_format_timing(sweep_summary))
    lines.append(format_output_path(sweep_summary["results"]))
    if sweep_summary["report"]:
        lines.append(format_output_path(sweep_summary["report"]))
    print_lines(lines)


def print_resources(resources: Mapping[str, int]) -> None:
    """Print the computation, memory and disk space that a sweep requires."""
    working_size = format_bytes(resources["working_bytes"])
    results_size = format_bytes(resources["results_bytes"])
    # The checkpoints and the final results briefly coexist.
    peak_disk_size = format_bytes(2 * resources["results_bytes"])
    rows = {
        "runs": f"{resources['runs']:,}, over {resources['cells']:,} configurations",
        "transitions": f"{resources['transitions']:,}",
        "compilations": f"{resources['compilations']:,}",
        "block": f"up to {resources['block']:,} runs per call",
        "memory": f"at most {working_size} for active runs, and {results_size} for the results",
        "disk": f"up to {peak_disk_size} with --out, and {results_size} when finished",
    }
    print_lines(format_row(label, text) for label, text in rows.items())


def _build_group_table(sweep_summary: Summary) -> Table:
    groups = sweep_summary["groups"]
    swept_names = list(groups[0]["settings"])
    measure_names = [name for name in ("sharpe", *list_tail_measures()) if name in sweep_summary]
    measure_names += [name for name in sweep_summary if name.startswith(DEFAULT_COST)]
    statistic_names = list(MOMENT_NAMES)
    # The critic's estimates are shown only if the table then still fits a terminal.
    if len(swept_names) + len(measure_names) < 2:
        statistic_names += ["critic_mean", "critic_variance"]
    statistic_names += measure_names

    headings = [name.replace(".", ".\n") for name in swept_names]
    headings += [name.replace("critic_", "critic's\n") for name in statistic_names]
    table = build_table([*headings, "feasible\nruns", "best\nfeasible\nmean"])
    for group in groups[:MAX_TABLE_ROWS]:
        table.add_row(
            *(format_number(value) for value in group["settings"].values()),
            *(format_number(group.get(name)) for name in statistic_names),
            f"{group['feasible_share']:.0%}",
            format_number(group["best_feasible_mean"]),
        )
    return table


def _format_table_caption(sweep_summary: Summary) -> str:
    seed_count = sweep_summary["groups"][0]["runs"]
    method = "computed from the model"
    if sweep_summary["episodes"]:
        method = f"estimated from at least {sweep_summary['episodes']:,} episodes per run"
    caption = (
        f"Medians over {seed_count:,} seeds of the {sweep_summary['quantity']}'s statistics, "
        f"{method}."
    )
    bound = sweep_summary["max_variance"]
    if bound is None:
        return caption
    bound_text = format_number(bound, STATISTIC_DIGITS) if math.isfinite(bound) else "none"
    return f"{caption} Variance bound: {bound_text}."


def _format_timing(sweep_summary: Summary) -> str:
    text = (
        f"{sweep_summary['runs']:,} runs, {sweep_summary['diverged']:,} diverged, "
        f"in {sweep_summary['seconds']:.1f} s: {sweep_summary['compile_seconds']:.1f} s compiling"
    )
    # A model-based algorithm simulates no transitions, and a finished sweep trains on none.
    if not (sweep_summary["transitions"] and sweep_summary["trained_transitions"]):
        return f"{text}."
    throughput = sweep_summary["trained_transitions"] / (sweep_summary["train_seconds"] or 1)
    return f"{text}, then {throughput / 1e6:.3g} M transitions per second."
