"""The `report` command."""

from pathlib import Path
from typing import Annotated

import typer

from jaxrisk.cli.console import print_json, print_lines
from jaxrisk.cli.formatting import format_output_path
from jaxrisk.cli.options import JsonFlag
from jaxrisk.cli.registry import register_command


@register_command("report")
def run_report_command(
    directory: Annotated[
        Path, typer.Argument(metavar="DIR", help="The output directory of a finished sweep.")
    ],
    as_json: JsonFlag = False,
) -> None:
    """Write DIR/report.html, and its plots to DIR/figures."""
    from jaxrisk.report.page import write_report

    report_path = str(write_report(directory))
    if as_json:
        print_json({"report": report_path})
    else:
        print_lines([format_output_path(report_path)])
