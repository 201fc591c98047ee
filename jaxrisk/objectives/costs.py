"""The keywords and the settings that constrain costs, such as `max_cost` and `max_cost.fuel`."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

from jaxrisk.core.cost_names import DEFAULT_COST, key_by_cost_name, normalize_cost_name

CostBounds: TypeAlias = float | Mapping[str, float] | None
"""Upper bounds by the name of the cost, or one bound for a problem's only cost."""

COST_KEYWORDS = {"max_cost": "mean", "max_cost_cvar": "cvar"}
"""The keywords of cost constraints, and the name of the measure that each one bounds."""


class CostKey(NamedTuple):
    """A measure of a cost.

    Attributes:
      cost_name: The normalized name of the cost.
      measure_name: One of the values of `COST_KEYWORDS`.
    """

    cost_name: str
    measure_name: str

    @property
    def label(self) -> str:
        """The key of its value in results, such as "cost", "cost_fuel" or "cost_fuel_cvar"."""
        name = "" if self.cost_name == DEFAULT_COST else f"_{self.cost_name}"
        return f"cost{name}{self._suffix}"

    @property
    def bound_key(self) -> str:
        """The setting that holds its bound, such as "max_cost" or "max_cost_cvar.fuel"."""
        name = "" if self.cost_name == DEFAULT_COST else f".{self.cost_name}"
        return f"max_cost{self._suffix}{name}"

    @property
    def _suffix(self) -> str:
        return "" if self.measure_name == "mean" else f"_{self.measure_name}"


def parse_cost_key(bound_key: str) -> CostKey | None:
    """Invert `CostKey.bound_key`, or return None if the setting does not bound a cost."""
    keyword, _, name = bound_key.partition(".")
    if keyword not in COST_KEYWORDS:
        return None
    return CostKey(normalize_cost_name(name or DEFAULT_COST), COST_KEYWORDS[keyword])


def flatten_cost_bounds(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return `settings` with one entry for every bound in the values of `COST_KEYWORDS`."""
    flat_settings = {key: value for key, value in settings.items() if key not in COST_KEYWORDS}
    for keyword, measure_name in COST_KEYWORDS.items():
        for name, bound in key_by_cost_name(settings.get(keyword)).items():
            flat_settings[CostKey(name, measure_name).bound_key] = bound
    return flat_settings


def list_cost_labels(cost_names: Iterable[str]) -> dict[str, CostKey]:
    """Return every measure that can be constrained of the costs `cost_names`, by its label."""
    keys = (CostKey(name, measure) for name in cost_names for measure in COST_KEYWORDS.values())
    return {key.label: key for key in keys}
