"""Builds the grid of a sweep from a flattened config."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxrisk.algorithms import score
from jaxrisk.algorithms.quantile_tracker import QuantileTracker
from jaxrisk.algorithms.registry import ALGORITHMS, make_algorithm
from jaxrisk.algorithms.training import DEFAULT_TRANSITIONS
from jaxrisk.core.errors import InputError, build_unknown_name_error
from jaxrisk.core.ranges import Fraction
from jaxrisk.core.settings import list_settings, validate_value
from jaxrisk.critics.neural import NetworkCritic
from jaxrisk.envs.model import Model
from jaxrisk.io.config import flatten_config
from jaxrisk.io.load import ModelSource, open_source
from jaxrisk.objectives.costs import parse_cost_key
from jaxrisk.objectives.parse import list_objective_names, make_objective
from jaxrisk.policies.neural import NetworkPolicy
from jaxrisk.runner.trainer import DISCOUNT
from jaxrisk.sweeps.axes import Axis, Count, interpolate_range, sobol, split_settings
from jaxrisk.sweeps.grid import LEARNER_SELECTION_KEYS, Grid, SettingValues

DEFAULT_BUDGET = {"seeds": 16, "transitions": DEFAULT_TRANSITIONS}
RANGE_SCALES = ("linear", "log")

_PROBLEM_KEYS = ("name", "discount", "start", "horizon", "average", "model", "axis_order")


def build_grid(
    config: Mapping[str, Any], open_model_source: Callable[[str], ModelSource] = open_source
) -> Grid:
    """Build the grid that `config` describes.

    Args:
      config: Values by dotted key. Every list, range, `linked` table and `sobol` table is an axis.
      open_model_source: Opens the source that `problem.name` names. It is called once per name.

    Raises:
      InputError: If a key is unknown or a value is invalid.
    """
    get_source = functools.cache(open_model_source)
    values = _expand_ranges(
        {key: value for key, value in config.items() if not _is_axis_table_key(key)}
    )
    budget = {key: values.pop(key, default) for key, default in DEFAULT_BUDGET.items()}
    linked_axes = _build_linked_axes(config)

    # A source with several models is swept over all of them, unless the config selects some.
    source_name = values.get("problem.name")
    selects_model = any("problem.model" in keys for keys in (values, *linked_axes.values()))
    if source_name and isinstance(source_name, str) and not selects_model:
        model_names = get_source(source_name).model_names
        if len(model_names) > 1:
            values["problem.model"] = list(model_names)

    # The problem's axes are the leading dimensions of the results.
    values = dict(sorted(values.items(), key=lambda item: not item[0].startswith("problem.")))
    settings = split_settings(values | linked_axes | _build_sobol_axes(config))
    _check_keys(settings.names)

    placeholders = {}
    if DISCOUNT in settings.swept:
        # The model is loaded with one of the discounts, which every run then replaces.
        placeholders[DISCOUNT] = validate_value(DISCOUNT, Fraction, settings.swept[DISCOUNT][0])

    def load_model(problem_settings: SettingValues) -> Model:
        arguments = {
            key.removeprefix("problem."): value
            for key, value in {**problem_settings, **placeholders}.items()
        }
        name = arguments.pop("name", None)
        if not (isinstance(name, str) and name):
            raise InputError(
                f"problem.name must be a built-in problem's name or a file path; got {name!r}"
            )
        return get_source(name).load(**arguments)

    return Grid(settings, load_model, budget["seeds"], budget["transitions"])


def _is_axis_table_key(key: str) -> bool:
    return key == "linked" or key.startswith(("linked.", "sobol."))


def _check_keys(keys: list[str]) -> None:
    """Raise InputError for a key that no learner has. A problem checks its keys when it loads."""
    known_keys = _list_known_keys()
    for key in keys:
        if key in DEFAULT_BUDGET:
            raise InputError(f"{key} cannot be swept; set it to a single value at the top level")
        is_cost_bound = key.startswith("risk.") and parse_cost_key(key.removeprefix("risk."))
        if not (key in known_keys or is_cost_bound or key.startswith("problem.")):
            raise build_unknown_name_error("config key", key, known_keys)


def _list_known_keys() -> list[str]:
    learners = [
        *map(make_algorithm, ALGORITHMS),
        *(make_algorithm("score", risk=make_objective(name)) for name in list_objective_names()),
        score(policy=NetworkPolicy(), critic=NetworkCritic(), threshold=QuantileTracker()),
    ]
    setting_names = [setting.name for learner in learners for setting in list_settings(learner)]
    return [
        *LEARNER_SELECTION_KEYS,
        *DEFAULT_BUDGET,
        *(f"problem.{key}" for key in _PROBLEM_KEYS),
        *dict.fromkeys(setting_names),
    ]


def _expand_ranges(config: Mapping[str, Any]) -> dict[str, Any]:
    """Replace every range, such as `KEY = { log = [low, high], count = n }`, by its values."""
    expanded: dict[str, Any] = {}
    for key, value in config.items():
        name, _, suffix = key.rpartition(".")
        is_range_count = suffix == "count" and any(
            f"{name}.{scale}" in config for scale in RANGE_SCALES
        )
        if suffix in RANGE_SCALES:
            if f"{name}.count" not in config or name in expanded:
                raise InputError(
                    f"the range of {name} needs one scale and a count, and no other value, as in "
                    "{ log = [0.01, 1], count = 5 }"
                )
            count = validate_value(f"{name}.count", Count, config[f"{name}.count"])
            values = interpolate_range(name, suffix, value, np.linspace(0, 1, count))
            # Rounding turns 0.10000000000000002 into 0.1, and makes 512 an exact integer.
            expanded[name] = np.char.mod("%.12g", values).astype(float)
        elif not is_range_count:
            expanded[key] = value
    return expanded


def _build_linked_axes(config: Mapping[str, Any]) -> dict[str, Axis]:
    """Return an axis for the `[linked]` table, or for every `[[linked]]` table."""
    table_array = config.get("linked", [])
    if not (isinstance(table_array, list) and all(isinstance(item, dict) for item in table_array)):
        raise InputError(
            f"linked must be a table of lists, or an array of such tables; got {table_array!r}"
        )
    tables = [_get_table(config, "linked"), *(dict(flatten_config(item)) for item in table_array)]
    axes = [_expand_ranges(table) for table in tables if table]
    return {
        "linked" if number == 1 else f"linked_{number}": axis
        for number, axis in enumerate(axes, start=1)
    }


def _build_sobol_axes(config: Mapping[str, Any]) -> dict[str, Axis]:
    """Return the axis `sample` if `config` has a `[sobol]` table."""
    table = _get_table(config, "sobol")
    if not table:
        return {}
    samples = table.pop("samples", None)
    ranges: dict[str, dict[str, Any]] = {scale: {} for scale in RANGE_SCALES}
    for key, endpoints in table.items():
        name, _, scale = key.rpartition(".")
        if scale not in RANGE_SCALES:
            raise InputError(
                f"sobol.{key} needs a range, such as {{ log = [0.01, 1] }}; got {endpoints!r}"
            )
        ranges[scale][name] = endpoints
    return {"sample": sobol(validate_value("sobol.samples", Count, samples), **ranges)}


def _get_table(config: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Return the entries of the table `name`, without its prefix."""
    prefix = f"{name}."
    return {
        key.removeprefix(prefix): value for key, value in config.items() if key.startswith(prefix)
    }
