"""Summarizes a sweep's results over seeds, with one ranked row per cell.

A cell is one combination of the swept settings' values. In summary.csv, `iqm` is the interquartile
mean of the objective, `sound_share` is the fraction of runs that are feasible and did not diverge,
and `keeps_limit` is whether that fraction is at least `MIN_FEASIBLE_FRACTION`.
"""

import numpy as np
import pandas as pd
import xarray as xr

from jaxrisk.measures.registry import list_tail_measures
from jaxrisk.objectives.settings import TUNING_SETTINGS

MIN_FEASIBLE_FRACTION = 0.9
"""A cell is feasible if this fraction of its runs are feasible and did not diverge."""
RESAMPLE_COUNT = 2000
MAX_RESAMPLE_SIZE = 1000

_WORST_VALUES = {"mean": -np.inf, "objective": -np.inf, "variance": np.inf}


def list_swept_settings(results: xr.Dataset) -> list[str]:
    """Return the names of the swept settings, in the order of their dimensions."""
    names = []
    for dimension in results["mean"].dims[:-1]:
        coordinate_names = [
            str(name) for name, values in results.coords.items() if values.dims == (dimension,)
        ]
        linked_names = [name for name in coordinate_names if name != dimension]
        names += linked_names or coordinate_names
    return names


def list_task_settings(results: xr.Dataset) -> list[str]:
    """Return the swept settings that define the task: the problem, objective or constraints.

    A cell is ranked only against the cells that have the same values for them.
    """
    return [
        name
        for name in list_swept_settings(results)
        if name.startswith(("problem", "risk.", "maximize", "minimize"))
        and name.removeprefix("risk.") not in TUNING_SETTINGS
    ]


def get_values_by_cell(results: xr.Dataset, name: str) -> np.ndarray:
    """Return the variable `name` with shape [cell_count, seed_count].

    A NaN mean, variance or objective, as of a non-terminating policy, becomes the worst value so
    that its run is not dropped from the statistics.
    """
    values = results[name].to_numpy().reshape(-1, results.sizes["seed"])
    if name in _WORST_VALUES:
        return np.where(np.isnan(values), _WORST_VALUES[name], values)
    return values


def build_summary(results: xr.Dataset) -> pd.DataFrame:
    """Return the table of summary.csv, indexed by flat cell index.

    Within a task, feasible cells rank by the interquartile mean of the objective. The other cells
    follow them, by their fraction of feasible runs and then by that mean.
    """
    bounds = results["max_variance"]
    table = pd.DataFrame(index=range(bounds.size))
    for name in list_swept_settings(results):
        values = results[name].broadcast_like(bounds).transpose(*bounds.dims)
        table[name] = values.to_numpy().ravel()
    table = table.assign(**compute_run_statistics(results))
    table["keeps_limit"] = table["sound_share"] >= MIN_FEASIBLE_FRACTION
    table["max_variance"] = bounds.to_numpy().ravel()
    task_columns = [*list_task_settings(results), "max_variance"]
    table["task"] = table.groupby(task_columns, sort=False).ngroup()
    feasibility = table["sound_share"].where(~table["keeps_limit"], 1)
    order = np.lexsort((-table["iqm"], -feasibility))
    table["rank"] = table.iloc[order].groupby("task").cumcount() + 1
    return table


def compute_run_statistics(results: xr.Dataset, pooled: bool = False) -> dict[str, np.ndarray]:
    """Return statistics over the seeds of every cell, by their column name in summary.csv.

    The arrays have shape [cell_count], or [1] if `pooled`, which aggregates over all runs.
    """

    def get_values(name: str) -> np.ndarray:
        values = get_values_by_cell(results, name)
        return values.reshape(1, -1) if pooled else values

    feasible = get_values("feasible")
    diverged = get_values("diverged")
    best_mean = np.max(get_values("mean"), axis=1, where=feasible, initial=-np.inf)
    statistics = {
        "runs": np.full(len(feasible), feasible.shape[1]),
        "diverged": diverged.sum(axis=1),
        "feasible_share": feasible.mean(axis=1),
        "sound_share": (feasible & ~diverged).mean(axis=1),
        "iqm": compute_interquartile_mean(get_values("objective")),
        **{name: np.median(get_values(name), axis=1) for name in _list_median_variables(results)},
        "best_feasible_mean": np.where(feasible.any(axis=1), best_mean, np.nan),
    }
    if "on_floor" in results:
        statistics["on_floor_share"] = get_values("on_floor").mean(axis=1)
    return statistics


def compute_interquartile_mean(values: np.ndarray) -> np.ndarray:
    """Return the mean of the middle half, along the last axis (Agarwal et al. 2021)."""
    trim_count = values.shape[-1] // 4
    return np.sort(values)[..., trim_count : values.shape[-1] - trim_count].mean(axis=-1)


def compute_bootstrap_interval(values: np.ndarray) -> np.ndarray:
    """Return the 95% percentile bootstrap interval [low, high] of the interquartile mean.

    For more than `MAX_RESAMPLE_SIZE` values, the resamples have that size, and the interval is
    scaled by sqrt(MAX_RESAMPLE_SIZE / len(values)) around the estimate.
    """
    resample_size = min(len(values), MAX_RESAMPLE_SIZE)
    resamples = np.random.default_rng(0).choice(values, (RESAMPLE_COUNT, resample_size))
    interval = np.quantile(compute_interquartile_mean(resamples), [0.025, 0.975], method="nearest")
    estimate = compute_interquartile_mean(values)
    if not np.isfinite(estimate):
        return interval
    return estimate + (interval - estimate) * (resample_size / len(values)) ** 0.5


def select_top_cells(summary: pd.DataFrame, count: int) -> pd.DataFrame:
    """Return `count` rows of `summary`: rank 1 of every task, then rank 2, and so on."""
    return summary.nsmallest(count, ["rank", "task"])


def _list_median_variables(results: xr.Dataset) -> list[str]:
    # A user-defined measure may not be registered in this process, but its variable has a sign.
    stored_measures = [str(name) for name, variable in results.items() if "sign" in variable.attrs]
    names = ["mean", "variance", "sharpe", *list_tail_measures(), *stored_measures]
    names += ["episode_return", "critic_mean", "critic_variance", "multiplier"]
    return [name for name in dict.fromkeys(names) if name in results]
