"""Groups: the cells of a sweep that have the same structure, and therefore compile once.

A cell is one combination of the swept settings' values, and has one run per seed.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from jaxrisk.algorithms.learner import Learner
from jaxrisk.algorithms.multiplier import ZERO_BOUND_MESSAGE
from jaxrisk.core.errors import InputError
from jaxrisk.core.settings import list_settings, replace_fields
from jaxrisk.core.types import ArrayTree
from jaxrisk.envs.batch import stack
from jaxrisk.envs.model import Model
from jaxrisk.envs.protocol import Problem
from jaxrisk.evaluation.sampling import check_episodes_end
from jaxrisk.objectives.costs import parse_cost_key
from jaxrisk.planning.learnability import check_learnable
from jaxrisk.runner.batching import take_runs
from jaxrisk.runner.placement import Workload
from jaxrisk.runner.trainer import DISCOUNT, Runs, specialize


@dataclasses.dataclass(frozen=True)
class Group:
    """Cells that differ only in their arrays and real-valued settings.

    Run `i` has seed `i // len(cells)` and belongs to cell `cells[i % len(cells)]`, so adding seeds
    appends runs and renumbers none.

    Attributes:
      learner: The resolved learner, before the cells' real-valued settings are applied.
      models: The distinct models of the cells.
      iterations: The number of iterations of a run.
      cells: The flat indices of the cells in the grid, shape [cell_count].
      cell_runs: The run of every cell with seed 0: its settings and its index into `models`.
    """

    learner: Learner
    models: list[Model]
    iterations: int
    cells: np.ndarray
    cell_runs: Runs

    @functools.cached_property
    def problem(self) -> Problem:
        """The problem, or the stacked problems if there are several models."""
        problems = [model.problem for model in self.models]
        return problems[0] if self.cell_runs.model is None else stack(problems)

    @property
    def example_problem(self) -> Problem:
        """One unstacked problem, which has the structure of all the group's problems."""
        return self.models[0].problem

    @functools.cached_property
    def example_learner(self) -> Learner:
        """The learner of the first cell. Unlike `learner`, it has the swept constraint bounds."""
        learner, _ = self.specialize_run(take_runs(self.cell_runs, 0))
        return learner

    @property
    def run_transitions(self) -> int:
        """The number of transitions of one run."""
        return self.learner.count_transitions(self.iterations)

    @functools.cached_property
    def workload(self) -> Workload:
        """The cost of one seed. A run has its own copy of the model if there are several."""
        problem = self.example_problem
        workload = Workload.from_learner(self.learner, problem, self.iterations, len(self.cells))
        if len(self.models) == 1:
            return workload
        model_bytes = sum(np.asarray(leaf).nbytes for leaf in jax.tree.leaves(problem))
        return workload._replace(run_bytes=workload.run_bytes + model_bytes)

    @functools.cached_property
    def params_template(self) -> ArrayTree:
        """The shapes and dtypes of one run's policy parameters."""
        return self.learner.describe_params(self.example_problem)

    @functools.cached_property
    def policy_shape(self) -> tuple[int, ...]:
        """The stored shape of one run's parameters, which are flattened unless they are a table."""
        shapes = [leaf.shape for leaf in jax.tree.leaves(self.params_template)]
        action_mask = self.learner.get_policy(self.example_problem, None).problem.action_mask
        is_table = action_mask is not None and shapes == [np.shape(action_mask)]
        return shapes[0] if is_table else (sum(map(math.prod, shapes)),)

    def build_runs(self, start: int, stop: int) -> Runs:
        """Return the runs with indices in `range(start, stop)`."""
        seeds, cell_indices = np.divmod(np.arange(start, stop), len(self.cells))
        return take_runs(self.cell_runs, cell_indices)._replace(seed=seeds.astype(np.uint32))

    def specialize_run(self, run: Runs) -> tuple[Learner, Model]:
        """Return the learner and the model of one `run`, whose arrays have no run axis."""
        model = self.models[0 if run.model is None else run.model]
        learner, problem = specialize(self.learner, model.problem, run._replace(model=None))
        return learner, model._replace(problem=problem)


def check_cells(learner: Learner, models: list[Model], settings: Mapping[str, np.ndarray]) -> None:
    """Raise InputError if `learner` cannot be trained in one of a group's cells.

    Args:
      settings: The swept real-valued settings by name, with shape [cell_count].
    """
    learner_settings = {name: values for name, values in settings.items() if name != DISCOUNT}
    example_settings = {name: values[0] for name, values in learner_settings.items()}
    replace_fields(learner, example_settings).check(models[0].problem)
    _check_cross_field_rules(learner, learner_settings)
    for name, values in learner_settings.items():
        is_cost = parse_cost_key(name.removeprefix("risk."))
        if name.startswith("risk.max_") and values.min() == 0 and not is_cost:
            raise InputError(f"{name}: {ZERO_BOUND_MESSAGE}")
    for model in models:
        problem = model.problem
        if DISCOUNT in settings:
            problem = problem.with_discount(settings[DISCOUNT].max())
        check_learnable(problem)
        check_episodes_end(problem)


def serialize_settings(learner: Learner) -> dict[str, Any]:
    """Return every setting as JSON-serializable data. An Optax optimizer appears as "custom"."""
    return {
        name: "custom" if isinstance(value, tuple) else np.asarray(value).tolist()
        for name, value, _, _ in list_settings(learner)
    }


def _check_cross_field_rules(learner: Learner, settings: Mapping[str, np.ndarray]) -> None:
    """Check the rules that involve several settings, in every cell.

    Such a rule is monotone in every setting, so it holds in a box if it holds at the corners.
    """
    columns = {name: values for name, values in settings.items() if _has_cross_field_rule(name)}

    def check_points(points: Iterable[Iterable[float]]) -> None:
        for point in points:
            replace_fields(learner, dict(zip(columns, point, strict=True))).validate()

    corners = itertools.product(*({values.min(), values.max()} for values in columns.values()))
    try:
        check_points(corners)
    except InputError:
        if not columns:
            raise
        # Linked settings do not fill their bounding box, so the invalid corner may not be a cell.
        check_points(np.unique(np.column_stack(list(columns.values())), axis=0))


def _has_cross_field_rule(name: str) -> bool:
    return "step." in name or name in ("actor.lower", "actor.upper")
