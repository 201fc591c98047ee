"""Maps an objective's measures and constraints to flat settings, such as `min_cvar` and `tail`."""

import dataclasses
import math
from collections import Counter
from typing import TYPE_CHECKING, Annotated, Any, Self

from annotated_types import Ge, Lt

from jaxrisk.core.ranges import Finite, Positive
from jaxrisk.core.settings import CustomSettings, Setting, get_annotations, list_settings
from jaxrisk.measures import MEASURES, Measure, MomentMeasure
from jaxrisk.measures.registry import get_bound_key, get_default, make_measure, map_setting_owners
from jaxrisk.objectives.constraint import Constraint
from jaxrisk.objectives.costs import parse_cost_key

TUNING_SETTINGS = "margin", "scale"
"""Settings that change how an objective is optimized, but not what its optimum is."""
MOMENT_BOUND_RANGES = {
    "max_variance": Annotated[float, Ge(0)],
    "min_mean": Annotated[float, Lt(math.inf)],
}
"""Under the chain rule a bound may be infinite, which means no constraint."""


class ObjectiveSettings(CustomSettings):
    """The settings interface of `Objective`, which documents these fields.

    Under state augmentation, every registered measure has a bound and its settings, which are None
    while unused. Setting such a bound adds the constraint.
    """

    measure: Measure | MomentMeasure
    constraints: tuple[Constraint, ...]
    scale: float | None
    margin: float | None
    shared_settings: dict[str, Any]
    augments_state: bool

    if not TYPE_CHECKING:  # Otherwise a misspelled attribute would pass the type check.

        def __getattr__(self, name: str) -> Any:
            if not name.startswith("_") and name in (settings := self.settings):
                return settings[name]
            raise AttributeError(f"this Objective has no attribute or setting {name!r}")

    @property
    def measures(self) -> list[Any]:
        """The optimized measure, and then each constrained measure of the return."""
        return [self.measure, *(constraint.measure for constraint in self.return_constraints)]

    @property
    def return_constraints(self) -> tuple[Constraint, ...]:
        """The constraints on the return, which come first in `constraints`."""
        return tuple(constraint for constraint in self.constraints if constraint.signal is None)

    @property
    def cost_constraints(self) -> tuple[Constraint, ...]:
        """The constraints on costs."""
        return self.constraints[len(self.return_constraints) :]

    @property
    def cost_labels(self) -> list[str]:
        """A unique result key for each of `cost_constraints`."""
        return _number_duplicates(
            [constraint.cost_key.label for constraint in self.cost_constraints]
        )

    @property
    def labels(self) -> list[str]:
        """A unique result key for each of `measures`. A repeated name gets a numeric suffix."""
        return _number_duplicates([measure.name for measure in self.measures])

    @property
    def bound_keys(self) -> list[str]:
        """The setting that holds the bound of each constraint."""
        return _number_duplicates([constraint.bound_key for constraint in self.constraints])

    @property
    def settings(self) -> dict[str, Any]:
        """The value of each setting, by its flat name."""
        return {setting.name: setting.value for setting in self.list_settings()}

    def get_constraint(self, label: str) -> Constraint:
        """Return the first constraint on the measure `label`, such as "cvar" or "cost_fuel"."""
        labels = [*(measure.name for measure in self.measures[1:]), *self.cost_labels]
        return self.constraints[labels.index(label)]

    def list_settings(self) -> list[Setting]:
        bounds = []
        for key, constraint in zip(self.bound_keys, self.constraints, strict=True):
            annotation = constraint.measure.bound_range | None
            if not self.augments_state:
                annotation = MOMENT_BOUND_RANGES.get(key, annotation)
            bounds.append(Setting(key, constraint.bound, annotation))
        parameters = [
            setting._replace(name=key) for key, _, setting in self._list_settings_by_measure()
        ]
        if not self.augments_state:
            scale = [] if self.scale is None else [Setting("scale", self.scale, Positive)]
            return [*bounds, *parameters, *scale]
        settings = [
            *list_measure_settings(self.shared_settings),
            *parameters,
            *(
                Setting(get_bound_key(cls), None, cls.bound_range | None)
                for cls in MEASURES.values()
            ),
            *bounds,
            Setting("margin", self.margin, Finite | None),
        ]
        return list({setting.name: setting for setting in settings}.values())

    def replace_setting(self, name: str, value: Any) -> Self:
        if name in TUNING_SETTINGS:
            return self._replace(**{name: value})
        if name in (*self.bound_keys, *map(get_bound_key, MEASURES.values())) or parse_cost_key(
            name
        ):
            return self._replace(constraints=self._replace_bound(name, value))
        measures = self._list_all_measures()
        shared_settings = self.shared_settings
        parameters = [
            (index, setting)
            for key, index, setting in self._list_settings_by_measure()
            if key == name
        ]
        for index, setting in parameters:
            measures[index] = dataclasses.replace(measures[index], **{setting.name: value})
        if name in shared_settings or not parameters:
            shared_settings = shared_settings | {name: value}
        constraints = tuple(
            dataclasses.replace(constraint, measure=measure)
            for constraint, measure in zip(self.constraints, measures[1:], strict=True)
        )
        return self._replace(
            measure=measures[0], constraints=constraints, shared_settings=shared_settings
        )

    def _list_all_measures(self) -> list[Any]:
        return [self.measure, *(constraint.measure for constraint in self.constraints)]

    def _list_settings_by_measure(self) -> list[tuple[str, int, Setting]]:
        """Return (flat name, index of the measure, setting) for each setting of each measure.

        If two measures have a setting of the same name that is not shared, the later one is
        prefixed with its measure's label, as in `evar_tail`.
        """
        parameters: list[tuple[str, int, Setting]] = []
        labels = self.labels + self.cost_labels
        for index, (label, measure) in enumerate(
            zip(labels, self._list_all_measures(), strict=True)
        ):
            for setting in list_settings(measure):
                key = setting.name
                is_taken = any(key == other_key for other_key, _, _ in parameters)
                if is_taken and key not in self.shared_settings:
                    key = f"{label}_{key}"
                if self.augments_state and setting.value is None:
                    setting = setting._replace(annotation=setting.annotation | None)
                parameters.append((key, index, setting))
        return parameters

    def _replace_bound(self, key: str, bound: Any) -> tuple[Constraint, ...]:
        """Return the constraints with one bound changed, added, or removed if it is None."""
        constraints = dict(zip(self.bound_keys, self.constraints, strict=True))
        if bound is None:
            constraints.pop(key, None)
        elif key in constraints:
            constraints[key] = dataclasses.replace(constraints[key], bound=bound)
        elif cost_key := parse_cost_key(key):
            measure = make_measure(cost_key.measure_name, self.settings)
            constraints[key] = Constraint(measure, bound, cost_key.cost_name)
        else:
            names = {get_bound_key(cls): name for name, cls in MEASURES.items()}
            constraints[key] = Constraint(make_measure(names[key], self.settings), bound)
            # The order of keywords must not change the order of the multipliers. Costs stay last.
            constraints = {
                key: constraints[key] for key in names if key in constraints
            } | constraints
        return tuple(constraints.values())

    def _replace(self: Any, **changes: Any) -> Any:
        return dataclasses.replace(self, **changes)


def list_measure_settings(values: dict[str, Any]) -> list[Setting]:
    """Return the settings of the registered measures, with `values` in place of their defaults."""
    settings = []
    for name, cls in map_setting_owners().items():
        default = next(get_default(field) for field in cls.list_fields() if field.name == name)
        annotation = get_annotations(cls)[name]
        if default is None:
            annotation = annotation | None
        settings.append(Setting(name, values.get(name, default), annotation))
    return settings


def _number_duplicates(names: list[str]) -> list[str]:
    counts: Counter[str] = Counter()
    labels = []
    for name in names:
        counts[name] += 1
        labels.append(name if counts[name] == 1 else f"{name}_{counts[name]}")
    return labels
