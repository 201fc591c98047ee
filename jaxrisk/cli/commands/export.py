"""The `export` command."""

from pathlib import Path
from typing import Annotated

import typer

from jaxrisk.cli.console import print_lines
from jaxrisk.cli.formatting import format_output_path
from jaxrisk.cli.model_io import load_and_summarize_source, prepare_outputs
from jaxrisk.cli.options import ModelOptions
from jaxrisk.cli.registry import register_command

EXPORT_SUFFIXES = ".onnx", ".csv"


@register_command("export")
def run_export_command(
    model_options: ModelOptions,
    policy_source: Annotated[str, typer.Option("--policy", help="A saved policy.")],
    output_path: Annotated[
        Path, typer.Option("--out", help="An .onnx or .csv file, or a directory for it.")
    ],
) -> None:
    """Write a network policy as ONNX, or a policy for a table as a readable CSV file."""
    from jaxrisk.io.export import export, get_export_suffix
    from jaxrisk.io.policies import load_policy
    from jaxrisk.policies.trained_network import TrainedNetworkPolicy

    source, _ = load_and_summarize_source(model_options)
    policy = load_policy(policy_source, source)
    if output_path.suffix.lower() not in EXPORT_SUFFIXES:
        suffix = get_export_suffix(policy)
        output_path /= "policy.onnx" if suffix == ".onnx" else "rules.csv"
    name = output_path.name
    outputs = prepare_outputs(
        output_path.parent, f"export-{name}", [name], model_options, policy_source
    )
    with outputs.replace_files() as directory:
        export(policy, directory / name)
    lines = [format_output_path(str(output_path))]
    if isinstance(policy, TrainedNetworkPolicy):
        inputs = [
            f"{key} [{', '.join(['batch', *map(str, shape)])}]"
            for key, shape in policy.describe_inputs().items()
        ]
        lines.append(f"Inputs, all float32: {'; '.join(inputs)}. Output: action.")
    print_lines(lines)
