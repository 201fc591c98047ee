"""Gathers the results of a sweep's runs into one labeled dataset."""

import importlib.metadata
import json
import math
import platform
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from jaxrisk.algorithms.training import MAX_HISTORY_LENGTH, list_record_points
from jaxrisk.core.errors import InputError
from jaxrisk.envs.protocol import describe_quantity
from jaxrisk.measures.registry import MOMENT_NAMES
from jaxrisk.objectives.moment_measures import PenalizedMean, Sharpe
from jaxrisk.runner.trainer import needs_float64
from jaxrisk.sweeps.axes import AxisValues, get_axis_length
from jaxrisk.sweeps.checkpoints import RunRange
from jaxrisk.sweeps.grid import Grid
from jaxrisk.sweeps.group import Group, serialize_settings
from jaxrisk.sweeps.run_evaluator import count_min_episodes
from jaxrisk.sweeps.scheduling import choose_block_layout
from jaxrisk.sweeps.stored import FORMAT_VERSION
from jaxrisk.sweeps.variables import BACKEND, DESCRIPTIONS, HISTORY_VARIABLES, Columns

VERSIONED_LIBRARIES = ("jaxrisk", "jax", "jaxlib", "optax", "numpy")
SCALAR_BYTES_PER_RUN = 96
"""The approximate size of a run's variables other than its policy and its history."""


class ResultsBuilder:
    """Accumulates an array of shape [cell_count, seed_count, size] for every variable.

    Policies and histories that are shorter than those of another group are padded with NaN.
    """

    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self._variable_attributes = _describe_variables(grid)
        self._arrays: dict[str, np.ndarray] = {}
        self._backends: set[str] = set()
        shapes = {group.policy_shape for group in grid.groups}
        self._policy_shape = shapes.pop() if len(shapes) == 1 else (max(map(math.prod, shapes)),)
        max_iterations = max(group.iterations for group in grid.groups)
        self._history_length = min(MAX_HISTORY_LENGTH, max_iterations)
        uses_float64 = any(needs_float64(group.learner) for group in grid.groups)
        self._float_dtype = np.dtype(np.float64 if uses_float64 else np.float32)

    def estimate_bytes(self) -> int:
        """Return the approximate size of the complete results."""
        float_count = math.prod(self._policy_shape) + len(HISTORY_VARIABLES) * self._history_length
        run_bytes = self._float_dtype.itemsize * float_count + SCALAR_BYTES_PER_RUN
        return self._grid.cell_count * self._grid.seed_count * run_bytes

    def add_runs(self, run_range: RunRange, columns: Columns) -> None:
        """Add the results of the runs in `run_range`."""
        cells = self._grid.groups[run_range.group_index].cells
        seeds, cell_indices = np.divmod(np.arange(run_range.start, run_range.stop), len(cells))
        columns = dict(columns)
        self._backends.add(str(columns.pop(BACKEND, "")))
        for name, column in columns.items():
            values = column.reshape(len(column), -1)
            array = self._get_or_create_array(name, values.dtype)
            array[cells[cell_indices], seeds, : values.shape[1]] = values

    def add_earlier_results(self, results: xr.Dataset) -> None:
        """Add the `results` of the same experiment with fewer seeds."""
        seed_count = results.sizes["seed"]
        self._backends.update(results.attrs.get(BACKEND, "").splitlines())
        for name in self._variable_attributes.keys() & results.keys():
            values = results[name].to_numpy().reshape(self._grid.cell_count, seed_count, -1)
            self._get_or_create_array(name, values.dtype)[:, :seed_count] = values

    def build_dataset(self) -> xr.Dataset:
        """Return the results in the format of results.nc, without the report's examples."""
        grid = self._grid
        quantities = [describe_quantity(group.example_problem) for group in grid.groups]
        quantity = " or ".join(dict.fromkeys(quantities))
        transitions = self._build_transitions_coordinate()
        coordinates = {
            **_build_axis_coordinates(grid),
            "seed": np.arange(grid.seed_count),
            "transitions": transitions,
            **self._build_policy_coordinates(),
        }
        variables = self._build_variables(quantity, history_dimension=str(transitions.dims[-1]))
        attributes = _build_dataset_attributes(grid, quantity)
        attributes[BACKEND] = "\n".join(sorted(self._backends - {""}))
        return xr.Dataset(variables, coordinates, attributes)

    def _build_variables(self, quantity: str, history_dimension: str) -> dict[str, xr.Variable]:
        grid = self._grid
        value_dimensions = {name: [history_dimension] for name in HISTORY_VARIABLES}
        is_table = len(self._policy_shape) == 2
        value_dimensions["policy"] = ["state", "action"] if is_table else ["parameter"]
        variables = {
            name: xr.Variable(
                (*grid.axes, "seed", *value_dimensions.get(name, [])),
                self._arrays[name].reshape(
                    *grid.shape, grid.seed_count, *self._get_value_shape(name)
                ),
                attributes | {"description": attributes["description"].format(quantity)},
            )
            for name, attributes in self._variable_attributes.items()
            if name in self._arrays
        }
        variables["max_variance"] = xr.Variable(
            grid.axes,
            _scatter_to_cells(grid, [_get_variance_bounds(group) for group in grid.groups]),
            {"description": "the upper bound on the variance"},
        )
        return variables

    def _get_value_shape(self, name: str) -> tuple[int, ...]:
        """Return the shape of the variable `name` for one run."""
        if name == "policy":
            return self._policy_shape
        return (self._history_length,) if name in HISTORY_VARIABLES else ()

    def _get_or_create_array(self, name: str, dtype: np.dtype) -> np.ndarray:
        if name not in self._arrays:
            size = math.prod(self._get_value_shape(name))
            shape = (self._grid.cell_count, self._grid.seed_count, size)
            if dtype.kind == "f":
                float_dtype = np.promote_types(dtype, self._float_dtype)
                self._arrays[name] = np.full(shape, np.nan, float_dtype)
            else:
                self._arrays[name] = np.zeros(shape, dtype)
        return self._arrays[name]

    def _build_transitions_coordinate(self) -> xr.Variable:
        """Return the cumulative transitions for the history's records.

        It is a dimension if all groups agree, and otherwise varies by cell along `record`.
        """
        grid = self._grid
        counts_by_group = [
            list(map(group.learner.count_transitions, list_record_points(group.iterations)))
            for group in grid.groups
        ]
        if all(counts == counts_by_group[0] for counts in counts_by_group):
            return xr.Variable("transitions", counts_by_group[0])
        length = self._history_length
        padded = [counts + [math.nan] * (length - len(counts)) for counts in counts_by_group]
        return xr.Variable((*grid.axes, "record"), _scatter_to_cells(grid, padded, (length,)))

    def _build_policy_coordinates(self) -> dict[str, Any]:
        """Return the labels of a tabular policy's rows and columns, if all models agree on them."""
        models = [model for group in self._grid.groups for model in group.models]
        labels = models[0].labels
        horizon = models[0].problem.horizon
        if len(self._policy_shape) != 2 or any(model.labels != labels for model in models):
            return {}
        # The rows enumerate (time step, state, level of the accumulated return).
        rows = np.arange(self._policy_shape[0]).reshape(horizon or 1, len(labels.states), -1)
        times, states, levels = np.indices(rows.shape).reshape(3, -1)
        coordinates: dict[str, Any] = {
            "state": np.take(labels.states, states),
            "action": list(labels.actions),
        }
        if horizon:
            coordinates["time"] = ("state", times)
        if levels.any():
            # `lead` is the stored name of the level of the accumulated return.
            coordinates["lead"] = ("state", levels)
        return coordinates


def _describe_variables(grid: Grid) -> dict[str, dict[str, Any]]:
    """Return the attributes of every variable, including those of the objectives' measures."""
    attributes: dict[str, dict[str, Any]] = {
        name: {"description": description} for name, description in DESCRIPTIONS.items()
    }
    for group in grid.groups:
        objective = group.example_learner.risk
        for label, measure in zip(objective.labels, objective.measures, strict=True):
            if label in MOMENT_NAMES or type(measure) in (Sharpe, PenalizedMean):
                continue
            if label in DESCRIPTIONS or label in grid.axes:
                raise InputError(f"the results already use the name '{label}'; rename the measure")
            attributes[label] = {
                "description": f"the measure {label} of the {{}}",
                "sign": measure.sign,
            }
        for label, constraint in zip(
            objective.cost_labels, objective.cost_constraints, strict=True
        ):
            if label in grid.axes:
                raise InputError(f"the results already use the name '{label}'; rename the axis")
            cost_name, measure_name = constraint.cost_key
            description = f"the {measure_name} of the cost {cost_name}"
            attributes[label] = {
                "description": description,
                "sign": constraint.sign,
                "bound_key": f"risk.{constraint.bound_key}",
            }
    return attributes


def _build_dataset_attributes(grid: Grid, quantity: str) -> dict[str, Any]:
    settings_by_group = [
        {
            name: value
            for name, value in serialize_settings(group.learner).items()
            if name not in group.cell_runs.settings
        }
        for group in grid.groups
    ]
    common_settings = {
        name: value
        for name, value in settings_by_group[0].items()
        if all(settings.get(name) == value for settings in settings_by_group)
    }
    layouts = [choose_block_layout(group, grid.seed_count) for group in grid.groups]
    objective_names = {group.learner.risk.name for group in grid.groups}
    simulated_transitions_per_seed = sum(
        len(group.cells) * group.run_transitions
        for group in grid.groups
        if group.learner.model_free
    )
    return {
        "format_version": FORMAT_VERSION,
        "quantity": quantity,
        "objective": objective_names.pop() if len(objective_names) == 1 else "objective",
        "episodes": max(map(count_min_episodes, grid.groups)),
        "model_free": int(all(group.learner.model_free for group in grid.groups)),
        "simulated_transitions": float(grid.seed_count * simulated_transitions_per_seed),
        "settings": json.dumps(common_settings),
        "structures": json.dumps(settings_by_group),
        **{f"{name}_version": importlib.metadata.version(name) for name in VERSIONED_LIBRARIES},
        "python_version": platform.python_version(),
        "device": ", ".join(sorted({layout.placement.profile.name for layout in layouts})),
    }


def _build_axis_coordinates(grid: Grid) -> dict[str, Any]:
    """Return a coordinate per swept setting, and indices for a dimension that is not a setting."""
    coordinates: dict[str, Any] = {
        dimension: range(get_axis_length(axis)) for dimension, axis in grid.axes.items()
    }
    for dimension, axis in grid.axes.items():
        for name, values in axis.items():
            coordinates[name] = (dimension, _convert_to_labels(values))
    return coordinates


def _convert_to_labels(values: AxisValues) -> np.ndarray:
    """Return `values` as a numeric array if they are all numeric, and otherwise as strings."""
    array = np.asarray(values)
    return array if array.dtype.kind in "bif" else array.astype(str)


def _get_variance_bounds(group: Group) -> ArrayLike:
    """Return the variance bound of every cell or of all cells. It is infinite if there is none."""
    fixed_bound = group.learner.risk.settings.get("max_variance") or math.inf
    return group.cell_runs.settings.get("risk.max_variance", fixed_bound)


def _scatter_to_cells(
    grid: Grid, values_by_group: Sequence[ArrayLike], value_shape: tuple[int, ...] = ()
) -> np.ndarray:
    """Broadcast every group's values to its cells, in an array [*grid.shape, *value_shape]."""
    array = np.empty((grid.cell_count, *value_shape))
    for group, values in zip(grid.groups, values_by_group, strict=True):
        array[group.cells] = values
    return array.reshape(grid.shape + value_shape)
