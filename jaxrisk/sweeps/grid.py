"""The grid of a sweep: its cells (combinations of settings), partitioned into groups."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jaxrisk.algorithms.learner import Learner
from jaxrisk.algorithms.registry import make_algorithm, select_algorithm_name
from jaxrisk.algorithms.training import plan_run
from jaxrisk.core.errors import InputError, build_unknown_name_error
from jaxrisk.core.ranges import Fraction
from jaxrisk.core.settings import Annotation, configure, list_settings, validate_value
from jaxrisk.core.types import Numeric
from jaxrisk.envs.batch import get_batch_signature
from jaxrisk.envs.model import Model
from jaxrisk.envs.protocol import Problem
from jaxrisk.objectives.parse import parse_sweep_objective
from jaxrisk.runner.trainer import DISCOUNT, Runs
from jaxrisk.sweeps.axes import MAX_RUNS, Count, SweepSettings, count_cells, get_axis_length
from jaxrisk.sweeps.group import Group, check_cells

MAX_PROBLEMS = 10_000
MAX_GROUPS = 256
LEARNER_SELECTION_KEYS = ("algorithm", "maximize", "minimize")
"""The settings that select a preset and its objective, which the other settings then configure."""

SettingValues: TypeAlias = Mapping[str, Any]
"""One value per setting, by dotted name."""


class _ModelBatch(NamedTuple):
    """Models that can be stacked.

    Attributes:
      models: The models.
      cells: The flat indices of the cells that use one of them.
      model_indices: The index into `models`, by flat cell index. It is 0 for other cells.
    """

    models: list[Model]
    cells: np.ndarray
    model_indices: np.ndarray


class Grid:
    """A validated sweep. A setting applies to those of its learners that have that setting.

    Args:
      settings: The fixed and the swept settings.
      load_model: Returns the model for the values of the problem's settings. A swept discount is
        not among them, since it is applied per run.
      seed_count: The number of runs per cell.
      transitions: The number of environment transitions that one run may use.
      algorithms: Maps a value of the setting `algorithm`, or None if it is unset, to a learner or
        a preset's name. By default the value is itself a preset's name.

    Attributes:
      axes: The axes, by dimension name.
      swept_values: The values of every swept setting along its axis, by setting name.
      shape: The length of every axis.
      cell_count: The number of cells.
      seed_count: The number of runs per cell.
      groups: A partition of the cells, with one group per compilation.

    Raises:
      InputError: If a setting is unknown or invalid in any cell, or the sweep is too large.
    """

    def __init__(
        self,
        settings: SweepSettings,
        load_model: Callable[[SettingValues], Model],
        seed_count: int,
        transitions: float,
        algorithms: Mapping[Hashable, Learner | str] | None = None,
    ) -> None:
        self.axes = settings.axes
        self.swept_values = settings.swept
        self.shape = tuple(map(get_axis_length, self.axes.values()))
        self.cell_count = count_cells(self.axes)
        self.seed_count: int = validate_value("seeds", Count, seed_count)
        self._settings = settings
        self._transitions = transitions
        self._algorithms = algorithms
        self._axis_indices = {
            name: index for index, axis in enumerate(self.axes.values()) for name in axis
        }
        self._learner_setting_names: set[str] = set()

        self._check_run_count()
        self.groups = self._build_groups(self._load_model_batches(load_model))
        self._check_all_settings_apply()

    def _check_run_count(self) -> None:
        run_count = self.seed_count * self.cell_count
        if run_count > MAX_RUNS:
            raise InputError(
                f"the sweep has {run_count:,} runs, which exceeds the limit of {MAX_RUNS:,}; use "
                "fewer seeds or values"
            )

    def _load_model_batches(
        self, load_model: Callable[[SettingValues], Model]
    ) -> Iterator[_ModelBatch]:
        """Load a model per combination of the problem's settings, and batch the stackable ones."""
        fixed = {
            name: value for name, value in self._settings.fixed.items() if is_problem_setting(name)
        }
        names = [
            name for name in self.swept_values if is_problem_setting(name) and name != DISCOUNT
        ]
        by_signature: dict[Hashable, list[tuple[Model, np.ndarray]]] = {}
        for values, cells in self._partition_cells(np.arange(self.cell_count), names, MAX_PROBLEMS):
            model = load_model(fixed | values)
            by_signature.setdefault(get_batch_signature(model.problem), []).append((model, cells))
        for members in by_signature.values():
            models, cells_by_model = zip(*members, strict=True)
            model_indices = np.zeros(self.cell_count, np.uint32)
            for index, cells in enumerate(cells_by_model):
                model_indices[cells] = index
            yield _ModelBatch(list(models), np.concatenate(cells_by_model), model_indices)

    def _build_groups(self, batches: Iterable[_ModelBatch]) -> list[Group]:
        groups = []
        for batch in batches:
            for learner, cells in self._partition_by_learner(batch):
                groups.append(self._build_group(learner, batch, cells))
                if len(groups) > MAX_GROUPS:
                    raise InputError(
                        f"the sweep needs more than {MAX_GROUPS} compilations; sweep fewer "
                        "algorithms, problem sizes or non-real-valued settings"
                    )
        return groups

    def _partition_by_learner(self, batch: _ModelBatch) -> Iterator[tuple[Learner, np.ndarray]]:
        """Yield every structurally distinct learner of `batch`, resolved, with its cells."""
        problem = batch.models[0].problem
        fixed = self._settings.fixed
        for selection, selected_cells in self._partition_cells(batch.cells, LEARNER_SELECTION_KEYS):
            learner = self._select_learner(fixed | selection, problem).on(problem)
            is_static = {setting.name: setting.static for setting in list_settings(learner)}
            self._learner_setting_names.update(is_static)
            learner = configure(learner, {name: fixed[name] for name in fixed if name in is_static})
            static_names = [name for name in is_static if is_static[name]]
            for static_values, cells in self._partition_cells(selected_cells, static_names):
                yield configure(learner, static_values).on(problem), cells

    def _select_learner(self, values: SettingValues, problem: Problem) -> Learner:
        """Return the user's learner, the named preset, or the default preset for `problem`."""
        name = values.get("algorithm")
        if self._algorithms is not None:
            algorithm = self._algorithms[name]
            if not isinstance(algorithm, str):
                return algorithm
            name = algorithm
        objective = parse_sweep_objective(values, self._settings.names)
        name = select_algorithm_name(problem, objective, name, for_solver=False)
        return make_algorithm(name, average=problem.average, risk=objective)

    def _build_group(self, learner: Learner, batch: _ModelBatch, cells: np.ndarray) -> Group:
        annotations = {
            setting.name: setting.annotation
            for setting in list_settings(learner)
            if not setting.static
        }
        annotations[DISCOUNT] = Fraction
        settings = {
            name: self._validate_real_values(name, annotation)[self._get_axis_points(name, cells)]
            for name, annotation in annotations.items()
            if name in self.swept_values
        }
        used_indices, model_indices = np.unique(batch.model_indices[cells], return_inverse=True)
        models = [batch.models[index] for index in used_indices]
        check_cells(learner, models, settings)
        cell_runs = Runs(
            seed=np.zeros(len(cells), np.uint32),
            settings=settings,
            model=model_indices if len(models) > 1 else None,
        )
        learner, iterations = plan_run(learner, models[0].problem, self._transitions)
        return Group(learner, models, iterations, cells, cell_runs)

    def _check_all_settings_apply(self) -> None:
        """Raise InputError for a setting that belongs to none of the sweep's learners."""
        known_names = {DISCOUNT, *LEARNER_SELECTION_KEYS, *self._learner_setting_names}
        for name in self._settings.names:
            if name not in known_names and not is_problem_setting(name):
                raise build_unknown_name_error("setting", name, sorted(known_names))

    def _partition_cells(
        self, cells: np.ndarray, names: Iterable[str], max_subsets: int = MAX_GROUPS
    ) -> list[tuple[dict[str, Any], np.ndarray]]:
        """Partition `cells` by the values of the swept settings among `names`.

        Returns:
          The values and the cells of every subset, ordered by the subset's first cell index.
        """
        swept_names = [name for name in names if name in self.swept_values]
        if not swept_names:
            return [({}, cells)]
        codes = np.array([self._encode_values(name, cells) for name in swept_names])
        order = np.lexsort(codes)
        boundaries = np.flatnonzero(np.diff(codes[:, order], axis=1).any(axis=0)) + 1
        if len(boundaries) >= max_subsets:
            raise InputError(
                f"the values of {', '.join(swept_names)} form {len(boundaries) + 1:,} "
                f"combinations, which exceeds the limit of {max_subsets:,}; use fewer values"
            )
        subsets = sorted(np.split(cells[order], boundaries), key=lambda subset: subset[0])
        return [(self._get_cell_values(swept_names, subset[0]), subset) for subset in subsets]

    def _encode_values(self, name: str, cells: np.ndarray) -> np.ndarray:
        """Return an integer per cell, which is equal for cells with equal values of `name`."""
        strings = np.array(self.swept_values[name], object).astype(str)
        _, codes = np.unique(strings, return_inverse=True)
        return codes[self._get_axis_points(name, cells)]

    def _get_cell_values(self, names: Iterable[str], cell: int) -> dict[str, Any]:
        return {name: self.swept_values[name][self._get_axis_points(name, cell)] for name in names}

    def _get_axis_points(self, name: str, cells: Numeric) -> Numeric:
        """Convert flat cell indices to indices along the axis of the setting `name`."""
        axis_index = self._axis_indices[name]
        stride = math.prod(self.shape[axis_index + 1 :])
        return cells // stride % self.shape[axis_index]

    def _validate_real_values(self, name: str, annotation: Annotation) -> np.ndarray:
        """Validate the swept values of the setting `name`, and return them as floats."""
        values = self.swept_values[name]
        values_to_check = values
        if isinstance(values, np.ndarray) and values.dtype.kind in "fi":
            # An array is within a range if its extremes are.
            values_to_check = [values.min(), values.max()]
        for value in values_to_check:
            if value is None:
                raise InputError(f"the swept values of {name} must be numbers; got None")
            validate_value(name, annotation, value)
        return np.asarray(values, float)


def is_problem_setting(name: str) -> bool:
    """Return whether the setting `name` selects or configures the problem."""
    return name.startswith("problem")
