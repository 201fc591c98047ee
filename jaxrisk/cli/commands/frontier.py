"""The `frontier` command."""

import time
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxrisk.cli.console import build_table, print_json, print_lines, print_table
from jaxrisk.cli.formatting import (
    DEFAULT_DIGITS,
    Summary,
    format_assumptions,
    format_estimate,
    format_evaluation_method,
    format_model,
    format_number,
    format_output_path,
    format_search,
)
from jaxrisk.cli.model_io import load_and_summarize_model, prepare_outputs
from jaxrisk.cli.options import (
    CostOptions,
    JsonFlag,
    MeasureOptions,
    ModelOptions,
    SearchOptions,
    select_specified_options,
)
from jaxrisk.cli.progress import ProgressReporter
from jaxrisk.cli.registry import register_command
from jaxrisk.measures.registry import list_tail_measures

POINT_DIGITS = 6


@register_command("frontier")
def run_frontier_command(
    model_options: ModelOptions,
    cost_options: CostOptions,
    measure_options: MeasureOptions,
    search_options: SearchOptions,
    against: Annotated[
        str | None,
        typer.Option(
            help=f"The risk measure: one of variance, {', '.join(list_tail_measures())}, "
            "cost_NAME or cost_NAME_cvar.",
            show_default="variance, or the measure whose setting is specified",
        ),
    ] = None,
    point_count: Annotated[
        int, typer.Option("--points", help="The number of bounds on the risk measure to solve for.")
    ] = 16,
    output_directory: Annotated[
        Path | None,
        typer.Option("--out", help="The output directory for the table, plot and policies."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Trace the efficient frontier: the best mean found against a risk measure."""
    from jaxrisk.cli.summaries import summarize_search, summarize_solution
    from jaxrisk.envs.protocol import get_cost_names
    from jaxrisk.solvers.frontier import frontier, select_risk_name, validate_point_count

    start_time = time.perf_counter()
    model, summary = load_and_summarize_model(model_options)
    risk_name = select_risk_name(against, vars(measure_options), get_cost_names(model.problem))
    cost_bounds: dict[str, Any] = cost_options.parse_bounds()
    outputs = None
    if output_directory is not None:
        # Matplotlib is slow to import.
        from jaxrisk.report.frontier import list_file_names, save_frontier

        file_names = list_file_names(validate_point_count(point_count))
        outputs = prepare_outputs(output_directory, "frontier", file_names, model_options)
    with ProgressReporter() as reporter:
        solutions = frontier(
            model,
            against=risk_name,
            points=point_count,
            progress=reporter.update,
            **cost_bounds,
            **vars(measure_options),
            **vars(search_options),
        )
    points = [summarize_solution(solution) | {"policy": None} for solution in solutions]
    for point, solution in zip(points, solutions, strict=True):
        point[f"{risk_name}_interval"] = solution.get_estimate(risk_name)[1:]
    if outputs is not None:
        with outputs.replace_files() as directory:
            policy_paths = save_frontier(solutions, risk_name, summary["quantity"], directory)
        for point, policy_path in zip(points, policy_paths, strict=True):
            point["policy"] = str(outputs.directory / policy_path)

    summary |= select_specified_options(measure_options)
    summary["against"] = risk_name
    summary |= summarize_search(solutions[-1], time.perf_counter() - start_time)
    summary["points"] = points
    summary["folder"] = None if output_directory is None else str(output_directory)
    if as_json:
        print_json(summary)
    else:
        _print_frontier(summary)


def _print_frontier(summary: Summary) -> None:
    points = summary["points"]
    risk_name = summary["against"]
    table = build_table(["point", "std", risk_name, "mean", "mean_gap", "gap"])
    for number, point in enumerate(points, start=1):
        digits = POINT_DIGITS if point["bounded"] else DEFAULT_DIGITS
        table.add_row(
            str(number),
            format_number(point["std"], POINT_DIGITS),
            format_estimate(point, risk_name, digits),
            format_estimate(point, "mean", digits),
            format_number(point["mean_gap"]),
            format_number(0.0 if point["optimal"] else point["gap"], digits=2),
        )
    print_table(table)
    least_exact_point = min(points, key=lambda point: point["exact"])
    lines = [
        format_model(summary),
        *format_assumptions(summary),
        f"Every point is the best found for its {risk_name}. "
        "mean_gap is the risk-neutral policy's mean minus the point's, "
        "and no policy with that risk has a mean higher by more than gap.",
        format_evaluation_method(least_exact_point),
        *format_search(summary),
        format_output_path(summary["folder"]),
    ]
    print_lines(lines)
