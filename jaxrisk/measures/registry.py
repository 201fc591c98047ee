"""The measures by name. Keywords, config keys and command-line options derive from this table."""

import dataclasses
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from jaxrisk.core.errors import InputError, build_unknown_name_error
from jaxrisk.measures.base import BaseMeasure, Measure

M = TypeVar("M", bound=Measure)

MEASURES: dict[str, type[Measure]] = {}
"""The registered measures."""
MOMENT_NAMES = "mean", "variance"
RESERVED_NAMES = {
    "var",
    "std",
    "sharpe",
    "utility",
    "steadiness",
    "objective",
    "policy",
    "seed",
    "cost",
    "cost_cvar",
}
"""Names that have another meaning in objectives or results."""


def register_measure(name: str) -> Callable[[type[M]], type[M]]:
    """Register a subclass of `Measure` under `name`.

    `solve`, `frontier` and `sweep` then accept the name as an objective, `min_NAME` or `max_NAME`
    as a constraint, and each field of the class as a setting.

    Args:
      name: A lower-case identifier.

    Returns:
      A decorator that returns its class unchanged, apart from setting `name`.

    Raises:
      InputError: If `name` is malformed, or belongs to a built-in measure or result.
    """
    if not (isinstance(name, str) and name.isidentifier() and name.islower()):
        raise InputError(f"a measure's name must be a lower-case identifier; got {name!r}")
    is_built_in = name in MEASURES and MEASURES[name].is_built_in()
    if is_built_in or name in RESERVED_NAMES:
        raise InputError(f"the measure name '{name}' is reserved; choose another name")

    def register(cls: type[M]) -> type[M]:
        cls.list_fields()  # Rejects a reserved field name before it can reach the registry.
        cls.name = name
        MEASURES[name] = cls
        return cls

    return register


def make_measure(name: str, settings: Mapping[str, Any]) -> Measure:
    """Instantiate the measure `name` from those of `settings` that it takes.

    A required setting that is absent becomes None, which `Measure.validate` rejects.
    """
    if name not in MEASURES:
        raise build_unknown_name_error("measure", str(name), MEASURES)
    cls = MEASURES[name]
    arguments = {}
    for field in cls.list_fields():
        value = settings.get(field.name)
        arguments[field.name] = get_default(field) if value is None else value
    return cls(**arguments)


def get_default(field: dataclasses.Field[Any]) -> Any:
    """Return the default of a measure's setting, or None if it has none."""
    return None if field.default is dataclasses.MISSING else field.default


def get_bound_key(measure: BaseMeasure | type[BaseMeasure]) -> str:
    """Return the keyword that constrains `measure`: `min_NAME` or `max_NAME`."""
    return f"min_{measure.name}" if measure.sign > 0 else f"max_{measure.name}"


def describe_measure(cls: type[BaseMeasure]) -> str:
    """Return the first line of the docstring of `cls`, as plain text."""
    return (inspect.getdoc(cls) or "").partition("\n")[0].replace("`", "")


def describe_setting(cls: type[BaseMeasure], name: str) -> str:
    """Return the line for the setting `name` in the Attributes section of the class docstring."""
    match = re.search(rf"^ +{name}: (.+)", inspect.getdoc(cls) or "", re.MULTILINE)
    return match[1] if match else f"A setting of {cls.name}."


def list_tail_measures() -> list[str]:
    """Return the names of the measures that need more of the distribution than two moments."""
    return [name for name in MEASURES if name not in MOMENT_NAMES]


def map_setting_owners() -> dict[str, type[Measure]]:
    """Return each setting of a registered measure, with the first measure that takes it."""
    owners: dict[str, type[Measure]] = {}
    for cls in MEASURES.values():
        for field in cls.list_fields():
            owners.setdefault(field.name, cls)
    return owners
