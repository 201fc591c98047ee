"""Builds an objective from keywords, such as `maximize="cvar"` and `max_variance=2`."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any

from annotated_types import Ge

from jaxrisk.core.errors import InputError, build_unknown_name_error, get_registered
from jaxrisk.core.settings import configure, replace_fields, validate_value
from jaxrisk.measures import MEASURES
from jaxrisk.measures.registry import get_bound_key, list_tail_measures, map_setting_owners
from jaxrisk.objectives.constructors import (
    LeastVariance,
    SharpeRatio,
    TailGoal,
    VarianceLimit,
    VariancePenalty,
)
from jaxrisk.objectives.costs import COST_KEYWORDS, flatten_cost_bounds, parse_cost_key
from jaxrisk.objectives.objective import Objective
from jaxrisk.objectives.settings import TUNING_SETTINGS

MOMENT_OBJECTIVES: dict[str, Callable[[], Objective]] = {
    "mean": VarianceLimit,
    "sharpe": SharpeRatio,
    "utility": VariancePenalty,
    "steadiness": LeastVariance,
}
"""The objectives of the mean and the variance, by name. "steadiness" minimizes the variance."""
IMPLIED_OBJECTIVES = {"variance_penalty": "utility", "min_mean": "steadiness"}
"""The objective that a setting selects when none is named and no tail measure is constrained."""


def list_objective_names() -> list[str]:
    """Return the names that `make_objective` accepts."""
    return [*MOMENT_OBJECTIVES, *list_tail_measures()]


def make_objective(name: str, keys: Collection[str] = ()) -> Objective:
    """Return the objective `name` with default settings, ready to be configured with `keys`.

    Args:
      name: One of `list_objective_names()`.
      keys: The settings that will be set. Each bound on a cost among them is added as 0.
    """
    if name in MOMENT_OBJECTIVES and not _needs_augmentation(keys):
        return MOMENT_OBJECTIVES[name]()
    cost_bounds = {key: 0.0 for key in sorted(keys) if parse_cost_key(key)}
    return replace_fields(_make_augmented(name), cost_bounds)


def parse_objective(
    maximize: str | None = None,
    minimize: str | None = None,
    max_std: float | None = None,
    **settings: Any,
) -> Objective:
    """Return the objective that the keywords of `solve` describe. None values are ignored."""
    settings = flatten_cost_bounds(settings)
    settings = {name: value for name, value in settings.items() if value is not None}
    if max_std is not None:
        if "max_variance" in settings:
            raise InputError("pass either max_variance or max_std, not both")
        max_std = validate_value("max_std", Annotated[float, Ge(0)], max_std)
        settings["max_variance"] = max_std * max_std
    name = _parse_objective_name(maximize, minimize)
    if name is None:
        implied = [IMPLIED_OBJECTIVES[key] for key in settings if key in IMPLIED_OBJECTIVES]
        name = implied[0] if implied and not _needs_augmentation(settings) else "mean"
    measure_settings = select_measure_settings(settings)
    settings = {key: value for key, value in settings.items() if key not in measure_settings}
    objective = make_objective(name, settings)
    for key in settings:
        if key not in objective.settings or key in TUNING_SETTINGS:
            raise _build_setting_error(key, name)
    return apply_measure_settings(configure(objective, settings), measure_settings)


def parse_sweep_objective(choices: Mapping[str, Any], keys: Collection[str]) -> Objective | None:
    """Return the objective that a sweep asks for, or None to keep the algorithm's own.

    Args:
      choices: The values of the config keys `maximize` and `minimize`, if any.
      keys: All the config keys. Only those that constrain a tail measure or a cost are used.
    """
    name = _parse_objective_name(choices.get("maximize"), choices.get("minimize"))
    objective_keys = [key.removeprefix("risk.") for key in keys if key.startswith("risk.")]
    if name is None and not _needs_augmentation(objective_keys):
        return None
    return make_objective(name or "mean", objective_keys)


def add_cost_bounds(objective: Objective, bounds: Mapping[str, Any]) -> Objective:
    """Return `objective` with constraints on costs, from keys like `max_cost.fuel`."""
    return configure(replace_fields(convert_to_augmented(objective), bounds), bounds)


def convert_to_augmented(objective: Objective) -> Objective:
    """Return the same objective with the update rule of state augmentation."""
    if objective.augments_state:
        return objective
    (constraint,) = objective.constraints
    return dataclasses.replace(
        _make_augmented(objective.name), constraints=(constraint,) if constraint.is_active else ()
    )


def select_measure_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of `settings` that are set and belong to a registered measure."""
    return {name: settings[name] for name in map_setting_owners() if settings.get(name) is not None}


def apply_measure_settings(objective: Objective, settings: Mapping[str, Any]) -> Objective:
    """Validate measure settings, such as `tail`, and apply them if `objective` uses them."""
    if not objective.augments_state:
        configure(TailGoal(), settings)
        return objective
    objective = configure(objective, settings)
    objective.validate()
    return objective


def _make_augmented(name: str) -> Objective:
    if name in MOMENT_OBJECTIVES and name not in ("mean", "steadiness"):
        raise InputError(
            f"the objective '{name}' accepts a constraint only on the variance, and only a "
            "stationary policy; maximize the mean under max_variance instead"
        )
    return TailGoal("variance" if name == "steadiness" else name)


def _needs_augmentation(keys: Collection[str]) -> bool:
    """Return whether the settings `keys` bound a tail measure or a cost."""
    tail_keys = [get_bound_key(MEASURES[name]) for name in list_tail_measures()]
    return any(key in tail_keys or parse_cost_key(key) for key in keys)


def _parse_objective_name(maximize: object, minimize: object) -> str | None:
    """Return the objective's name after checking its direction, or None if neither is set."""
    if maximize is not None and minimize is not None:
        raise InputError("pass either maximize or minimize, not both")
    text = minimize if maximize is None else maximize
    if text is None:
        return None
    name = str(text).strip().lower().replace("-", "")
    get_registered("objective", name, MOMENT_OBJECTIVES | MEASURES)
    is_lower_better = name in MEASURES and MEASURES[name].sign < 0
    if is_lower_better and minimize is None:
        raise InputError(f"lower values of {name} are better, so minimize it")
    if not is_lower_better and maximize is None:
        raise InputError(f"higher values of {name} are better, so maximize it")
    return "steadiness" if name == "variance" else name


def _build_setting_error(key: str, objective_name: str) -> InputError:
    owners: dict[str, str] = {}
    for name in list_objective_names():
        for setting in make_objective(name).settings:
            if setting not in TUNING_SETTINGS:
                owners.setdefault(setting, name)
    for cls in MEASURES.values():
        if key in (f"min_{cls.name}", f"max_{cls.name}") and key not in owners:
            return InputError(f"unknown setting '{key}'; did you mean '{get_bound_key(cls)}'?")
    if key not in owners:
        known = [*owners, *COST_KEYWORDS, "max_std", "maximize", "minimize"]
        return build_unknown_name_error("setting", key, known)
    implied_by = [setting for setting, name in IMPLIED_OBJECTIVES.items() if name == objective_name]
    origin = f" (as {implied_by[0]} implies)" if implied_by else ""
    return InputError(
        f"{key} goes with the objective '{owners[key]}', but the objective is "
        f"'{objective_name}'{origin}"
    )


def validate_measure_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `settings` that are not None, all of which must be valid settings of measures."""
    for name, value in settings.items():
        if value is not None and name not in map_setting_owners():
            raise build_unknown_name_error("setting", name, map_setting_owners())
    parse_objective(**settings)
    return select_measure_settings(settings)
