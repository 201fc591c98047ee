"""The Python entry point for sweeps."""

import os
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from jaxrisk.algorithms.learner import Learner, check_is_learner
from jaxrisk.algorithms.metrics import Callback
from jaxrisk.algorithms.training import DEFAULT_TRANSITIONS
from jaxrisk.core.errors import InputError
from jaxrisk.envs.model import Model
from jaxrisk.envs.protocol import Problem
from jaxrisk.runner.trainer import DISCOUNT, Progress
from jaxrisk.sweeps.axes import SweepSettings, split_settings
from jaxrisk.sweeps.grid import LEARNER_SELECTION_KEYS, Grid, SettingValues, is_problem_setting

if TYPE_CHECKING:
    import xarray as xr

LearnerOrName: TypeAlias = Learner | str
ModelOrProblem: TypeAlias = Model | Problem


def sweep(
    algorithm: LearnerOrName | Sequence[LearnerOrName] | Mapping[str, LearnerOrName],
    problem: ModelOrProblem | Sequence[ModelOrProblem] | Mapping[str, ModelOrProblem],
    *,
    seeds: int,
    settings: Mapping[str, Any] | None = None,
    transitions: int = DEFAULT_TRANSITIONS,
    out: str | os.PathLike[str] | None = None,
    progress: Progress | None = None,
    callback: Callback | None = None,
) -> "xr.Dataset":
    """Train and evaluate a run for every combination of problem, algorithm, settings and seed.

    Combinations that differ only in real-valued settings, or in problems of the same shape, are
    compiled once and trained in batches.

    Args:
      algorithm: A learner or a preset's name. A sequence of them, or a mapping from labels to
        them, adds the dimension `algorithm`. A sequence's elements are labeled by their name if
        they are strings, and otherwise by their index.
      problem: A problem or a model. A sequence or a mapping adds the dimension `problem`.
      seeds: The number of runs per combination. The run with seed `i` is equivalent to `train` with
        `jax.random.key(i)`.
      settings: Values by dotted setting name. A list adds a dimension that is named after the
        setting, as in `{"risk.max_variance": [1, 2]}`. A mapping of equally long lists, such as
        `sobol` returns, adds one dimension, named by its key, along which those settings vary
        together. A single value applies to all runs. A setting applies to the algorithms that have
        it. Of the problem's settings, only `problem.discount` is accepted, and it must be swept.
      transitions: The number of environment transitions that one run may use.
      out: A directory for checkpoints, results.nc and summary.csv, or None to write nothing.
        Repeating the call resumes the sweep, and repeating it with more `seeds` extends it.
      progress: Called with the number of completed transitions and the total number.
      callback: Called with a dict of scalars about every two seconds, as for `train`. The estimates
        are medians over the runs that are training together.

    Returns:
      A dataset with every run's policy parameters, mean, variance, objective, feasibility and
      learning curves. Its variables have one dimension per axis, followed by `seed`;
      docs/formats.md lists them. In a multi-process job, only process 0 receives the results, and
      the others receive an empty dataset.

    Raises:
      InputError: If an argument or a combination of settings is invalid; if the sweep exceeds a
        size limit, the memory or the disk space; or if `out` belongs to a different experiment,
        holds more seeds, is locked by another process or cannot be written.
    """
    from jaxrisk.sweeps.job import run_sweep  # xarray is slow to import.

    user_settings = split_settings(settings or {})
    _check_setting_names(user_settings)
    problems = _label_alternatives(problem)
    algorithms = _label_alternatives(algorithm)
    for alternative in algorithms.values():
        if not isinstance(alternative, str):
            check_is_learner(alternative)
    labels = {"problem": list(problems), "algorithm": list(algorithms)}
    _, label_axes = split_settings(
        {name: values for name, values in labels.items() if values != [None]}
    )

    def load_model(problem_settings: SettingValues) -> Model:
        return Model.from_problem(problems[problem_settings.get("problem")])

    all_settings = SweepSettings(user_settings.fixed, label_axes | user_settings.axes)
    grid = Grid(all_settings, load_model, seeds, transitions, algorithms)
    return run_sweep(grid, None if out is None else Path(out), progress, callback=callback)


def _check_setting_names(settings: SweepSettings) -> None:
    """Raise InputError for a config key that the arguments `algorithm` and `problem` replace."""
    for name in [*settings.names, *settings.axes.keys() & {"algorithm", "problem"}]:
        is_swept_discount = name == DISCOUNT and name not in settings.fixed
        if name in LEARNER_SELECTION_KEYS or (is_problem_setting(name) and not is_swept_discount):
            raise InputError(
                f"settings cannot contain {name}; pass the configured algorithms or problems as "
                "the arguments algorithm and problem"
            )


def _label_alternatives(argument: object) -> dict[Hashable, Any]:
    """Return the algorithms or problems in `argument` by label. A single one has the label None."""
    if isinstance(argument, Mapping):
        return dict(argument)
    if isinstance(argument, Model | str) or not isinstance(argument, Sequence):
        return {None: argument}
    return {item if isinstance(item, str) else index: item for index, item in enumerate(argument)}
