"""The names of cost signals, which are also parts of settings, column headings and result keys."""

import re
from collections.abc import Collection, Mapping
from typing import TypeVar

from jaxrisk.core.errors import InputError, build_unknown_name_error

T = TypeVar("T")

DEFAULT_COST = "cost"
"""The name of a cost that was given none. It also refers to the only cost of any problem."""
COST_PREFIX = "cost_"


def parse_cost_heading(heading: str) -> str | None:
    """Return a heading such as "Cost: Fuel" as "cost_fuel", or None if it names no cost."""
    match = re.fullmatch(r"cost[\W_]+([^\W_].*)", heading.strip(), re.IGNORECASE | re.DOTALL)
    return COST_PREFIX + normalize_cost_name(match[1]) if match else None


def normalize_cost_name(name: object) -> str:
    """Return `name` in lower case, with "_" in place of spaces and punctuation."""
    words = re.findall(r"[^\W_]+", name.casefold()) if isinstance(name, str) else []
    if not words:
        raise InputError(f"a cost's name must be a string with a letter or a digit; got {name!r}")
    return "_".join(words)


def key_by_cost_name(values: Mapping[str, T] | T | None) -> dict[str, T]:
    """Return `values` by normalized name, in sorted order. A bare value is for `DEFAULT_COST`."""
    if values is None:
        return {}
    if not isinstance(values, Mapping):
        return {DEFAULT_COST: values}
    by_name = {normalize_cost_name(name): value for name, value in values.items()}
    if len(by_name) < len(values):
        raise InputError(
            f"the names of costs must differ in more than case and punctuation; got {list(values)}"
        )
    return dict(sorted(by_name.items()))


def resolve_cost_name(name: str, cost_names: Collection[str]) -> str:
    """Return the one of a problem's `cost_names` that the normalized `name` refers to.

    Raises:
      InputError: If there is none.
    """
    if name in cost_names:
        return name
    if not cost_names:
        raise InputError(
            "the problem has no cost signals; give a table a column cost_NAME, or cost beside "
            "reward, or return a dict of costs as the fourth value of a simulator's step"
        )
    if name != DEFAULT_COST:
        raise build_unknown_name_error("cost", name, cost_names)
    if len(cost_names) > 1:
        raise InputError(f"the problem has several costs, so name one of: {', '.join(cost_names)}")
    return next(iter(cost_names))
