"""The `solve` command."""

import itertools
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from jaxrisk.cli.console import MAX_TABLE_ROWS, build_table, print_json, print_lines, print_table
from jaxrisk.cli.exit_codes import EXIT_INFEASIBLE
from jaxrisk.cli.formatting import (
    Summary,
    format_output_path,
)
from jaxrisk.cli.model_io import (
    POLICY_HELP,
    load_and_summarize_source,
    open_policy,
    prepare_outputs,
)
from jaxrisk.cli.options import (
    ConstraintOptions,
    CostOptions,
    JsonFlag,
    MeasureOptions,
    ModelOptions,
    ObjectiveOptions,
    SearchOptions,
    select_specified_options,
)
from jaxrisk.cli.progress import ProgressReporter
from jaxrisk.cli.registry import register_command
from jaxrisk.cli.solution_text import format_solution, format_verdict
from jaxrisk.core.errors import InputError

if TYPE_CHECKING:
    from jaxrisk.envs.log import TransitionLog
    from jaxrisk.envs.model import Model
    from jaxrisk.policies.tabular import TabularPolicy
    from jaxrisk.solvers.solution import Solution

MIN_PRINTED_PROBABILITY = 0.005


@register_command("solve")
def run_solve_command(
    model_options: ModelOptions,
    objective_options: ObjectiveOptions,
    constraint_options: ConstraintOptions,
    cost_options: CostOptions,
    measure_options: MeasureOptions,
    search_options: SearchOptions,
    policy_source: Annotated[
        str | None,
        typer.Option("--policy", help=f"{POLICY_HELP} The result is no worse than this policy."),
    ] = None,
    output_directory: Annotated[
        Path | None, typer.Option("--out", help="The output directory for the policy.")
    ] = None,
    with_report: Annotated[
        bool, typer.Option("--report", help="Also write an HTML report to the output directory.")
    ] = False,
    feature_names: Annotated[
        list[str] | None,
        typer.Option(
            "--feature",
            help="An input of the report's plots: a feature's name or index, time or earned.",
            show_default="those that affect its action most",
        ),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Find the best policy for an objective and its constraints. Exit 3 if it is infeasible."""
    from jaxrisk.cli.summaries import summarize_search, summarize_solution
    from jaxrisk.io.outputs import OutputSet
    from jaxrisk.policies.function import FunctionPolicy
    from jaxrisk.report.html import PAGE_FILE_NAME
    from jaxrisk.report.solution import FILE_NAMES, save_solution
    from jaxrisk.solvers.solve import solve

    start_time = time.perf_counter()
    cost_bounds: dict[str, Any] = cost_options.parse_bounds()
    if with_report and output_directory is None:
        raise InputError("--report needs an output directory; pass --out DIR")
    model, summary = load_and_summarize_source(model_options)
    if feature_names:
        _check_feature_names(model, feature_names, with_report)
    initial_policy = open_policy(policy_source, model)
    outputs = report_outputs = None
    if output_directory is not None:
        outputs = prepare_outputs(
            output_directory, "solve", FILE_NAMES, model_options, policy_source
        )
        report_names = [PAGE_FILE_NAME] if with_report else []
        report_outputs = OutputSet(output_directory, "solve-report", report_names)
        if with_report:
            report_outputs.check_writable()
    with ProgressReporter() as reporter:
        solution = solve(
            model,
            progress=reporter.update,
            initial_policy=initial_policy,
            **vars(objective_options),
            **vars(constraint_options),
            **cost_bounds,
            **vars(measure_options),
            **vars(search_options),
        )
    policy_path = None
    if isinstance(solution.policy, FunctionPolicy):
        policy_path = policy_source  # A function cannot be saved.
    elif outputs is not None:
        policy_path = str(save_solution(solution, outputs))

    summary |= select_specified_options(measure_options)
    summary |= summarize_solution(solution)
    summary |= summarize_search(solution, time.perf_counter() - start_time)
    summary["policy"] = policy_path
    summary["report"] = None
    if report_outputs is not None and with_report:
        with report_outputs.replace_files() as directory:
            from jaxrisk.report.solution_page import write_solution_page  # Slow to import.

            write_solution_page(
                directory / PAGE_FILE_NAME,
                model,
                solution,
                feature_names or [],
                title=Path(model_options.source).name,
                verdict=format_verdict(summary, solution),
                details=format_solution(summary, solution, verdict=[]),
            )
        summary["report"] = str(report_outputs.directory / PAGE_FILE_NAME)
    elif report_outputs is not None and policy_path and not _is_saved_as_infeasible(summary):
        report_outputs.remove_if_unedited()
    if as_json:
        print_json(summary)
    else:
        _print_solution(summary, solution)
    if not solution.feasible:
        raise typer.Exit(EXIT_INFEASIBLE)


def _check_feature_names(
    source: "Model | TransitionLog", names: list[str], with_report: bool
) -> None:
    from jaxrisk.envs.log import get_structure
    from jaxrisk.envs.simulator import Simulator
    from jaxrisk.report.network_plots import resolve_input_names

    problem = get_structure(source).problem
    if not (with_report and isinstance(problem, Simulator)):
        raise InputError("--feature applies only to the --report of a simulator")
    resolve_input_names(problem, names)


def _is_saved_as_infeasible(summary: Summary) -> bool:
    from jaxrisk.report.solution import INFEASIBLE_PREFIX

    return Path(summary["policy"] or "").name.startswith(INFEASIBLE_PREFIX)


def _print_solution(summary: Summary, solution: "Solution") -> None:
    from jaxrisk.policies.function import FunctionPolicy
    from jaxrisk.policies.tabular import TabularPolicy

    if isinstance(solution.policy, TabularPolicy):
        _print_policy(solution.policy)
    lines = format_solution(summary, solution, format_verdict(summary, solution))
    if isinstance(solution.policy, FunctionPolicy):
        lines.append(f"No policy was better than {summary['policy']}, so nothing was saved.")
    else:
        lines.append(format_output_path(summary["policy"]))
    if _is_saved_as_infeasible(summary):
        lines.append("The earlier feasible policy in that directory is kept.")
    if summary["report"]:
        lines.append(format_output_path(summary["report"]))
    print_lines(lines)


def _print_policy(policy: "TabularPolicy") -> None:
    """Print the likely actions of `policy`, unless they need more than `MAX_TABLE_ROWS` rows."""
    likely_rows = (row for row in policy.iterate_rows() if row[-1] >= MIN_PRINTED_PROBABILITY)
    rows = list(itertools.islice(likely_rows, MAX_TABLE_ROWS + 1))
    if len(rows) > MAX_TABLE_ROWS:
        return
    headings = ["state", "action", "probability"]
    if policy.is_time_dependent:
        headings.insert(0, "time")
    table = build_table(headings)
    for *labels, probability in rows:
        table.add_row(*labels, f"{probability:.3f}")
    print_table(table)
