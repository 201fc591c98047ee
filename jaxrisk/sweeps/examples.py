"""Example runs for the report. They are stored in the results, so a report needs no model."""

import jax
import numpy as np
import pandas as pd
import xarray as xr

from jaxrisk import rollout
from jaxrisk.algorithms.learner import ThresholdParams, unflatten_params
from jaxrisk.envs.model import Model
from jaxrisk.envs.protocol import has_discrete_observations
from jaxrisk.evaluation.conversion import compute_probabilities
from jaxrisk.policies.spec import PolicySpec
from jaxrisk.runner.batching import take_runs
from jaxrisk.sweeps.grid import Grid
from jaxrisk.sweeps.summary import get_values_by_cell, select_top_cells
from jaxrisk.sweeps.variables import THRESHOLD_VARIABLES

MAX_EXAMPLES = 6
SAMPLE_COUNT = 3072
MAX_STATES = 60
MAX_ACTIONS = 60

_sample_returns = jax.jit(rollout.sample_returns, static_argnums=4)
_sample_rewards = jax.jit(rollout.sample_rewards, static_argnums=4)


def build_examples(grid: Grid, results: xr.Dataset, summary: pd.DataFrame) -> xr.Dataset:
    """Return the `example_*` variables of the results.

    They hold sampled returns for the median seed of the top-ranked cells (combinations of
    settings), and the action probabilities of the best cell if its observations are discrete.
    """
    cells = select_top_cells(summary, MAX_EXAMPLES).index.to_numpy()
    seeds_by_objective = np.argsort(get_values_by_cell(results, "objective")[cells])
    seeds = seeds_by_objective[:, (grid.seed_count - 1) // 2]
    samples = []
    policy_variables = {}
    for cell, seed in zip(cells, seeds, strict=True):
        run_index = (*np.unravel_index(cell, grid.shape), seed)
        model, spec = _restore_policy(grid, results, cell, run_index)
        mean = float(np.nan_to_num(results["mean"][run_index]))
        samples.append(_sample_outcomes(spec, mean))
        if cell == cells[0] and has_discrete_observations(spec.problem):
            policy_variables["example_policy"] = _tabulate_policy(model, spec)
    return xr.Dataset(
        {
            "example_cell": ("example", cells, {"description": "the flat index of the cell"}),
            "example_seed": ("example", seeds, {"description": "the median seed of the cell"}),
            "example_returns": (
                ("example", "draw"),
                samples,
                {"description": "samples under the policy of that cell and seed"},
            ),
            **policy_variables,
        }
    )


def _restore_policy(
    grid: Grid, results: xr.Dataset, cell: int, run_index: tuple[int, ...]
) -> tuple[Model, PolicySpec]:
    """Return the model of `cell`, and the policy that `results` holds for `run_index`."""
    group = next(group for group in grid.groups if cell in group.cells)
    index_in_group = int(np.argmax(group.cells == cell))
    learner, model = group.specialize_run(take_runs(group.cell_runs, index_in_group))
    flat_params = results["policy"][run_index].to_numpy().ravel()
    params = unflatten_params(group.params_template, flat_params)
    threshold_params = None
    if all(name in results for name in THRESHOLD_VARIABLES):
        threshold_params = ThresholdParams(
            *(float(results[name][run_index]) for name in THRESHOLD_VARIABLES)
        )
    return model, learner.get_policy(model.problem, params, threshold_params)


def _sample_outcomes(spec: PolicySpec, mean: float) -> np.ndarray:
    """Sample returns, or per-step rewards for an average-reward problem.

    They are simulated relative to `mean`, which preserves their precision in float32.
    """
    key = jax.random.key(0)
    if spec.problem.average:
        # A quarter of the steps are discarded as burn-in, which leaves `SAMPLE_COUNT` rewards.
        deviations = _sample_rewards(*spec, key, SAMPLE_COUNT * 4 // 3, mean)
    else:
        deviations = _sample_returns(*spec, key, SAMPLE_COUNT, mean)[0]
    return mean + np.asarray(deviations, np.float64)


def _tabulate_policy(model: Model, spec: PolicySpec) -> xr.DataArray:
    """Return the action probabilities of up to `MAX_STATES` non-terminal states.

    Masked actions are NaN. A policy that observes the accumulated return uses its middle level.
    """
    probabilities = compute_probabilities(spec)
    level_count = len(probabilities) // len(model.problem.action_mask)
    probabilities = probabilities[level_count // 2 :: level_count]
    states = np.flatnonzero(~model.terminal_mask)[:MAX_STATES]
    table = np.where(model.action_mask[states], probabilities[states], np.nan)[:, :MAX_ACTIONS]
    state_labels = [model.labels.states[state] for state in states]
    action_labels = list(model.labels.actions[:MAX_ACTIONS])
    return xr.DataArray(table, (state_labels, action_labels), ("example_state", "example_action"))
