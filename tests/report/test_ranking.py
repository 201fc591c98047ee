"""Tests of the ranks and the intervals that a report shows."""

import numpy as np
import pytest
import xarray as xr
from scipy import stats

from jaxrisk.sweeps.summary import (
    build_summary,
    compute_bootstrap_interval,
    compute_interquartile_mean,
)


def test_summary_ranks_infeasible_and_diverged_configurations_last():
    # There are 4 configurations with 10 seeds. One infeasible seed of 10 is tolerated.
    means = np.array([[9.0] * 10, [1] * 9 + [99], [2] * 10, [8] * 10])
    feasible = np.ones((4, 10), bool)
    feasible[0, :2] = False
    feasible[1, 0] = False
    diverged = np.zeros((4, 10), bool)
    diverged[3, :3] = True
    variables = {"mean": means, "objective": means, "feasible": feasible, "diverged": diverged}
    results = xr.Dataset(
        {name: (("x", "seed"), values) for name, values in variables.items()}, {"x": range(4)}
    )

    one_task_table = build_summary(results.assign(max_variance=("x", np.ones(4))))
    assert one_task_table["rank"].tolist() == [3, 2, 1, 4]
    two_task_table = build_summary(results.assign(max_variance=("x", [1, 1, 2, 2])))
    assert two_task_table["rank"].tolist() == [2, 1, 1, 2]


@pytest.mark.parametrize("seed_count", [40, 5000])
def test_bootstrap_interval_width_matches_standard_error(seed_count):
    samples = np.random.default_rng(0).standard_t(3, (400, seed_count))
    estimates = compute_interquartile_mean(samples)
    np.testing.assert_allclose(estimates, stats.trim_mean(samples, 0.25, axis=1))
    widths = [np.ptp(compute_bootstrap_interval(sample)) for sample in samples[:12]]
    assert np.mean(widths) == pytest.approx(2 * 1.96 * estimates.std(), rel=0.2)
