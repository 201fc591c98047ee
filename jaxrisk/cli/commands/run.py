"""The `run` command, which trains a sweep."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from jaxrisk.cli.console import print_error, print_json
from jaxrisk.cli.exit_codes import EXIT_INTERRUPTED
from jaxrisk.cli.options import ClusterOptions, JsonFlag, select_specified_options
from jaxrisk.cli.progress import ProgressReporter
from jaxrisk.cli.registry import register_command
from jaxrisk.cli.sweep_output import print_resources, print_sweep, summarize_sweep
from jaxrisk.core.errors import InputError
from jaxrisk.io.config import read_config

if TYPE_CHECKING:
    from jaxrisk.sweeps.grid import Grid


@register_command("run")
def run_sweep_command(
    config: Annotated[str, typer.Argument(help="A TOML file, or the name of a bundled config.")],
    cluster_options: ClusterOptions,
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Override a setting; a list sweeps it."),
    ] = None,
    output_directory: Annotated[
        Path | None,
        typer.Option(
            "--out",
            help="The output directory for checkpoints and results. A sweep resumes from it.",
        ),
    ] = None,
    with_report: Annotated[
        bool, typer.Option("--report", help="Also write the HTML report to the output directory.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the resources required, without training.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Train a sweep of runs, and evaluate their policies."""
    from jaxrisk.cli.summaries import summarize_assumptions
    from jaxrisk.sweeps.job import estimate_resources, run_sweep
    from jaxrisk.sweeps.stored import FILE_NAME

    start_time = time.perf_counter()
    settings = read_config(config, overrides or [])
    if with_report and output_directory is None:
        raise InputError("--report needs an output directory; pass --out DIR")
    _join_cluster(cluster_options, dry_run)
    grid, ignored_columns = _load_grid(settings)
    if dry_run:
        resources = estimate_resources(grid)
        if as_json:
            print_json(resources)
        else:
            print_resources(resources)
        return

    is_main_process = not cluster_options.process
    report_directory = output_directory if with_report and is_main_process else None
    if report_directory is not None:
        # Matplotlib is slow to import.
        from jaxrisk.report.page import build_report_outputs, write_report

        build_report_outputs(report_directory).check_writable()
    try:
        with ProgressReporter() as reporter:
            results = run_sweep(grid, output_directory, reporter.update, settings)
    except KeyboardInterrupt:
        advice = "the same command resumes" if output_directory else "nothing was saved"
        print_error(f"stopped; {advice}")
        raise typer.Exit(EXIT_INTERRUPTED) from None
    if not is_main_process:
        return

    models = [model for group in grid.groups for model in group.models]
    summary = {
        **summarize_sweep(results),
        **summarize_assumptions(models, ignored_columns),
        "report": None if report_directory is None else str(write_report(report_directory)),
        "seconds": time.perf_counter() - start_time,
        "compile_seconds": reporter.compile_seconds,
        "train_seconds": reporter.train_seconds,
        "trained_transitions": reporter.completed_work,
        "results": None if output_directory is None else str(output_directory / FILE_NAME),
    }
    if as_json:
        print_json(summary)
    else:
        print_sweep(summary)


def _join_cluster(options: ClusterOptions, dry_run: bool) -> None:
    """Join the job that `options` describe, if any. A dry run only checks for missing options."""
    from jaxrisk.runner.cluster import join_job

    specified = select_specified_options(options)
    if not specified:
        return
    if options.coordinator is None or options.processes is None or options.process is None:
        flags = ", ".join(f"--{name}" for name in specified)
        raise InputError(
            f"a job needs all of --coordinator, --processes and --process; got only {flags}"
        )
    if not dry_run:
        join_job(options.coordinator, options.processes, options.process, options.bind)


def _load_grid(settings: Mapping[str, Any]) -> tuple["Grid", list[str]]:
    """Return the sweep's grid, and the columns that were ignored in reading its model files."""
    from jaxrisk.io.load import ModelSource, open_source
    from jaxrisk.sweeps.config import build_grid

    ignored_columns: list[str] = []

    def open_and_record(name: str) -> ModelSource:
        source = open_source(name)
        ignored_columns.extend(source.ignored_columns)
        return source

    return build_grid(settings, open_and_record), ignored_columns
