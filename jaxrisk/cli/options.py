"""Command-line options, in groups that `register_command` expands.

A field's name is the option's name and the library's keyword, so renaming a field changes both.
"""

import dataclasses
from typing import Annotated, Any

import typer
from typer.models import OptionInfo

from jaxrisk.core.cost_names import DEFAULT_COST
from jaxrisk.core.errors import InputError
from jaxrisk.measures.registry import (
    MEASURES,
    describe_measure,
    describe_setting,
    get_bound_key,
    map_setting_owners,
)

MODEL_PANEL = "Model"
OBJECTIVE_PANEL = "Objective"
CONSTRAINT_PANEL = "Constraints"
MEASURE_PANEL = "Measures"
SEARCH_PANEL = "Search"
CLUSTER_PANEL = "Multiple processes"


def select_specified_options(group: object) -> dict[str, Any]:
    """Return the options in `group` that are not None, by name."""
    return {name: value for name, value in vars(group).items() if value is not None}


def _build_option(
    panel: str,
    help_text: str,
    *flags: str,
    default_text: str | None = None,
    metavar: str | None = None,
) -> OptionInfo:
    """Return an option in the help section `panel`. `default_text` describes its default."""
    return typer.Option(
        *flags,
        help=help_text,
        show_default=default_text or False,
        rich_help_panel=panel,
        metavar=metavar,
    )


def _build_float_group(class_name: str, panel: str, help_texts: dict[str, str]) -> type:
    """Return an option group with an optional float for every key of `help_texts`."""
    fields: list[tuple[str, Any, None]] = [
        (name, Annotated[float | None, _build_option(panel, help_text)], None)
        for name, help_text in help_texts.items()
    ]
    return dataclasses.make_dataclass(class_name, fields)


def _join_measure_names(sign: int) -> str:
    return ", ".join(name for name, cls in MEASURES.items() if cls.sign == sign)


JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
AverageFlag = Annotated[
    bool,
    _build_option(MODEL_PANEL, "Use the long-run per-step reward, not the return.", "--average"),
]


@dataclasses.dataclass
class ModelOptions:
    """The model to load, and the arguments of `jaxrisk.load`."""

    source: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="A table, an .npz file, a built-in problem, gym/ID, gymnax/ID or module:object.",
        ),
    ]
    discount: Annotated[
        float | None,
        _build_option(
            MODEL_PANEL, "The discount factor, in [0, 1]. A file needs it, --horizon or --average."
        ),
    ] = None
    start: Annotated[
        str | None,
        _build_option(
            MODEL_PANEL,
            "The label of the initial state, or a file with the initial state distribution.",
            default_text="the first state",
        ),
    ] = None
    horizon: Annotated[
        int | None, _build_option(MODEL_PANEL, "End the episode after this many steps.")
    ] = None
    average: AverageFlag = False
    from_log: Annotated[
        bool,
        _build_option(MODEL_PANEL, "MODEL is a table of observed transitions.", "--from-log"),
    ] = False
    model: Annotated[
        str | None, _build_option(MODEL_PANEL, "The model's name, if the file holds several.")
    ] = None
    axis_order: Annotated[
        str | None,
        _build_option(
            MODEL_PANEL,
            "The layout of a transition array with as many states as actions: action-first, "
            "state-first or action-last.",
        ),
    ] = None
    overrides: Annotated[
        list[str] | None,
        _build_option(MODEL_PANEL, "Set a parameter of the problem.", "--set", metavar="KEY=VALUE"),
    ] = None


# These two classes are built at import time, so a type checker cannot use them as annotations.
MeasureOptions: Any = _build_float_group(
    "MeasureOptions",
    MEASURE_PANEL,
    {name: describe_setting(cls, name) for name, cls in map_setting_owners().items()},
)
"""An option for every setting of a registered measure."""

ConstraintOptions: Any = _build_float_group(
    "ConstraintOptions",
    CONSTRAINT_PANEL,
    {get_bound_key(cls): describe_measure(cls) for cls in MEASURES.values()}
    | {"max_std": "The standard deviation of the return."},
)
"""An option for the bound on every registered measure."""


@dataclasses.dataclass
class CostOptions:
    """Upper bounds on costs."""

    max_cost: Annotated[
        list[str] | None,
        _build_option(
            CONSTRAINT_PANEL, "The mean of a cost. Repeat it for several.", metavar="[NAME=]X"
        ),
    ] = None
    max_cost_cvar: Annotated[
        list[str] | None,
        _build_option(
            CONSTRAINT_PANEL, "The mean of a cost's highest --tail fraction.", metavar="[NAME=]X"
        ),
    ] = None

    def parse_bounds(self) -> dict[str, dict[str, float]]:
        """Return the keywords of `solve`, each with its bounds by the name of the cost."""
        keywords: dict[str, dict[str, float]] = {}
        for keyword, arguments in select_specified_options(self).items():
            flag = "--" + keyword.replace("_", "-")
            bounds = keywords[keyword] = {}
            for argument in arguments:
                name, _, number = argument.rpartition("=")
                name = name.strip() or DEFAULT_COST
                if name in bounds:
                    raise InputError(f"{flag} is given twice for the cost '{name}'")
                try:
                    bounds[name] = float(number)
                except ValueError:
                    raise InputError(
                        f"{flag} takes X or NAME=X with a number X; got '{argument}'"
                    ) from None
        return keywords


@dataclasses.dataclass
class ObjectiveOptions:
    """The quantity to optimize."""

    maximize: Annotated[
        str | None,
        _build_option(
            OBJECTIVE_PANEL, f"One of {_join_measure_names(sign=1)}, sharpe.", default_text="mean"
        ),
    ] = None
    minimize: Annotated[
        str | None,
        _build_option(
            OBJECTIVE_PANEL,
            f"One of {_join_measure_names(sign=-1)}. --min-mean alone implies variance.",
        ),
    ] = None
    variance_penalty: Annotated[
        float | None,
        _build_option(OBJECTIVE_PANEL, "Maximize the mean minus this weight times the variance."),
    ] = None
    risk_free: Annotated[
        float | None,
        _build_option(
            OBJECTIVE_PANEL, "The risk-free return in the Sharpe ratio.", default_text="0"
        ),
    ] = None
    variance_floor: Annotated[
        float | None, _build_option(OBJECTIVE_PANEL, "The minimum variance in the Sharpe ratio.")
    ] = None
    policy_class: Annotated[
        str | None,
        _build_option(
            OBJECTIVE_PANEL,
            "stationary, or history for policies that also observe the accumulated return.",
            default_text="stationary for the variance or costs on a table",
        ),
    ] = None


@dataclasses.dataclass
class SearchOptions:
    """The algorithm and the budget of a search for a policy."""

    algorithm: Annotated[
        str | None,
        _build_option(
            SEARCH_PANEL,
            "exact, ppo, score or another algorithm that `jaxrisk list` shows.",
            default_text="exact for a table; ppo and pathwise for a simulator",
        ),
    ] = None
    seeds: Annotated[
        int | None,
        _build_option(
            SEARCH_PANEL, "The initial number of runs.", default_text="depends on the problem"
        ),
    ] = None
    # This is a float so that 1e6 parses. The solver checks that it is a whole number.
    transitions: Annotated[
        float | None,
        _build_option(
            SEARCH_PANEL,
            "The budget of a run that survives every round, including perturbed rollouts.",
            default_text="depends on the problem",
            metavar="N",
        ),
    ] = None
    seed: Annotated[
        int,
        _build_option(SEARCH_PANEL, "The random seed. Another value gives an independent search."),
    ] = 0


@dataclasses.dataclass
class ClusterOptions:
    """How this process joins a job of several processes, on one machine or many."""

    coordinator: Annotated[
        str | None, _build_option(CLUSTER_PANEL, "Join the job whose process 0 is at HOST:PORT.")
    ] = None
    processes: Annotated[
        int | None, _build_option(CLUSTER_PANEL, "The number of processes in the job.")
    ] = None
    process: Annotated[
        int | None, _build_option(CLUSTER_PANEL, "The index of this process, from 0.")
    ] = None
    bind: Annotated[
        str | None,
        _build_option(
            CLUSTER_PANEL, "The address that process 0 listens on, if it is not --coordinator."
        ),
    ] = None
