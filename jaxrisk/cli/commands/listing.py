"""The `list` command."""

import inspect
from typing import TYPE_CHECKING, Annotated

import typer
from rich.table import Table

from jaxrisk.cli.console import print_json, print_table
from jaxrisk.cli.formatting import Summary
from jaxrisk.cli.options import AverageFlag, JsonFlag
from jaxrisk.cli.registry import register_command
from jaxrisk.io.config import list_bundled_configs
from jaxrisk.measures.registry import MEASURES, list_tail_measures

if TYPE_CHECKING:
    from jaxrisk.algorithms.learner import Learner


@register_command("list")
def run_list_command(
    algorithm: Annotated[str, typer.Option(help="The algorithm whose settings to show.")] = "spsa",
    average: AverageFlag = False,
    for_simulator: Annotated[
        bool, typer.Option("--simulator", help="Show the settings for a simulator, not a table.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """List the problems, algorithms, risk objectives, bundled configs and settings."""
    from jaxrisk.algorithms.registry import make_algorithm
    from jaxrisk.algorithms.training import DEFAULT_TRANSITIONS
    from jaxrisk.io.load import load

    # An algorithm's default components, and so its settings, depend on the type of problem.
    example_problem = load("portfolio" if for_simulator else "gamble").problem
    learner = make_algorithm(algorithm, average=average).on(example_problem)
    learner = learner.plan(example_problem, DEFAULT_TRANSITIONS)
    summary = _summarize_registries(learner)
    if as_json:
        print_json(summary)
    else:
        _print_registries(summary)


def _summarize_registries(learner: "Learner") -> Summary:
    """Return a one-line description of every registered name, and the settings of `learner`."""
    from jaxrisk.algorithms.registry import ALGORITHMS
    from jaxrisk.core.settings import list_settings
    from jaxrisk.io.load import PROBLEMS
    from jaxrisk.objectives.parse import MOMENT_OBJECTIVES

    objectives = {**MOMENT_OBJECTIVES, **{name: MEASURES[name] for name in list_tail_measures()}}
    return {
        "problems": {name: _get_description(factory) for name, factory in PROBLEMS.items()},
        "algorithms": {name: _get_description(preset) for name, preset in ALGORITHMS.items()},
        "risks": {name: _get_description(factory) for name, factory in objectives.items()},
        "configs": {
            name: path.read_text("utf-8").partition("\n")[0].lstrip("# ")
            for name, path in list_bundled_configs().items()
        },
        "settings": {setting.name: setting.value for setting in list_settings(learner)},
    }


def _get_description(documented: object) -> str:
    """Return the first line of the docstring of `documented`, as plain text."""
    return (inspect.getdoc(documented) or "").partition("\n")[0].replace("`", "")


def _print_registries(summary: Summary) -> None:
    for section, entries in summary.items():
        table = Table(section, "", box=None)
        for name, value in entries.items():
            # Booleans are printed as TOML spells them.
            text = str(value).lower() if isinstance(value, bool) else str(value)
            table.add_row(f"  {name}", text)
        print_table(table)
