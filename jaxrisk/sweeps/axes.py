"""The axes of a sweep. An axis is a dimension along which one or more settings vary together."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NamedTuple, TypeAlias

import numpy as np
from annotated_types import Ge, Le

from jaxrisk.core.errors import InputError
from jaxrisk.core.ranges import Finite, Positive
from jaxrisk.core.settings import validate_value

MAX_RUNS = 2**24

Count = Annotated[int, Ge(1), Le(MAX_RUNS)]
AxisValues: TypeAlias = Sequence[Any] | np.ndarray
"""The values of one setting along an axis."""
Axis: TypeAlias = dict[str, AxisValues]
"""The values along one dimension, by setting name. All the sequences have the same length."""
Ranges: TypeAlias = Mapping[str, Sequence[float]]
"""The endpoints (low, high) of a range, by setting name."""


class SweepSettings(NamedTuple):
    """The settings of a sweep.

    Attributes:
      fixed: The values that are common to all runs, by setting name.
      axes: The swept settings, by dimension name, in the order of the results' dimensions.
    """

    fixed: dict[str, Any]
    axes: dict[str, Axis]

    @property
    def swept(self) -> dict[str, AxisValues]:
        """The values of every swept setting, by setting name."""
        return {name: values for axis in self.axes.values() for name, values in axis.items()}

    @property
    def names(self) -> list[str]:
        """The names of the fixed and the swept settings."""
        return [*self.fixed, *self.swept]


def sobol(samples: int, *, linear: Ranges | None = None, log: Ranges | None = None) -> Axis:
    """Sample settings from a box with a scrambled Sobol sequence, as one axis of a sweep.

    The samples are deterministic: the same arguments give the same values.

    Args:
      samples: The number of points. A power of two covers the box most evenly.
      linear: The endpoints `(low, high)` of the settings to sample uniformly, by setting name.
      log: The positive endpoints of the settings to sample log-uniformly, by setting name.

    Returns:
      An array of shape [samples] for every setting, by name. Pass it to `sweep` under a dimension
      name, as in `settings={"sample": sobol(64, log={"actor.step.scale": (0.01, 1)})}`.

    Raises:
      InputError: If `samples` is not a positive integer, there is no range, or a range is not a
        pair of finite numbers (positive ones for `log`).
    """
    from scipy.stats import qmc

    ranges = sorted(
        (name, scale, endpoints)
        for scale, scale_ranges in {"linear": linear or {}, "log": log or {}}.items()
        for name, endpoints in scale_ranges.items()
    )
    if not ranges:
        raise InputError("Sobol sampling needs at least one linear or log range; got none")
    sample_count = validate_value("samples", Count, samples)
    with warnings.catch_warnings(action="ignore"):  # SciPy warns if it is not a power of two.
        points = qmc.Sobol(len(ranges), rng=0).random(sample_count)
    return {
        name: interpolate_range(name, scale, endpoints, fractions)
        for (name, scale, endpoints), fractions in zip(ranges, points.T, strict=True)
    }


def interpolate_range(
    name: str, scale: str, endpoints: Sequence[float], fractions: np.ndarray
) -> np.ndarray:
    """Map `fractions` in [0, 1] to the range of the setting `name`, on a linear or log `scale`."""
    if not _is_sequence(endpoints) or len(endpoints) != 2:
        raise InputError(f"the range of {name} must be a pair [low, high]; got {endpoints!r}")
    annotation = Positive if scale == "log" else Finite
    low, high = (validate_value(f"an endpoint of {name}", annotation, value) for value in endpoints)
    if scale == "log":
        return low * (high / low) ** fractions
    return low + (high - low) * fractions


def split_settings(settings: Mapping[str, Any]) -> SweepSettings:
    """Separate the fixed values in `settings` from the axes.

    A sequence is an axis that is named after its setting. A mapping of sequences is an axis along
    which its settings vary together. Any other value is fixed.

    Raises:
      InputError: If an axis is invalid, or a setting appears twice.
    """
    fixed: dict[str, Any] = {}
    axes: dict[str, Axis] = {}
    for name, value in settings.items():
        if isinstance(value, Mapping):
            axes[name] = dict(value)
        elif _is_sequence(value):
            axes[name] = {name: value}
        else:
            fixed[name] = value
    dimensions: dict[str, str] = {}
    for dimension, axis in axes.items():
        _check_axis(dimension, axis)
        for name in axis:
            if name in fixed:
                raise InputError(
                    f"{name} is fixed to {fixed[name]!r} and is also swept along {dimension}; "
                    "remove one of them"
                )
            if name in dimensions:
                raise InputError(
                    f"{name} is swept twice, along {dimensions[name]} and {dimension}; remove one "
                    "of them"
                )
            dimensions[name] = dimension
    return SweepSettings(fixed, axes)


def get_axis_length(axis: Axis) -> int:
    """Return the number of points along `axis`."""
    return len(next(iter(axis.values())))


def count_cells(axes: Mapping[str, Axis]) -> int:
    """Return the number of combinations of points of `axes`."""
    return math.prod(map(get_axis_length, axes.values()))


def _check_axis(dimension: str, axis: Axis) -> None:
    for name, values in axis.items():
        if not _is_sequence(values) or len(values) == 0:
            raise InputError(f"{name} needs a list of one or more values; got {values!r}")
    lengths = {len(values) for values in axis.values()}
    if len(lengths) != 1:
        raise InputError(
            f"the lists of {dimension} must have the same length; got lengths {sorted(lengths)}"
        )
    points = list(zip(*(map(_make_hashable, values) for values in axis.values()), strict=True))
    distinct_count = len(set(points))
    if distinct_count < len(points):
        raise InputError(
            f"the values of {dimension} must be distinct; got {len(points)} values, of which "
            f"{distinct_count} are distinct"
        )


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple | range) or np.ndim(value) == 1


def _make_hashable(value: object) -> int | float | str:
    return value if isinstance(value, int | float) else str(value)
