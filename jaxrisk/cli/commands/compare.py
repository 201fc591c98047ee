"""The `compare` command."""

from typing import TYPE_CHECKING, Annotated

import typer

from jaxrisk.cli.console import build_table, print_json, print_lines, print_table
from jaxrisk.cli.formatting import Summary, format_assumptions, format_estimate, format_model
from jaxrisk.cli.model_io import POLICY_HELP, load_and_summarize_model, open_policy
from jaxrisk.cli.options import JsonFlag, MeasureOptions, ModelOptions, select_specified_options
from jaxrisk.cli.registry import register_command

if TYPE_CHECKING:
    from jaxrisk.evaluation.comparison import Estimates

DIGITS = 4


@register_command("compare")
def run_compare_command(
    model_options: ModelOptions,
    measure_options: MeasureOptions,
    policy_sources: Annotated[
        list[str],
        typer.Option("--policy", help=f"{POLICY_HELP} Repeat it; the first is the baseline."),
    ],
    seed: Annotated[int, typer.Option(help="The random seed of the episodes.")] = 0,
    as_json: JsonFlag = False,
) -> None:
    """Compare policies on the same random numbers, with intervals on their differences."""
    from jaxrisk.evaluation.comparison import compare

    model, summary = load_and_summarize_model(model_options)
    settings = select_specified_options(measure_options)
    policies = {source: open_policy(source, model) for source in policy_sources}
    comparison = compare(model, policies, seed=seed, **settings)
    summary |= settings
    summary |= {
        "baseline": comparison.baseline,
        "episodes": comparison.episodes,
        "policies": {name: _summarize(row) for name, row in comparison.measures.items()},
        "differences": {name: _summarize(row) for name, row in comparison.differences.items()},
    }
    if as_json:
        print_json(summary)
    else:
        _print_comparison(summary)


def _summarize(estimates: "Estimates") -> Summary:
    values = {name: estimate.value for name, estimate in estimates.items()}
    return values | {f"{name}_interval": estimate[1:] for name, estimate in estimates.items()}


def _print_comparison(summary: Summary) -> None:
    table = build_table(["measure", "policy", "value", "minus the baseline"])
    for measure in summary["policies"][summary["baseline"]]:
        if measure.endswith("_interval"):
            continue
        for name, row in summary["policies"].items():
            differences = summary["differences"].get(name, {})
            difference = (
                format_estimate(differences, measure, DIGITS) if measure in differences else ""
            )
            table.add_row(measure, name, format_estimate(row, measure, DIGITS), difference)
    print_table(table)
    method = (
        f"The ranges are 95% confidence intervals from {summary['episodes']:,} paired episodes."
    )
    print_lines([format_model(summary), *format_assumptions(summary), method])
