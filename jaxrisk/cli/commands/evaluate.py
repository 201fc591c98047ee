"""The `evaluate` command."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from jaxrisk.cli.console import build_table, print_json, print_lines, print_table
from jaxrisk.cli.formatting import (
    STATISTIC_DIGITS,
    Summary,
    format_assumptions,
    format_evaluation_method,
    format_model,
    format_number,
    format_output_path,
    format_row,
    format_statistics,
)
from jaxrisk.cli.model_io import (
    POLICY_HELP,
    load_and_summarize_source,
    open_policy,
    prepare_outputs,
)
from jaxrisk.cli.options import JsonFlag, MeasureOptions, ModelOptions, select_specified_options
from jaxrisk.cli.registry import register_command
from jaxrisk.core.errors import prefix_errors

if TYPE_CHECKING:
    from jaxrisk.evaluation.returns import ReturnDistribution

HISTOGRAM_BIN_COUNT = 16
MAX_BAR_WIDTH = 50
EXACT_MOMENT_DIGITS = 10
ZERO_CENTER_TOLERANCE = 1e-6
"""A bin center within this fraction of the bin width from 0 is printed as 0."""


@register_command("evaluate")
def run_evaluate_command(
    model_options: ModelOptions,
    measure_options: MeasureOptions,
    policy_source: Annotated[
        str | None,
        typer.Option("--policy", help=POLICY_HELP, show_default="the uniform policy"),
    ] = None,
    seed: Annotated[int, typer.Option(help="The random seed of Monte Carlo evaluation.")] = 0,
    output_directory: Annotated[
        Path | None,
        typer.Option("--out", help="The output directory for the distribution's table and plot."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Compute the mean and variance of a policy's return, and with --tail its tail measures."""
    from jaxrisk.cli.summaries import summarize_statistics
    from jaxrisk.core.devices import prefer_host
    from jaxrisk.envs.protocol import check_has_return
    from jaxrisk.evaluation.costs import estimate_costs
    from jaxrisk.evaluation.distribution import build_evaluation
    from jaxrisk.objectives.parse import parse_objective

    model, summary = load_and_summarize_source(model_options)
    measure_settings = select_specified_options(measure_options)
    parse_objective(**measure_settings)  # Rejects invalid settings before any computation.
    outputs = None
    if output_directory is not None:
        # Matplotlib is slow to import.
        from jaxrisk.report.distribution import FILE_NAMES, save_distribution

        outputs = prepare_outputs(
            output_directory, "evaluate", FILE_NAMES, model_options, policy_source
        )
    policy = open_policy(policy_source, model)
    with prefix_errors(model_options.source), prefer_host():
        evaluation = build_evaluation(model, policy, seed)
        returns = None
        if measure_settings or outputs is not None:
            check_has_return(evaluation.model.problem)
            returns = evaluation.distribution
        statistics = evaluation.statistics
        costs = estimate_costs(evaluation, measure_settings.get("tail"))
    estimates = {}
    if returns is not None and measure_settings:
        estimates = returns.measures(**measure_settings)
    if returns is not None and outputs is not None:
        with outputs.replace_files() as directory:
            save_distribution(returns, estimates, directory)

    summary |= measure_settings
    summary |= summarize_statistics(statistics, estimates, returns, *costs)
    summary["policy"] = policy_source
    summary["folder"] = None if output_directory is None else str(output_directory)
    if as_json:
        print_json(summary)
    else:
        _print_evaluation(summary, returns)


def _print_evaluation(summary: Summary, returns: "ReturnDistribution | None") -> None:
    if returns is not None:
        _print_histogram(returns)
    digits = EXACT_MOMENT_DIGITS if returns is None and summary["exact"] else STATISTIC_DIGITS
    lines = [
        format_model(summary),
        *format_assumptions(summary),
        format_row("policy", summary["policy"] or "uniform"),
        *format_statistics(summary, digits),
        format_evaluation_method(summary),
    ]
    if summary["folder"]:
        lines.append(format_output_path(summary["folder"]))
    print_lines(lines)


def _print_histogram(returns: "ReturnDistribution") -> None:
    probabilities, edges = returns.histogram(HISTOGRAM_BIN_COUNT)
    centers = (edges[1:] + edges[:-1]) / 2
    # Rounding error in the edges can turn a center of 0 into a value such as 2.8e-17.
    centers[abs(centers) < ZERO_CENTER_TOLERANCE * (edges[1] - edges[0])] = 0.0
    table = build_table(["return", "probability", ""])
    table.columns[-1].justify = "left"
    for probability, center in zip(probabilities, centers, strict=True):
        bar = "#" * math.ceil(MAX_BAR_WIDTH * probability / probabilities.max())
        table.add_row(format_number(center, digits=6), f"{probability:.4f}", bar)
    print_table(table)
